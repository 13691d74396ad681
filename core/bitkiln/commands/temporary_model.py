"""A model that is fetched for one command and deleted afterwards."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitkiln.formats.dense import Dense
from bitkiln.formats.reading.source import Model
from bitkiln.inputs.text.windows import load_tokenizer
from bitkiln.job.transfers import fetch_whole
from bitkiln.planning.assign.weights import decide
from bitkiln.planning.cost import estimate
from bitkiln.planning.cost.resources import memory_budget
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import Span
from bitkiln.source.locate import open_repos
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos
from bitkiln.source.side_files import write_side_files
from bitkiln.storage.mirror.mirror import Mirror, bytes_to_fetch
from bitkiln.storage.text_files import has_tokenizer
from bitkiln.storage.work_folder import claim, discard, disk_budget, kept_bytes, make_room
from bitkiln.wording.units import human_bytes


@dataclass(frozen=True)
class TemporaryModel:
    repos: Repos
    source: Model
    folder: Path
    hosted: bool

    @property
    def name(self) -> str:
        return self.repos.all[-1].name

    @property
    def spans(self) -> list[Span]:
        tensors = self.source.tensors
        return [span for key in tensors.infos for span in tensors.spans(key)]

    def fetch(self, emit: Emit) -> None:
        fetch_whole(self.repos.model, self.spans, emit)
        if adapter := self.source.adapter:
            fetch_whole(adapter.repo, adapter.spans(), emit)

    def side_files(self) -> tuple[str, ...]:
        """Write the side files into `folder`, and return their names."""
        return write_side_files(self.repos, self.source, self.folder)

    def tokenizer(self) -> Any:
        if not has_tokenizer(self.side_files()):
            raise BitkilnError(f"{self.name} has no tokenizer. Add its tokenizer files to it.")
        return load_tokenizer(self.folder, self.source.skeleton)

    def size(self) -> estimate.Size:
        dense = Dense(Recipe(type="none"), self.source)
        return estimate.Size.of(decide(dense), dense)


@contextmanager
def temporary_model(
    name: str, access: Access, recipe: Recipe | None = None
) -> Iterator[TemporaryModel]:
    """Opens configs and headers. No weight is downloaded before `fetch`."""
    recipe = recipe or Recipe()
    remote = open_repos(name, access, recipe.revision, recipe.adapter)
    folder = None
    try:
        with claim(uuid.uuid4().hex, {}) as work:
            folder = work.path
            mirrors = [
                Mirror(folder / str(number), repo, use_cache=not access.hosted)
                for number, repo in enumerate(remote.all)
            ]
            repos = Repos(mirrors[0], mirrors[1] if remote.adapter else None)
            source = open_source(repos, recipe, pickles=not access.hosted)
            if not isinstance(source, Model):
                raise BitkilnError(
                    f"{remote.model.name} is a diffusion model, and bitkiln runs only transformers "
                    "models. Load it with diffusers; the card of an output shows how."
                )
            if misfit := source.first_misfit():
                raise BitkilnError(
                    f"The weights of {remote.model.name} do not fit its config.json: {misfit}. "
                    "Download both again."
                )
            yield TemporaryModel(repos, source, folder / "files", access.hosted)
    finally:
        # Nothing here can be resumed.
        if folder:
            discard(folder)


def open_models(
    stack: ExitStack,
    named: Iterable[tuple[str, str]],
    access: Access,
    recipe: Recipe | None = None,
) -> list[TemporaryModel]:
    """`named` pairs each model with the option that gave it, for a refusal to name."""
    models = []
    for name, option in named:
        try:
            models.append(stack.enter_context(temporary_model(name, access, recipe)))
        except BitkilnError as error:
            if error.about in (None, "source"):
                error.about = option
            raise
    return models


def check_room(models: Sequence[TemporaryModel], *, whole: bool, item_bytes: int = 4) -> None:
    """Check disk and memory, for one whole model at a time or for a block-by-block walk."""
    sizes = [model.size() for model in models]
    if whole:
        memory = max(estimate.rounding_memory(size) + item_bytes * size.total for size in sizes)
    else:
        memory = estimate.measuring_memory(sizes[0]) + sum(4 * size.outside for size in sizes[2:])
    disk = sum(bytes_to_fetch(model.repos.model, model.spans) for model in models)
    hosted = models[0].hosted
    room = disk_budget(held=kept_bytes() if hosted else 0)
    for what, needed, there in (("memory", memory, memory_budget()), ("disk", disk, room)):
        if needed > there:
            raise BitkilnError(
                f"This needs about {human_bytes(needed)} of {what}, and there is "
                f"{human_bytes(there)}. Use fewer or smaller models, or a larger machine."
            )
    if hosted:
        make_room(disk)
