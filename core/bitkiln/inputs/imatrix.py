"""llama.cpp's importance matrix: the mean square of each layer's inputs, as GGUF or .dat."""

import hashlib
import io
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitkiln.formats.base import Format
from bitkiln.part import Part
from bitkiln.records.access import Access
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError, concerning
from bitkiln.records.limits import MB, limits
from bitkiln.records.plan import Weight
from bitkiln.records.results.report import Calibration
from bitkiln.storage.hub.address import is_url, parse_address
from bitkiln.storage.locate import open_repo
from bitkiln.storage.repo import Repo, read_exactly
from bitkiln.storage.tensors.gguf.read import read_file
from bitkiln.storage.tensors.safetensors import write_tensors

IMPORTANCE = "importance.safetensors"
# Of the median input's. An input that the matrix's text never used may still matter on other text.
_FLOOR = 0.01
_SUMS = ".in_sum2"


@dataclass(frozen=True)
class Imatrix:
    label: str
    """What a card calls it."""
    entries: dict[str, Tensor]
    """Flat, by llama.cpp's tensor names. A stack's has its experts one after another."""
    tokens: int = 0

    @cached_property
    def digest(self) -> str:
        whole = hashlib.sha256()
        for name, values in sorted(self.entries.items()):
            whole.update(name.encode(errors="replace") + values.numpy().tobytes())
        return whole.hexdigest()[:12]

    @concerning("imatrix")
    def check(self, format: Format[Any], weights: Sequence[Weight]) -> list[str]:
        """Refuses another model's. The notes say which layers it lacks."""
        layers = [weight for weight in weights if weight.codec and weight.linear]
        lacking = [weight for weight in layers if self._importance(format, weight) is None]
        blocks = _blocks(format.file_entry(weight)[0] for weight in weights if weight.linear)
        theirs = _blocks(self.entries)
        if blocks != theirs or 2 * len(lacking) > len(layers):
            counts = f"{len(theirs)} blocks for the model's {len(blocks)}"
            raise _other_model(f"it has {counts}, and lacks {len(lacking)} layers")
        note = f"The importance matrix lacks {len(lacking)} layers. They are rounded plainly."
        return [note] * bool(lacking)

    def save(self, part: Part) -> None:
        if not part.is_done("text"):
            found = ((w.key, self._importance(part.format, w)) for w in part.plan.quantized)
            path = part.folder / IMPORTANCE
            write_tensors(path, {key: rows for key, rows in found if rows is not None})
            record = Calibration(text=self.label, tokens=self.tokens, inputs=self.label)
            part.mark_done("text", record, [path])

    def _importance(self, format: Format[Any], weight: Weight) -> Tensor | None:
        """[matrices, inputs], with a mean of about one."""
        (name, slot), width = format.file_entry(weight), weight.matrix[1]
        if (flat := self.entries.get(name)) is None:
            return None
        count = weight.shape[0] if weight.role == "stack" else 1
        fits = len(flat) == count * width if slot is None else len(flat) > slot * width
        if not fits or len(flat) % width:
            raise _other_model(f"its {name} has {len(flat):,} values, for {width:,} inputs")
        rows = flat.view(-1, width)
        if not (used := rows.sum(1) > 0).any():
            return None
        rows = rows / rows.mean(1, keepdim=True)
        # An expert that no token reached borrows the mean of its layer's.
        rows = torch.where(used[:, None], rows, rows[used].mean(0))
        rows = rows + _FLOOR * rows.median(1, keepdim=True).values.clamp(min=1e-6)
        return rows if slot is None else rows[slot : slot + 1].clone()


@concerning("imatrix")
def read_imatrix(where: str, access: Access) -> Imatrix:
    repo, file = _locate(where, access)
    size = repo.files[file] / MB
    limits().check("max_side_files_mb", size, f"The importance matrix is {size:,.0f} MB")
    try:
        read = _from_gguf if repo.read(file, 0, 4) == b"GGUF" else _from_dat
        entries, tokens = read(repo, file)
    except (struct.error, ValueError):
        entries, tokens = {}, 0
    if not entries or not all(((v >= 0) & (v < torch.inf)).all() for v in entries.values()):
        raise BitkilnError(
            f"{Path(file).name} is no importance matrix, or is damaged. Give a file that "
            "llama-imatrix wrote."
        )
    origin = "" if repo.folder or repo.restricted else f" from {repo.name}"
    return Imatrix(f"an importance matrix{origin}", entries, tokens)


class _LocalFile(Repo):
    def __init__(self, path: Path) -> None:
        self.folder, self._path, self.files = path.parent, path, {path.name: path.stat().st_size}

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        read_exactly(self._path, start, buffer)


def _locate(where: str, access: Access) -> tuple[Repo, str]:
    if not access.hosted and (path := Path(where).expanduser()).is_file():
        return _LocalFile(path), path.name
    owner, _, rest = where.partition("/")
    name, _, file = rest.partition("/")
    if not (is_url(where) or (owner.strip("~.") and file)):
        raise BitkilnError(
            f"There is no file {where}. " * (not access.hosted) + "Give ",
            Option("imatrix"),
            " as a file's Hub URL or owner/name/file" + ", or a path" * (not access.hosted) + ".",
        )
    url = where if is_url(where) else f"https://huggingface.co/{owner}/{name}/blob/main/{file}"
    repo, file = open_repo(url, access), parse_address(url).path
    if file not in repo.files:
        raise BitkilnError(f"{where} names no file. Give the importance matrix's own URL.")
    return repo, file


def _from_gguf(repo: Repo, name: str) -> tuple[dict[str, Tensor], int]:
    file = read_file(repo, name)
    sums = (key for key in file.tensors if key.endswith(_SUMS))
    entries = {key.removesuffix(_SUMS): file.decode(key).float().flatten() for key in sums}
    chunks, size = (file.metadata.get(f"imatrix.chunk_{key}", 0) for key in ("count", "size"))
    return entries, int(chunks) * int(size)


def _from_dat(repo: Repo, name: str) -> tuple[dict[str, Tensor], int]:
    """A count, then for each entry its name, its number of calls and its values."""
    stream, entries = io.BytesIO(repo.read(name)), {}

    def number() -> int:
        return int(struct.unpack("<I", stream.read(4))[0])

    for _ in range(number()):
        key, _, count = stream.read(number()).decode(), number(), number()
        entries[key] = torch.from_numpy(np.frombuffer(stream.read(4 * count), "<f4", count).copy())
    return entries, 0


def _blocks(names: Iterable[str]) -> set[str]:
    return {name.split(".")[1] for name in names if name.startswith("blk.")}


def _other_model(sign: str) -> BitkilnError:
    return BitkilnError(
        f"The importance matrix is for another model: {sign}. Give this model's, or leave ",
        Option("imatrix"),
        " out.",
    )
