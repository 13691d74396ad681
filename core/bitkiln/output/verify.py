"""Checking what was written against what a loader will make of the written config."""

from dataclasses import dataclass

from bitkiln.formats.base import failed
from bitkiln.output.survival import check_survival
from bitkiln.records.plan import Part
from bitkiln.storage.publish.hub import Uploaded
from bitkiln.storage.text_files import write_json
from bitkiln.workspace import Workspace, upload_mark


@dataclass(frozen=True)
class Verified:
    tensors: int
    weight_bytes: int
    file_bytes: int
    notes: tuple[str, ...] = ()


def verify(workspace: Workspace) -> None:
    """Also writes the index, once its content is known to be right."""
    places = {part.file: workspace.receipt(part).tensors for part in workspace.plan.parts}
    written = {key: info for tensors in places.values() for key, info in tensors.items()}
    if len(written) != sum(map(len, places.values())):
        raise failed("a tensor was written twice")
    notes = workspace.format.check(workspace.plan, workspace.output, written)
    check_survival(workspace)
    taken = sum(_file_bytes(workspace, part) for part in workspace.plan.parts)
    if (allowed := workspace.plan.recipe.size) and taken > allowed:
        raise failed(f"the weight files take {taken:,} bytes, and the size is {allowed:,}")
    size = sum(info.nbytes for info in written.values())
    if name := workspace.plan.index_file:
        weight_map = {key: file for file, tensors in places.items() for key in tensors}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        write_json(workspace.output / name, index)
    files = [workspace.output / name] if name else []
    workspace.mark_done("verify", Verified(len(written), size, taken, tuple(notes)), files)


def _file_bytes(workspace: Workspace, part: Part) -> int:
    """A streamed part is deleted once it is uploaded."""
    uploaded = workspace.load_mark(upload_mark(part), Uploaded)
    return uploaded.size if uploaded else (workspace.output / part.file).stat().st_size
