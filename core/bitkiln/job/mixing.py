"""Settling a job's mix, once the sensitivities are known."""

from dataclasses import replace

from bitkiln.calibration.sensitivity import SENSITIVITY, Sensitivities
from bitkiln.part import Part
from bitkiln.planning.assign.mix import Mixer
from bitkiln.planning.assign.weights import decide


def settle_mix(part: Part) -> None:
    """Replace the plan's guess with the measured mix. A resumed job gets the same one."""
    found, plan = part.load_mark(SENSITIVITY, Sensitivities), part.plan
    assert found
    paths = part.model.names.paths
    weights, mix = Mixer(part.format, decide(part.format)).choose(found.costs, paths)
    note = f"The mix is not measured, because {found.problem}. Bits are spread evenly instead."
    notes = dict.fromkeys([*plan.notes, *[note] * bool(found.problem)])
    part.plan = replace(plan, weights=weights, mix=mix, notes=tuple(notes))
    vars(part).pop("weights", None)
    part.save()
