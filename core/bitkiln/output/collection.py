"""The card and the report of a repo or folder that holds several types, one file each."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bitkiln.output.plots import BITS_PLOT, plot_bits, plot_layers, plot_sizes
from bitkiln.records.results.report import Report
from bitkiln.records.wording import code, recommended, types_table
from bitkiln.source.side_files import PLOT_FILE

SIZES_PLOT = "bitkiln-sizes.png"


def draw_plots(report: Report, folder: Path) -> set[str]:
    """Those of one type. Returns their names."""
    if report.quality:
        plot_layers(report.quality, folder / PLOT_FILE)
    if report.mix:
        plot_bits(report.mix, folder / BITS_PLOT)
    return {name for name, drawn in ((PLOT_FILE, report.quality), (BITS_PLOT, report.mix)) if drawn}


def gather(reports: Sequence[Report], folder: Path) -> tuple[Report, list[str]]:
    """Draw the plots. Returns the recommended type's report with the rest, and the card's list."""
    best, reason = recommended(reports)
    files = {name for report in reports for name in report.files} - {PLOT_FILE, BITS_PLOT}
    section = [
        "## Files",
        types_table(reports, best),
        f"**Take {code(best.file)}**: {reason}. The rest of this card describes that file. "
        "For another, put its type or its name in the same lines.",
    ]
    for plot in (PLOT_FILE, BITS_PLOT, SIZES_PLOT):
        (folder / plot).unlink(missing_ok=True)
    files |= draw_plots(best, folder)
    if len(measured := [r for r in reports if r.quality and r.quality.ran]) > 1:
        plot_sizes(measured, folder / SIZES_PLOT)
        files.add(SIZES_PLOT)
        section.append(f"![Loss against file size]({SIZES_PLOT})")
    rest = sorted((r for r in reports if r is not best), key=lambda r: r.recipe.type)
    others = tuple(replace(report, files=(report.file or "",)) for report in rest)
    return replace(best, files=tuple(sorted(files)), others=others), section
