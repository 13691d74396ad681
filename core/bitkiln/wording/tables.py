"""The tables of a plan, a result and a card."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from bitkiln.records.plan import Kept
from bitkiln.records.results.accuracy import Accuracy
from bitkiln.records.results.quality import CLOSE_KL, Quality
from bitkiln.records.results.report import Report
from bitkiln.runtimes import RUNTIMES
from bitkiln.wording.markdown import code, plain, table
from bitkiln.wording.units import human_bytes

_NAMES_SHOWN = 4
_SAFE_BITS = 4
_USUAL = RUNTIMES["llama.cpp"].usual


def kept_table(kept: Sequence[Kept]) -> str:
    def names(row: Kept) -> str:
        more = len(row.names) - _NAMES_SHOWN
        return ", ".join(map(code, row.names[:_NAMES_SHOWN])) + f" and {more} more" * (more > 0)

    rows = [(names(row), plain(row.reason), human_bytes(row.bytes)) for row in kept]
    return table(("Not quantized", "Why", "Size"), rows)


def quality_table(quality: Quality) -> str:
    return table((f"Against {quality.baseline}", "Value"), quality.figures())


def types_table(reports: Sequence[Report], best: Report | None = None, folder: str = "") -> str:
    """A row for each type, the smallest first. With `best`, each links to its file in `folder`."""
    memory = bool(best) and all(report.memory_bytes for report in reports)
    ran = [report.quality for report in reports if report.quality and report.quality.ran]
    columns = [*ran[0].columns()][:2] if ran else ["KL", "Top-1"]

    def row(report: Report) -> tuple[str, ...]:
        name, quality = plain(report.recipe.name), report.quality
        figures = quality.columns() if quality and quality.ran else {}
        first, second = (figures.get(column, "").partition(" ")[0] for column in columns)
        return (
            f"**{name}** (recommended)" if report is best else name,
            *[f"[{code(report.file)}]({folder}{quote(report.file or '')})"] * bool(best),
            human_bytes(report.size),
            *[human_bytes(report.memory_bytes or 0)] * memory,
            f"{report.bits_per_weight or 0:.2f}",
            report.recipe.method,
            first or "not measured",
            second,
        )

    header = (
        "Type",
        *["File"] * bool(best),
        "Size",
        *["Memory"] * memory,
        "Bits",
        "Method",
        *columns,
    )
    against = f"\n\nThe figures are against {ran[0].baseline}." if ran else ""
    return table(header, map(row, _by_size(reports))) + against


def recommended(reports: Sequence[Report]) -> tuple[Report, str]:
    """The type to recommend among several, and the reason."""
    ordered = _by_size(reports)
    measured = [(r.quality, r) for r in ordered if r.quality and r.quality.ran]
    if close := [(quality, report) for quality, report in measured if quality.close]:
        bound = f" (KL under {CLOSE_KL})" * (close[0][0].kind == "text")
        return close[0][1], f"it is the smallest that measured close{bound}"
    if len(measured) == len(reports):
        quality, report = min(measured, key=lambda pair: pair[0].loss)
        return report, f"it is the closest to {quality.baseline}"
    unknown = [r for r in ordered if not any(r is known for _, known in measured)]
    if usual := [report for report in unknown if report.recipe.type in _USUAL]:
        return usual[0], "it is the usual choice, though it was not measured"
    if safe := [report for report in unknown if _named_bits(report) >= _SAFE_BITS]:
        return safe[0], f"it is the smallest unmeasured one of {_SAFE_BITS} bits or more"
    return max(reversed(ordered), key=_named_bits), "it has the most bits"


def _named_bits(report: Report) -> int:
    """The bits in the type's name. A 3-bit type can average 4.5, yet has 3-bit quality."""
    found = re.search(r"\d+", report.recipe.type)
    return int(found[0]) if found else 16


def _by_size(reports: Sequence[Report]) -> list[Report]:
    return sorted(reports, key=lambda report: (report.size, report.recipe.name))


def accuracy_table(by_model: Mapping[str, Sequence[Accuracy] | None]) -> str:
    """Empty if no task was run."""
    named = len(by_model) > 1
    rows = [
        (
            *[code(model)] * named,
            plain(own.task),
            f"{own.original:.1%}",
            f"{own.accuracy:.1%}",
            f"{100 * own.difference:+.1f} \u00b1 {100 * own.margin:.1f}",
            f"{own.flipped:,} of {own.questions:,}",
        )
        for model, accuracies in by_model.items()
        for own in accuracies or ()
    ]
    header = (*["Model"] * named, "Task", "Original", "Quant", "Difference", "Answers flipped")
    method = (
        "Accuracy is lm-eval's `acc`. The difference is in points, paired, with its 95% interval."
    )
    return f"{table(header, rows)}\n\n{method}" if rows else ""
