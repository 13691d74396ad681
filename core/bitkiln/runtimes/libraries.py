"""transformers and diffusers, which load a model from Python."""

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
    formats = (GGUF, DENSE)
    ladder = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
    usual = ("q8_0",)
    diffusion = True
