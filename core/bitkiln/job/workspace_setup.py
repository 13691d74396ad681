"""Creating or resuming a planned job's work folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from bitkiln.job.destinations import Destinations
from bitkiln.job.resuming import resume
from bitkiln.records.events import Emit, Event
from bitkiln.records.plan import Plan
from bitkiln.records.request import Request
from bitkiln.source.open import Repos
from bitkiln.storage.mirror.mirror import Mirror
from bitkiln.storage.work_folder import claim, disk_budget, held_bytes
from bitkiln.text.corpus import Corpus
from bitkiln.workspace import Workspace

# The cache takes whole files, of which the plan counts only the tensors that it needs.
_SPARE = 1.2


def usable_disk(request: Request, destinations: Destinations | None) -> int:
    """Free disk, plus what an interrupted run of the same job already holds."""
    held = held_bytes(destinations.identity, request.output_path) if destinations else 0
    return disk_budget(request.output_path, held=held)


@contextmanager
def open_workspace(
    request: Request,
    repos: Repos,
    destinations: Destinations,
    plan: Plan,
    corpus: Corpus | None,
    emit: Emit,
    claimed: Callable[[Path], None],
) -> Iterator[Workspace]:
    with claim(destinations.identity, _settings(plan, repos, corpus), request.output_path) as work:
        claimed(work.path)
        if work.notice:
            emit(Event("plan", work.notice, notice=True))
        use_cache = not request.access.hosted and not plan.streamed and _cache_has_room(plan)
        model = Mirror(work.path / "source", repos.model, use_cache=use_cache)
        adapter = repos.adapter and Mirror(work.path / "adapter", repos.adapter, use_cache=False)
        workspace = Workspace(work.path, plan, Repos(model, adapter), request.access.hosted)
        if not work.resumed:
            workspace.save()
        elif damaged := resume(workspace, Workspace.saved_plan(work.path), destinations):
            names = ", ".join(damaged[:3]) + ", and more" * (len(damaged) > 3)
            emit(Event("plan", f"Some saved work is damaged and is redone: {names}.", notice=True))
        yield workspace


def _settings(plan: Plan, repos: Repos, corpus: Corpus | None) -> dict[str, str]:
    """All that decides the weights' bytes. Text and adapter count by content, not by path."""
    recipe = asdict(replace(plan.recipe, revision=None, adapter=None, calibration=None))
    text = corpus and "+".join(corpus.digests())
    return {
        "source": f"{repos.model.name}/{repos.model.focus}".rstrip("/"),
        "source commit": repos.model.commit,
        # Unset options are left out, so that older folders resume. All of those name `revision`.
        **{name: str(value) for name, value in recipe.items() if value is not None},
        "revision": "None",
        "adapter": f"{repos.adapter.name} at {repos.adapter.commit}" if repos.adapter else "none",
        "calibration": text or "none",
    }


def _cache_has_room(plan: Plan) -> bool:
    from huggingface_hub import constants

    return disk_budget(Path(constants.HF_HUB_CACHE)) > _SPARE * plan.disk_bytes
