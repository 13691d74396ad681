"""Messages that name options as data, so that each interface can word them in its own way."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

Value = str | bool | tuple[str, ...] | None
"""A tuple holds alternatives."""

Record = TypeVar("Record")


@dataclass(frozen=True)
class Option:
    """An option that a message mentions, by its name in Python."""

    name: str
    value: Value = None


@dataclass(frozen=True)
class Use(Option):
    """Advice to set the option to `value` or, without a value, to change it."""


class Message(str):
    """Text with options in it. As a string it has the command line's words, as a card does."""

    parts: tuple[str | Option, ...]

    def __new__(cls, *parts: str | Option) -> Self:
        flat = tuple(own for part in parts for own in parts_of(part))
        message = super().__new__(cls, FLAGS.join(flat))
        message.parts = flat
        return message

    @classmethod
    def in_words(cls, words: "Words", text: str) -> Self:
        message = super().__new__(cls, words(text))
        message.parts = parts_of(text)
        return message


def parts_of(text: str | Option) -> tuple[str | Option, ...]:
    return text.parts if isinstance(text, Message) else (text,)


def either(words: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def alternatives(value: str | tuple[str, ...]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


class Words:
    """Words options as Python arguments. Other interfaces override `noun` and `command`."""

    def __call__(self, text: str) -> str:
        return self.join(parts_of(text))

    def join(self, parts: tuple[str | Option, ...]) -> str:
        text = ""
        for part in parts:
            if isinstance(part, Use):
                words = self.command(part)
                text += words[0].upper() + words[1:] if text[-2:] in ("", ". ") else words
            else:
                text += self.noun(part) if isinstance(part, Option) else part
        return text

    def noun(self, option: Option) -> str:
        if option.value is None:
            return option.name
        if isinstance(option.value, bool):
            return f"{option.name}={option.value}"
        return f"{option.name}={either([json.dumps(v) for v in alternatives(option.value)])}"

    def command(self, option: Option) -> str:
        return f"{'change' if option.value is None else 'pass'} {self.noun(option)}"

    def record(self, record: Record) -> Record:
        """A plan or a report, with its notes and warnings in these words."""
        changes: dict[str, Any] = {
            name: tuple(
                Message.in_words(self, text) if isinstance(text, Message) else text
                for text in getattr(record, name)
            )
            for name in ("notes", "warnings")
            if hasattr(record, name)
        }
        if others := getattr(record, "others", ()):
            changes["others"] = tuple(map(self.record, others))
        return replace(record, **changes)  # type: ignore[type-var]


class _Flags(Words):
    def noun(self, option: Option) -> str:
        if option.name in ("source", "original", "others", "prompt"):
            return option.name.upper()
        if (option.name, option.value) == ("private", False):
            return "--public"
        name = "for" if option.name == "runtime" else option.name.replace("_", "-")
        if isinstance(option.value, bool | None):
            return f"--no-{name}" if option.value is False else f"--{name}"
        return f"--{name} {either(alternatives(option.value))}"

    def command(self, option: Option) -> str:
        verb = "add" if isinstance(option.value, bool) else "use"
        return f"{'change' if option.value is None else verb} {self.noun(option)}"


PYTHON, FLAGS = Words(), _Flags()
