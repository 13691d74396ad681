"""A file for llama.cpp as a transformers config, and as tensors with transformers' names."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.gguf.llama_cpp import rope
from bitkiln.formats.gguf.llama_cpp.families import FAMILIES, family_of
from bitkiln.formats.gguf.llama_cpp.families.base import EMBEDDING, HEAD, Family, Shape, Target
from bitkiln.formats.gguf.llama_cpp.pooling import DENSE, SCORES
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.formats.gguf.llama_cpp.tokenizers.read import token_id
from bitkiln.formats.reading.layer import positive
from bitkiln.formats.reading.packed import Packed, Unpacked, Unreadable
from bitkiln.model.classes import BARE, class_for
from bitkiln.model.experts import holds_experts, stack_is_transposed
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import limits
from bitkiln.storage.tensors.gguf.read import Gguf, GgufTensor

# By joined tensor: its two parts, and the setting that gives the second one's rows.
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}


def read_config(file: Gguf) -> Config:
    name, settings = file.architecture, FileSettings(file)
    families = {own.architecture: own for own in FAMILIES if own.claims(settings)}
    if name not in families:
        raise BitkilnError(
            f"This GGUF file's architecture is {name}, which bitkiln cannot turn back into a "
            f"transformers model. Use the dense original."
        )
    try:
        layers = settings["block_count"]
        limits().check("max_layers", layers, f"The GGUF file claims {layers:,} layers")
        config = families[name].read(settings) | {"vocab_size": file.tensors[EMBEDDING].shape[0]}
    except KeyError as error:
        raise Unreadable(f"This GGUF file has no {error.args[0]}") from None
    except (TypeError, ValueError, ArithmeticError, LookupError, RuntimeError):
        raise Unreadable(f"This GGUF file's settings do not describe a {name} model") from None
    if unread := [key for key in settings if key not in settings.asked]:
        raise Unreadable(f"This GGUF file sets {name}.{unread[0][:80]}, which transformers ignores")
    for theirs, ours in (("bos", "bos"), ("eos", "eos"), ("padding", "pad")):
        config[f"{ours}_token_id"] = token_id(file.metadata, theirs)
    task = "CAUSAL_LM" if families[name].generates else BARE
    if task == BARE and SCORES in file.tensors:
        task, config["num_labels"] = "SEQUENCE_CLASSIFICATION", 1
    return config | {
        "architectures": [class_for(task, str(config["model_type"]))],
        "tie_word_embeddings": HEAD not in file.tensors,
    }


def read_tensors(file: Gguf, config: Mapping[str, Any], dtype: str) -> tuple[Gguf, Unpacked]:
    """The stored tensors with stacked experts taken apart, and their dense view."""
    skeleton = Skeleton(config)
    family = family_of(skeleton)
    assert family
    wanted = {
        path: shape
        for path, shape in _wanted(family)
        if path not in skeleton.ties and family.is_text(path)
    }
    targets = {path: family.targets(path, shape) for path, shape in wanted.items()}
    tensors = _pieces(file, family, [target for found in targets.values() for target in found])
    stored, packed = Gguf(file.repo, file.metadata, tensors), []
    for path, found in targets.items():
        parts = tuple(map(_piece_name, found))
        if not parts or not all(part in tensors for part in parts):
            raise Unreadable(f"This GGUF file has no tensor for {path}")
        for target, part in zip(found, parts, strict=True):
            _require_shape(part, tensors[part].shape, target.shape)
        shape, first = wanted[path], tensors[parts[0]]
        turned = len(shape) == 3 and stack_is_transposed(skeleton, path)
        decode = partial(_decode, stored, found, shape, turned)
        shape = (shape[0], shape[2], shape[1]) if turned else shape
        scheme = first.kind if first.quantized else ""
        packed.append(Packed(family.saved_key(path), shape, parts, scheme, decode))
    view = Unpacked(stored, packed, dtype, wide=True)
    for path in filter(partial(_is_conv1d, skeleton), wanted):
        view.reshape(path, wanted[path][::-1], transposed=True)
    return stored, view


def _piece_name(target: Target) -> str:
    return target.name if target.slot is None else f"{target.name}.{target.slot}"


def _pieces(file: Gguf, family: Family, targets: list[Target]) -> dict[str, GgufTensor]:
    stacked = {target.name: target.slot for target in targets}
    pieces = {}
    for name, tensor in _unjoined(file):
        spare = name not in stacked and (
            Target(name, ()).kind in family.spare or name in (*DENSE, SCORES)
        )
        if name in rope.TENSORS or _in_draft_block(name, file) or spare:
            continue
        if name not in stacked:
            raise Unreadable(f"{name} has no place in transformers' {family.skeleton.architecture}")
        if (last := stacked[name]) is None:
            pieces[name] = tensor
        else:
            _require_shape(name, tensor.shape, (last + 1, *tensor.shape[1:]))
            pieces |= {f"{name}.{slot}": piece for slot, piece in enumerate(tensor.unstack())}
    return pieces


def _require_shape(name: str, found: Shape, wanted: Shape) -> None:
    if [side for side in found if side > 1] != [side for side in wanted if side > 1]:
        raise Unreadable(
            f"{name} has the shape {list(found)}, and the file's settings give {list(wanted)}"
        )


def _decode(stored: Gguf, targets: list[Target], shape: Shape, turned: bool) -> Tensor:
    first = targets[0]
    pieces = [stored.decode(_piece_name(t)).float().reshape(t.shape) for t in targets]
    pieces = [t.restore(own) if t.restore else own for t, own in zip(targets, pieces, strict=True)]
    if len(shape) == 2 and first.rows is not None and first.axis == 0:
        pieces = [piece.reshape(-1, shape[1]) for piece in pieces]
    values = torch.cat(pieces, first.axis) if pieces[1:] else pieces[0]
    if rows := [target.rows for target in targets if target.rows is not None]:
        values = values.index_select(first.axis, torch.cat(rows).argsort())
    if first.columns is not None:
        values = values[..., first.columns.argsort()]
    values = values.reshape(shape)
    return values.mT if turned else values


def _unjoined(file: Gguf) -> Iterator[tuple[str, GgufTensor]]:
    """Recent converters join two of Qwen 3.5's matrices that share an input."""
    for name, tensor in file.tensors.items():
        joined = next((part for part in _JOINED if f".{part}." in name), None)
        if joined is None or len(tensor.shape) != 2:
            yield name, tensor
            continue
        first, second, setting = _JOINED[joined]
        rows, last = tensor.shape[0], positive(file.settings.get(setting))
        if not 0 < last < rows:
            raise Unreadable(f"{name} has {rows} rows, which do not fit the file's {setting}")
        yield name.replace(joined, first), tensor.rows(0, rows - last)
        yield name.replace(joined, second), tensor.rows(rows - last, rows)


def _in_draft_block(name: str, file: Gguf) -> bool:
    """Blocks for speculative decoding follow the model's own; transformers does not run them."""
    block = re.match(r"blk\.(\d+)\.", name)
    drafts = file.metadata.get(f"{file.architecture}.nextn_predict_layers")
    return bool(block and drafts and int(block[1]) >= file.settings["block_count"] - drafts)


def _wanted(family: Family) -> Iterator[tuple[str, Shape]]:
    """The tensors of a checkpoint of this model, with matrices as [outputs, inputs]."""
    skeleton, total = family.skeleton, 0
    for path, tensor in skeleton.tensors.items():
        module, _, name = path.rpartition(".")
        stack = holds_experts(path, tensor)
        if stack and family.splits_experts:
            count, rows, columns = tensor.shape
            parts = name.removesuffix("_proj").split("_")
            total += count * len(parts)
            limits().check("max_tensors", total, f"There are over {total:,} tensors")
            for key in (f"{module}.{n}.{part}_proj.weight" for n in range(count) for part in parts):
                yield key, (rows // len(parts), columns)
        else:
            turned = stack_is_transposed(skeleton, path) if stack else _is_conv1d(skeleton, path)
            yield path, tuple((tensor.mT if turned else tensor).shape)


def _is_conv1d(skeleton: Skeleton, path: str) -> bool:
    return path.endswith(".weight") and skeleton.is_transposed(path.removesuffix(".weight"))
