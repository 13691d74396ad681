"""What becomes of the files of a source and its adapter."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

FileAction = Literal["use", "copy", "leave"]


@dataclass(frozen=True)
class SourceFile:
    name: str
    bytes: int
    action: FileAction
    reason: str = ""
    matters: bool = False
    """It is left out, though it holds weights that the model may need."""
    of_adapter: bool = False

    @property
    def label(self) -> str:
        return f"adapter: {self.name}" if self.of_adapter else self.name


def by_fate(files: Iterable[SourceFile]) -> dict[tuple[FileAction, str], list[SourceFile]]:
    """Files with the same action and reason: the used first, and then the copied."""
    groups: dict[tuple[FileAction, str], list[SourceFile]] = {}
    for file in sorted(files, key=lambda file: get_args(FileAction).index(file.action)):
        groups.setdefault((file.action, file.reason), []).append(file)
    return groups


def missing_weights(files: Iterable[SourceFile]) -> list[str]:
    """A warning for each reason for which weights were left out."""
    return [
        f"The output lacks {same[0].label}{f' and {len(same) - 1} more' * (len(same) > 1)} "
        f"({reason}). If the model needs such a file, copy it in."
        for (_, reason), same in by_fate(file for file in files if file.matters).items()
    ]
