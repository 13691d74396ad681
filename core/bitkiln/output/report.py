"""Gathering what a job did for one type into its report."""

from bitkiln.evaluation import accuracy
from bitkiln.evaluation.measure import Measured
from bitkiln.options import CONTEXT
from bitkiln.output.survival import survival_warnings, tally_survival
from bitkiln.output.verify import Verified
from bitkiln.part import Part
from bitkiln.planning.cost.kv_cache import load_of
from bitkiln.records import tasks
from bitkiln.records.command import command, shareable_recipe
from bitkiln.records.errors import BitkilnError
from bitkiln.records.files import missing_weights
from bitkiln.records.plan import Plan
from bitkiln.records.results.report import Calibration, Report
from bitkiln.records.serving import Serving
from bitkiln.records.types import GGUF, TYPES
from bitkiln.runtimes import RUNTIMES
from bitkiln.storage.file_kinds import is_projector
from bitkiln.storage.local_paths import text_without_paths

_LONGEST_PROMPT = 2000


def report_of(part: Part, fingerprint: str | None) -> Report:
    """Without what depends on the destination. Types with a `fingerprint` can share one."""
    plan = part.plan
    measured = part.load_mark("measure", Measured) or Measured(None)
    calibration = part.load_mark("text" if plan.recipe.imatrix else "calibrate", Calibration)
    verified = part.load_mark("verify", Verified)
    assert verified
    text = part.load_mark("text", Calibration)
    recipe = shareable_recipe(plan, text.text if text else None)
    tally = tally_survival(part)
    survival = tally.result()
    notes = (*_notes(part, measured, calibration), *verified.notes)
    notes += (survival.summary,) if survival else ()
    tested = part.load_mark(accuracy.MARK, accuracy.Tested) or accuracy.Tested()
    notes += (tested.problem,) if tested.problem else ()
    generates = _generates(part)
    return Report(
        source=plan.source,
        adapter=plan.adapter,
        recipe=recipe,
        kind=plan.kind,
        dtype=plan.dtype,
        parameters=plan.parameters,
        source_bytes=plan.source_bytes,
        output_bytes=verified.weight_bytes,
        file_bytes=verified.file_bytes,
        bits_per_weight=plan.bits_per_weight,
        groups=tuple(plan.groups),
        kept=plan.kept,
        loads_in=plan.loads_in,
        calibration=calibration,
        quality=measured.quality,
        notes=tuple(map(_publishable, notes)),
        warnings=(
            *survival_warnings(plan, tally),
            *_warnings(plan, measured, part.format.rounds_again),
        ),
        adapter_survival=survival,
        mix=plan.mix,
        snippet="",
        snippet_language=part.format.snippet_language,
        command=command(plan.source, recipe),
        files=(),
        file=plan.shards[0].file if fingerprint else None,
        projector=next(filter(is_projector, (own.file for own in plan.shards)), None),
        memory_bytes=_memory(part, verified.file_bytes) if generates else None,
        prompt_format=_prompt_format(part) if generates else None,
        fingerprint=fingerprint,
        accuracies=tested.accuracies or None,
        unranked_tasks=tested.unranked or None,
        serving=plan.serving if plan.serving != Serving() else None,
    )


def _generates(part: Part) -> bool:
    """Whether it is a file from which llama.cpp generates text."""
    runnable = part.format.runnable(part.plan, ".")
    return bool(runnable.architecture) and not runnable.task


def _memory(part: Part, weights: int) -> int:
    runtime, context = RUNTIMES["llama.cpp"], part.plan.serving.context or CONTEXT
    load = load_of(part.model.config, runtime, context, slides=part.format.slides)
    memory = runtime.memory(weights, load, Serving())
    return memory.needed - memory.reserve


def _prompt_format(part: Part) -> str | None:
    turns = [{"role": "system", "content": "{system}"}, {"role": "user", "content": "{prompt}"}]
    try:
        template = part.model.beside.chat_template
    except BitkilnError:
        # A GGUF source may have a vocabulary that only llama.cpp reads.
        return None
    no_date = {f"%{letter}": f"{{{letter}}}" for letter in "YmdbB"}
    prompt = template.render(turns, no_date) or template.render(turns[1:], no_date)
    return prompt if prompt and len(prompt) <= _LONGEST_PROMPT else None


def _publishable(note: str) -> str:
    """A note that has no path stays the same object, and so keeps its options as data."""
    return note if (clean := text_without_paths(note)) == note else clean


def _notes(part: Part, measured: Measured, calibration: Calibration | None) -> tuple[str, ...]:
    notes = [*part.plan.notes, *(measured.quality.notes if measured.quality else ())]
    if measured.problem:
        notes.append(measured.problem)
    if pruning := part.sparsity().sentence():
        notes.append(pruning)
    if calibration and calibration.starved_experts:
        notes.append(
            f"{calibration.starved_experts} experts saw too few calibration tokens, and got a "
            "scale search alone."
        )
    if calibration and calibration.fallback_layers:
        notes.append(
            f"{len(calibration.fallback_layers)} layers had unusable statistics and were rounded "
            f"plainly, {calibration.fallback_layers[0]} first."
        )
    return tuple(dict.fromkeys(notes))


def _ranks_in_llama_cpp(plan: Plan) -> bool:
    wide = (plan.bits_per_weight or 8) >= 8
    return wide and plan.task == tasks.RANKING.name and TYPES[plan.recipe.type].format == GGUF


def _warnings(plan: Plan, measured: Measured, rounds_again: bool) -> tuple[str, ...]:
    # The names of a local folder's other files are for its owner alone.
    origins = {False: plan.source, True: plan.adapter or plan.source}
    warnings = missing_weights(file for file in plan.files if origins[file.of_adapter].on_hub)
    if measured.quality and measured.quality.far_off and _ranks_in_llama_cpp(plan):
        warnings.append(
            f"This output is far from {plan.baseline}, and more bits would not help. For a close "
            "one, take w8a16, which sentence-transformers and vLLM load."
        )
    elif measured.quality and measured.quality.far_off:
        closer = (m for m in plan.methods if plan.recipe.method not in (m, "calibrated"))
        better = next((f"the {method} method, " for method in closer), "")
        warnings.append(
            f"This output is far from {plan.baseline}. Try {better}a type with more bits, or "
            "keeping the layers with the most error."
        )
    if rounds_again:
        warnings.append(
            f"This is a quant of a quant ({plan.source_format}), so its loss is compounded."
        )
    return tuple(warnings)
