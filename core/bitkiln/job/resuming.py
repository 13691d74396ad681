"""Going on from an interrupted run's files, when the disk or the destinations may have changed."""

import os
from dataclasses import replace
from pathlib import Path

from bitkiln.job.destinations import PUBLISHING, Targets
from bitkiln.output.verify import INDEX_FILE
from bitkiln.planning.shards import named, upload_mark
from bitkiln.records.plan import Part, Plan
from bitkiln.storage.publish.hub import Uploaded
from bitkiln.workspace import Workspace


def resume(space: Workspace, earlier: Plan, targets: Targets) -> None:
    """Fit today's plan in `space` to the finished parts. Safe to kill at any point."""
    _remove_strays(space, earlier)
    # A repo that was deleted meanwhile took its uploads with it.
    uploaded = bool(targets.hub and targets.hub.existed)
    for part in earlier.parts:
        only_there = uploaded and not targets.folder and space.has(upload_mark(part))
        if not (only_there or _on_disk(space, part)):
            _forget(space, "verify", upload_mark(part), part.file)
        elif not uploaded:
            _forget(space, upload_mark(part))
    finished = [part for part in earlier.parts if space.has(part.file)]
    plan = space.plan
    if not plan.streamed and not all(_on_disk(space, part) for part in finished):
        plan = replace(plan, streamed=True, measure=False, device="cpu", notes=earlier.notes)
    if (space.folder / PUBLISHING).exists() and plan.measure == earlier.measure:
        # Notes quote today's disk and speed, and a commit that has landed is known by its content.
        plan = replace(plan, notes=earlier.notes)
    if finished:
        plan = replace(plan, parts=_layout(earlier, finished, plan))
    if plan.parts != earlier.parts:
        _forget(space, "verify")
        (space.output / INDEX_FILE).unlink(missing_ok=True)
        new = {part.keys: part for part in plan.parts}
        for part in finished:
            _copy(space, part, new[part.keys])
    space.plan = plan
    space.save()
    _remove_strays(space, plan)


def _layout(earlier: Plan, finished: list[Part], plan: Plan) -> tuple[Part, ...]:
    """The earlier one, with unfinished parts cut up if they no longer fit on the disk."""
    if not plan.streamed or (earlier.streamed and earlier.disk_bytes <= plan.disk_bytes):
        return earlier.parts
    today = {key: part.file for part in plan.parts for key in part.keys}
    groups: dict[tuple[str, str], list[str]] = {}
    for part in earlier.parts:
        whole = part in finished
        for key in part.keys:
            groups.setdefault((part.file, "" if whole else today[key]), []).append(key)
    return earlier.parts if len(groups) == len(earlier.parts) else named(list(groups.values()))


def _copy(space: Workspace, old: Part, new: Part) -> None:
    """The old name stays true until the plan that has the new one is saved."""
    if uploaded := space.recall(upload_mark(old), Uploaded):
        space.remember(upload_mark(new), replace(uploaded, name=new.file))
    if _on_disk(space, old):
        try:
            os.link(space.output / old.file, space.output / new.file)
        except OSError:
            (space.output / old.file).replace(space.output / new.file)
    space.remember(new.file, space.receipt(old))


def _remove_strays(space: Workspace, plan: Plan) -> None:
    """Half-written files, and parts of another layout, which would otherwise be published."""
    for path in space.output.glob("*.partial"):
        path.unlink()
    planned = {part.file for part in plan.parts}
    for path in [*space.output.glob("model*.safetensors"), *_marks(space).glob("*.safetensors.*")]:
        if path.name.removeprefix("uploaded-").removesuffix(".json") not in planned:
            path.unlink()


def _on_disk(space: Workspace, part: Part) -> bool:
    return (space.output / part.file).exists()


def _forget(space: Workspace, *names: str) -> None:
    for name in names:
        (_marks(space) / f"{name}.json").unlink(missing_ok=True)


def _marks(space: Workspace) -> Path:
    return space.folder / "done"
