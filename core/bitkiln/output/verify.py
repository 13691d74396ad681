"""Checking what was written against what a loader will make of the written config."""

from dataclasses import dataclass

from bitkiln.output.expected import failed
from bitkiln.planning.libraries import library_of
from bitkiln.records.plan import Plan
from bitkiln.storage.text_files import parse_json, write_json
from bitkiln.workspace import Workspace

INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Verified:
    tensors: int
    weight_bytes: int
    notes: tuple[str, ...] = ()


def index_file(plan: Plan) -> str | None:
    """Only shards have one. It is named for them, and diffusers names them otherwise."""
    stem = plan.parts[0].file.partition("-")[0]
    return INDEX_FILE.replace("model", stem) if len(plan.parts) > 1 else None


def verify(space: Workspace) -> None:
    """Also writes the index, once its content is known to be right."""
    if space.has("verify"):
        return
    places = {part.file: space.receipt(part).tensors for part in space.plan.parts}
    written = {key: info for tensors in places.values() for key, info in tensors.items()}
    config = parse_json((space.output / "config.json").read_bytes(), "config.json")
    if len(written) != sum(map(len, places.values())):
        raise failed("a tensor was written twice")
    notes = library_of(space.plan.kind).check(space, config, written)
    size = sum(info.nbytes for info in written.values())
    if name := index_file(space.plan):
        weight_map = {key: file for file, tensors in places.items() for key in tensors}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        write_json(space.output / name, index)
    space.remember("verify", Verified(len(written), size, notes))
