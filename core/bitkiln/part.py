"""A part's plan, inputs and finished work on disk. A worker needs no network to open it."""

import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from bitkiln.formats.base import Format
from bitkiln.formats.reading.source import Model, Source
from bitkiln.formats.registry import format_for
from bitkiln.model.stacks import unsplit
from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.numerics.survival import SurvivalTally
from bitkiln.records.errors import Interrupted
from bitkiln.records.plan import Plan, Shard, Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos
from bitkiln.storage.durable import read_record, write_record
from bitkiln.storage.marks import Marks
from bitkiln.storage.mirror.mirror import Mirror
from bitkiln.storage.tensors.decoded import Decoded

T = TypeVar("T")

SOURCE = "source"
_SEVERAL = "variants"
_DECODED = "decoded"


@dataclass(frozen=True)
class Receipt:
    """A finished shard, as read back from its file. It is kept after the file is uploaded."""

    tensors: dict[str, TensorInfo]
    sparsity: SparsityTally
    survival: SurvivalTally = field(default_factory=SurvivalTally)


class Deadline:
    def __init__(self, seconds: float = float("inf")) -> None:
        self._end = time.monotonic() + seconds

    def allows(self, seconds: float) -> bool:
        """Whether work that is expected to take this long fits, with room to spare."""
        return time.monotonic() + 1.5 * seconds < self._end


class Part:
    """One model in one format: its source, its plan, its files and what it has finished."""

    def __init__(self, folder: Path, plan: Plan, repos: Repos, hosted: bool) -> None:
        self.folder = folder
        self.plan = plan
        self.repos = repos
        self.hosted = hosted
        self.output = folder / "output"
        self.solved = folder / "solved"
        for inner in (self.output, self.solved):
            inner.mkdir(parents=True, exist_ok=True)
        self.marks = Marks(folder, self._check_source)

    @classmethod
    def reopen(cls, root: Path) -> list["Part"]:
        """Open the part of each of the job's types."""
        parts: list[Part] = []
        adapter = Mirror.reopen(root / "adapter") if (root / "adapter").exists() else None
        repos = Repos(Mirror.reopen(root / "source"), adapter)
        for folder in sorted(root.glob(f"{_SEVERAL}/*")) or [root]:
            if not (stored := read_record(folder / "job.json")):
                raise Interrupted("The job's saved plan is damaged. Run it again: work is kept.")
            plan = _record(Plan, stored["plan"])
            parts.append(cls(folder, plan, repos, stored["hosted"]))
            parts[-1].marks.reload()
        return parts

    @property
    def root(self) -> Path:
        """The job's folder."""
        return (
            self.folder.parents[1]
            if self.folder.match(f"{_SEVERAL}/{self.plan.name}")
            else self.folder
        )

    @staticmethod
    def saved_plan(folder: Path) -> Plan | None:
        """None if the plan is missing or damaged."""
        with suppress(ValueError):
            if stored := read_record(folder / "job.json"):
                return _record(Plan, stored["plan"])
        return None

    def save(self) -> None:
        write_record(self.folder / "job.json", {"plan": asdict(self.plan), "hosted": self.hosted})

    @cached_property
    def source(self) -> Source:
        return open_source(self.repos, self.plan.recipe, pickles=not self.hosted)

    @property
    def model(self) -> Model:
        """The source as a transformers model. Diffusion models have no stage that uses it."""
        assert isinstance(self.source, Model)
        return self.source

    def decoded_folder(self, name: str) -> Path:
        """Where decoded weights go. `name` is `SOURCE` or a type's name."""
        return self.root / _DECODED / name

    def to_run(self, source: Model, name: str = SOURCE) -> Model:
        """The source for a forward pass, using any weights that were decoded in advance."""
        return replace(source, tensors=Decoded(unsplit(source.tensors), self.decoded_folder(name)))

    def drop_decoded(self) -> None:
        shutil.rmtree(self.root / _DECODED, ignore_errors=True)

    @cached_property
    def format(self) -> Format[Any]:
        return format_for(self.plan.recipe, self.source)

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return {weight.key: weight for weight in self.plan.weights}

    def mark_done(
        self, name: str, record: Any = None, files: Iterable[Path] = (), *, synced: bool = False
    ) -> None:
        """Mark the step `name` as finished, with its result (a dataclass) and its files."""
        self.marks.add(name, asdict(record) if record else {}, files, synced)

    def save_state(self, name: str, file: str, state: Any, record: Any = None) -> None:
        """Save a checkpoint to resume from, replacing the step's previous one."""
        partial = self.folder / f"{file}.partial"
        # Through a Python file, so that a full disk is an OSError.
        with partial.open("wb") as stream:
            try:
                torch.save(state, stream)
            except RuntimeError as error:
                raise error.__context__ or error from None
        self.marks.swap_in(name, partial, self.folder / file, asdict(record) if record else {})

    def is_done(self, name: str) -> bool:
        return self.marks.has(name)

    def load_mark(self, name: str, kind: type[T]) -> T | None:
        fields = self.marks.get(name)
        return None if fields is None else _record(kind, fields)

    def receipt(self, shard: Shard) -> Receipt:
        if (receipt := self.load_mark(shard.file, Receipt)) is None:
            raise ValueError(f"{shard.file} has not been written")
        return receipt

    def sparsity(self) -> SparsityTally:
        whole = SparsityTally()
        for shard in self.plan.shards:
            whole.merge(self.receipt(shard).sparsity)
        return whole

    def _check_source(self) -> None:
        for repo in self.repos.all:
            if isinstance(repo, Mirror):
                repo.check_unchanged()


def _record(kind: type[T], fields: object) -> T:
    return cast(T, _validator(cast(type, kind)).validate_python(fields))


@cache
def _validator(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def part_folder(root: Path, quant_type: str, several: bool) -> Path:
    return root / _SEVERAL / quant_type if several else root


def upload_mark(shard: Shard) -> str:
    return f"uploaded-{shard.file}"
