"""transformers and diffusers, which load a model from Python, and ComfyUI."""

from bitkiln.records.types import BITSANDBYTES, COMPRESSED, DENSE, FP8, GGUF
from bitkiln.runtimes.base import Runtime


class Transformers(Runtime):
    name = label = "transformers"
    formats = (BITSANDBYTES, COMPRESSED, FP8, DENSE)
    ladder = ("int8", "nf4")
    usual = ("nf4",)
    unpacks = (COMPRESSED,)


class Diffusers(Runtime):
    name = label = "diffusers"
    formats: tuple[str, ...] = (GGUF, BITSANDBYTES, DENSE)
    ladder = ("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "iq4_xs")
    usual = ("q8_0",)
    diffusion = True


class ComfyUi(Diffusers):
    name, label = "comfyui", "ComfyUI"
    formats = (GGUF,)
