"""What a plan chose for a runtime and a memory size, and among what."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Memory:
    """What running an output takes, beside what the device has. All in bytes."""

    weights: int
    kv_cache: int
    runtime: int
    """All the rest, `reserve` included."""
    device: int
    reserve: int = 0
    """What the system and the drivers keep, and the runtime's process does not use."""

    @property
    def needed(self) -> int:
        return self.weights + self.kv_cache + self.runtime

    @property
    def fits(self) -> bool:
        return self.needed <= self.device


@dataclass(frozen=True, kw_only=True)
class Candidate:
    type: str
    output_bytes: int
    seconds: float
    loads_in: str
    fits: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Choice:
    why: str
    """What the choices cost in quality, if that is much, and then the reasons for them."""
    memory: Memory | None = None
    context: int = 0
    """The tokens that the KV cache is sized for."""
    candidates: tuple[Candidate, ...] = ()
