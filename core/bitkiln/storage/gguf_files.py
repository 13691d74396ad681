"""The GGUF models of a repo, going by their files' names."""

import re
from collections.abc import Iterable

from bitkiln.records.errors import BitkilnError
from bitkiln.records.file_names import gguf_parts, unsplit_name
from bitkiln.storage.repo import Repo

# Image projectors and importance matrices come as GGUF too, beside the model.
_COMPANION = re.compile(
    r"(.*/)?([^/]*mmproj[^/]*|([^/]*[._-])?imatrix[^/.-]*\.gguf)", re.IGNORECASE
)
LISTED = 12
"""How many a message names."""


def file_of_type(repo: Repo, tag: str) -> str:
    """The file that llama.cpp and Ollama take for `owner/name:tag`."""
    found, wanted = gguf_models(repo.files), "q4_k_m" if tag.lower() == "latest" else tag.lower()
    named = re.compile(rf"(?i)(.*[-./])?{re.escape(wanted)}(\.gguf)?")
    fitting = [name for name in found if named.fullmatch(unsplit_name(name))]
    if not (fitting := fitting or found * (tag.lower() == "latest")):
        has = f"It has {', '.join(found[:LISTED])}." if found else "Leave the type out."
        raise BitkilnError(f"{repo.name} has no GGUF file of the type {tag}. {has}")
    return min(fitting, key=len)


def gguf_models(names: Iterable[str]) -> list[str]:
    found = sorted({gguf_parts(name)[0] for name in names if name.lower().endswith(".gguf")})
    return [name for name in found if not _COMPANION.fullmatch(name)] or found
