"""Reading MLX models, whose layers may each have their own bits, group size and mode."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.mlx import BITS, GROUP_SIZES
from bitkiln.formats.mlx.families import (
    AS_PLAIN,
    CONVOLUTION,
    FAMILIES,
    PLUS_ONE,
    PROJECTIONS,
    TEXT_SIDES,
    WRAPPED,
    Family,
    family_of,
)
from bitkiln.formats.mlx.towers import TOWERS
from bitkiln.formats.reading.bits import look_up_fp4, unpack_stream
from bitkiln.formats.reading.detect import split_config
from bitkiln.formats.reading.layer import Layer, layers_with, positive, section
from bitkiln.formats.reading.packed import Packed, Reader, Unpacked, Unreadable, View
from bitkiln.records.limits import limits
from bitkiln.records.tensors import FLOATS, Span, TensorInfo
from bitkiln.records.types import MLX
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.safetensors import Entry, Safetensors
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import read_json

_CHUNK = 1 << 22
# Bits and group size.
_FLOAT_MODES = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
_STACK = re.compile(
    r"(.*?)\.(?:switch_mlp|experts\.switch_glu|experts)\.(gate_proj|up_proj|down_proj)\.(weight|scales|biases)"
)
_GATE = re.compile(r"(.*)\.gate_proj\.(weight|bias)")
_TEXT = re.compile(r"^language_model\.(?!model\.|lm_head\.)")
_PARTS = ("weight", "scales", "biases")


@dataclass(frozen=True)
class _Scheme:
    mode: str
    bits: int
    group: int

    def __str__(self) -> str:
        return f"int{self.bits}, groups of {self.group}" if self.mode == "affine" else self.mode


def find(quantization: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    return [_packed(layer, _scheme(layer, quantization)) for layer in layers_with(stored, "scales")]


def view(config: Mapping[str, Any], quantization: Mapping[str, Any], stored: TensorSource) -> View:
    """A known family under transformers' names; any other as it is, and only to be inspected."""
    if not isinstance(stored, Safetensors):
        raise Unreadable("The config says mlx, but the weights are not in safetensors")
    text = _text_config(
        config, tied=not any(key.endswith("lm_head.weight") for key in stored.infos)
    )
    if not text or text.get("rope_traditional"):
        name = str(config.get("model_type"))[:80]
        problem = f"It is not known how mlx-lm rearranged this {name} model"
        return View(dict(config), stored, find(quantization, stored), problem)
    family = family_of(text["model_type"], text.get("num_local_experts"))
    schemes = {layer.name: _scheme(layer, quantization) for layer in layers_with(stored, "scales")}
    entries: dict[str, Entry] = {}
    layers: dict[str, _Scheme] = {}
    allowed = limits()
    wrapped = any(key.startswith(WRAPPED) for key in stored.infos)
    for key, entry in stored.entries.items():
        # A tower keeps its names, and so is no part of the text model.
        own = _TEXT.sub("model.", key).removeprefix(WRAPPED) if wrapped else key
        for name, piece in _renamed(own, entry, family):
            entries[name] = piece
            if key.endswith(".scales"):
                layers[name.removesuffix(".scales")] = schemes[key.removesuffix(".scales")]
        allowed.check("max_tensors", len(entries), f"There are over {len(entries):,} tensors")
    stored = stored.with_entries(entries)
    packed = [_packed(Layer(stored, name), scheme) for name, scheme in layers.items()]
    packed += _unconverted(stored, family)
    return View(text, stored, _fuse_gate_and_up(stored, packed, family) if family.fused else packed)


def is_rearranged(config: Mapping[str, Any], stored: TensorSource) -> bool:
    """Whether mlx-lm saved these dense weights in a layout that is not transformers'."""
    infos = stored.infos
    wrapped = config.get("model_type") in (*TOWERS, *TEXT_SIDES)
    turned = (i.shape[2:] == (1,) for key, i in infos.items() if key.endswith(CONVOLUTION))
    stacked = any(_STACK.fullmatch(key) for key in infos)
    moved = wrapped and all(key.startswith(WRAPPED) for key in infos)
    return isinstance(stored, Safetensors) and (stacked or moved or any(turned))


def dense_infos(
    folder: Path, written: Mapping[str, TensorInfo]
) -> tuple[dict[str, Any], Mapping[str, TensorInfo]]:
    """The dense config and shapes of an output, from headers that were already read."""
    repo = FolderRepo(folder)
    entries = {key: Entry(info, Span("", 0, info.nbytes)) for key, info in written.items()}
    found = view(*split_config(read_json(repo, "config.json")), Safetensors(repo, entries))
    return found.config, Unpacked(found.stored, found.packed, "F32").infos


def _text_config(config: Mapping[str, Any], tied: bool) -> dict[str, Any] | None:
    """The text model's config. mlx-lm leaves the rest of a multimodal model out."""
    text, kind = dict(config), str(config.get("model_type"))
    if kind in (*TOWERS, *TEXT_SIDES):
        # Inspecting any other checkpoint is spared the import of transformers.
        from bitkiln.model.classes import class_for

        inner = section(config, "text_config") or config
        own = inner.get("model_type")
        usual = TEXT_SIDES.get(kind) or TOWERS[kind].text_type
        kind = usual if own in (None, kind) else AS_PLAIN.get(own, str(own))
        shared = ("dtype", "torch_dtype", "eos_token_id")
        text = {name: config[name] for name in shared if name in config}
        text |= {**inner, "tie_word_embeddings": tied}
        text |= {"model_type": kind, "architectures": [class_for("CAUSAL_LM", kind)]}
    return text if kind in FAMILIES else None


def _renamed(key: str, entry: Entry, family: Family) -> Iterator[tuple[str, Entry]]:
    """A stack comes apart into its experts, unless transformers' checkpoints keep it whole."""
    key = family.renamed(key, back=True)
    stack, info = _STACK.fullmatch(key), entry.info
    if not stack or len(info.shape) != 3 or not info.numel:
        yield key, entry
    elif "input_linear" in family.fused:
        yield key.replace("switch_mlp.down_proj", "output_linear"), entry
    else:
        limits().check("max_tensors", info.shape[0], f"{key} holds {info.shape[0]:,} experts")
        block, projection, part = stack.groups()
        projection = family.projections[PROJECTIONS.index(projection)]
        one = TensorInfo(info.shape[1:], info.dtype)
        for n in range(info.shape[0]):
            span = Span(entry.span.file, entry.span.start + n * one.nbytes, one.nbytes)
            yield f"{block}.experts.{n}.{projection}.{part}", Entry(one, span)


def _scheme(layer: Layer, quantization: Mapping[str, Any]) -> _Scheme:
    rank = min(max(len(layer.info("scales").shape), 2), 3)
    words, scales = layer.shape("weight", rank, "U32"), layer.shape("scales", rank)
    layer.require(words[:-1] == scales[:-1], "has scales for another number of rows")
    layer.require(not layer.has("global_scale"), "has a global scale")
    own = section(quantization, layer.name)
    bits, group = (positive((own or quantization).get(name)) for name in ("bits", "group_size"))
    if layer.info("scales").dtype in FLOATS:
        layer.expect("biases", scales, *FLOATS)
        # mlx-lm infers an unlisted layer's bits from its width, which must match the model's.
        groups = [group] if own else [group, *GROUP_SIZES]
        offered = [
            _Scheme("affine", b, g) for g in groups for b in BITS.values() if g in GROUP_SIZES
        ]
        offered = [scheme for scheme in offered if not own or scheme.bits == (bits or 4)]
    else:
        layer.shape("scales", rank, "U8")
        offered = [_Scheme(mode, *sizes) for mode, sizes in _FLOAT_MODES.items()]
    fitting = [s for s in offered if scales[-1] * s.group * s.bits == words[-1] * 32]
    layer.require(bool(fitting), "has shapes that do not fit its bits and group size")
    return fitting[0]


def _packed(layer: Layer, scheme: _Scheme) -> Packed:
    *rows, groups = layer.info("scales").shape
    shape, chunks = (*rows, groups * scheme.group), partial(_decode, layer, scheme)

    def decode() -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        for room, chunk in zip(values.view(-1).split(_CHUNK), chunks(), strict=True):
            room.copy_(chunk)
        return values

    return replace(layer.weight(shape, _PARTS, str(scheme), decode), decode_chunks=chunks)


def _decode(layer: Layer, scheme: _Scheme) -> Iterator[Tensor]:
    """Decode in fp32, as MLX's kernels do when they generate."""
    scales, step = layer.read("scales").view(-1, 1), _CHUNK // scheme.group
    words = layer.read("weight").view(torch.int32).view(len(scales), -1)
    biases = layer.read("biases").view(-1, 1) if scheme.mode == "affine" else None
    if biases is None:
        scales = scales.view(
            torch.float8_e4m3fn if scheme.mode == "nvfp4" else torch.float8_e8m0fnu
        )
    for start in range(0, len(scales), step):
        rows = slice(start, start + step)
        values = _levels(words[rows], scheme).mul_(scales[rows].float())
        yield (values if biases is None else values.add_(biases[rows])).view(-1)


def _levels(words: Tensor, scheme: _Scheme) -> Tensor:
    if scheme.mode == "affine":
        return unpack_stream(words, scheme.bits, scheme.group).float()
    if scheme.bits == 8:
        return words.view(torch.float8_e4m3fn).float()
    return look_up_fp4(words.view(torch.uint8)).view(len(words), -1)


def _unconverted(stored: TensorSource, family: Family) -> list[Packed]:
    """Convolutions and norms as transformers has them, if they are in MLX's layout."""

    def read(key: str, shape: tuple[int, ...], less: int) -> Tensor:
        return stored.read(key).float().view(shape) - less

    def restored(key: str, shape: tuple[int, ...], less: int) -> Packed:
        return Packed(key, shape, (key,), "", partial(read, key, shape, less))

    shapes = {key: info.shape for key, info in stored.infos.items()}
    turned = [
        restored(key, (shape[0], 1, shape[1]), 0)
        for key, shape in shapes.items()
        if key.endswith(("conv1d.weight", "conv.conv.weight")) and shape[2:] == (1,)
    ]
    if not family.plus_one or len(turned) < sum(key.endswith(CONVOLUTION) for key in shapes):
        return turned
    norms = (key for key in shapes if key.startswith("model.") and key.endswith(PLUS_ONE))
    return turned + [restored(key, shapes[key], 1) for key in norms]


def _fuse_gate_and_up(stored: TensorSource, packed: list[Packed], family: Family) -> list[Packed]:
    """Into the one tensor that transformers has. Either half may be dense."""
    weights = {weight.key: weight for weight in packed}

    def take(key: str) -> Packed:
        dense = Packed(key, stored.infos[key].shape, (key,), "", partial(stored.read, key))
        return weights.pop(key, dense)

    def join(axis: int, shape: tuple[int, ...], *halves: Packed) -> Tensor:
        values = [half.decode().float() for half in halves]
        return torch.stack(values, axis + family.alternates).view(shape)

    for found in filter(None, map(_GATE.fullmatch, stored.infos)):
        layer, is_bias = Layer(stored, found[1]), found[2] == "bias"
        layer.info(f"up_proj.{found[2]}")
        gate, up = (take(f"{layer.name}.{name}.{found[2]}") for name in PROJECTIONS[:2])
        layer.require(gate.shape == up.shape and len(up.shape) > 1, "has unlike halves")
        block = layer.name.rsplit(".", family.fused.count(".") - 1 + ("switch_mlp" in layer.name))
        key = f"{block[0]}.{family.fused.replace('.weight', '_bias') if is_bias else family.fused}"
        axis = len(up.shape) - 2 + is_bias
        shape = tuple(size * (1 + (n == axis)) for n, size in enumerate(up.shape))
        scheme = " and ".join(dict.fromkeys(filter(None, (gate.scheme, up.scheme))))
        decode = partial(join, axis, shape, gate, up)
        weights[key] = Packed(key, shape, gate.parts + up.parts, scheme, decode)
    return list(weights.values())


READER = Reader(MLX, find, wide=True, view=view)
