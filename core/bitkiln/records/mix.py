"""What a size budget gave each tensor, and why."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sensitivity:
    """A tensor, or several that must share their type."""

    name: str
    block: int | None
    weights: int
    bytes: int
    type: str
    """The type that it got."""
    kl: dict[str, float]
    """What each type is estimated to add to the model's KL. Empty if it was not measured."""
