"""Every format that bitkiln reads from safetensors. A new one is a module and a line here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bitkiln.formats import aqlm, awq, fp8, gptq, vptq
from bitkiln.formats.bitsandbytes import read as bitsandbytes
from bitkiln.formats.compressed_tensors import read as compressed_tensors
from bitkiln.formats.reading.packed import Reader
from bitkiln.records.types import BITSANDBYTES, COMPRESSED

Question = Callable[[Mapping[str, Any]], bool]


@dataclass(frozen=True)
class Format:
    name: str
    methods: tuple[str, ...]
    """The values of `quant_method` that mean it."""
    find: Reader
    rounds_activations: Question = lambda config: False
    packs_weights: Question = lambda config: True


FORMATS = (
    Format(
        BITSANDBYTES,
        ("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit"),
        bitsandbytes.find,
        bitsandbytes.rounds_activations,
    ),
    Format(
        COMPRESSED,
        ("compressed-tensors", "compressed_tensors", "sparseml"),
        compressed_tensors.find,
        compressed_tensors.rounds_activations,
        compressed_tensors.packs_weights,
    ),
    Format("fp8", ("fp8",), fp8.find, rounds_activations=lambda config: True),
    Format("awq", ("awq",), awq.find),
    Format("gptq", ("gptq",), gptq.find),
    Format("aqlm", ("aqlm",), aqlm.find),
    Format("vptq", ("vptq",), vptq.find),
)
