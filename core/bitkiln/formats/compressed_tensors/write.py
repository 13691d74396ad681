"""w4a16, w8a16, fp8 and nvfp4, as compressed-tensors lays them out for vLLM."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from bitkiln.formats import vllm
from bitkiln.formats.base import Format, Quantization, kept
from bitkiln.formats.compressed_tensors.codecs import Fp8Grid, IntegerGrid, Nvfp4Grid
from bitkiln.model import internals
from bitkiln.model.experts import require_tested_experts
from bitkiln.model.skeleton import Skeleton
from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.numerics.rounding import pack_nibbles
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import TensorInfo

_PRESETS = {"w4a16": "W4A16", "w8a16": "W8A16", "fp8": "FP8_DYNAMIC", "nvfp4": "NVFP4A16"}
_PACKINGS = {
    "w4a16": "pack-quantized",
    "w8a16": "pack-quantized",
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
_BITS = {"w4a16": 4, "w8a16": 8, "fp8": 8, "nvfp4": 4}
# The integer sizes are those that vLLM's Marlin kernels take. Zero is a whole row.
_GROUPS = {"w4a16": (128, 64, 32), "w8a16": (128, 64, 32), "fp8": (0,), "nvfp4": (16,)}
# Sign and magnitude, from the lowest level to the highest.
_E2M1_NIBBLES = (*range(15, 7, -1), *range(8))


class CompressedTensors(Format):
    def assign(self, weights: Sequence[Weight], skeleton: Skeleton) -> list[Weight]:
        chosen = [weight for weight in weights if weight.action == "quantize"]
        if any(weight.transposed for weight in chosen):
            raise BitkilnError(
                f"{skeleton.architecture} is built of GPT-2-style Conv1D layers, which "
                "compressed-tensors cannot load. Use --type nf4 or --type int8."
            )
        sizes = _GROUPS[self.recipe.type]
        widths = {w.matrix[1] for w in chosen if _divides(sizes[-1], w.matrix[1])}
        group = next(size for size in sizes if all(_divides(size, width) for width in widths))
        listed = ", ".join(map(str, sorted(sizes)))

        def assign(weight: Weight) -> Weight:
            if (width := weight.matrix[1]) in widths:
                return replace(weight, group=group)
            return kept(weight, f"{width} wide, which no group size ({listed}) divides")

        assigned = [assign(w) if w.action == "quantize" else w for w in weights]
        self._check_experts([weight for weight in assigned if weight.expert], skeleton)
        self._check_loadable(assigned, skeleton)
        return assigned

    def _check_loadable(self, weights: list[Weight], skeleton: Skeleton) -> None:
        packed = {skeleton.linears[w.module] for w in weights if w.group and not w.expert}
        if packed and not internals.initializes_without(skeleton.module, packed):
            raise BitkilnError(
                f"transformers cannot load {skeleton.architecture} with packed weights, as "
                f"{self.recipe.type} has them. Use --type fp8, nf4 or int8."
            )

    def _check_experts(self, experts: list[Weight], skeleton: Skeleton) -> None:
        if not experts:
            return
        require_tested_experts(skeleton)
        if self.recipe.type == "nvfp4":
            raise BitkilnError(
                "transformers cannot load a mixture of experts in nvfp4: it drops the experts' "
                "global scales. Use --type w4a16 or --type fp8."
            )
        if dense := next((weight for weight in experts if weight.action != "quantize"), None):
            raise BitkilnError(
                f"{dense.module} would stay dense ({dense.reason}), but loaders need every expert "
                "in one format. Keep no expert with --keep; for a width that no group size "
                "divides, use --type fp8."
            )

    def layout(self, rows: int, columns: int, group: int) -> dict[str, TensorInfo]:
        if self.recipe.type == "fp8":
            return {
                "weight": TensorInfo((rows, columns), "F8_E4M3"),
                "weight_scale": TensorInfo((rows, 1), self.dtype),
            }
        if self.recipe.type == "nvfp4":
            return {
                "weight_packed": TensorInfo((rows, columns // 2), "U8"),
                "weight_scale": TensorInfo((rows, columns // group), "F8_E4M3"),
                "weight_global_scale": TensorInfo((1,), "F32"),
            }
        return {
            "weight_packed": TensorInfo((rows, columns * _BITS[self.recipe.type] // 32), "I32"),
            "weight_scale": TensorInfo((rows, columns // group), self.dtype),
            "weight_shape": TensorInfo((2,), "I64"),
        }

    def grid(self, weight: Weight, values: Tensor, peak: Callable[[], float]) -> Grid:
        if self.recipe.type == "fp8":
            return Fp8Grid(values.shape[1], values.dtype)
        if self.recipe.type == "nvfp4":
            return Nvfp4Grid(peak())
        return IntegerGrid(_BITS[self.recipe.type], weight.group, values.dtype)

    def pack(self, weight: Weight, rounded: Rounded) -> dict[str, Tensor]:
        # Tests hold these bytes equal to the library's packers, which alone take longer than the
        # whole rest of a job.
        codes, scales = rounded.codes, rounded.scales.stored
        if self.recipe.type == "fp8":
            return {"weight": codes.view(torch.float8_e4m3fn), **scales}
        if self.recipe.type == "nvfp4":
            packed = pack_nibbles(codes, _E2M1_NIBBLES, first_high=False)
            return {"weight_packed": packed.view(len(codes), -1), **scales}
        if self.recipe.type == "w4a16":
            codes = pack_nibbles(codes, range(16), first_high=False).view(len(codes), -1)
        shape = codes.new_tensor(weight.matrix, dtype=torch.int64)
        return {"weight_packed": codes.view(torch.int32), "weight_shape": shape, **scales}

    def config(self, weights: Sequence[Weight], skeleton: Skeleton) -> dict[str, Any]:
        import compressed_tensors
        from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

        scheme = preset_name_to_scheme(_PRESETS[self.recipe.type], ["Linear"])
        scheme.format = _PACKINGS[self.recipe.type]
        if group := max(weight.group for weight in weights):
            scheme.weights.group_size = group
        paths, others = vllm.dense_layers(weights, skeleton)
        others = [name for name in others if not name.startswith("re:")]
        others += [rf"re:(.*\.)?{part}\..*" for part in vllm.dense_parts(weights, paths)]
        config = QuantizationConfig(
            config_groups={"group_0": scheme},
            format=scheme.format,
            quantization_status="compressed",
            ignore=paths + others,
        )
        fields: dict[str, Any] = json.loads(json.dumps(config.model_dump(), default=str))
        return fields | {"version": compressed_tensors.__version__}

    @classmethod
    def described_by(cls, quantization: Quantization, dtype: str) -> Self:
        (scheme,) = quantization["config_groups"].values()
        if quantization.get("sparsity_config") or scheme["weights"].get("actorder"):
            raise BitkilnError("vLLM refuses a config with sparsity or activation ordering.")
        found = (quantization["format"], scheme["weights"]["num_bits"])
        name = next(name for name in _PRESETS if (_PACKINGS[name], _BITS[name]) == found)
        return cls(Recipe(type=name), dtype)

    def loaded_group(
        self, quantization: Quantization, skeleton: Skeleton, module: str, columns: int
    ) -> int | None:
        if module in quantization["ignore"] or skeleton.is_transposed(module):
            return None
        (scheme,) = quantization["config_groups"].values()
        return int(scheme["weights"]["group_size"] or 0)

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        if self.dtype != "F32":
            return []
        return ["vLLM's kernels for this format need 16 bits. Add --dtype bf16 to serve it."]


def _divides(size: int, width: int) -> bool:
    return not size or width % size == 0
