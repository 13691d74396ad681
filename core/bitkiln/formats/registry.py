"""Every format that bitkiln writes or reads.

Writers and readers are listed by name, so that listing the types does not import torch.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bitkiln.formats import bitsandbytes, compressed_tensors, fp8, gguf, mlx
from bitkiln.formats.reading.readers import READERS, imported
from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe
from bitkiln.records.types import DENSE, TYPES, QuantType

if TYPE_CHECKING:
    from bitkiln.formats.base import Format
    from bitkiln.formats.reading.source import Source

_NONE = QuantType(
    "none",
    DENSE,
    "no quantization: change the dtype, merge an adapter or restore a quant",
    "anything that loads the original",
)
_WRITERS: list[tuple[tuple[str, ...], Any]] = []


def register(types: Sequence[QuantType], writer: Any = None, reader: Any = None) -> None:
    """`writer` is a `Format` class and `reader` a `Reader`, or `module:name` in this package."""
    TYPES.update({kind.name: kind for kind in types})
    if writer:
        _WRITERS.append((tuple(kind.name for kind in types), writer))
    if reader:
        READERS.append(reader)


register(bitsandbytes.TYPES, "bitsandbytes.write:Bitsandbytes", "bitsandbytes.read:READER")
register(
    compressed_tensors.TYPES,
    "compressed_tensors.write:CompressedTensors",
    "compressed_tensors.read:READER",
)
register(fp8.TYPES, "fp8.write:Fp8Block", "fp8.read:READER")
register(gguf.TYPES, "gguf.llama_cpp.write:LlamaCpp")
register(gguf.FOR_IMAGES, "diffusion.gguf:DiffusersGguf")
register(bitsandbytes.TYPES, "diffusion.bitsandbytes:DiffusersBitsandbytes")
register(mlx.TYPES, "mlx.write:Mlx", "mlx.read:READER")
register([_NONE], "dense:Dense")
register([_NONE], "dense:DiffusersDense")
for _name in ("mxfp4", "awq", "gptq", "aqlm", "vptq"):
    register([], reader=f"{_name}:READER")


def types_for(source: "Source") -> tuple[str, ...]:
    """The types of every format that can hold this source."""
    from bitkiln.formats.reading.source import Whole

    if isinstance(source, Whole):
        first, *others = map(types_for, source.denoisers.values())
        return tuple(name for name in first if all(name in own for own in others))
    fitting = (names for names, writer in _writers(source) if not writer.obstacle(source))
    return tuple(name for names in fitting for name in names)


def format_for(recipe: Recipe, source: "Source") -> "Format[Any]":
    """The source decides between formats that share a type. It may have been opened for any."""
    from bitkiln.formats.reading.source import Model, Whole

    if isinstance(source, Whole):
        from bitkiln.formats.diffusion.pipeline import WholePipeline

        return WholePipeline(recipe, source, format_for)
    if isinstance(source, Model):
        source = source.with_experts(split=TYPES[recipe.type].splits_experts)
    writer = next((writer for names, writer in _writers(source) if recipe.type in names), None)
    problem = (
        writer.obstacle(source) if writer else f"{recipe.type} is not for {source.kind} models"
    )
    if problem or not writer:
        raise BitkilnError(f"{problem}. For this model ", Use("type", types_for(source)), ".")
    if recipe.original_keys:
        from bitkiln.formats.diffusion.comfyui import ComfyGguf

        return ComfyGguf.of(recipe, source)
    return writer(recipe, source)


def _writers(source: object) -> list[tuple[tuple[str, ...], "type[Format[Any]]"]]:
    loaded = ((names, imported(writer)) for names, writer in _WRITERS)
    return [(names, writer) for names, writer in loaded if isinstance(source, writer.source_type)]
