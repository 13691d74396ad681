"""The output formats. A new one is a module, a line here, and its types in `records.types`."""

from bitkiln.formats.base import Format
from bitkiln.formats.bitsandbytes.write import Bitsandbytes
from bitkiln.formats.compressed_tensors.write import CompressedTensors
from bitkiln.records import types
from bitkiln.records.recipe import Recipe

FORMATS: dict[str, type[Format]] = {
    types.BITSANDBYTES: Bitsandbytes,
    types.COMPRESSED: CompressedTensors,
}


def format_for(recipe: Recipe, dtype: str) -> Format | None:
    """None for a dense output, and for GGUF, which is a file of its own kind: see `gguf`."""
    family = types.TYPES[recipe.type].family
    return None if family in (types.DENSE, types.GGUF) else FORMATS[family](recipe, dtype)
