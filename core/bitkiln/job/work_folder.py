"""Creating or resuming a planned job's work folder."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from bitkiln.job.job import Job
from bitkiln.job.resuming import resume
from bitkiln.part import Part, part_folder
from bitkiln.records.events import Emit, Event
from bitkiln.records.plan import Plan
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

# The cache takes whole files, of which the plan counts only the tensors that it needs.
_SPARE = 1.2


def usable_disk(job: Job) -> int:
    """Free disk, plus what an interrupted run of the same job already holds."""
    near = job.request.output_path
    held = held_bytes(job.identity, near) if job.identity else 0
    # On a server, the work that other jobs have kept gives way to a running one.
    return disk_budget(near, held=kept_bytes() if job.request.access.hosted else held)


def interrupted_plans(job: Job) -> list[Plan]:
    """Those of an earlier run that left work for this job's source and types."""
    if not job.identity:
        return []
    root = place_of(job.identity, job.request.output_path)
    pairs = ((Part.saved_plan(_folder(job, root, own)), own) for own in job.plans)
    return [old for old, own in pairs if old and (old.name, old.source) == (own.name, own.source)]


@contextmanager
def open_parts(job: Job, emit: Emit, claimed: Callable[[Path], None]) -> Iterator[list[Part]]:
    assert job.identity
    hosted, first = job.request.access.hosted, job.plans[0]
    with claim(job.identity, settings_of(job), job.request.output_path) as work:
        claimed(work.path)
        if hosted:
            # An upper bound, as each part counts the download that all share.
            make_room(sum(plan.disk_bytes for plan in job.plans), work.path)
        if work.notice:
            emit(Event(stage="plan", message=work.notice, notice=True))
        use_cache = not hosted and not first.streamed and _cache_has_room(first)
        model, adapter = job.repos.model, job.repos.adapter
        repos = job.repos.read_through(
            Mirror(work.path / "source", model, use_cache=use_cache),
            adapter and Mirror(work.path / "adapter", adapter, use_cache=False),
        )
        parts, damaged = [], []
        for plan in job.plans:
            parts.append(Part(folder := _folder(job, work.path, plan), plan, repos, hosted))
            if work.resumed and (destinations := job.output_of(plan).destinations):
                damaged += resume(parts[-1], Part.saved_plan(folder), destinations)
            else:
                parts[-1].save()
        if damaged:
            names = ", ".join(damaged[:3]) + ", and more" * (len(damaged) > 3)
            emit(
                Event(
                    stage="plan",
                    message=f"Some saved work is damaged and is redone: {names}.",
                    notice=True,
                )
            )
        yield parts


def _folder(job: Job, root: Path, plan: Plan | None = None) -> Path:
    return part_folder(root, (plan or job.plans[0]).name, len(job.plans) > 1)


def settings_of(job: Job) -> dict[str, str]:
    """All that decides the weights' bytes. The input files count by content, not by path."""
    recipes = sorted((own.recipe for own in job.plans), key=lambda recipe: recipe.name)
    options: dict[str, dict[str, None]] = {}
    for recipe in recipes:
        fields = asdict(recipe) | dict.fromkeys(("revision", "adapter", "calibration", "imatrix"))
        for name in (name for name, value in fields.items() if value is not None):
            options.setdefault(name, {})[str(fields[name])] = None
    repos, adapter, text = job.repos, job.repos.adapter, job.corpus and job.corpus.digest
    return {
        "source": f"{repos.model.name}/{repos.model.focus}".rstrip("/"),
        "source commit": _version(repos.model, job, of_adapter=False),
        **{name: ",".join(values) for name, values in options.items()},
        "adapter": f"{adapter.name} at {_version(adapter, job, True)}" if adapter else "none",
        "calibration": text or "none",
        **({"imatrix": job.imatrix.digest} if job.imatrix else {}),
    }


def _version(repo: Repo, job: Job, of_adapter: bool) -> str:
    """The source's version. Only files that the job reads count, as its output may be there."""
    if not (folder := repo.folder):
        return repo.commit
    files = (file for own in job.plans for file in own.files if file.action != "leave")
    names = sorted({file.name for file in files if file.of_adapter == of_adapter})
    states = [(name, file_identity(folder / name)) for name in names]
    return hashlib.sha256(ascii(states).encode()).hexdigest()[:40]


def _cache_has_room(plan: Plan) -> bool:
    from huggingface_hub import constants

    return disk_budget(Path(constants.HF_HUB_CACHE)) > _SPARE * plan.disk_bytes
