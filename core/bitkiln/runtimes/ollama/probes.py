"""The chats that a template is learned from, and the further ones that it is checked against.

Each is a row of words, one for each message. A message's text is made of its word and its place.
"""

from typing import Any

from bitkiln.runtimes.ollama.chat_format import Chat

PLAIN = (
    *("user", "user answer user", "user answer user answer user"),
    *("user thought user", "user thought user thought user"),
    *("answer user", "user user", "user answer user user"),
    *("user answer system user", "user answer user system", "user answer system user answer user"),
)
_ROUNDS = (
    *(f"{call} result" for call in ("call", "remark", "reasoned", "both")),
    *(f"call result {call} result" for call in ("call", "remark", "reasoned", "both")),
    # A template that takes one call at a time gets them as two messages.
    *("calls result result", "call call result result"),
)
WITH_TOOLS = (
    *(f"user {calls}{rest}" for rest in ("", " answer user") for calls in _ROUNDS),
    *("user call result thought user", "user call result user", "user call user"),
    *("user call result user answer user", "user call result answer user call result"),
)
PLAIN_CHECKS = ("user", "user answer user", "user answer " * 4 + "user")
TOOL_CHECKS = ("user", "user answer user call result", "user call result answer user answer user")

_PROBE_TEXT = "ZQ{word}{place}QZ"
CHECK_TEXT = 'Kiln {place} is "hot" & <b>dry</b>,\nsaid the {word}. Grüße, 窯 42'
_CALL_ID = "call00000"


def chat_of(words: str, text: str = _PROBE_TEXT) -> Chat:
    return [_message(word, place, text) for place, word in enumerate(words.split())]


def _message(word: str, place: int, text: str) -> dict[str, Any]:
    content = text.format(word=word, place=place)
    if word in ("user", "system"):
        return {"role": word, "content": content}
    if word == "result":
        return {"role": "tool", "content": content, "tool_call_id": _CALL_ID}
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if word in ("thought", "reasoned", "both"):
        # Templates know reasoning by either name.
        thought = text.format(word="reason", place=place)
        message |= {"thinking": thought, "reasoning_content": thought}
    if word not in ("answer", "thought"):
        calls = [_call(f"{place}_{number}") for number in range(1 + (word == "calls"))]
        message |= {"tool_calls": calls, "content": content * (word in ("remark", "both"))}
    return message


def _call(name: str) -> dict[str, Any]:
    function = {"name": f"fire_{name}", "arguments": {"cone": f"cone_{name}", "shelf": "top"}}
    return {"id": _CALL_ID, "type": "function", "function": function}


def tools(count: int) -> Chat:
    fields = {name: {"type": "string", "description": f"Its {name}."} for name in ("cone", "shelf")}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    functions = (
        {"name": f"fire_{number}", "description": f"Fires kiln {number}.", "parameters": schema}
        for number in range(count)
    )
    return [{"type": "function", "function": function} for function in functions]
