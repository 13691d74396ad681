"""Checking an interrupted run's finished work, so that what is damaged is done again."""

import zipfile
from pathlib import Path

from bitkiln.calibration.run import STREAMS
from bitkiln.calibration.sensitivity import GRADIENTS, INPUT, SENSITIVITY
from bitkiln.evaluation.tokens import TOKENS
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.safetensors import read_header
from bitkiln.workspace import Workspace


def audit(workspace: Workspace) -> list[str]:
    """Forget the damaged marks and what rests on them. Returns the names of the damaged."""
    marks = workspace.marks
    _adopt(workspace)
    damaged = [name for name in marks.names() if not marks.is_sound(name)]
    blocks = {_block_mark(path): path for path in workspace.solved.glob("*.safetensors")}
    unmarked = [name for name in blocks if not marks.has(name)]
    if any(name.startswith("block-") for name in damaged + unmarked):
        marks.forget("calibrate")
    marks.forget(*damaged)
    if workspace.plan.recipe.size and not marks.has(SENSITIVITY):
        # The mix may come out otherwise.
        marks.forget(*(name for name in marks.names() if not _precedes_mix(name)))
    if "calibrate" in workspace.plan.stages() and not marks.has("calibrate"):
        # Another device would solve the blocks otherwise, and two solutions must not mix.
        marks.forget(*(name for name in marks.names() if not is_calibration(name)))
    for name, path in blocks.items():
        if not marks.has(name):
            path.unlink()
    if not marks.has("streams"):
        (workspace.folder / STREAMS).unlink(missing_ok=True)
    return damaged


def is_calibration(mark: str) -> bool:
    return _precedes_mix(mark) or mark in ("streams", "calibrate") or mark.startswith("block-")


def _precedes_mix(mark: str) -> bool:
    return mark in ("text", SENSITIVITY, GRADIENTS) or mark.startswith(INPUT)


def _block_mark(path: Path) -> str:
    return f"block-{path.stem}"


def _adopt(workspace: Workspace) -> None:
    """Take over the marks of a release that kept no digests.

    Its calibration is kept where the files open. Its weight files cannot be checked, and are quick
    to write again, so only those count that were uploaded and deleted.
    """
    marks, streams = workspace.marks, workspace.folder / STREAMS
    old = {name: found for name in marks.names() if (found := marks.without_digests(name))}
    if old and streams.exists():
        old["streams"] = {}
    for name, fields in old.items():
        files = {"text": [workspace.folder / TOKENS], "streams": [streams]}.get(name, [])
        if name.startswith("block-"):
            files = [workspace.solved / f"{name.removeprefix('block-')}.safetensors"]
        if (workspace.output / name).exists() or name in ("verify", "measure"):
            marks.forget(name)
        elif all(map(_opens, files)):
            marks.add(name, fields, files)


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            read_header(FolderRepo(path.parent), path.name)
            return True
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (BitkilnError, KeyError, OSError, zipfile.BadZipFile):
        return False
