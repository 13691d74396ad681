"""nf4, fp4 and int8, as transformers saves them with bitsandbytes."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from bitkiln.formats import vllm
from bitkiln.formats.base import Format, Quantization, kept
from bitkiln.formats.bitsandbytes.codecs import NESTED_GROUP, FourBitGrid, Int8Grid, code_book
from bitkiln.model import internals
from bitkiln.model.skeleton import Skeleton
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.numerics.rounding import pack_nibbles
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import CONFIG_NAMES, FROM_RECIPE, ITEM_BYTES, TensorInfo

STATE = "weight.quant_state.bitsandbytes__"
_TYPICAL_STATE_BYTES = {False: 80, True: 170}


class Bitsandbytes(Format):
    def assign(self, weights: Sequence[Weight], skeleton: Skeleton) -> list[Weight]:
        if any(weight.expert for weight in weights):
            raise BitkilnError(
                f"{skeleton.architecture} is a mixture of experts, and transformers cannot load "
                "experts in a bitsandbytes format, so they would not shrink. "
                "Use --type w4a16 or --type fp8."
            )
        return [self._assign(w, skeleton) if w.action == "quantize" else w for w in weights]

    def _assign(self, weight: Weight, skeleton: Skeleton) -> Weight:
        rows, columns = weight.matrix
        if not _convertible(skeleton, weight.module):
            return kept(weight, "a custom linear layer, which bitsandbytes does not replace")
        if self.recipe.type == "int8":
            return weight
        # On AVX-512 processors bitsandbytes fails on other shapes, or reads the wrong scales.
        if rows % 32 or columns % 32:
            return kept(weight, "a side is not a multiple of 32, which bitsandbytes needs on CPUs")
        return replace(weight, group=_block_size(columns))

    def layout(self, rows: int, columns: int, group: int) -> dict[str, TensorInfo]:
        if self.recipe.type == "int8":
            return {
                "weight": TensorInfo((rows, columns), "I8"),
                "SCB": TensorInfo((rows,), "F32"),
                "weight_format": TensorInfo((), "U8"),
            }
        storage, nested = FROM_RECIPE[self.recipe.quant_storage], self.recipe.double_quant
        blocks = rows * columns // group
        layout = {
            "weight": TensorInfo((rows * columns // 2 // ITEM_BYTES[storage], 1), storage),
            "weight.absmax": TensorInfo((blocks,), "U8" if nested else "F32"),
            "weight.quant_map": TensorInfo((16,), "F32"),
            STATE + self.recipe.type: TensorInfo((_TYPICAL_STATE_BYTES[nested],), "U8"),
        }
        if nested:
            layout["weight.nested_absmax"] = TensorInfo((math.ceil(blocks / NESTED_GROUP),), "F32")
            layout["weight.nested_quant_map"] = TensorInfo((256,), "F32")
        return layout

    def grid(self, weight: Weight, values: Tensor, peak: Callable[[], float]) -> Grid:
        if self.recipe.type == "int8":
            return Int8Grid(values)
        return FourBitGrid(self.recipe.type, weight.group, self.recipe.double_quant, values)

    def pack(self, weight: Weight, rounded: Rounded) -> dict[str, Tensor]:
        scales = dict(rounded.scales.stored)
        if self.recipe.type == "int8":
            signed = (rounded.codes ^ 128).view(torch.int8)
            return {"weight": signed, "weight_format": rounded.codes.new_zeros(()), **scales}
        state: dict[str, Any] = {
            "quant_type": self.recipe.type,
            "blocksize": weight.group,
            "dtype": CONFIG_NAMES[weight.dtype],
            "shape": weight.matrix,
        }
        if self.recipe.double_quant:
            state["nested_blocksize"] = NESTED_GROUP
            state["nested_dtype"] = "float32"
            state["nested_offset"] = scales.pop("nested_offset").item()
        book, order = code_book(self.recipe.type)
        packed = pack_nibbles(rounded.codes, order, first_high=True)
        return {
            "weight": packed.view(TORCH_DTYPES[FROM_RECIPE[self.recipe.quant_storage]])[:, None],
            "weight.quant_map": book.clone(),
            STATE + self.recipe.type: packed.new_tensor(list(json.dumps(state).encode())),
            **{f"weight.{name}": tensor for name, tensor in scales.items()},
        }

    def config(self, weights: Sequence[Weight], skeleton: Skeleton) -> dict[str, Any]:
        four = self.recipe.type != "int8"
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": four,
            "load_in_8bit": not four,
            "_load_in_4bit": four,
            "_load_in_8bit": not four,
            "bnb_4bit_quant_type": self.recipe.type if four else "fp4",
            "bnb_4bit_use_double_quant": four and self.recipe.double_quant,
            "bnb_4bit_quant_storage": CONFIG_NAMES[FROM_RECIPE[self.recipe.quant_storage]],
            "bnb_4bit_compute_dtype": "float16" if self.dtype == "F16" else "bfloat16",
            "llm_int8_skip_modules": _skip_list(weights, skeleton),
            "llm_int8_threshold": 6.0,
            "llm_int8_has_fp16_weight": False,
            "llm_int8_enable_fp32_cpu_offload": False,
        }

    @classmethod
    def described_by(cls, quantization: Quantization, dtype: str) -> Self:
        recipe = Recipe(
            type="int8" if quantization["load_in_8bit"] else quantization["bnb_4bit_quant_type"],
            double_quant=quantization["bnb_4bit_use_double_quant"],
            quant_storage=quantization["bnb_4bit_quant_storage"],
        )
        return cls(recipe, dtype)

    def loaded_group(
        self, quantization: Quantization, skeleton: Skeleton, module: str, columns: int
    ) -> int | None:
        skips = quantization["llm_int8_skip_modules"] + internals.fp32_patterns(skeleton.module)
        if not _convertible(skeleton, module) or internals.is_skipped(module, skips):
            return None
        return 0 if self.recipe.type == "int8" else _block_size(columns)

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        if self.recipe.quant_storage == "uint8":
            return []
        return [
            f"Storage as {self.recipe.quant_storage} is for FSDP training. The size is the same, "
            "but vLLM loads only uint8 storage, so this output will not load there."
        ]


def _block_size(columns: int) -> int:
    return 32 if columns % 64 else 64


def _convertible(skeleton: Skeleton, module: str) -> bool:
    return type(skeleton.linears.get(module)) is nn.Linear or skeleton.is_transposed(module)


def _skip_list(weights: Sequence[Weight], skeleton: Skeleton) -> list[str]:
    """Any list replaces transformers' defaults, so this one has to be whole.

    transformers also skips every path that merely ends in an entry. vLLM takes whole components
    and dotted prefixes of its own names, in which q/k/v and gate/up are one layer each.
    """
    quantized = [weight.module for weight in weights if weight.action == "quantize"]
    paths, others = vllm.dense_layers(weights, skeleton)
    others += [vllm.fused_name(name) for name in paths + others]
    others += vllm.dense_parts(weights, paths)

    def shadows(entry: str) -> bool:
        return any(module.endswith(entry) or module.startswith(entry + ".") for module in quantized)

    entries = [f"{re.escape(path)}$" if shadows(path) else path for path in paths]
    # Entries are read as regular expressions, and these names come from the source's files.
    entries += [name for name in others if re.fullmatch(r"[\w.]+", name) and not shadows(name)]
    return list(dict.fromkeys(entries))
