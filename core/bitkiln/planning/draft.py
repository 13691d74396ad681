"""The part of a plan that depends on the library whose model it is."""

from dataclasses import dataclass

from bitkiln.planning.estimate import Size
from bitkiln.records.plan import Part, Pipeline, Weight


@dataclass(frozen=True)
class Draft:
    """Fields mean what they mean in `Plan`. Without `parts`, the budget chooses them."""

    loader: str
    weights: tuple[Weight, ...]
    types: tuple[str, ...]
    size: Size
    notes: tuple[str, ...] = ()
    walk_notes: tuple[str, ...] = ()
    """Notes that hold only if the model is run, to calibrate or to measure it."""
    can_calibrate: bool = False
    measures_text: bool = False
    always_measures: bool = False
    """Whether to measure unless told not to, however long it takes."""
    parts: tuple[Part, ...] = ()
    pipeline: Pipeline | None = None
