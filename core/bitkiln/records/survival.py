"""How much of a merged adapter an output holds."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Survival:
    share: float
    """The output's change from the base along the adapter's: 1 is all of it, and 0 none."""
    error: float
    """One standard error, from the noise of rounding."""

    def is_below(self, share: float) -> bool:
        return self.share + 2 * self.error < share

    @property
    def summary(self) -> str:
        if self.error > 0.25:
            return "The adapter's change is too small beside the rounding error to be measured."
        share = min(max(self.share, 0), 1)
        return f"{share:.0%} (\u00b1{self.error:.0%}) of the adapter's change survives rounding."
