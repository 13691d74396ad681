"""The plots: error by layer, and loss against size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bitkiln.records.results.comparison import Compared
from bitkiln.records.results.quality import Quality
from bitkiln.records.results.report import Report

_COLOUR = "#c2410c"


def plot_layers(quality: Quality, path: Path) -> None:
    figure, axes = _figure(3)
    axes.bar(range(len(quality.layers)), [100 * row.error for row in quality.layers], color=_COLOUR)
    axes.xaxis.get_major_locator().set_params(integer=True)
    what = (
        "Weight error of each block"
        if quality.kind == "weights"
        else "Error of each block's output"
    )
    axes.set(title=what, xlabel="Block", ylabel="Relative error (%)")
    figure.savefig(path)


def plot_comparison(results: Sequence[Compared], path: Path) -> None:
    figure, axes = _figure(4.5)
    for row, marker in zip(results, "osD^vP*X" * len(results), strict=False):
        label = row.name if len(row.name) < 60 else "..." + row.name[-57:]
        # A dollar sign would start a formula, and a leading underscore would hide the entry.
        label = " " + label.replace("$", r"\$")
        name, loss = row.quality.loss if row.quality else ("KL divergence", row.kl)
        axes.errorbar(row.bits_per_weight, loss, row.kl_error, fmt=marker, capsize=3, label=label)
        axes.set(xlabel="Bits per weight", ylabel=name)
    axes.set_title("Distance from the original: lower left is better")
    axes.set_ylim(bottom=0)
    axes.margins(x=0.15)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path)


def plot_sizes(reports: Sequence[Report], path: Path) -> None:
    figure, axes = _figure(4)
    rows = sorted(
        (report.output_bytes / 1e6, max(report.quality.loss[1], 1e-6), report.recipe.type)
        for report in reports
        if report.quality
    )
    axes.plot([row[0] for row in rows], [row[1] for row in rows], "o:", color=_COLOUR)
    for size, loss, name in rows:
        axes.annotate(name, (size, loss), xytext=(6, 6), textcoords="offset points")
    label = next((report.quality.loss[0] for report in reports if report.quality), "")
    axes.set(xlabel="File size (MB)", ylabel=label, yscale="log")
    axes.set_title("Distance from the original: lower left is better")
    axes.margins(0.15)
    figure.savefig(path)


def _figure(height: float) -> tuple[Any, Any]:
    # Not pyplot, which keeps every figure alive and may open a window.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, height), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes
