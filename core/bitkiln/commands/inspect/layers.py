"""A checkpoint's tensors by role and layer type.

Roles are told from keys and shapes, so that no model class is needed, or needs to be known.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bitkiln.formats.reading.packed import Packed, Unpacked
from bitkiln.records.results.inspection import LayerRow
from bitkiln.records.tensors import FLOATS, TO_RECIPE, TensorInfo
from bitkiln.storage.tensors.source import TensorSource

LINEAR, HEAD, EMBEDDING, OTHER, UNKNOWN = "linear", "head", "embedding", "other", "unknown"

_ORDER = (LINEAR, UNKNOWN, HEAD, EMBEDDING, OTHER)
_EMBEDDING = re.compile(
    r"embed(dings?|_in|_tokens\w*|_positions)?|\w+_embed(dings?)?|\w*emb(ed)?"
    r"|w[tp]e|shared|\w+_embd|token_types|relative_attention_bias|attn_rel_b"
)
_HEAD = re.compile(
    r"(.*\.)?(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|output_layer)"
    r"|output|head|proj_out|output_projection|decoder|classifier(\.out_proj)?|score|qa_outputs"
)
_BUFFER = re.compile(
    r"(.*\.)?(masked_bias|causal_mask|inv_freq|running_(mean|var))|rope_\w+\.weight"
)
_GENERIC = ("dense", "proj", "linear")


@dataclass(frozen=True)
class Counted:
    key: str
    role: str
    scheme: str
    parameters: int
    bytes: int


class Inventory:
    """`tied` says that the embedding serves as the head where none is stored."""

    def __init__(
        self,
        tensors: TensorSource,
        stored: TensorSource,
        *,
        known: bool,
        has_head: bool,
        tied: bool,
    ) -> None:
        self.known = known
        self._tied = tied
        packed = tensors.packed if isinstance(tensors, Unpacked) else {}
        self.entries = [
            _entry(key, info, packed.get(key), stored, known, has_head)
            for key, info in tensors.infos.items()
        ]
        self.bytes = sum(info.nbytes for info in stored.infos.values())

    @property
    def parameters(self) -> int | None:
        return sum(entry.parameters for entry in self.entries) if self.known else None

    @property
    def bits_per_weight(self) -> float | None:
        return _bits(self._with_role(LINEAR))

    @property
    def head_bits_per_weight(self) -> float | None:
        if (head := self._with_role(HEAD)) or not self._tied:
            return _bits(head)
        if any(_HEAD.fullmatch(e.key.rpartition(".")[0]) for e in self._with_role(UNKNOWN)):
            return None
        return _bits(sorted(self._with_role(EMBEDDING), key=lambda entry: entry.parameters)[-1:])

    def rows(self) -> tuple[LayerRow, ...]:
        groups: dict[tuple[str, str, str], list[Counted]] = {}
        for entry in self.entries:
            groups.setdefault((_layer_type(entry), entry.role, entry.scheme), []).append(entry)
        rows = (
            LayerRow(
                name=name,
                role=role,
                scheme=scheme,
                count=len(entries),
                parameters=None if role == UNKNOWN else sum(e.parameters for e in entries),
                bytes=sum(entry.bytes for entry in entries),
                bits_per_weight=_bits(entries),
            )
            for (name, role, scheme), entries in groups.items()
        )
        return tuple(sorted(rows, key=lambda row: (_ORDER.index(row.role), row.name, -row.bytes)))

    def _with_role(self, role: str) -> list[Counted]:
        return [entry for entry in self.entries if entry.role == role]


def _bits(entries: Sequence[Counted]) -> float | None:
    count = sum(entry.parameters for entry in entries)
    return 8 * sum(entry.bytes for entry in entries) / count if count else None


def _entry(
    key: str,
    info: TensorInfo,
    packed: Packed | None,
    stored: TensorSource,
    known: bool,
    has_head: bool,
) -> Counted:
    size = sum(stored.infos[part].nbytes for part in (packed.parts if packed else (key,)))
    quantized = bool(packed and packed.scheme)
    dtype = stored.infos.get(key, info).dtype
    scheme = packed.scheme if packed and quantized else TO_RECIPE.get(dtype, dtype.lower())
    # Old GPT checkpoints keep their attention mask as a four-dimensional "bias".
    mask = key.endswith(".bias") and len(info.shape) == 4
    learned = info.dtype in FLOATS and not mask and not _BUFFER.fullmatch(key)
    role = _role(key, info, quantized, has_head) if learned else OTHER
    if not known and role not in (HEAD, EMBEDDING):
        return Counted(key, UNKNOWN, scheme, 0, size)
    return Counted(key, role, scheme, info.numel if learned else 0, size)


def _role(key: str, info: TensorInfo, quantized: bool, has_head: bool) -> str:
    module, _, name = key.rpartition(".")
    if len(info.shape) == 3 and re.search("expert|_exps|_moe|attn_[kv]_b", key):
        return OTHER if name.endswith("bias") else LINEAR
    if not name.endswith("weight") or not (len(info.shape) == 2 or quantized) or "conv1d" in key:
        return OTHER
    if has_head and _HEAD.fullmatch(module):
        return HEAD
    return EMBEDDING if _EMBEDDING.fullmatch(module.rpartition(".")[2]) else LINEAR


def _layer_type(entry: Counted) -> str:
    if entry.role == OTHER:
        return "norms, biases and others"
    names = [name for name in entry.key.split(".") if not name.isdecimal()]
    if entry.role == UNKNOWN:
        return ".".join(names[-2:])
    names = names[:-1] if names[-1] == "weight" and len(names) > 1 else names
    telling = names[-1] in _GENERIC or (len(names) > 1 and "expert" in names[-2])
    return ".".join(names[-2:] if telling else names[-1:])
