"""The table of a job's options. Each field of the three classes below is one row.

Flags, Python keywords, API and MCP arguments, the page's controls, share links and printed
commands are all made from the rows, so a new option is one new field.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from bitkiln.parsing import values
from bitkiln.parsing.sizes import size_text
from bitkiln.records.advice import FLAGS, Option
from bitkiln.records.types import GGUF, MLX, QuantType
from bitkiln.runtimes import RUNTIMES

AUTO = "auto"
CONTEXT = 4096


@dataclass(frozen=True, kw_only=True)
class Row:
    default: Any
    help: str
    kind: Literal["text", "number", "flag"] = "text"
    read: Callable[[str, Any], Any] = values.clean_text
    """From the option's name and what was given, to its value or None for the default."""
    show: Callable[[Any], str] = str
    choices: Collection[str] = ()
    repeats: bool = False
    """Whether it takes a list."""
    taken_by: Callable[[QuantType], bool] = lambda kind: True
    api_name: str = ""
    """Where the API and the page have another name for it."""
    in_app: bool = True
    in_links: bool = True

    @property
    def described(self) -> str:
        return self.help + f" One of {', '.join(self.choices)}." * bool(self.choices)

    def parse(self, name: str, given: object) -> Any:
        if given is None and not isinstance(self.default, bool):
            return self.default
        value = (values.check_flag if self.kind == "flag" else self.read)(name, given)
        if self.choices:
            value = values.one_of(name, value, self.choices)
        return self.default if value is None else value


def _row(default: Any, help: str, resolved: str = "", **more: Any) -> Any:
    """`resolved` is the record's own default, where the plan replaces that of the interfaces."""
    more.setdefault("kind", "flag" if isinstance(default, bool) else "text")
    row = Row(default=default, help=help, **more)
    return field(default=resolved or default, metadata={"row": row})


def _is_4bit_bnb(kind: QuantType) -> bool:
    return kind.name in ("nf4", "fp4")


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """What an output is made of."""

    type: str = _row(
        "nf4",
        "Such as q4_k_m, mlx4, w4a16 or nf4, or a list. auto takes one that suits the model.",
        read=values.type_name,
        repeats=True,
        api_name="quant_type",
    )
    dtype: str = _row(
        AUTO,
        "For what stays dense. auto is the source's.",
        read=values.dtype_name,
        choices=(AUTO, "bf16", "fp16", "fp32"),
    )
    method: str = _row(
        AUTO,
        "nearest rounds plainly, quick is much closer to the original, and calibrated is closest "
        "and slowest. auto takes calibrated if there is time, and otherwise quick.",
        resolved="nearest",
        choices=(AUTO, "nearest", "quick", "calibrated"),
        taken_by=lambda kind: kind.calibrates,
    )
    keep: tuple[str, ...] = _row(
        (),
        "Layers to keep dense: a path, a part of one or a glob. In a pipeline, a part too.",
        read=values.words,
        repeats=True,
        taken_by=lambda kind: kind.name != "none",
    )
    adapter: str | None = _row(None, "A LoRA adapter to merge first.")
    revision: str | None = _row(None, "A branch, tag or commit of the source.")
    calibration: str | None = _row(
        None,
        "A Hub dataset, a text file, or a folder or zip of pictures or audio. By default, "
        "bitkiln's own.",
    )
    requantize: bool = _row(False, "Accept a source that is already quantized. The losses add up.")
    double_quant: bool = _row(
        True, "Quantize the scales too, which saves about 0.4 bits a weight.", taken_by=_is_4bit_bnb
    )
    quant_storage: str = _row(
        "uint8",
        "vLLM takes only uint8. The others are for FSDP training.",
        choices=("uint8", "bf16", "fp16", "fp32"),
        taken_by=_is_4bit_bnb,
    )
    trust_remote_code: bool = _row(False, "Run the Python code in the source's repo.", in_app=False)
    group_size: int | None = _row(
        None,
        "Weights per scale: 32, 64 or 128. Fewer are closer to the original, and take more space.",
        kind="number",
        read=values.whole_number,
        taken_by=lambda kind: bool(kind.group_sizes),
    )
    size: int | None = _row(
        None,
        "The most that the weights may take, such as 4.5GB. Each tensor then gets the bits that "
        "it is measured to need.",
        kind="number",
        read=values.file_size,
        show=size_text,
        repeats=True,
        taken_by=lambda kind: kind.mixes,
    )
    include: tuple[str, ...] = _row(
        (),
        "Further files of the source to copy: a path or a glob.",
        read=values.file_patterns,
        repeats=True,
    )
    imatrix: str | None = _row(
        None,
        "llama.cpp's importance matrix, for a model too large to run: a file, or one on the Hub.",
        taken_by=lambda kind: kind.format == GGUF and kind.calibrates,
    )
    text_only: bool = _row(
        False,
        "Leave out the vision tower.",
        taken_by=lambda kind: kind.format in (GGUF, MLX),
    )
    skip_drafts: bool = _row(
        False,
        "Leave out the blocks that draft tokens, as a job for Ollama does.",
        taken_by=lambda kind: kind.format == GGUF,
        in_app=False,
    )
    original_keys: bool = _row(
        False,
        "Write a denoiser alone, under its maker's names, as a job for ComfyUI does.",
        taken_by=lambda kind: kind.format == GGUF,
        in_app=False,
    )


@dataclass(frozen=True, kw_only=True)
class GoalOptions:
    """What the output has to meet."""

    runtime: str | None = _row(
        None,
        "Where it will run, which chooses the type.",
        read=values.runtime_name,
        choices=RUNTIMES,
    )
    fit: int | None = _row(
        None,
        "The GPU's memory, or the computer's if it has none, such as 8GB, or 2x48GB for two GPUs.",
        kind="number",
        read=values.memory_size,
        show=size_text,
    )
    context: int = _row(
        CONTEXT,
        "Tokens of KV cache to leave room for. The run line asks for as many.",
        kind="number",
        read=values.token_count,
    )
    gpus: int | None = _row(
        None, "How many GPUs share the model.", kind="number", read=values.gpu_count
    )
    mac: bool = _row(False, "The memory is a Mac's, of which the GPU gets only a part.")
    max_kl: float | None = _row(
        None,
        "Publish nothing that measures a higher KL divergence.",
        kind="number",
        read=values.positive_number,
    )


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Where the output goes, and how the job runs."""

    out: str | None = _row(
        None, "The folder to save to. With no repo either, one in ./bitkiln-output.", in_app=False
    )
    push: str | None = _row(
        None,
        "The Hub repo to create.",
        read=lambda name, given: values.clean_text(name, given) or "",
        api_name="new_repo_id",
    )
    # A stranger's link must not publish or replace anything.
    private: bool = _row(True, "Whether a new repo is private.", in_links=False)
    overwrite: bool = _row(False, "Replace an earlier output.", in_links=False)
    measure: bool | None = _row(
        None, "Measure quality in full. By default a long job measures on less text.", kind="flag"
    )
    tasks: tuple[str, ...] = _row(
        (),
        "lm-eval's tasks to score, such as arc_easy,hellaswag. They can take hours.",
        read=values.words,
        repeats=True,
        in_links=False,
    )
    device: str = _row(AUTO, "Where to compute.", choices=(AUTO, "cpu", "cuda"), in_app=False)


def rows_of(group: type) -> dict[str, Row]:
    return {own.name: own.metadata["row"] for own in fields(group) if own.metadata}


GROUPS = {"The goal": GoalOptions, "The recipe": RecipeOptions, "The job": JobOptions}
OPTIONS = {name: row for group in GROUPS.values() for name, row in rows_of(group).items()}


def parse(name: str, given: object) -> Any:
    return OPTIONS[name].parse(name, given)


def parse_fields(record: Any) -> None:
    """Check a frozen record's options, and give each its one spelling."""
    for name in rows_of(type(record)):
        object.__setattr__(record, name, parse(name, getattr(record, name)))


def changed(record: Any) -> dict[str, Any]:
    """A record's options that are not at their defaults."""
    given = {name: getattr(record, name) for name in rows_of(type(record))}
    return {name: value for name, value in given.items() if value != getattr(type(record), name)}


def flags(given: Mapping[str, Any]) -> list[str]:
    """The command-line arguments that set these options."""
    words = []
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(FLAGS.noun(Option(name, value)))
        elif value is not None:
            for item in value if isinstance(value, tuple) else [value]:
                words += [FLAGS.noun(Option(name)), OPTIONS[name].show(item)]
    return words
