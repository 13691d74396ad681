"""The first rows of a dataset, without downloading the rest of it."""

import re
import zlib

from bitkiln.inputs.text.parquet import HEAD_BYTES
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.repo import Repo
from bitkiln.storage.text_files import decode_text

_DATA = re.compile(r"(?i).+\.(parquet|(jsonl?|ndjson|txt|(?P<table>[ct]sv))(\.gz)?)")
_NOT_DATA = re.compile(r"(?i)dataset_info|state\.json|requirements|licen[cs]e|^\.")


def data_file(repo: Repo) -> str:
    """The first training file. A table is often only an index of the others, so it comes last."""
    found = [
        (bool(kind["table"]), "train" not in name.lower(), name)
        for name in repo.files
        if (kind := _DATA.fullmatch(name))
        and not _NOT_DATA.search(name)
        and name.startswith(repo.focus)
    ]
    if not found:
        raise BitkilnError(
            f"{repo.name} has no Parquet, JSON, CSV or text file. Choose another dataset, or "
            "give a file."
        )
    return min(found)[2]


def first_text(repo: Repo, name: str) -> tuple[str, bool]:
    """The start of a file, and whether there is more."""
    data = repo.read(name, 0, HEAD_BYTES)
    cut = len(data) < repo.files[name]
    if name.lower().endswith(".gz"):
        try:
            unzip = zlib.decompressobj(wbits=31)
            data, cut = unzip.decompress(data, HEAD_BYTES), not unzip.eof
        except zlib.error:
            raise BitkilnError(f"{name} is not a gzip file. Choose another dataset.") from None
    if cut:
        # A JSON list may be one line.
        data = data[: data.rfind(b"\n") + 1 or data.rfind(b"}") + 1]
    return decode_text(data, name), cut
