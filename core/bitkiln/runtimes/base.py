"""What bitkiln knows of a program that runs its outputs."""

from dataclasses import dataclass
from pathlib import Path

from bitkiln.records.choice import Memory

# Activations and the allocator's waste, then the driver and its kernels.
_WORKING_SHARE, _RUNTIME_BYTES = 0.1, 2**30


@dataclass(frozen=True, kw_only=True)
class Runnable:
    """An output, as a command names it."""

    location: str
    """A Hub id, a folder's absolute path, or `./name` for lines that are run inside that folder."""
    file: str = ""
    """For a runtime that loads one file."""
    type: str = ""
    """As that runtime spells it."""
    chats: bool = True

    @property
    def on_hub(self) -> bool:
        return not (self.location.startswith("./") or Path(self.location).is_absolute())

    @property
    def target(self) -> str:
        """The Hub id or the folder. A card's lines say `.`, and so hold when the folder moves."""
        return "." if self.location.startswith("./") else self.location


class Runtime:
    name: str
    label: str
    formats: tuple[str, ...]
    """Those that it loads."""
    ladder: tuple[str, ...]
    """The types to choose among, the closest to the original first."""
    usual: tuple[str, ...]
    """The choice where memory is not given: the first that the model can take."""
    unpacks: tuple[str, ...] = ()
    """Formats that it holds at their dense size."""
    diffusion = False

    def run_line(self, model: Runnable) -> str | None:
        """None for a library, which takes the card's Python snippet."""
        return None

    def memory(self, weights: int, kv_cache: int = 0, device: int = 0) -> Memory:
        """What running takes on a device with that much memory. All are in bytes."""
        working = int(_WORKING_SHARE * (weights + kv_cache)) + self.reserved(device)
        return Memory(weights=weights, kv_cache=kv_cache, runtime=working, device=device)

    def room_for_weights(self, kv_cache: int, device: int) -> int:
        """Negative where the rest alone is too much."""
        return int((device - self.reserved(device)) / (1 + _WORKING_SHARE)) - kv_cache

    def least_device(self, weights: int, kv_cache: int) -> int:
        """The memory that just holds them."""
        device = 0
        while not (memory := self.memory(weights, kv_cache, device)).fits:
            device = memory.needed
        return device

    def reserved(self, device: int) -> int:
        """What the runtime and the system take, whatever the model."""
        return _RUNTIME_BYTES
