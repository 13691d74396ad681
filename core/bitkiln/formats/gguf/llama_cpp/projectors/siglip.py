"""The projectors of Idefics3 and SmolVLM, Gemma 3 and LFM2-VL, whose towers are SigLIP's."""

import math
from collections.abc import Mapping

from bitkiln.formats.gguf.llama_cpp.families.base import Settings, Target
from bitkiln.formats.gguf.llama_cpp.projectors.base import Projector


class Idefics3(Projector):
    name = "idefics3"
    model_types = ("idefics3", "smolvlm")
    names: Mapping[str, str] = {**Projector.names, "modality_projection.proj": "mm.model.fc"}

    def settings(self) -> Settings:
        longest = (self.processor.get("size") or {}).get("longest_edge", self.vision.image_size)
        own = {"projector.scale_factor": self.config.scale_factor, "preproc_image_size": longest}
        return super().settings() | own


class Gemma3(Projector):
    name = "gemma3"
    model_types = ("gemma3",)
    names: Mapping[str, str] = {
        **Projector.names,
        "mm_input_projection_weight": "mm.input_projection.weight",
        "mm_soft_emb_norm": "mm.soft_emb_norm",
    }

    def settings(self) -> Settings:
        side = self.vision.image_size // self.vision.patch_size
        factor = side // math.isqrt(self.config.mm_tokens_per_image)
        return super().settings() | {"projector.scale_factor": factor}

    def arrange(self, target: Target) -> list[Target]:
        return [target.plus_one() if target.kind == "mm.soft_emb_norm" else target]


class Lfm2(Projector):
    name = "lfm2"
    model_types = ("lfm2_vl",)
    names: Mapping[str, str] = {
        **Projector.names,
        "multi_modal_projector.layer_norm": "mm.input_norm",
        **{f"linear_{number}": f"mm.{number}" for number in (1, 2)},
    }

    def settings(self) -> Settings:
        side = math.isqrt(self.vision.num_patches) * self.vision.patch_size
        own = {"image_size": side, "projector.scale_factor": self.config.downsample_factor}
        return super().settings() | own

    def arrange(self, target: Target) -> list[Target]:
        return [self.as_kernel(target) if target.name == "v.patch_embd.weight" else target]
