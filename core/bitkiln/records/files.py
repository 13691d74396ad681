"""What becomes of the files of a source and its adapter."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

from bitkiln.records.advice import Message, Option

FileAction = Literal["use", "copy", "leave"]

UNREAD = "no loader reads it"
_MOST_NAMED = 12


@dataclass(frozen=True, kw_only=True)
class SourceFile:
    name: str
    bytes: int
    action: FileAction
    reason: str = ""
    matters: bool = False
    """Whether it is left out though it holds weights that the model may need."""
    of_adapter: bool = False
    includable: bool = False
    """Whether it is left out but `include` could copy it."""

    @property
    def label(self) -> str:
        return f"adapter: {self.name}" if self.of_adapter else self.name

    def copied(self, reason: str) -> "SourceFile":
        return replace(self, action="copy", reason=reason, matters=False, includable=False)


def by_fate(files: Iterable[SourceFile]) -> dict[tuple[FileAction, str], list[SourceFile]]:
    """Files with the same action and reason: the used first, and then the copied."""
    groups: dict[tuple[FileAction, str], list[SourceFile]] = {}
    for file in sorted(files, key=lambda file: get_args(FileAction).index(file.action)):
        groups.setdefault((file.action, file.reason), []).append(file)
    return groups


def missing_weights(files: Iterable[SourceFile]) -> list[str]:
    """One warning for each reason for which tensor files were left out."""
    return [
        Message(
            f"The output lacks {_labels(same)} ({reason}). If the model needs such a file, ",
            *(["take it with ", Option("include")] if same[0].includable else ["copy it in"]),
            ".",
        )
        for (_, reason), same in by_fate(file for file in files if file.matters).items()
    ]


def left_out(files: Iterable[SourceFile]) -> list[str]:
    """A note on the other files that were not copied. It is for the result, never the card."""
    rest = [file for file in files if file.includable and not file.matters]
    rest = [file for file in rest if file.name != ".gitattributes"]
    rest.sort(key=lambda file: (file.reason != UNREAD, "/" in file.name))
    advice = (". To copy any of them, name it or a pattern in ", Option("include"), ".")
    return [Message(f"Left out, as no part of the model: {_labels(rest)}", *advice)] if rest else []


def _labels(files: list[SourceFile]) -> str:
    more = f" and {len(files) - _MOST_NAMED:,} more" * (len(files) > _MOST_NAMED)
    return ", ".join(file.label for file in files[:_MOST_NAMED]) + more


def readable(name: str) -> str:
    """A file's name as valid Unicode: bytes that are not UTF-8 become question marks."""
    return name.encode(errors="replace").decode()
