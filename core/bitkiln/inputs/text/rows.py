"""Which fields of a dataset's rows hold its text."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from bitkiln.inputs.text.turns import (
    EXTRAS,
    REASONING,
    Document,
    Messages,
    as_list,
    folded_keys,
    from_json,
    read_turns,
    usable,
)
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import limits

Rows = Iterable[tuple[int, Any]]
"""Each row with its number, for error messages."""

TEXT_FIELDS = ("text", "content")
CHAT_FIELDS = ("messages", "conversations")
_OTHER_CHATS = ("conversation", "chat", "dialog", "dialogue", "chosen")
_SYSTEM = ("system", "system_prompt")
_ASKED = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user")
_CONTEXT = ("input", "context")
_ANSWERED = (
    *("output", "completion", "response", "solution", "answer"),
    *("chosen", "target", "targets", "assistant"),
)
KNOWN_FIELDS = {*TEXT_FIELDS, *CHAT_FIELDS, *_OTHER_CHATS, *_ASKED, *_ANSWERED}
_SAMPLE = 200

_Read = tuple[Document, list[str]]


def read_rows(name: str, rows: Rows) -> tuple[list[Document], tuple[str, ...], tuple[str, ...]]:
    """The documents, the fields that they came from, and the first rows' other fields."""
    filled, bounds = (item for item in rows if item[1]), limits()
    sample = list(islice(filled, _SAMPLE))
    column = _text_column(name, [row for _, row in sample])
    documents: list[Document] = []
    fields: dict[str, None] = {}
    for count, (number, row) in enumerate(chain(sample, filled), 1):
        bounds.check("max_calibration_rows", count, f"{name} has too many rows")
        if not (read := _read_column(row, column) if column is not None else _read(row)):
            raise BitkilnError(
                f'Row {number} of {name} has no "text", no "messages" with a role and content '
                'each, and no pair such as "prompt" and "completion". Give every row one of these.'
            )
        if read[0]:
            documents.append(read[0])
            fields |= dict.fromkeys(read[1])
    if not documents:
        raise BitkilnError(f"Every row of {name} is empty. Give a file with text in it.")
    used = {*fields, *REASONING * ("reasoning_content" in fields)}
    present = (key for _, row in sample if isinstance(row, dict) for key in row if row[key])
    unread = (key for key in dict.fromkeys(present) if not {key, key.strip().lower()} & used)
    return documents, tuple(fields), tuple(unread)


def _read(row: Any) -> _Read | None:
    """The document is empty for an empty row. None stands for a row that is not understood."""
    if not row or isinstance(row, str):
        return usable(row or ""), []
    if isinstance(row, list):
        return _chat({"messages": row}, "messages")
    if not isinstance(row, dict):
        return None
    # Names in their exact spelling go first.
    for fields in (row, folded := folded_keys(row)):
        for field in CHAT_FIELDS:
            if isinstance(fields.get(field), list) and fields[field]:
                return _chat(fields, field)
        for field in TEXT_FIELDS:
            if isinstance(fields.get(field), str):
                return usable(fields[field]), [field]
        known = [fields[field] for field in TEXT_FIELDS + CHAT_FIELDS if field in fields]
        if known and not any(known):
            return "", []
    chats = (_chat(folded, field) for field in CHAT_FIELDS if as_list(folded.get(field)))
    others = (_chat(folded, field) for field in _OTHER_CHATS if as_list(folded.get(field)))
    empty: _Read | None = None if any(row.values()) else ("", [])
    return next(chats, None) or _pair(folded) or next(filter(None, others), empty)


def _chat(row: dict[str, Any], field: str) -> _Read | None:
    turns = read_turns(as_list(row[field]))
    return _with_tools(row, turns, [field]) if turns else None


def _with_tools(row: dict[str, Any], turns: Messages, fields: list[str]) -> _Read:
    if turns and (tools := as_list(row.get("tools"))):
        turns[0]["tools"] = tools
    return turns, fields + [name for name in EXTRAS if any(name in turn for turn in turns)]


def _pair(row: dict[str, Any]) -> _Read | None:
    """A request and its answer, as a chat. Either may be a list of turns already."""
    sides = {name: _side(row[name]) for name in _ASKED + _ANSWERED if name in row}
    asked, answered = (
        max(
            (n for n in names if sides.get(n) is not None), key=lambda n: bool(sides[n]), default=""
        )
        for names in (_ASKED, _ANSWERED)
    )
    if not (asked and answered):
        return None
    question, answer = sides[asked] or "", sides[answered] or ""
    system, context, thought = (
        [n for n in names if n != asked and isinstance(row.get(n), str) and row[n].strip()]
        for names in (_SYSTEM, _CONTEXT, REASONING)
    )
    turns = [{"role": "system", "content": usable(row[name])} for name in system[:1]]
    if isinstance(question, str):
        asking = "\n\n".join(filter(None, [question, *(usable(row[name]) for name in context)]))
        question = [{"role": "user", "content": asking}] if asking else []
    if isinstance(answer, str):
        reasoning = {"reasoning_content": usable(row[thought[0]])} if thought else {}
        answer = [{"role": "assistant", "content": answer} | reasoning] if answer else []
    # A preferred answer often repeats the request's turns.
    turns += answer if answer[: len(question)] == question else question + answer
    return _with_tools(row, turns, [*system[:1], asked, *context, answered])


def _side(value: Any) -> Document | None:
    parsed = from_json(value)
    if isinstance(parsed, list) and (turns := read_turns(parsed)):
        return turns
    return usable(value or "") if value is None or isinstance(value, str) else None


def _read_column(row: Any, column: str) -> _Read | None:
    if isinstance(row, dict) and isinstance(text := row.get(column) or "", str) and text:
        return usable(text), [column]
    return _read(row) or ("", [])


def _text_column(name: str, sample: list[Any]) -> str | None:
    """For rows without any of the usual fields: the only one that holds running text."""
    if any(read and read[0] for read in map(_read, sample)):
        return None
    rows = [row for row in sample if isinstance(row, dict) and not _read(row)]
    if not rows or any(field in row for row in rows for field in CHAT_FIELDS):
        return None
    columns: dict[str, list[str]] = {}
    for row in rows:
        for field, value in row.items():
            if isinstance(value, str) and value.strip():
                columns.setdefault(field, []).append(value)
    candidates = [field for field, values in columns.items() if _is_prose(values)] or [*columns]
    if len(candidates) == 1 and (len(rows[0]) == 1 or _is_prose(columns[candidates[0]])):
        return candidates[0]
    if len(candidates) > 1:
        raise BitkilnError(
            f"It is not clear which field of {name} holds the text: {listed(candidates, 'or')}. "
            'Rename the right one to "text", or name two of them "prompt" and "completion".'
        )
    raise BitkilnError(
        f"{name} has no field with running text, only {listed(rows[0])}. "
        'Give a file that has a "text" field.'
    )


def _is_prose(values: list[str]) -> bool:
    """Not ids, labels, dates or links. Chinese and Japanese have no spaces to count."""
    worded = sum(
        sum(word.isalpha() for word in start.split()) >= 3
        or start.count(" ") >= 6
        or sum(letter > "\u0e00" for letter in start) >= 8
        for start in (value[:400] for value in values)
    )
    return 3 * worded > len(values)


def listed(names: Iterable[str], word: str = "and") -> str:
    quoted = [f'"{name[:40]}"' for name in names]
    quoted[8:] = [f"{len(quoted) - 8} more"] * (len(quoted) > 8)
    return f" {word} ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))
