"""Plans and results as Markdown, for the page and for the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bitkiln.records.destination import Destination
from bitkiln.records.files import SourceFile, by_fate, missing_weights
from bitkiln.records.limits import DAILY_GPU_SECONDS
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.comparison import Comparison
from bitkiln.records.results.inspection import Inspection
from bitkiln.records.results.quality import ORIGINAL
from bitkiln.records.results.report import Report
from bitkiln.runtimes import RUNTIMES
from bitkiln.wording.markdown import code, fenced, plain, table
from bitkiln.wording.tables import (
    accuracy_table,
    kept_table,
    quality_table,
    recommended,
    types_table,
)
from bitkiln.wording.units import human_bytes, human_seconds, memory_sum, size_change

_FATES = {"use": "used", "copy": "copied", "leave": "left out"}
_FILES_SHOWN = 6


def plan_view(plan: Plan, *, on_page: bool = False) -> str:
    """The page folds the layers and the files away."""
    if plan.others:
        return _several_plans(plan, on_page)
    groups = ", ".join(map(str, plan.groups))
    facts = {
        "Model": f"{code(plan.source.name)}, {plan.kind}, {plan.parameters:,} parameters",
        "Output": f"{kind_of(plan.recipe)} with {plan.dtype}"
        + f", in groups of {groups}" * bool(groups),
        "Method": plan.quantized and plan.recipe.method,
        "Size": size_change(plan.source_bytes, plan.output_bytes),
        "Bits per weight": _bits(plan.bits_per_weight),
        "Loads in": plan.loads_in,
        "Goes to": _places(plan),
        **_times(plan),
        "Quality": "will be measured" if plan.measure else "will not be measured",
    }
    kept = kept_table(plan.kept) if plan.quantized else ""
    return _join(
        _choice(plan),
        _facts(facts),
        _changes(plan.destinations, done=False),
        _notes((*missing_weights(plan.files), *plan.notes)),
        _folded("What stays dense", kept, on_page),
        _folded("The source's files", _files(plan.files), on_page),
    )


def report_view(report: Report, *, with_snippet: bool = False) -> str:
    """Leads with where the output is, what it saves and how good it is."""
    snippet = _snippet(report) if with_snippet else ""
    if report.others:
        return _join(_several_reports(report), snippet)
    quality = report.quality
    return _join(
        _where(report),
        *(f"> **Warning: {plain(warning)}**" for warning in report.warnings),
        f"**{size_change(report.source_bytes, report.size)}.** "
        + (quality.summary if quality else "Quality was not measured."),
        f"It is {report.recipe.type}, by the method {report.recipe.method}."
        * (report.recipe.type != "none"),
        snippet,
        quality_table(quality) if quality else "",
        accuracy_table({"": report.accuracies}),
        _notes(report.notes),
    )


def kind_of(recipe: Recipe) -> str:
    return "dense" if recipe.type == "none" else recipe.name


def _snippet(report: Report) -> str:
    """The lines for the runtime that the job named, and folded away those for the others."""
    sections = []
    for own in one_for_each_place(report):
        first = own.run_line or own.snippet
        rest = [
            f"{RUNTIMES[name].label}:\n\n{fenced(line, 'sh')}"
            for name, line in (own.run_lines or {}).items()
            if line not in first
        ]
        if own.run_line and own.snippet_language == "python":
            rest.append(f"Python:\n\n{fenced(own.snippet, 'python')}")
        sections.append(fenced(first, "sh" if own.run_line else own.snippet_language))
        sections.append(_folded("In other runtimes", _join(*rest), True))
    return _join(*sections)


def _folded(title: str, text: str, folds: bool) -> str:
    return (
        f"<details><summary>{title}</summary>\n\n{text}\n\n</details>" if text and folds else text
    )


def one_for_each_place(report: Report) -> list[Report]:
    """Of the types that share a repo or folder, the recommended one."""
    places: dict[object, list[Report]] = {}
    for own in _each(report):
        places.setdefault((own.url, own.path), []).append(own)
    return [recommended(reports)[0] for reports in places.values()]


def inspection_view(seen: Inspection) -> str:
    gpus = ", ".join(map(str, seen.fits_gpus_gb))
    facts = {
        "Format": plain(seen.format),
        "Architecture": seen.architecture and code(seen.architecture),
        "Parameters": seen.parameters and f"{seen.parameters:,}",
        "Weights": human_bytes(seen.weight_bytes),
        "Bits per weight": _bits(seen.bits_per_weight),
        "Bits per weight of the head": seen.head_bits_per_weight
        and _bits(seen.head_bits_per_weight),
        f"KV cache for {seen.context:,} tokens": seen.kv_cache_bytes
        and human_bytes(seen.kv_cache_bytes),
        "Memory to run": f"about {human_bytes(seen.memory_bytes)}",
        "Fits GPUs of": f"{gpus} GB" if gpus else "no common size on its own",
        "Sparsity": seen.sparsity
        and (seen.sparsity.summary or f"not pruned ({seen.sparsity.zeros:.1%} zeros)"),
    }
    rows = [
        (
            code(row.name),
            plain(row.scheme),
            f"{row.count:,}",
            human_bytes(row.bytes),
            _bits(row.bits_per_weight),
        )
        for row in seen.layers
    ]
    layers = table(("Layer type", "Stored as", "Count", "Size", "Bits"), rows)
    return _join(_facts(facts), _notes(seen.notes), layers)


def comparison_view(comparison: Comparison) -> str:
    figures = [row.quality.columns() if row.quality else {} for row in comparison.results]
    columns = list(dict.fromkeys(name for own in figures for name in own))
    rows = [
        (
            code(row.name),
            plain(row.format),
            _bits(row.bits_per_weight),
            human_bytes(row.weight_bytes),
            *(own.get(name, "") for name in columns),
        )
        for row, own in zip(comparison.results, figures, strict=True)
    ]
    inputs = f". The figures are against it, on {plain(comparison.text)}."
    if comparison.original_perplexity is not None:
        inputs = (
            f" and has a perplexity of {comparison.original_perplexity:.4g}, on "
            f"{comparison.tokens:,} tokens of {plain(comparison.text)}."
        )
    baseline = next((row.quality.baseline for row in comparison.results if row.quality), ORIGINAL)
    notes = [f"{row.name}: {note}" for row in comparison.results for note in row.notes]
    return _join(
        table(("Quant", "Format", "Bits", "Weights", *columns), rows),
        f"{baseline.capitalize()} takes {human_bytes(comparison.original_weight_bytes)}{inputs}"
        + " Lower KL is closer to it." * ("KL" in columns),
        accuracy_table({row.name: row.accuracies for row in comparison.results}),
        _notes(tuple(notes)),
    )


def _times(plan: Plan) -> dict[str, str]:
    time = f"about {human_seconds(plan.seconds())}"
    if not plan.gpu_seconds:
        return {"Time": f"{time} on the CPU"}
    used = f"{max(plan.gpu_seconds, 1):,.0f} s"
    times = {"Time": f"{time}, of which {used} on a GPU. GPU times are estimates, not measured"}
    if plan.gpu and plan.gpu.lent:
        days = ", ".join(f"{seconds:,} s {name}" for name, seconds in DAILY_GPU_SECONDS.items())
        times["GPU quota"] = f"about {used} of your day's ({days})" + (
            ". If it runs out, the job goes on on the CPU or pauses until the next day"
        ) * (plan.gpu_seconds > min(DAILY_GPU_SECONDS.values()))
    return times


def _choice(plan: Plan) -> str:
    if not (choice := plan.choice):
        return ""
    fits = bool(choice.memory)
    rows = [
        (
            f"**{row.type}** (chosen)" if row.type == plan.recipe.type else row.type,
            human_bytes(row.output_bytes),
            *["yes" if row.fits else "no"] * fits,
            human_seconds(row.seconds),
            row.loads_in,
        )
        for row in choice.candidates
    ]
    return _join(
        f"**{plain(choice.why)}**",
        f"Memory: {memory_sum(choice.memory, choice.context)}." if choice.memory else "",
        table(("Type", "Size", *["Fits"] * fits, "Time", "Made for"), rows) if rows else "",
    )


def _files(files: tuple[SourceFile, ...]) -> str:
    rows = []
    for (action, reason), same in by_fate(files).items():
        largest = sorted(same, key=lambda file: -file.bytes)[:_FILES_SHOWN]
        more = f" and {len(same) - len(largest):,} more" * (len(same) > len(largest))
        rows.append(
            (
                ", ".join(code(file.label) for file in largest) + more,
                _FATES[action] + f": {plain(reason)}" * bool(reason),
                human_bytes(sum(file.bytes for file in same)),
            )
        )
    return table(("Files", "What becomes of them", "Size"), rows) if rows else ""


def _each(report: Report) -> list[Report]:
    return [replace(report, others=()), *report.others]


def _where(report: Report) -> str:
    visibility = {True: " (private)", False: " (public)", None: ""}[report.private]
    return _join(
        f"**{_link(report.url)}**{visibility}" if report.url else "",
        f"Saved to {code(report.path)}" if report.path else "",
        _changes(report.destinations, done=True),
    )


def _places(plan: Plan) -> str:
    places = (code(own.place) + " on the Hub" * own.on_hub for own in plan.destinations)
    return ", ".join(places) or "a new repo in the account of the token that you give"


def _changes(destinations: Sequence[Destination], *, done: bool) -> str:
    return _notes(tuple(filter(None, (own.changes(done=done) for own in destinations))))


def _several_plans(plan: Plan, on_page: bool) -> str:
    rows = [
        (
            own.recipe.name,
            own.recipe.method,
            size_change(own.source_bytes, own.output_bytes),
            _bits(own.bits_per_weight),
            "yes" if own.measure else "no",
            own.loads_in,
        )
        for own in plan.variants
    ]
    facts = {
        "Model": f"{code(plan.source.name)}, {plan.kind}, {plan.parameters:,} parameters",
        "Goes to": _places(plan),
        **_times(plan),
    }
    return _join(
        _choice(plan),
        _facts(facts),
        _changes(plan.destinations, done=False),
        table(("Type", "Method", "Size", "Bits", "Measured", "Loads in"), rows),
        _notes(
            _by_type(
                {
                    own.recipe.name: (*missing_weights(own.files), *own.notes)
                    for own in plan.variants
                }
            )
        ),
        _folded("The source's files", _files(plan.files), on_page)
        * all(own.files == plan.files for own in plan.others),
    )


def _several_reports(report: Report) -> str:
    reports = _each(report)
    warnings = _by_type({own.recipe.name: own.warnings for own in reports})
    return _join(
        *map(_where, one_for_each_place(report)),
        *(f"> **Warning: {plain(warning)}**" for warning in warnings),
        types_table(reports),
        accuracy_table({own.recipe.name: own.accuracies for own in reports}),
        _notes(_by_type({own.recipe.name: own.notes for own in reports})),
    )


def _by_type(notes: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """Each note once, led by its types unless it holds for all."""
    kinds: dict[str, list[str]] = {}
    for kind, own in notes.items():
        for note in own:
            kinds.setdefault(note, []).append(kind)
    return tuple(
        note if len(names) >= len(notes) else f"{', '.join(names)}: {note}"
        for note, names in kinds.items()
    )


def _link(url: str) -> str:
    return f"[{plain(url.split('://')[-1])}]({url})"


def _bits(bits: float | None) -> str:
    return "unknown" if bits is None else f"{bits:.2f}"


def _facts(facts: Mapping[str, object]) -> str:
    return "\n".join(f"- **{name}:** {value}" for name, value in facts.items() if value)


def _notes(notes: tuple[str, ...]) -> str:
    return "\n\n".join(map(plain, notes))


def _join(*sections: str) -> str:
    return "\n\n".join(filter(None, sections))
