"""The repos of a model and of its adapter."""

from dataclasses import dataclass, field
from typing import Any

from bitkiln.formats.reading.source import Source
from bitkiln.storage.repo import Repo


@dataclass(frozen=True)
class Repos:
    model: Repo
    adapter: Repo | None = None
    opened: dict[object, Source] = field(default_factory=dict, compare=False)
    """By how it was opened, so that a job's parts share one source."""
    derived: dict[object, Any] = field(default_factory=dict, compare=False)
    """What formats have made of the side files, such as a vocabulary."""
    previews: bool = field(default=False, compare=False)
    """Whether they are opened for a plan alone, which downloads no weights."""

    @property
    def all(self) -> list[Repo]:
        return [self.model, self.adapter] if self.adapter else [self.model]

    def read_through(self, model: Repo, adapter: Repo | None) -> "Repos":
        """The same files in their mirrors."""
        return Repos(model, adapter, derived=self.derived)


def same_place(one: Repo, other: Repo) -> bool:
    return (one.name, one.commit, one.focus) == (other.name, other.commit, other.focus)
