"""The type that each tensor gets in a file for llama.cpp."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from bitkiln.formats import mxfp4
from bitkiln.formats.base import AS_ASKED, Codec, Peak, kept
from bitkiln.formats.gguf.codebooks import CODEBOOKS
from bitkiln.formats.gguf.codecs import CODECS
from bitkiln.formats.gguf.llama_cpp import mixes
from bitkiln.formats.gguf.llama_cpp.families.base import HEAD, Family
from bitkiln.formats.gguf.llama_cpp.layout import Layout, is_written
from bitkiln.formats.gguf.llama_cpp.projectors.base import dtype_of
from bitkiln.formats.gguf.write import kind_of
from bitkiln.formats.reading.source import Model
from bitkiln.numerics.grid import COARSE_SCALE
from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Weight
from bitkiln.records.recipe import Recipe

ALL_CODECS: dict[str, Codec] = {**CODECS, **CODEBOOKS}
_MANY_FALL_BACK = 0.1
# The smallest peak that Q8_0 holds. One limit for all types lets a size budget choose any.
_SMALLEST_PEAK = COARSE_SCALE * CODECS["Q8_0"].max_level


@dataclass
class TensorTypes:
    source: Model
    family: Family
    layout: Layout
    recipe: Recipe
    mix: mixes.Mix
    label: str
    """The file's type, as ggml spells it."""

    @property
    def rounds(self) -> bool:
        return self.label not in mixes.DENSE

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        weights = [self._placed(weight) for weight in weights]
        types = self._wanted_types(weights)
        # All experts of a stack are one tensor, so keeping one keeps them all.
        reasons = {self.layout.targets(w)[0].name: w.reason for w in weights if w.action == "keep"}
        return [self._with_type(w, types, reasons) if is_written(w) else w for w in weights]

    @cached_property
    def in_mxfp4(self) -> dict[str, tuple[str, ...]]:
        return mxfp4.published(self.source)

    def stored(self, weight: Weight) -> str:
        return "MXFP4" if weight.key in self.in_mxfp4 else kind_of(weight)

    def _placed(self, weight: Weight) -> Weight:
        """Leave out what the files have no place for."""
        if weight.action == "drop":
            return weight
        if weight.key in self.layout.drafts:
            return replace(weight, action="quantize", reason="", linear=False, dtype="F32")
        if weight.role == "unused":
            return replace(kept(weight, "not used by the model class"), action="drop")
        if self.layout.sees_with(weight) and self.layout.targets(weight):
            return replace(kept(weight, "the vision tower, in its own file"), linear=False)
        if not self.family.is_text(self.source.names.paths[weight.key]):
            return replace(kept(weight, "no part of the text model, so left out"), action="drop")
        rearranged = weight.key in self.source.names.converted and not weight.expert
        targets = [
            t for t in self.layout.targets(weight) if t.name != HEAD or self.family.takes_head
        ]
        if rearranged or not targets:
            raise BitkilnError(
                f"llama.cpp's {self.family.architecture} has no place for {weight.key}. "
                "Use a type that keeps the model's own layout, such as w4a16 or nf4."
            )
        return weight

    def _wanted_types(self, weights: Sequence[Weight]) -> dict[str, str]:
        return self.mix.types(list(self.layout.shapes(self.layout.apart(weights)[0])))

    def _with_type(self, weight: Weight, types: dict[str, str], reasons: dict[str, str]) -> Weight:
        target = self.layout.targets(weight)[0]
        if self.layout.sees_with(weight):
            return replace(weight, dtype=dtype_of(target))
        if mixes.stays_fp32(target.name, target.shape):
            reason = weight.reason if weight.action == "keep" else "llama.cpp needs it in fp32"
            return replace(kept(weight, reason), dtype="F32")
        if weight.key in self.in_mxfp4:
            return replace(kept(weight, mxfp4.COPIED), dtype="U8")
        if target.name in reasons and (self.rounds or reasons[target.name].startswith(AS_ASKED)):
            return replace(kept(weight, reasons[target.name]), dtype=self.source.dtype)
        if not self.rounds:
            return replace(kept(weight, f"the type is {self.recipe.type}"), dtype=self.label)
        if target.dense or mixes.stays_dense(target.name, target.shape):
            return replace(kept(weight, target.dense or "llama.cpp keeps it dense"), dtype="F16")
        wanted = types[target.name]
        for codec in (ALL_CODECS[name] for name in (wanted, mixes.FALLBACKS.get(wanted, wanted))):
            if not (misfit := codec.misfit(*weight.matrix)):
                return replace(weight, codec=codec.name, group=codec.group)
        return replace(kept(weight, misfit or ""), dtype="F16")

    def fallback_notes(self, weights: Sequence[Weight]) -> list[str]:
        notes = []
        types, quantized = self._wanted_types(weights), [w for w in weights if w.codec]
        fallen = [w for w in quantized if w.codec != types[self.layout.targets(w)[0].name]]
        share = sum(w.numel for w in fallen) / max(sum(w.numel for w in quantized), 1)
        if share > _MANY_FALL_BACK and not self.recipe.size:
            kinds = " and ".join(sorted({weight.codec for weight in fallen}))
            notes.append(
                f"{share:.0%} of the quantized weights lie in rows whose length is no multiple of "
                f"256. As in llama.cpp they fall back to {kinds}, so the file is larger than "
                f"{self.recipe.type} usually is."
            )
        return notes

    def revised(self, weight: Weight, peak: Peak) -> Weight:
        in_fp16 = weight.codec or weight.dtype == "F16"
        if not (is_written(weight) and in_fp16) or self.layout.sees_with(weight):
            return weight
        if (own := peak(weight.key)) > torch.finfo(torch.float16).max:
            raise BitkilnError(
                f"{weight.key} holds {own:.3g}, which is too large for the fp16 numbers of "
                f"{kind_of(weight)}. ",
                Use("type", "gguf_bf16"),
                ".",
            )
        if (
            own >= _SMALLEST_PEAK
            or not 0 < max(map(peak, self._stack_keys(weight))) < _SMALLEST_PEAK
        ):
            return weight
        return replace(kept(weight, "too small for fp16 scales"), dtype=self.wide(weight))

    def wide(self, weight: Weight) -> str:
        """The dense type for a tensor that is too small for fp16 scales."""
        stored = {self.source.tensors.infos[key].dtype for key in self._stack_keys(weight)}
        return "F16" if stored == {"F16"} else "BF16"

    def _stack_keys(self, weight: Weight) -> list[str]:
        """The keys of the weights that share this one's tensor in the file, and so its type."""
        names = self.source.names
        if not (expert := names.expert_of(weight.key)):
            return [weight.key]
        fused = names.keys[names.paths[weight.key]]
        return [key for key in fused if (names.expert_of(key) or expert)[1] == expert[1]]
