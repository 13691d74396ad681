"""The output's README.md."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import yaml

from bitkiln.output.plots import BITS_PLOT
from bitkiln.records import types
from bitkiln.records.mix import Sensitivity
from bitkiln.records.plan import Origin
from bitkiln.records.results.report import Report
from bitkiln.records.version import REPORT_FILE
from bitkiln.records.wording import (
    code,
    fenced,
    kept_table,
    plain,
    quality_table,
    size_change,
    table,
)
from bitkiln.source.card import SourceCard
from bitkiln.source.side_files import PLOT_FILE


def render_card(
    report: Report, source: SourceCard, location: str, library: str, files: Sequence[str] = ()
) -> str:
    """`files` is the section that lists a repo's several types."""
    header = yaml.safe_dump(_metadata(report, source, library), sort_keys=False, allow_unicode=True)
    shell_line = types.TYPES[report.recipe.type].shell_line.format(shlex.quote(location))
    sections = [
        f"---\n{header}---",
        f"# {plain(location.rpartition('/')[2])}",
        _introduction(report),
        *files,
        *(f"> [!WARNING]\n> **{plain(warning)}**" for warning in report.warnings),
        "## Use",
        f"It loads in {report.loads_in}, with no code from bitkiln.",
        shell_line and fenced(shell_line, "sh"),
        fenced(report.snippet, report.snippet_language),
        "## Quality",
        *_quality(report),
        "## How it was made",
        table(("Setting", "Value"), _settings(report)),
        f"![Bits by layer]({BITS_PLOT})" if report.mix else "",
        kept_table(report.kept) if report.recipe.type != "none" else "",
        "\n".join(f"- {plain(note)}" for note in report.notes),
        f"To make it again (all figures are also in `{REPORT_FILE}`):",
        fenced(report.command, "sh"),
    ]
    if source.text.strip():
        sections += ["## The original model's card", source.text.strip()]
    return "\n\n".join(filter(None, sections)) + "\n"


def _metadata(report: Report, source: SourceCard, library: str) -> dict[str, Any]:
    family = types.TYPES[report.recipe.type].family
    metadata: dict[str, Any] = {}
    if report.source.on_hub:
        metadata["base_model"] = report.source.name
        if family != types.DENSE:
            metadata["base_model_relation"] = "quantized"
    metadata |= source.metadata
    if task := types.TYPES[report.recipe.type].pipeline_tag:
        metadata["pipeline_tag"] = task
    metadata["library_name"] = library
    metadata["tags"] = ["bitkiln"] + [family, report.recipe.type] * (family != types.DENSE)
    return metadata


def _introduction(report: Report) -> str:
    merged = f", merged with {_link(report.adapter)}," if report.adapter else ""
    form = (
        f"in {report.dtype}"
        if report.recipe.type == "none"
        else f"quantized to {'a measured mix, named ' * bool(report.mix)}{report.recipe.type}"
    )
    if report.others:
        return f"{_link(report.source)}{merged} in {len(report.others) + 1} types, made by bitkiln."
    return (
        f"{_link(report.source)}{merged} {form} by bitkiln: "
        f"{size_change(report.source_bytes, report.output_bytes)}."
    )


def _link(origin: Origin) -> str:
    if not origin.on_hub:
        return code(origin.name)
    return f"[{plain(origin.name)}](https://huggingface.co/{quote(origin.name)})"


def _quality(report: Report) -> list[str]:
    checked = "Every tensor's name, shape and dtype was checked against the output's config."
    if not (quality := report.quality):
        return [f"Quality was not measured. {checked}"]
    method = (
        "The original and these files were run in fp32 on model-written prose, chat, code, maths "
        "and several languages that no calibration saw. Lower KL is closer; \u00b1 is one "
        "standard error."
    )
    if quality.kind == "weights":
        method = ""
    elif quality.kind != "text":
        method = f"The original and these files were run in fp32 on {plain(quality.inputs)}."
    elif quality.inputs:
        method += (
            f" The figures with a picture are over a description of each of {plain(quality.inputs)}"
            ", at most 512 pixels wide and not cut into tiles."
        )
    return [
        quality.summary,
        quality_table(quality),
        f"![Error by layer]({PLOT_FILE})",
        " ".join(filter(None, [method, plain(quality.credit), checked])),
    ]


def _shares(mix: Sequence[Sensitivity]) -> str:
    counts = Counter[str]()
    for row in mix:
        counts[row.type] += row.weights
    shares = (f"{count / counts.total():.0%} {plain(kind)}" for kind, count in counts.most_common())
    return ", ".join(shares)


def _settings(report: Report) -> list[tuple[str, str]]:
    recipe, calibration = report.recipe, report.calibration
    four_bit = recipe.type in ("nf4", "fp4")
    commit = report.source.commit
    tree = f"https://huggingface.co/{quote(report.source.name)}/tree/{quote(commit or '')}"
    rows = {
        "Source commit": commit and f"[{code(commit)}]({tree})",
        "Type": recipe.type,
        "Mix": report.mix and _shares(report.mix),
        "Method": recipe.type != "none" and recipe.method,
        "Calibration": calibration
        and plain(calibration.inputs or f"{calibration.tokens:,} tokens of {calibration.text}"),
        "Dtype": report.dtype,
        "Weights per scale": ", ".join(map(str, report.groups)),
        "Double quantization": four_bit and ("on" if recipe.double_quant else "off"),
        "Storage": four_bit and recipe.quant_storage,
        "Parameters": f"{report.parameters:,}",
        "Size of the weights": size_change(report.source_bytes, report.output_bytes),
        "Bits per weight (linear layers)": report.bits_per_weight
        and f"{report.bits_per_weight:.2f}",
        "bitkiln": report.bitkiln,
    }
    return [(name, str(value)) for name, value in rows.items() if value]
