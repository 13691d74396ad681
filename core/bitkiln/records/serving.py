"""Where an output is to run, as far as its run lines and its memory depend on that."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Serving:
    context: int | None = None
    """Without one, the runtime keeps its own default."""
    memory: int | None = None
    """Of each GPU, or of the computer."""
    gpus: int = 1
    mac: bool = False
