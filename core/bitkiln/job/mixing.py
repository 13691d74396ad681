"""Settling a job's mix, once the sensitivities are known."""

from dataclasses import replace

from bitkiln.calibration.sensitivity import SENSITIVITY, Sensitivities
from bitkiln.planning.mix import Mixer
from bitkiln.planning.weights import decide
from bitkiln.workspace import Workspace


def settle_mix(workspace: Workspace) -> None:
    """Put it in the plan's place. A resumed job does so again, with the same result."""
    found, plan = workspace.load_mark(SENSITIVITY, Sensitivities), workspace.plan
    assert found
    paths = workspace.model.names.paths
    weights, mix = Mixer(workspace.format, decide(workspace.format)).choose(found.costs, paths)
    note = f"The mix is not measured, because {found.problem}. Bits are spread evenly instead."
    notes = dict.fromkeys([*plan.notes, *[note] * bool(found.problem)])
    workspace.plan = replace(plan, weights=weights, mix=mix, notes=tuple(notes))
    vars(workspace).pop("weights", None)
    workspace.save()
