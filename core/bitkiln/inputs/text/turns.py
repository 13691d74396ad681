"""The turns of a chat, from the forms that datasets keep them in."""

import json
from contextlib import suppress
from typing import Any

Turn = dict[str, Any]
"""`role` and `content`, both text, and any of `EXTRAS`."""
Messages = list[Turn]
Document = str | Messages

EXTRAS = ("tools", "reasoning_content", "tool_calls", "tool_results")
"""What a turn says besides its content, in the order of a transcript."""

_ROLES = {"human": "user", "gpt": "assistant"}
REASONING = ("reasoning_content", "reasoning", "thinking")


def read_turns(turns: list[Any]) -> Messages | None:
    """None unless every item is a turn."""
    read = [_turn(turn) for turn in turns]
    return None if None in read else [turn for turn in read if turn]


def _turn(given: Any) -> Turn | None:
    if not isinstance(given, dict):
        return None
    turn = folded_keys(given)
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value")) or ""
    parts = (
        [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    )
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") for part in parts)
    if not isinstance(role, str) or not isinstance(content, str):
        return None
    role = role.strip().lower()
    thoughts = [turn.get(name) for name in REASONING] + [part.get("thinking") for part in parts]
    calls = as_list(turn.get("tool_calls") or turn.get("function_call"))
    calls += [part for part in parts if part.get("type") == "tool_use"]
    results = [part.get("content") for part in parts if part.get("type") == "tool_result"]
    extras: Turn = {
        "reasoning_content": usable(next((t for t in thoughts if t and isinstance(t, str)), "")),
        "tool_calls": [_call(call) for call in calls if isinstance(call, dict)],
        "tool_results": results,
    }
    if role == "tool":
        extras |= {name: turn.get(name) for name in ("name", "tool_call_id")}
    base = {"role": _ROLES.get(role, role), "content": usable(content)}
    return base | {name: value for name, value in extras.items() if value}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """As chat templates take it: OpenAI's shape, but with the arguments parsed."""
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = from_json(function.get("arguments", function.get("input"))) or {}
    if isinstance(arguments, dict):
        # Parquet gives each call the arguments of all the others too, as nulls.
        arguments = {name: value for name, value in arguments.items() if value is not None}
    found = {"type": "function", "function": {"name": function.get("name"), "arguments": arguments}}
    return found | ({"id": call["id"]} if call.get("id") else {})


def folded_keys(row: dict[str, Any]) -> dict[str, Any]:
    """With its keys stripped and in lower case. A key that was already so wins a collision."""
    folded = {name: name.strip().lower() for name in row}
    exact = {name: value for name, value in row.items() if folded[name] == name}
    return {folded[name]: value for name, value in row.items()} | exact


def from_json(value: Any) -> Any:
    """Parse a list or object that is stored as JSON text. Any other value is returned as is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_list(value: Any) -> list[Any]:
    value = from_json(value)
    return [*value] if isinstance(value, list) else [value] if isinstance(value, dict) else []


def usable(text: str) -> str:
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text.encode(errors="replace").decode() if text.strip() else ""
