"""A chat template as a table, which both Python and Go's templates can follow.

A chat is a row of fields, such as a user's text or a call's name. The table has the text that
stands between two kinds of field.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bitkiln.runtimes.ollama.tool_styles import JSON_ARGUMENTS, Style

Chat = Sequence[Mapping[str, Any]]
"""Messages as transformers takes them."""

# Marks in the table's texts, for what is only known when a chat is rendered.
SYSTEM, TOOLS, NAME, EFFORT = (f"ZQ{name}QZ" for name in ("system", "tools", "name", "effort"))
DATE = {f"%{letter}": f"ZQdate{number}QZ" for number, letter in enumerate("YmdbB")}
USUAL_EFFORT = "medium"

START, END = "start", "end"
MAY_HIDE = ("system", "thought", "remark")
"""Kinds that a template may leave out. A `remark` is an answer's text beside its calls."""
UNKNOWN_JOINT = "\n\n"
"""Between fields that the source's template refuses to put in a row."""


class Field(NamedTuple):
    kind: str
    late: bool
    """Whether it comes with or after the last user's message."""
    value: Any


class Setting(NamedTuple):
    system: bool
    tools: bool
    think: bool


class Place(NamedTuple):
    before: str
    kind: str
    late: bool


@dataclass(kw_only=True)
class ChatFormat:
    joints: dict[Place, dict[Setting, str]] = field(default_factory=dict)
    hidden: set[tuple[str, bool]] = field(default_factory=set)
    """The kinds, early or late, that the template leaves out."""
    trimmed: set[str] = field(default_factory=set)
    """The kinds that lose their outer spaces."""
    quotes_results: bool = False
    listing: Style | None = None
    """None for a format without tools."""
    between_tools: str = ""
    arguments: Style = JSON_ARGUMENTS

    @property
    def shows_system(self) -> bool:
        """If the source refuses a system message, its text leads the first turn."""
        return any(setting.system for texts in self.joints.values() for setting in texts)

    def spelled(self, own: Field) -> str:
        if own.kind == "arguments":
            return self.arguments.spell(own.value)
        if own.kind == "result" and self.quotes_results:
            return json.dumps(own.value, ensure_ascii=False)
        return str(own.value.strip() if own.kind in self.trimmed else own.value)

    def listed(self, tools: Chat) -> str:
        return self.between_tools.join(map(self.listing.spell, tools)) if self.listing else ""

    def prompt(self, chat: Chat, tools: Chat, think: bool) -> str:
        """What the Go template writes, with the marks of the date left in."""
        system = system_of(chat)
        setting, text, before, name = Setting(bool(system), bool(tools), think), "", START, ""
        system = self.spelled(Field("system", False, system))
        for own in [*fields_of(chat), Field(END, True, "")]:
            if (own.kind, own.late) not in self.hidden:
                joint = self.joints.get(Place(before, own.kind, own.late), {})
                text += joint.get(setting, UNKNOWN_JOINT).replace(NAME, name) + self.spelled(own)
                before, name = own.kind, own.value if own.kind == "name" else name
        text = text.replace(SYSTEM, system).replace(TOOLS, self.listed(tools))
        return text.replace(EFFORT, USUAL_EFFORT)


def system_of(chat: Chat) -> str:
    return str(chat[0]["content"]) if chat[0]["role"] == "system" else ""


def fields_of(chat: Chat) -> Iterator[Field]:
    """All but a system message at the start, which templates put in many places."""
    last = max(number for number, turn in enumerate(chat) if turn["role"] == "user")
    for number, turn in enumerate(chat):
        late, role, calls = number >= last, turn["role"], turn.get("tool_calls", ())
        if "thinking" in turn:
            yield Field("thought", late, turn["thinking"])
        if turn["content"] and (number or role != "system"):
            kind = "remark" if calls else "result" if role == "tool" else role
            yield Field(kind, late, turn["content"])
        for call in calls:
            yield Field("name", late, call["function"]["name"])
            yield Field("arguments", late, call["function"]["arguments"])
