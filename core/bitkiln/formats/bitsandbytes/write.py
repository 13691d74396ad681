"""Writing a bitsandbytes checkpoint."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from bitkiln.compat.transformers import fp32_patterns, is_skipped
from bitkiln.formats import vllm
from bitkiln.formats.base import Codec, kept
from bitkiln.formats.bitsandbytes.codecs import STATE, FourBit, Int8
from bitkiln.formats.gguf.llama_cpp.families import family_of
from bitkiln.formats.hf_checkpoint import Quantization
from bitkiln.formats.vllm.served import Served
from bitkiln.model.skeleton import Skeleton
from bitkiln.records import tasks
from bitkiln.records.advice import Message, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import CONFIG_NAMES, FROM_RECIPE
from bitkiln.records.types import BITSANDBYTES


class Bitsandbytes(Served):
    method = BITSANDBYTES
    in_transformers = "transformers with bitsandbytes"
    text_tensor = STATE

    @property
    def loads_in(self) -> str:
        if self.recipe.quant_storage != "uint8":
            return "transformers with bitsandbytes, but not vLLM"
        return super().loads_in

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        return codecs_of(self.recipe, weight.dtype)

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        skeleton = self.source.skeleton
        if any(weight.expert for weight in weights):
            raise BitkilnError(
                f"{skeleton.architecture} is a mixture of experts, and transformers cannot load "
                "experts in a bitsandbytes format, so they would not shrink. ",
                Use("type", ("w4a16", "fp8")),
                ".",
            )
        weights = [
            kept(weight, "a custom linear layer, which bitsandbytes does not replace")
            if weight.action == "quantize" and not _convertible(skeleton, weight.module)
            else weight
            for weight in vllm.keep_fused_whole(weights)
        ]
        return vllm.keep_fused_whole(super().assign(weights))

    def quantization_config(self, weights: Sequence[Weight]) -> dict[str, Any]:
        skips = vllm.skip_list(weights, self.source.skeleton)
        return settings_of(self.recipe, self.source.dtype, skips)

    def loaded_codec(
        self, quantization: Quantization, skeleton: Skeleton, module: str, weight: Weight | None
    ) -> Codec | None:
        skips = quantization["llm_int8_skip_modules"] + fp32_patterns(skeleton.module)
        if not _convertible(skeleton, module) or is_skipped(module, skips):
            return None
        described = Recipe(
            type="int8" if quantization["load_in_8bit"] else quantization["bnb_4bit_quant_type"],
            double_quant=quantization["bnb_4bit_use_double_quant"],
            quant_storage=quantization["bnb_4bit_quant_storage"],
        )
        # The block size is in each tensor's own state, and not in the config.
        codecs = codecs_of(described, self.source.dtype)
        return next((c for c in codecs if weight and c.group == weight.group), codecs[0])

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        notes = super().notes(weights)
        if self.source.task in (tasks.EMBEDDING, tasks.RANKING):
            slow = f"On a CPU, {self.recipe.type} runs several times slower than the original. "
            faster = ("For a CPU, ", Use("runtime", "llama.cpp"), ".")
            notes.append(Message(slow, *faster if family_of(self.source.skeleton) else ()))
        if self.recipe.quant_storage != "uint8":
            notes.append(
                f"Storage as {self.recipe.quant_storage} is for FSDP training. The size is the "
                "same, but vLLM loads only uint8 storage, so this output will not load there."
            )
        return notes


def settings_of(recipe: Recipe, dtype: str, skips: list[str]) -> dict[str, Any]:
    """A `quantization_config`, for transformers or diffusers."""
    four = recipe.type != "int8"
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": four,
        "load_in_8bit": not four,
        "_load_in_4bit": four,
        "_load_in_8bit": not four,
        "bnb_4bit_quant_type": recipe.type if four else "fp4",
        "bnb_4bit_use_double_quant": four and recipe.double_quant,
        "bnb_4bit_quant_storage": CONFIG_NAMES[FROM_RECIPE[recipe.quant_storage]],
        "bnb_4bit_compute_dtype": "float16" if dtype == "F16" else "bfloat16",
        "llm_int8_skip_modules": skips,
        "llm_int8_threshold": 6.0,
        "llm_int8_has_fp16_weight": False,
        "llm_int8_enable_fp32_cpu_offload": False,
    }


def codecs_of(recipe: Recipe, dtype: str) -> list[Codec]:
    if recipe.type == "int8":
        return [Int8()]
    return [FourBit(recipe, group, dtype) for group in (64, 32)]


def _convertible(skeleton: Skeleton, module: str) -> bool:
    return type(skeleton.linears.get(module)) is nn.Linear or skeleton.is_transposed(module)
