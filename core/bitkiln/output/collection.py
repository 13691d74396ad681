"""The plots of an output, and the card's list of its several types."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bitkiln.output.plots import plot_bits, plot_layers, plot_sizes
from bitkiln.records.file_names import BITS_PLOT, ERROR_PLOT, SIZES_PLOT
from bitkiln.records.results.report import Report
from bitkiln.wording.tables import recommended


def gathered(reports: Sequence[Report]) -> Report:
    """The recommended type's report, with the rest as its `others`."""
    best = recommended(reports)[0]
    rest = sorted((r for r in reports if r is not best), key=lambda r: r.recipe.type)
    return replace(best, others=tuple(replace(own, files=tuple(own.own_files)) for own in rest))


def draw_plots(report: Report, folder: Path) -> None:
    if report.quality:
        plot_layers(report.quality, folder / ERROR_PLOT)
    if report.mix:
        plot_bits(report.mix, folder / BITS_PLOT)
    if len(measured := [r for r in (report, *report.others) if r.quality and r.quality.ran]) > 1:
        plot_sizes(measured, folder / SIZES_PLOT)
