"""The readers of quantized checkpoints. `formats.registry` lists them, and this loads them."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bitkiln.formats.reading.packed import Reader

READERS: list[Any] = []


def readers() -> list["Reader"]:
    return list(map(imported, READERS))


def imported(entry: Any) -> Any:
    return resolve_name(f"bitkiln.formats.{entry}") if isinstance(entry, str) else entry
