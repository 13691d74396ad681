"""How much of a pipeline measuring runs, and whether a job has the time for that."""

from dataclasses import replace

from bitkiln.formats.reading.source import Source, Whole
from bitkiln.planning.cost.measuring import fits_its_time
from bitkiln.planning.cost.speed import speed_of
from bitkiln.records.advice import Message, Use
from bitkiln.records.plan import Plan
from bitkiln.wording.units import human_seconds

PROMPTS = ("A potter opens a kiln at dawn, in a snowy yard", "A red tram, as a flat poster")
STEPS = 3
LATENT_SIDE = 32
PROMPT_TOKENS = 128


def with_denoising(plan: Plan, source: Source, *, asked: bool) -> Plan:
    if not (isinstance(source, Whole) and plan.measure and plan.pipeline):
        return plan
    # Both pipelines, and each with and without its prompt.
    runs, speed, seconds = 4 * len(PROMPTS), speed_of("cpu"), 0.0
    for name, model in source.models.items():
        weights = sum(info.numel for info in model.tensors.infos.values())
        tokens, passes = PROMPT_TOKENS, runs
        if name in source.denoisers:
            tokens, passes = tokens + LATENT_SIDE**2 // 4, runs * STEPS // len(source.denoisers)
        seconds += passes * weights * (tokens / speed.products + 1 / speed.decoded)
    cpu = replace(plan.cpu, measure=plan.cpu.measure + seconds)
    denoising = replace(plan, cpu=cpu, pipeline=replace(plan.pipeline, denoises=True))
    if asked or fits_its_time([replace(denoising, measure_stride=1)]):
        return denoising
    note = Message(
        "Only the weights' error is measured. Running a few denoising steps adds about "
        f"{human_seconds(seconds)}. To have that, ",
        Use("measure", True),
        ".",
    )
    return replace(plan, notes=(*plan.notes, note))
