"""llama.cpp's tensors under transformers' names and in its layouts, by transformers' own rules."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import modeling_gguf_pytorch_utils as legacy
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.gguf.gguf_conversion_mapping import GGUF_ARCHS

from bitkiln.formats.gguf.llama_cpp.config import ROPE_TENSORS
from bitkiln.formats.reading.layer import positive
from bitkiln.formats.reading.packed import Packed, Unpacked, Unreadable
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.limits import limits
from bitkiln.storage.tensors.gguf.read import Gguf, GgufTensor

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.weight")
# The two parts, and the setting that gives the second one's rows.
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}


@dataclass(frozen=True)
class _Target:
    key: str
    convert: Callable[[torch.Tensor], torch.Tensor] = lambda values: values


def rename(file: Gguf, config: Mapping[str, Any], dtype: str) -> tuple[Gguf, Unpacked]:
    """The stored tensors with stacked experts taken apart, and their dense view."""
    skeleton = Skeleton(config)
    find = (
        _converters(file, skeleton) if file.architecture in GGUF_ARCHS else _table(file, skeleton)
    )
    wanted = _wanted(skeleton)
    tensors: dict[str, GgufTensor] = {}
    targets: dict[str, _Target] = {}
    for name, tensor in _unjoined(file):
        if name in ROPE_TENSORS or _in_draft_block(name, file):
            continue
        if (stack := _EXPERTS.fullmatch(name)) and len(tensor.shape) == 3:
            total = len(tensors) + tensor.shape[0]
            limits().check("max_tensors", total, f"There are over {total:,} tensors")
            for number, expert in enumerate(tensor.unstack()):
                tensors[f"{name}.{number}"] = expert
                key = f"model.layers.{stack[1]}.mlp.experts.{number}.{stack[2]}_proj.weight"
                targets[f"{name}.{number}"] = _Target(key)
        else:
            tensors[name], targets[name] = tensor, find(name)
    stored = Gguf(file.repo, file.metadata, tensors)
    packed = [_weight(stored, name, target, wanted, skeleton) for name, target in targets.items()]
    if missing := wanted.keys() - {weight.key for weight in packed} - skeleton.ties.keys():
        raise Unreadable(f"This GGUF file has no tensor for {min(missing)}")
    view = Unpacked(stored, packed, dtype, wide=True)
    for key in view.packed:
        view.reshape(key, wanted[key], _transposed(skeleton, key))
    return stored, view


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


def _wanted(skeleton: Skeleton) -> dict[str, tuple[int, ...]]:
    """The shapes in a checkpoint of this model, which keeps each expert's matrices apart."""
    wanted: dict[str, tuple[int, ...]] = {}
    for path, tensor in skeleton.tensors.items():
        module, _, name = path.rpartition(".")
        if module.endswith(".experts") and tensor.ndim == 3:
            count, rows, columns = tensor.shape
            parts = name.removesuffix("_proj").split("_")
            limits().check("max_tensors", len(wanted) + count, f"{module} has {count:,} experts")
            for key in (f"{module}.{n}.{part}_proj.weight" for n in range(count) for part in parts):
                wanted[key] = (rows // len(parts), columns)
        else:
            wanted[path] = tuple(tensor.shape)
    return wanted


def _transposed(skeleton: Skeleton, key: str) -> bool:
    return key.endswith(".weight") and skeleton.is_transposed(key.removesuffix(".weight"))


def _weight(
    stored: Gguf,
    name: str,
    target: _Target,
    wanted: Mapping[str, tuple[int, ...]],
    skeleton: Skeleton,
) -> Packed:
    if target.key not in wanted:
        raise Unreadable(f"{name} has no place in transformers' {skeleton.architecture}")
    tensor, shape = stored.tensors[name], wanted[target.key]
    if _transposed(skeleton, target.key):
        shape = shape[::-1]
    if [side for side in tensor.shape if side > 1] != [side for side in shape if side > 1]:
        raise Unreadable(
            f"{name} has the shape {list(tensor.shape)}, and the file's settings give {list(shape)}"
        )

    def decode() -> torch.Tensor:
        return target.convert(stored.decode(name).float()).reshape(shape)

    return Packed(target.key, shape, (name,), tensor.kind if tensor.quantized else "", decode)


@dataclass(frozen=True)
class _Shallow:
    """transformers maps each submodule anew, which takes seconds. Two levels give the same."""

    module: Any
    top: bool = True

    def state_dict(self) -> Any:
        return self.module.state_dict()

    def named_children(self) -> Iterable[tuple[str, Any]]:
        children = self.module.named_children() if self.top else ()
        return [(name, _Shallow(child, top=False)) for name, child in children]


def _table(file: Gguf, skeleton: Skeleton) -> Callable[[str], _Target]:
    # GPT-2's processor only transposes, which `Unpacked` does for every format.
    kind = legacy.TENSOR_PROCESSORS.get(
        file.architecture.replace("gpt2", ""), legacy.TensorProcessor
    )
    processor = kind(config=skeleton.config.to_dict())
    keys = legacy.get_gguf_hf_weights_map(
        _Shallow(skeleton.module), processor, skeleton.model_type, skeleton.config.num_hidden_layers
    )

    def convert(name: str, values: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(processor.process(weights=values.numpy(), name=name).weights)

    return lambda name: _Target(keys.get(name, ""), partial(convert, name))


def _converters(file: Gguf, skeleton: Skeleton) -> Callable[[str], _Target]:
    """The newer architectures are described by the loader's own renamings and conversions."""
    rules = GGUF_ARCHS[file.architecture](skeleton.config)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    steps = {pattern: rule.operations for rule in converters for pattern in rule.source_patterns}

    def convert(pattern: str | None, values: torch.Tensor) -> torch.Tensor:
        for step in steps.get(pattern, ()):
            values = step.convert({"": values}, source_patterns=[""], target_patterns=[""])[""]
        return values

    def find(name: str) -> _Target:
        key, pattern = rename_source_key(name, renamings, converters)
        return _Target(key, partial(convert, pattern))

    return find
