"""Which of a repo's GGUF files is meant, and its parts as one."""

import re
from concurrent.futures import ThreadPoolExecutor

from bitkiln.records.errors import BitkilnError, SeveralModels
from bitkiln.records.file_names import gguf_parts
from bitkiln.records.limits import limits
from bitkiln.storage.gguf_files import LISTED, gguf_models
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.gguf.read import Gguf, read_file

_OTHER_WEIGHTS = re.compile(r".*\.safetensors|.*(pytorch_model[^/]*)\.bin")


def find_gguf(repo: Repo, folder: str = "") -> str | None:
    """The file that the user pointed at, or the only one in a folder without other weights."""
    if repo.focus.lower().endswith(".gguf"):
        if repo.focus not in repo.files:
            raise BitkilnError(f"{repo.name} has no file {repo.focus}. Check its name.")
        return gguf_parts(repo.focus)[0]
    prefix = folder or f"{repo.focus.strip('/')}/".lstrip("/")
    names = [name for name in repo.files if name.startswith(prefix)]
    if any(_OTHER_WEIGHTS.fullmatch(name) for name in names):
        return None
    if len(found := gguf_models(names)) > 1:
        more = f" and {len(found) - LISTED} more" if len(found) > LISTED else ""
        error = SeveralModels(
            f"{repo.name} has several GGUF models: {', '.join(found[:LISTED])}{more}. "
            "Give the path or the URL of one."
        )
        error.choices = tuple(f"{repo.folder or repo.name}/{name}" for name in found)
        raise error
    return found[0] if found else None


def read_gguf(repo: Repo, file: str) -> Gguf:
    """The tensors of all parts, with the metadata that the first one holds."""
    names = gguf_parts(file)
    if missing := [name for name in names if name not in repo.files]:
        raise BitkilnError(f"{missing[0]} is missing. Download all {len(names)} parts.")
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda name: read_file(repo, name), names))
    metadata, count = parts[0].metadata, sum(len(part.tensors) for part in parts)
    limits().check("max_tensors", count, f"{file} and its parts list {count:,} tensors")
    tensors = {key: tensor for part in parts for key, tensor in part.tensors.items()}
    if not len(tensors) == count == metadata.get("split.tensors.count", count):
        raise BitkilnError(
            f"{file} is one part of a split model, and the others are missing or do not belong "
            "to it. Download all parts, and keep their names."
        )
    if not tensors:
        raise BitkilnError(f"{file} holds no tensors. Give a model with weights.")
    return Gguf(repo, metadata, tensors)
