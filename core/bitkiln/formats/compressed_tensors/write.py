"""Writing a compressed-tensors checkpoint, as vLLM takes it."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from bitkiln.compat.transformers import initializes_without
from bitkiln.formats import vllm
from bitkiln.formats.base import Codec, changed, failed, kept
from bitkiln.formats.compressed_tensors import GROUP_SIZES, interleaved
from bitkiln.formats.compressed_tensors.codecs import Fp8, Integer, Nvfp4
from bitkiln.formats.compressed_tensors.groups import matches
from bitkiln.formats.compressed_tensors.targets import targets_by_codec
from bitkiln.formats.hf_checkpoint import Quantization
from bitkiln.formats.vllm.served import Served
from bitkiln.formats.vllm.splitting import usual_groups
from bitkiln.model.experts import is_interleaved
from bitkiln.model.skeleton import Skeleton
from bitkiln.records import tasks
from bitkiln.records.advice import Message, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Weight
from bitkiln.records.types import COMPRESSED
from bitkiln.storage.tensors.source import Chunked

_PRESETS = {"w4a16": "W4A16", "w8a16": "W8A16", "fp8": "FP8_DYNAMIC", "nvfp4": "NVFP4A16"}
_PACKINGS = {
    "w4a16": "pack-quantized",
    "w8a16": "pack-quantized",
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
_MIXES_WITH = {"w4a16": "w8a16", "w8a16": "w4a16"}
_INTEGERS = {"int4": "w4a16", "int8": "w8a16"}
_MARLIN_WIDTH = 128
_BITS = {"w4a16": 4, "w8a16": 8, "fp8": 8, "nvfp4": 4}


class CompressedTensors(Served):
    method = COMPRESSED
    in_transformers = "transformers, which unpacks it to full size"
    interleaved_types = ("w4a16", "w8a16")

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        return self._offered + self._other_widths

    def mix_codecs(self, weight: Weight) -> Sequence[Codec]:
        return [codec for codec in self.codecs(weight) if codec.group == weight.group]

    @cached_property
    def _other_widths(self) -> list[Codec]:
        other = _MIXES_WITH.get(self.recipe.type) if self.recipe.size else None
        return _codecs(other, self.source.dtype, GROUP_SIZES) if other else []

    @cached_property
    def _offered(self) -> list[Codec]:
        if self.recipe.type == "fp8":
            return [Fp8(self.source.dtype, solved=self.recipe.method != "nearest")]
        chosen = self.recipe.group_size
        return _codecs(self.recipe.type, self.source.dtype, [chosen] if chosen else GROUP_SIZES)

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        """One codec for the whole model: the largest group that fits wherever the smallest does.

        It also splits over several GPUs, where a group does.
        """
        weights, skeleton = vllm.keep_fused_whole(weights), self.source.skeleton
        chosen = [weight for weight in weights if weight.action == "quantize"]
        codecs = self._offered
        shapes = {shape for shape in {w.matrix for w in chosen} if not codecs[-1].misfit(*shape)}
        fitting = {c.group: c for c in codecs if not any(c.misfit(*shape) for shape in shapes)}
        layers = [weight for weight in chosen if weight.matrix in shapes]
        splits = self.source.task is tasks.TEXT or self.source.task is tasks.VISION_LANGUAGE
        groups = usual_groups(skeleton, layers, [*fitting]) if splits and codecs[1:] else fitting
        codec = fitting[next(iter(groups))]
        listed = ", ".join(str(codec.group) for codec in reversed(codecs))

        def assign(weight: Weight) -> Weight:
            if weight.matrix in shapes:
                return changed(weight, codec=codec.name, group=codec.group)
            return kept(weight, f"{weight.matrix[1]} wide, which no group size ({listed}) divides")

        assigned = [assign(w) if w.action == "quantize" else w for w in weights]
        self.check_layers(assigned)
        self._check_loadable(assigned, skeleton)
        return vllm.keep_fused_whole(assigned)

    def _groups(self, weights: Sequence[Weight]) -> Sequence[int]:
        if self.recipe.type not in _MIXES_WITH:
            return super()._groups(weights)
        widths = {weight.matrix[1] for weight in weights if weight.codec}
        return [c.group for c in self._offered if not any(width % c.group for width in widths)]

    def caution_in(self, runtime: str) -> str | None:
        if runtime != "vllm" or not self._interleaved:
            return None
        if not (width := self.source.skeleton.config.hidden_size) % _MARLIN_WIDTH:
            return None
        return (
            f"vLLM's Marlin kernels reject this model's experts, whose width of {width:,} is no "
            f"multiple of {_MARLIN_WIDTH}, and no other kernel is known to run them. vLLM serves "
            "the source as it is, and llama.cpp a GGUF."
        )

    def _check_loadable(self, weights: list[Weight], skeleton: Skeleton) -> None:
        packed = {skeleton.linears[w.module] for w in weights if w.group and not w.expert}
        if packed and not initializes_without(skeleton.module, packed):
            raise BitkilnError(
                f"transformers cannot load {skeleton.architecture} with packed weights, as "
                f"{self.recipe.type} has them. ",
                Use("type", ("fp8", "nf4", "int8")),
                ".",
            )

    def outputs(self, weight: Weight, tensors: Mapping[str, Chunked]) -> Mapping[str, Chunked]:
        if weight.role != "expert" or not self._interleaved:
            return tensors
        named = ((interleaved.to_vllm(key), tensor) for key, tensor in tensors.items())
        return {key: tensor for key, tensor in named if key}

    @cached_property
    def _interleaved(self) -> bool:
        return any(map(is_interleaved, self.experts))

    def quantization_config(self, weights: Sequence[Weight]) -> dict[str, Any]:
        import compressed_tensors
        from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

        quantized, groups = [weight for weight in weights if weight.codec], {}
        mixed = any(weight.codec != quantized[0].codec for weight in quantized)
        targets = targets_by_codec(quantized) if mixed else {quantized[0].codec: ["Linear"]}
        # With `dequantize=True`, transformers unpacks every layer by the first group. If that has
        # 8 bits it fails on the others, and if it has 4 it silently misreads them.
        for number, (codec, layers) in enumerate(sorted(targets.items(), reverse=True)):
            kind = _INTEGERS.get(codec, self.recipe.type)
            groups[f"group_{number}"] = scheme = preset_name_to_scheme(_PRESETS[kind], layers)
            scheme.format = _PACKINGS[kind]
            if quantized[0].group:
                scheme.weights.group_size = quantized[0].group
        paths, others = vllm.dense_layers(weights, self.source.skeleton)
        others = [name for name in others if not name.startswith("re:")]
        others += [rf"re:(.*\.)?{part}\..*" for part in vllm.dense_parts(weights, paths)]
        others += [rf"re:(.*\.)?{leaf}$" for leaf in vllm.dense_leaves(weights)]
        others += vllm.layers_in_views(weights, self.source.skeleton)[0]
        config = QuantizationConfig(
            config_groups=groups,
            format=scheme.format,
            quantization_status="compressed",
            ignore=list(dict.fromkeys(paths + others)),
        )
        fields: dict[str, Any] = json.loads(json.dumps(config.model_dump(), default=str))
        return fields | {"version": compressed_tensors.__version__}

    def loaded_codec(
        self, quantization: Quantization, skeleton: Skeleton, module: str, weight: Weight | None
    ) -> Codec | None:
        schemes = list(quantization["config_groups"].values())
        if quantization.get("sparsity_config") or any(
            s["weights"].get("actorder") for s in schemes
        ):
            raise BitkilnError("vLLM refuses a config with sparsity or activation ordering.")
        if module in quantization["ignore"] or skeleton.is_transposed(module):
            return None
        if schemes[1:]:
            schemes = [s for s in schemes if any(matches(t, module) for t in s["targets"])]
        if len(schemes) != 1:
            raise failed(f"{module} is a target of {len(schemes)} config groups")
        (scheme,) = schemes
        found = (quantization["format"], scheme["weights"]["num_bits"])
        name = next(name for name in _PRESETS if (_PACKINGS[name], _BITS[name]) == found)
        return _codecs(name, self.source.dtype, [scheme["weights"]["group_size"]])[0]

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        if self.source.dtype != "F32":
            return super().notes(weights)
        return [
            *super().notes(weights),
            Message(
                "vLLM's kernels for this format need 16 bits. ",
                Use("dtype", "bf16"),
                " to serve it.",
            ),
        ]


def _codecs(kind: str, dtype: str, groups: Sequence[int]) -> list[Codec]:
    if kind in ("fp8", "nvfp4"):
        return [Fp8(dtype) if kind == "fp8" else Nvfp4()]
    return [Integer(_BITS[kind], group, dtype) for group in reversed(groups)]
