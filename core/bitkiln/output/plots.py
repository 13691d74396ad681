"""The plots: error by layer, and loss against size."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitkiln.records.mix import Sensitivity
from bitkiln.records.results.comparison import Compared
from bitkiln.records.results.quality import ORIGINAL, Quality
from bitkiln.records.results.report import Report

_COLOUR = "#c2410c"
_MOST_ROWS = 24


def plot_layers(quality: Quality, path: Path) -> None:
    figure, axes = _figure(3)
    axes.bar(range(len(quality.layers)), [100 * row.error for row in quality.layers], color=_COLOUR)
    axes.xaxis.get_major_locator().set_params(integer=True)
    what = (
        "Weight error of each block"
        if quality.kind == "weights"
        else "Error of each block's output"
    )
    axes.set(
        title=f"{what}, against {quality.baseline}", xlabel="Block", ylabel="Relative error (%)"
    )
    figure.savefig(path)


def plot_bits(mix: Sequence[Sensitivity], path: Path) -> None:
    """A row for each kind of layer. A tensor outside the blocks fills its row."""
    kinds: dict[str, list[Sensitivity]] = {}
    for row in mix:
        kinds.setdefault(re.sub(r"(?<![^.])\d+\.|[$]", "", row.name), []).append(row)
    names = sorted(kinds, key=lambda kind: -sum(row.weights for row in kinds[kind]))[:_MOST_ROWS]
    bits = np.full((len(names), max(row.block or 0 for row in mix) + 1), np.nan)
    for line, name in zip(bits, names, strict=True):
        for row in kinds[name]:
            line[slice(None) if row.block is None else row.block] = 8 * row.bytes / row.weights
    figure, axes = _figure(1.2 + 0.25 * len(names))
    figure.colorbar(axes.imshow(bits, "Oranges", aspect="auto"), label="Bits per weight")
    axes.set_yticks(range(len(names)), [name[-40:] for name in names], fontsize="small")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(title="Bits that each layer got", xlabel="Block")
    axes.grid(False)
    figure.savefig(path)


def plot_comparison(results: Sequence[Compared], path: Path) -> None:
    """With long windows, KL by position is drawn beneath."""
    long = [row.quality.by_position for row in results if row.quality and row.quality.by_position]
    figure, axes = _figure(7.5 if long else 4.5, rows=1 + bool(long))
    if long:
        beneath = figure.axes[1]
        for runs in long:
            beneath.plot(*zip(*runs, strict=True), "o-")
        beneath.set(xlabel="Position, up to", ylabel="Mean KL", ylim=(0, None))
    for row, marker in zip(results, "osD^vP*X" * len(results), strict=False):
        label = row.name if len(row.name) < 60 else "..." + row.name[-57:]
        # A dollar sign would start a formula, and a leading underscore would hide the entry.
        label = " " + label.replace("$", r"\$")
        name, loss = row.quality.loss if row.quality else ("KL divergence", row.kl)
        axes.errorbar(
            row.weight_bytes / 1e6, loss, row.kl_error, fmt=marker, capsize=3, label=label
        )
        axes.set(xlabel="Size of the weights (MB)", ylabel=name)
    _title_distance(axes, [row.quality for row in results])
    axes.set_ylim(bottom=0)
    axes.margins(x=0.15)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path)


def plot_sizes(reports: Sequence[Report], path: Path) -> None:
    figure, axes = _figure(4)
    rows = sorted(
        (report.size / 1e6, max(report.quality.loss[1], 1e-6), report.recipe.type)
        for report in reports
        if report.quality
    )
    axes.plot([row[0] for row in rows], [row[1] for row in rows], "o:", color=_COLOUR)
    for size, loss, name in rows:
        axes.annotate(name, (size, loss), xytext=(6, 6), textcoords="offset points")
    label = next((report.quality.loss[0] for report in reports if report.quality), "")
    axes.set(xlabel="File size (MB)", ylabel=label, yscale="log")
    _title_distance(axes, [report.quality for report in reports])
    axes.margins(0.15)
    figure.savefig(path)


def _title_distance(axes: Any, qualities: Sequence[Quality | None]) -> None:
    baseline = next((quality.baseline for quality in qualities if quality), ORIGINAL)
    axes.set_title(f"Distance from {baseline}: lower left is better")


def _figure(height: float, rows: int = 1) -> tuple[Any, Any]:
    # Not pyplot, which keeps every figure alive and may open a window.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, height), dpi=120, layout="constrained")
    for axes in figure.subplots(rows, squeeze=False)[:, 0]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.set_axisbelow(True)
    return figure, figure.axes[0]
