"""Which of a repo's GGUF files is meant, and its parts as one."""

import re
from concurrent.futures import ThreadPoolExecutor

from bitkiln.records.errors import BitkilnError
from bitkiln.records.file_names import gguf_parts
from bitkiln.records.limits import limits
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.gguf.read import Gguf, read_file

_OTHER_WEIGHTS = re.compile(r".*\.safetensors|.*(pytorch_model[^/]*)\.bin")
# Image projectors and importance matrices come as GGUF too, beside the model.
_COMPANION = re.compile(
    r"(.*/)?([^/]*mmproj[^/]*|([^/]*[._-])?imatrix[^/.-]*\.gguf)", re.IGNORECASE
)
_LISTED = 12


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
    found = sorted({gguf_parts(name)[0] for name in names if name.lower().endswith(".gguf")})
    found = [name for name in found if not _COMPANION.fullmatch(name)] or found
    if len(found) > 1:
        more = f" and {len(found) - _LISTED} more" if len(found) > _LISTED else ""
        raise BitkilnError(
            f"{repo.name} has several GGUF models: {', '.join(found[:_LISTED])}{more}. "
            "Give the path or the URL of one."
        )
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
