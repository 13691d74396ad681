"""The text and the metadata of an output's card."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from bitkiln.model.diffusion import DIFFUSION
from bitkiln.options import CONTEXT
from bitkiln.output.card_edits import without_marks
from bitkiln.planning.cost.denoising import LATENT_SIDE, PROMPTS, STEPS
from bitkiln.records import types
from bitkiln.records.command import command_words
from bitkiln.records.file_names import BITS_PLOT, ERROR_PLOT, SIZES_PLOT
from bitkiln.records.mix import Sensitivity
from bitkiln.records.plan import Origin
from bitkiln.records.results.report import Report
from bitkiln.records.version import REPORT_FILE
from bitkiln.source.card import SourceCard
from bitkiln.wording.markdown import code, fenced, plain, table
from bitkiln.wording.tables import (
    accuracy_table,
    kept_table,
    quality_table,
    recommended,
    types_table,
)
from bitkiln.wording.units import size_change

_DENOISED = (
    f"Both pipelines ran {STEPS} steps on {len(PROMPTS)} model-written prompts, in fp32, each step "
    f"from the original's latents of {LATENT_SIDE} by {LATENT_SIDE}."
)


def card_body(
    report: Report, source: SourceCard, location: str, files: Collection[str], shell_line: str = ""
) -> str:
    """`location` is a repo's id or `./folder`. Of the plots, it shows those among `files`."""

    def plot(name: str, text: str) -> str:
        return f"![{text}]({name})" if name in files else ""

    local, kind = location.startswith("./"), types.TYPES[report.recipe.type]
    title = f"{report.source.name.rpartition('/')[2]}-{'GGUF' if report.file else kind.name}"
    sections = [
        f"# {plain(title if local else location.rpartition('/')[2])}",
        _introduction(report),
        *_files(report, "" if local else f"https://huggingface.co/{quote(location)}/blob/main/"),
        plot(SIZES_PLOT, "Loss against file size"),
        *(f"> [!WARNING]\n> **{plain(warning)}**" for warning in report.warnings),
        "## Use",
        f"It loads in {report.loads_in}, with no code from bitkiln."
        + " Run this in the model's folder." * local,
        fenced(shell_line, "sh") if shell_line else "",
        fenced(report.snippet, report.snippet_language),
        *(
            ("Its prompt format:", fenced(report.prompt_format, "text"))
            if report.prompt_format
            else ()
        ),
        "## Quality",
        *_quality(report, plot(ERROR_PLOT, "Error by layer")),
        accuracy_table({own.recipe.name: own.accuracies for own in (report, *report.others)}),
        _lm_eval_lines(report, "." if local else location),
        "## How it was made",
        table(("Setting", "Value"), _settings(report)),
        plot(BITS_PLOT, "Bits by layer"),
        kept_table(report.kept) if report.recipe.type != "none" else "",
        "\n".join(f"- {plain(note)}" for note in report.notes),
        f"To make it again (all figures are also in `{REPORT_FILE}`):",
        fenced(_commands([report, *report.others]), "sh"),
    ]
    if source.text.strip():
        sections += ["## The original model's card", without_marks(source.text).strip()]
    return "\n\n".join(filter(None, sections))


def card_metadata(report: Report, inherited: Mapping[str, Any], library: str) -> dict[str, Any]:
    kind, metadata = types.TYPES[report.recipe.type], dict[str, Any]()
    quantized = kind.format != types.DENSE
    if report.source.on_hub:
        metadata["base_model"] = report.source.name
        if quantized:
            metadata["base_model_relation"] = "quantized"
    metadata |= inherited
    if kind.pipeline_tag:
        metadata["pipeline_tag"] = kind.pipeline_tag
    metadata["library_name"] = library
    tags = ["bitkiln", *[kind.format, kind.name] * quantized, *metadata.pop("tags", ())]
    return metadata | {"tags": list(dict.fromkeys(tags))}


def _files(report: Report, folder: str) -> list[str]:
    if not report.others:
        return []
    reports = [report, *report.others]
    lengths = {(own.serving and own.serving.context) or CONTEXT for own in reports}
    contexts = " or ".join(f"{length:,}" for length in sorted(lengths))
    return [
        "## Files",
        types_table(reports, report, folder),
        f"**Take {code(report.file)}**: {recommended(reports)[1]}. The rest of this card describes "
        "that file. For another, put its type or its name in the same lines"
        + (", and for Ollama its own Modelfile." if report.kind != DIFFUSION else "."),
        f"Memory is what llama.cpp takes with a context of {contexts} tokens."
        * all(own.memory_bytes for own in reports),
    ]


def _commands(reports: Sequence[Report]) -> str:
    """One for all types that were made alike. They share a folder, where they add up."""
    if not reports[1:]:
        return reports[0].command
    alike: dict[tuple[str, str], list[str]] = {}
    for own in reports:
        words = command_words(own.source, own.recipe)
        at = words.index("--type") + 1
        alike.setdefault((shlex.join(words[:at]), shlex.join(words[at + 1 :])), []).append(
            words[at]
        )
    return "\n".join(
        f"{start} {','.join(names)} {rest} --out gguf-output"
        for (start, rest), names in alike.items()
    )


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
        f"{size_change(report.source_bytes, report.size)}."
    )


def _link(origin: Origin) -> str:
    if not origin.on_hub:
        return code(origin.name)
    return f"[{plain(origin.name)}](https://huggingface.co/{quote(origin.name)})"


def _quality(report: Report, plot: str) -> list[str]:
    checked = "Every tensor's name, shape and dtype was checked against the output's config."
    if not (quality := report.quality):
        return [f"Quality was not measured. {checked}"]
    ran = f"{quality.baseline.capitalize()} and these files were run in fp32 on"
    method = (
        f"{ran} model-written prose, chat, code, maths and several languages that no calibration "
        "saw. Chat counts only the assistant's turns. Lower KL is closer; \u00b1 is one "
        "standard error."
    )
    if quality.kind == "weights":
        method = _DENOISED * (quality.prediction_error is not None)
    elif quality.kind != "text":
        method = f"{ran} {plain(quality.inputs)}."
    elif quality.inputs:
        method += (
            f" The figures with a picture are over a description of each of {plain(quality.inputs)}"
            ", at most 512 pixels wide and not cut into tiles."
        )
    return [
        quality.summary,
        quality_table(quality),
        plot,
        " ".join(filter(None, [method, plain(quality.credit), checked])),
    ]


def _lm_eval_lines(report: Report, place: str) -> str:
    if not report.unranked_tasks:
        return ""
    format, tasks = types.TYPES[report.recipe.type].format, ",".join(report.unranked_tasks)
    model, settings, first = "hf", f"pretrained={place}", ""
    if format in (types.COMPRESSED, types.FP8):
        model = "vllm"
    elif format == types.GGUF:
        model, settings = "gguf", "base_url=http://127.0.0.1:8080"
        given = (
            ["-m", report.file or ""]
            if place == "."
            else ["-hf", f"{place}:{report.recipe.type.upper()}"]
        )
        first = f"{shlex.join(['llama-server', *given])} &\n"
    words = ["lm_eval", "--model", model, "--model_args", settings, "--tasks", tasks]
    if format == types.MLX:
        words = ["mlx_lm.evaluate", "--model", place, "--tasks", *report.unranked_tasks]
    return f"Tasks that generate need the runtime:\n\n{fenced(first + shlex.join(words), 'sh')}"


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
        "Size of the weights": size_change(report.source_bytes, report.size),
        "Bits per weight (linear layers)": report.bits_per_weight
        and f"{report.bits_per_weight:.2f}",
        "bitkiln": report.bitkiln,
    }
    return [(name, str(value)) for name, value in rows.items() if value]
