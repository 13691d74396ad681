"""Resuming from an interrupted run's files, when the disk or the destinations may have changed."""

import shutil
from dataclasses import replace

from bitkiln.evaluation.bookmark import drop_bookmark
from bitkiln.job.audit import audit, is_calibration
from bitkiln.job.destinations import PUBLISHING, Destinations
from bitkiln.part import Part, upload_mark
from bitkiln.records.plan import Plan, Shard
from bitkiln.storage.disk import link_or_move
from bitkiln.storage.publish.hub import Uploaded


def resume(part: Part, earlier: Plan | None, destinations: Destinations) -> list[str]:
    """Fit today's plan to the finished shards, and name the damaged work. Safe to kill anywhere."""
    damaged, forget = audit(part), part.marks.forget
    if earlier is None:
        forget(*(name for name in part.marks.names() if not is_calibration(name)))
        shutil.rmtree(part.output)
        part.output.mkdir()
        part.save()
        return damaged
    _remove_strays(part, earlier)
    if part.plan.measure_stride != earlier.measure_stride:
        forget("measure")
        drop_bookmark(part)
    # A repo that was deleted meanwhile took its uploads with it.
    uploaded = bool(destinations.hub and destinations.hub.existed)
    for shard in earlier.shards:
        only_there = uploaded and not destinations.folder and part.is_done(upload_mark(shard))
        if not (part.is_done(shard.file) and (only_there or _on_disk(part, shard))):
            forget("verify", upload_mark(shard), shard.file)
            (part.output / shard.file).unlink(missing_ok=True)
        elif not uploaded:
            forget(upload_mark(shard))
    finished = [shard for shard in earlier.shards if part.is_done(shard.file)]
    plan = part.plan
    if not plan.streamed and not all(_on_disk(part, shard) for shard in finished):
        plan = replace(
            plan, streamed=True, measure=False, device="cpu", gpu=None, notes=earlier.notes
        )
    if any(part.root.glob(f"{PUBLISHING}*")) and plan.measure == earlier.measure:
        # Notes quote today's disk and speed, and a commit that has landed is known by its content.
        plan = replace(plan, notes=earlier.notes)
    if finished:
        shards = _layout(part, earlier, finished, plan)
        plan = replace(plan, shards=shards, index_file=part.format.index_file(shards))
    if plan.shards != earlier.shards:
        forget("verify")
        if index := part.format.index_file(earlier.shards):
            (part.output / index).unlink(missing_ok=True)
        new = {shard.keys: shard for shard in plan.shards}
        for shard in finished:
            _copy(part, shard, new[shard.keys])
    part.plan = plan
    part.save()
    _remove_strays(part, plan)
    return damaged


def _layout(part: Part, earlier: Plan, finished: list[Shard], plan: Plan) -> tuple[Shard, ...]:
    """The earlier layout, with unfinished shards split if they no longer fit on the disk."""
    if not plan.streamed or (earlier.streamed and earlier.disk_bytes <= plan.disk_bytes):
        return earlier.shards
    today = {key: shard.file for shard in plan.shards for key in shard.keys}
    groups: dict[tuple[str, str], list[str]] = {}
    for shard in earlier.shards:
        whole = shard in finished
        for key in shard.keys:
            groups.setdefault((shard.file, "" if whole else today[key]), []).append(key)
    if len(groups) == len(earlier.shards):
        return earlier.shards
    weights = {weight.key: weight for weight in plan.weights}
    return part.format.shards([[weights[key] for key in keys] for keys in groups.values()])


def _copy(part: Part, old: Shard, new: Shard) -> None:
    """The old name stays valid until the plan that has the new one is saved."""
    if old.file == new.file:
        return
    if uploaded := part.load_mark(upload_mark(old), Uploaded):
        part.mark_done(upload_mark(new), replace(uploaded, name=new.file))
    receipt = part.receipt(old)
    if _on_disk(part, old):
        link_or_move(part.output / old.file, part.output / new.file)
        if not _on_disk(part, old):
            part.marks.forget(old.file)
    part.mark_done(new.file, receipt, [part.output / new.file] * _on_disk(part, new))


def _remove_strays(part: Part, plan: Plan) -> None:
    """Half-written files, and shards of another layout, which would otherwise be published."""
    for path in part.output.rglob("*.partial"):
        path.unlink()
    planned = {shard.file for shard in plan.shards}
    for name in part.marks.names():
        if name.endswith(".safetensors") and name.removeprefix("uploaded-") not in planned:
            part.marks.forget(name)
    for path in part.output.glob(f"{'**/' * bool(plan.pipeline)}*model*.safetensors"):
        if path.relative_to(part.output).as_posix() not in planned:
            path.unlink()


def _on_disk(part: Part, shard: Shard) -> bool:
    return (part.output / shard.file).exists()
