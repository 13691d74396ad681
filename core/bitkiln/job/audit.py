"""Checking an interrupted run's finished work, so that what is damaged is done again."""

from pathlib import Path

from bitkiln.calibration.run import STREAMS
from bitkiln.calibration.sensitivity import GRADIENTS, INPUT, SENSITIVITY
from bitkiln.part import Part


def audit(part: Part) -> list[str]:
    """Forget the damaged marks and those that depend on them. Returns the damaged ones."""
    marks = part.marks
    damaged = [name for name in marks.names() if not marks.is_sound(name)]
    blocks = {_block_mark(path): path for path in part.solved.glob("*.safetensors")}
    unmarked = [name for name in blocks if not marks.has(name)]
    if any(name.startswith("block-") for name in damaged + unmarked):
        marks.forget("calibrate")
    marks.forget(*damaged)
    if part.plan.recipe.size and not marks.has(SENSITIVITY):
        # New sensitivities may give a different mix.
        marks.forget(*(name for name in marks.names() if not _precedes_mix(name)))
    if "calibrate" in part.plan.stages() and not marks.has("calibrate"):
        # Calibrating again may give different weights, which must not be mixed with the old.
        marks.forget(*(name for name in marks.names() if not is_calibration(name)))
    for name, path in blocks.items():
        if not marks.has(name):
            path.unlink()
    if not marks.has("streams"):
        (part.folder / STREAMS).unlink(missing_ok=True)
    return damaged


def is_calibration(mark: str) -> bool:
    return _precedes_mix(mark) or mark in ("streams", "calibrate") or mark.startswith("block-")


def _precedes_mix(mark: str) -> bool:
    return mark in ("text", SENSITIVITY, GRADIENTS) or mark.startswith(INPUT)


def _block_mark(path: Path) -> str:
    return f"block-{path.stem}"
