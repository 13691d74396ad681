"""From a device's memory to the bytes that are left for weights."""

from dataclasses import dataclass

from bitkiln.records.choosing.choice import Memory

# Activations and the allocator's waste, then the driver and its kernels.
_WORKING_SHARE, _RUNTIME_BYTES = 0.1, 2**30


@dataclass(frozen=True)
class Budget:
    """In bytes. `system_share` is the part of the device that its operating system keeps."""

    device: int
    kv_cache: int = 0
    system_share: float = 0

    @property
    def weights(self) -> int:
        """The most that fits. It is negative where the rest alone is too much."""
        return int((self.device - self._reserved) / (1 + _WORKING_SHARE)) - self.kv_cache

    def memory(self, weights: int) -> Memory:
        working = int(_WORKING_SHARE * (weights + self.kv_cache))
        return Memory(weights, self.kv_cache, working + self._reserved, self.device)

    @property
    def _reserved(self) -> int:
        return max(_RUNTIME_BYTES, int(self.system_share * self.device))
