"""Gathering what a job did into its report, and writing that with the card."""

from collections.abc import Sequence
from dataclasses import replace

from bitkiln.evaluation.measure import Measured
from bitkiln.output.card import render_card
from bitkiln.output.collection import draw_plots, gather
from bitkiln.output.survival import survival_warnings, tally_survival
from bitkiln.output.verify import Verified
from bitkiln.records.command import command, shareable_recipe
from bitkiln.records.files import missing_weights
from bitkiln.records.plan import Plan
from bitkiln.records.results.report import Calibration, Report
from bitkiln.records.version import REPORT_FILE
from bitkiln.source.licence import merged_card
from bitkiln.source.side_files import CARD_FILE
from bitkiln.storage.publish.siblings import Siblings
from bitkiln.storage.text_files import write_json
from bitkiln.workspace import Workspace


def planned_files(plan: Plan) -> list[str]:
    """Every file of the output but the plots."""
    index = [plan.index_file] if plan.index_file else []
    weights = [part.file for part in plan.parts]
    config = [] if plan.standalone else ["config.json"]
    return sorted({*plan.side_files, *weights, *index, *config, CARD_FILE, REPORT_FILE})


def write_reports(
    workspaces: Sequence[Workspace], location: str, siblings: Siblings | None
) -> list[Report]:
    """Write one card and one report for a repo or folder, into the first workspace's output.

    `location` is what the card's snippet loads: the new repo's id, or the folder's name.
    """
    first, section = workspaces[0], list[str]()
    reports = [_report(workspace, location, siblings) for workspace in workspaces]
    stored, *others = *reports, *(siblings.listed if siblings else ())
    if others:
        stored, section = gather([stored, *others], first.output)
    else:
        stored = replace(
            stored, files=tuple(sorted({*stored.files, *draw_plots(stored, first.output)}))
        )
    card = render_card(stored, merged_card(first.repos)[0], location, first.format.library, section)
    (first.output / CARD_FILE).write_text(card, encoding="utf-8", newline="\n")
    write_json(first.output / REPORT_FILE, stored.to_dict())
    return [replace(report, files=stored.files) for report in reports]


def _report(workspace: Workspace, location: str, siblings: Siblings | None) -> Report:
    plan = workspace.plan
    measured = workspace.load_mark("measure", Measured) or Measured(None)
    calibration = workspace.load_mark("calibrate", Calibration)
    verified = workspace.load_mark("verify", Verified)
    assert verified
    text = workspace.load_mark("text", Calibration)
    recipe = shareable_recipe(plan, text.text if text else None)
    tally = tally_survival(workspace)
    survival = tally.result()
    return Report(
        source=plan.source,
        adapter=plan.adapter,
        recipe=recipe,
        kind=plan.kind,
        dtype=plan.dtype,
        parameters=plan.parameters,
        source_bytes=plan.source_bytes,
        output_bytes=verified.weight_bytes,
        bits_per_weight=plan.bits_per_weight,
        groups=tuple(plan.groups),
        kept=plan.kept,
        loads_in=plan.loads_in,
        calibration=calibration,
        quality=measured.quality,
        notes=_notes(workspace, measured, calibration)
        + verified.notes
        + ((survival.summary,) if survival else ()),
        warnings=(
            *survival_warnings(plan, tally),
            *_warnings(plan, measured, workspace.format.rounds_again),
        ),
        adapter_survival=survival,
        mix=plan.mix,
        snippet=workspace.format.snippet(plan, location),
        snippet_language=workspace.format.snippet_language,
        command=command(plan.source, recipe),
        files=tuple(planned_files(plan)),
        file=plan.parts[0].file if siblings else None,
        fingerprint=siblings.fingerprint if siblings else None,
    )


def _notes(
    workspace: Workspace, measured: Measured, calibration: Calibration | None
) -> tuple[str, ...]:
    notes = [*workspace.plan.notes, *(measured.quality.notes if measured.quality else ())]
    if measured.problem:
        notes.append(measured.problem)
    if pruning := workspace.sparsity().sentence():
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


def _warnings(plan: Plan, measured: Measured, rounds_again: bool) -> tuple[str, ...]:
    warnings = missing_weights(plan.files)
    if measured.quality and measured.quality.far_off:
        better = (
            "the calibrated method, "
            if plan.can_calibrate and plan.recipe.method == "nearest"
            else ""
        )
        warnings.append(
            f"This output is far from the original. Try {better}a type with more bits, or keeping "
            "the layers with the most error."
        )
    if rounds_again:
        warnings.append(
            f"This is a quant of a quant ({plan.source_format}), so its loss is compounded."
        )
    return tuple(warnings)
