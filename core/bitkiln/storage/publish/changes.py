"""Which files of a repo or folder an output replaces, deletes and keeps, or why it is refused.

Only bitkiln's own, unchanged files are ever replaced or deleted. The one exception is another
model in a Hub repo under `overwrite`, which the repo's history keeps.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from posixpath import basename, dirname, join

from bitkiln.records.advice import Message, Use
from bitkiln.records.destination import Destination
from bitkiln.records.errors import BitkilnError
from bitkiln.records.file_names import CARD_FILE, PLOTS, is_run_file
from bitkiln.records.results.report import Report
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.file_kinds import holds_weights, is_legal
from bitkiln.storage.publish.contents import Contents

_WEIGHTS = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|consolidated)"
    r"(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
# transformers applies an adapter that lies beside a model.
_ADAPTER = re.compile(r"adapter_model\.(safetensors|bin)|adapter_config\.json")
_FOR_READERS = (".md", ".png", ".jpg", ".jpeg", ".svg")


@dataclass(frozen=True, kw_only=True)
class Incoming:
    """What a job brings to a place."""

    names: Collection[str]
    types: Collection[str] = ()
    """Those that have one file each, beside which other types of the same source can lie."""
    is_same_source: Callable[[Report], bool] = lambda report: False
    overwrite: bool = False
    resumed: bool = False
    """Whether an interrupted run of this very job published there."""


class Changes:
    """The constructor refuses an output that would cost someone a file."""

    def __init__(self, contents: Contents, incoming: Incoming) -> None:
        self.contents, self._incoming = contents, incoming
        stored, types = contents.stored, incoming.types
        same = [r for r in stored.reports if types and r.file and incoming.is_same_source(r)]
        self._others = [report for report in same if report.recipe.type not in types]
        redone = [r for r in same if r.recipe.type in types and contents.has(r.file or "")]
        if not (contents.empty or incoming.overwrite or incoming.resumed):
            self._check_only_adds(same, redone)
        self.places = {name: place for name in incoming.names if (place := self._place_of(name))}
        """By its name in the output, each file's name here. Some for readers are left out."""
        written = set(self.places.values())
        rest = [name for name in stored.files if name not in written and contents.has(name)]
        stale = {*PLOTS, *(n for report in redone for n in report.own_files)} if same else rest
        ours = {name for name in rest if name in stale and contents.is_ours(name)}
        rivals = self._rivals(written, ours)
        self.deleted = sorted((ours | rivals) - written - {CARD_FILE})
        self.replaced = sorted(filter(contents.has, written))
        self.kept = [name for name in rest if same and name not in stale]
        """Earlier files that stay a part of the output."""
        for name in self.replaced:
            if name != self.places.get(CARD_FILE) and not contents.is_ours(name):
                self._check_replaceable(name, another_model=bool(rivals))

    @property
    def destination(self) -> Destination:
        return Destination(
            place=self.contents.place,
            on_hub=self.contents.on_hub,
            replaced=tuple(self.replaced),
            deleted=tuple(self.deleted),
        )

    def siblings(self) -> list[Report]:
        """The source's other types that stay, and that the card goes on listing."""
        return [report for report in self._others if self.contents.still_has(report)]

    def _check_only_adds(self, same: list[Report], redone: list[Report]) -> None:
        contents, stored = self.contents, self.contents.stored.reports
        if there := [
            report.recipe.type for report in redone if contents.is_ours(report.file or "")
        ]:
            raise BitkilnError(
                f"{contents.place} already has {', '.join(there)}. Leave that out, or ",
                Use("overwrite", True),
                " to replace it. Its other types stay.",
            )
        if same:
            return
        if self._incoming.types and stored and stored[0].file:
            commit = stored[0].source.commit
            pin = Message(
                " To add a type to it, give the same source, and ", Use("revision", commit), "."
            )
            raise BitkilnError(
                f"{contents.place} already exists, and was made from another source or adapter, or "
                "another version of it.",
                pin if commit else "",
                " ",
                self._elsewhere,
                ", or ",
                Use("overwrite", True),
                " to replace all of its weights.",
                about="overwrite",
            )
        raise BitkilnError(
            f"{contents.place} already exists and is not empty. ",
            self._elsewhere,
            ", or ",
            Use("overwrite", True),
            ".",
            about="overwrite",
        )

    def _place_of(self, name: str) -> str | None:
        """A card, a licence or a Modelfile gives way to the owner's file, and takes a prefix."""
        contents = self.contents
        if not (is_legal(name) or is_run_file(name) or name.lower().endswith(_FOR_READERS)):
            return name
        aside = join(dirname(name), f"bitkiln-{basename(name).removeprefix('bitkiln-')}")
        if name != CARD_FILE:
            return next(
                (n for n in (name, aside) if not contents.has(n) or contents.is_ours(n)), None
            )
        # A card is merged with the one that is there, unless that is some project's README.
        for place in (aside,) if aside in contents.stored.files else (name, aside):
            mergeable = contents.on_hub or place in contents.stored.files
            if not contents.has(place) or (mergeable and contents.read(place) is not None):
                return place
        raise self._in_the_way(aside)

    def _rivals(self, written: set[str], leaving: set[str]) -> set[str]:
        """Other people's weights that a loader would take for the new model's."""
        contents, found = self.contents, set()
        for folder in sorted({dirname(n) for n in written if _WEIGHTS.fullmatch(basename(n))}):
            for name in contents.names_in(folder):
                weights = _WEIGHTS.fullmatch(basename(name))
                if not (weights or _ADAPTER.fullmatch(basename(name))):
                    continue
                if name in leaving or (name in written and contents.is_ours(name)):
                    continue
                if not (weights and contents.on_hub and self._incoming.overwrite):
                    raise self._in_the_way(name, "a loader would take it for the new model's")
                found.add(name)
        return found

    def _check_replaceable(self, name: str, *, another_model: bool) -> None:
        its_settings = another_model and name not in self.contents.stored.files
        expendable = holds_weights(name) or _WEIGHTS.fullmatch(basename(name)) or its_settings
        if name == REPORT_FILE or not (
            expendable and self.contents.on_hub and self._incoming.overwrite
        ):
            raise self._in_the_way(name)

    def _in_the_way(
        self, name: str, why: str = "the output has a file of that name"
    ) -> BitkilnError:
        contents = self.contents
        ours_once = name in (contents.stored.digests or contents.stored.files)
        whose = "has changed since bitkiln wrote it" if ours_once else "bitkiln did not write"
        return BitkilnError(
            f"{contents.place} holds {name}, which {whose}. Such a file is never replaced or "
            f"deleted, and {why}. Move it away, or ",
            self._elsewhere,
            ".",
        )

    @property
    def _elsewhere(self) -> Use:
        return Use("push" if self.contents.on_hub else "out")
