"""Creating or resuming a planned job's work folder."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from bitkiln.job.destinations import Destinations
from bitkiln.job.resuming import resume
from bitkiln.job.runner import Variant
from bitkiln.records.events import Emit, Event
from bitkiln.records.plan import Plan
from bitkiln.records.request import Request
from bitkiln.source.open import Repos
from bitkiln.storage.digests import file_identity
from bitkiln.storage.mirror.mirror import Mirror
from bitkiln.storage.repo import Repo
from bitkiln.storage.work_folder import (
    claim,
    disk_budget,
    held_bytes,
    kept_bytes,
    make_room,
    place_of,
)
from bitkiln.text.corpus import Corpus
from bitkiln.workspace import Workspace, variant_folder

# The cache takes whole files, of which the plan counts only the tensors that it needs.
_SPARE = 1.2


def usable_disk(request: Request, destinations: Destinations | None) -> int:
    """Free disk, plus what an interrupted run of the same job already holds."""
    held = held_bytes(destinations.identity, request.output_path) if destinations else 0
    if request.access.hosted:
        # Kept work gives way to a running job.
        held = kept_bytes()
    return disk_budget(request.output_path, held=held)


def interrupted_method(request: Request, destinations: Destinations) -> str | None:
    """The method of the run that left work for this job's first type."""
    root, name = place_of(destinations.identity, request.output_path), request.recipe.name
    saved = Workspace.saved_plan(variant_folder(root, name, bool(request.others)))
    return saved.recipe.method if saved and saved.recipe.name == name else None


@contextmanager
def open_variants(
    request: Request,
    repos: Repos,
    destinations: Sequence[Destinations],
    plan: Plan,
    corpus: Corpus | None,
    emit: Emit,
    claimed: Callable[[Path], None],
) -> Iterator[list[Variant]]:
    identity = destinations[0].identity
    with claim(identity, settings_of(plan, repos, corpus), request.output_path) as work:
        claimed(work.path)
        if request.access.hosted:
            make_room(disk_needed(plan), work.path)
        if work.notice:
            emit(Event("plan", work.notice, notice=True))
        use_cache = not request.access.hosted and not plan.streamed and _cache_has_room(plan)
        model = Mirror(work.path / "source", repos.model, use_cache=use_cache)
        adapter = repos.adapter and Mirror(work.path / "adapter", repos.adapter, use_cache=False)
        variants, damaged = [], []
        for own in plan.variants:
            folder = variant_folder(work.path, own.recipe.name, bool(plan.others))
            workspace = Workspace(folder, own, Repos(model, adapter), request.access.hosted)
            targets = next(found for found in destinations if own.recipe.name in found.types)
            variants.append(Variant(workspace, targets))
            if work.resumed:
                damaged += resume(workspace, Workspace.saved_plan(folder), targets)
            else:
                workspace.save()
        if damaged:
            names = ", ".join(damaged[:3]) + ", and more" * (len(damaged) > 3)
            emit(Event("plan", f"Some saved work is damaged and is redone: {names}.", notice=True))
        yield variants


def settings_of(plan: Plan, repos: Repos, corpus: Corpus | None) -> dict[str, str]:
    """All that decides the weights' bytes. Text and adapter count by content, not by path."""
    recipes = sorted((own.recipe for own in plan.variants), key=lambda recipe: recipe.name)
    options: dict[str, dict[str, None]] = {}
    for recipe in recipes:
        fields = asdict(replace(recipe, revision=None, adapter=None, calibration=None))
        for name in (name for name, value in fields.items() if value is not None):
            options.setdefault(name, {})[str(fields[name])] = None
    adapter, text = repos.adapter, corpus and "+".join(corpus.digests())
    return {
        "source": f"{repos.model.name}/{repos.model.focus}".rstrip("/"),
        "source commit": _version(repos.model, plan, of_adapter=False),
        **{name: ",".join(values) for name, values in options.items()},
        "adapter": f"{adapter.name} at {_version(adapter, plan, True)}" if adapter else "none",
        "calibration": text or "none",
    }


def _version(repo: Repo, plan: Plan, of_adapter: bool) -> str:
    """Of a folder, only the files that the job takes count: its own output may lie among them."""
    if not (folder := repo.folder):
        return repo.commit
    files = (file for own in plan.variants for file in own.files if file.action != "leave")
    names = sorted({file.name for file in files if file.of_adapter == of_adapter})
    states = [(name, file_identity(folder / name)) for name in names]
    return hashlib.sha256(ascii(states).encode()).hexdigest()[:40]


def disk_needed(plan: Plan) -> int:
    """An upper bound, as each type counts the download that all share."""
    return sum(own.disk_bytes for own in plan.variants)


def _cache_has_room(plan: Plan) -> bool:
    from huggingface_hub import constants

    return disk_budget(Path(constants.HF_HUB_CACHE)) > _SPARE * plan.disk_bytes
