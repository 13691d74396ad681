"""Resuming from an interrupted run's files, when the disk or the destinations may have changed."""

import shutil
from dataclasses import replace

from bitkiln.job.audit import audit, is_calibration
from bitkiln.job.destinations import PUBLISHING, Destinations
from bitkiln.records.plan import Part, Plan
from bitkiln.storage.disk import link_or_move
from bitkiln.storage.publish.hub import Uploaded
from bitkiln.workspace import Workspace, upload_mark


def resume(workspace: Workspace, earlier: Plan | None, destinations: Destinations) -> list[str]:
    """Fit today's plan to the finished parts, and name the damaged work. Safe to kill anywhere."""
    damaged, forget = audit(workspace), workspace.marks.forget
    if earlier is None:
        forget(*(name for name in workspace.marks.names() if not is_calibration(name)))
        shutil.rmtree(workspace.output)
        workspace.output.mkdir()
        workspace.save()
        return damaged
    _remove_strays(workspace, earlier)
    # A repo that was deleted meanwhile took its uploads with it.
    uploaded = bool(destinations.hub and destinations.hub.existed)
    for part in earlier.parts:
        only_there = uploaded and not destinations.folder and workspace.is_done(upload_mark(part))
        if not (workspace.is_done(part.file) and (only_there or _on_disk(workspace, part))):
            forget("verify", upload_mark(part), part.file)
            (workspace.output / part.file).unlink(missing_ok=True)
        elif not uploaded:
            forget(upload_mark(part))
    finished = [part for part in earlier.parts if workspace.is_done(part.file)]
    plan = workspace.plan
    if not plan.streamed and not all(_on_disk(workspace, part) for part in finished):
        plan = replace(
            plan, streamed=True, measure=False, device="cpu", gpu=None, notes=earlier.notes
        )
    if any(workspace.root.glob(f"{PUBLISHING}*")) and plan.measure == earlier.measure:
        # Notes quote today's disk and speed, and a commit that has landed is known by its content.
        plan = replace(plan, notes=earlier.notes)
    if finished:
        parts = _layout(workspace, earlier, finished, plan)
        plan = replace(plan, parts=parts, index_file=workspace.format.index_file(parts))
    if plan.parts != earlier.parts:
        forget("verify")
        if index := workspace.format.index_file(earlier.parts):
            (workspace.output / index).unlink(missing_ok=True)
        new = {part.keys: part for part in plan.parts}
        for part in finished:
            _copy(workspace, part, new[part.keys])
    workspace.plan = plan
    workspace.save()
    _remove_strays(workspace, plan)
    return damaged


def _layout(
    workspace: Workspace, earlier: Plan, finished: list[Part], plan: Plan
) -> tuple[Part, ...]:
    """The earlier one, with unfinished parts cut up if they no longer fit on the disk."""
    if not plan.streamed or (earlier.streamed and earlier.disk_bytes <= plan.disk_bytes):
        return earlier.parts
    today = {key: part.file for part in plan.parts for key in part.keys}
    groups: dict[tuple[str, str], list[str]] = {}
    for part in earlier.parts:
        whole = part in finished
        for key in part.keys:
            groups.setdefault((part.file, "" if whole else today[key]), []).append(key)
    if len(groups) == len(earlier.parts):
        return earlier.parts
    return workspace.format.parts(list(groups.values()))


def _copy(workspace: Workspace, old: Part, new: Part) -> None:
    """The old name stays valid until the plan that has the new one is saved."""
    if old.file == new.file:
        return
    if uploaded := workspace.load_mark(upload_mark(old), Uploaded):
        workspace.mark_done(upload_mark(new), replace(uploaded, name=new.file))
    receipt = workspace.receipt(old)
    if _on_disk(workspace, old):
        link_or_move(workspace.output / old.file, workspace.output / new.file)
        if not _on_disk(workspace, old):
            workspace.marks.forget(old.file)
    workspace.mark_done(new.file, receipt, [workspace.output / new.file] * _on_disk(workspace, new))


def _remove_strays(workspace: Workspace, plan: Plan) -> None:
    """Half-written files, and parts of another layout, which would otherwise be published."""
    for path in workspace.output.glob("*.partial"):
        path.unlink()
    planned = {part.file for part in plan.parts}
    for name in workspace.marks.names():
        if name.endswith(".safetensors") and name.removeprefix("uploaded-") not in planned:
            workspace.marks.forget(name)
    for path in workspace.output.glob("*model*.safetensors"):
        if path.name not in planned:
            path.unlink()


def _on_disk(workspace: Workspace, part: Part) -> bool:
    return (workspace.output / part.file).exists()
