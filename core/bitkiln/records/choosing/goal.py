"""What an output has to meet, and which choices the caller leaves to the plan."""

import math
import re
from dataclasses import dataclass
from typing import Any

from bitkiln.records.advice import Option, Use
from bitkiln.records.choosing.runtimes import RUNTIMES
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe, RecipeOptions, clean_text, type_names
from bitkiln.records.sizes import parse_bytes, size_list
from bitkiln.records.types import GGUF, MLX, TYPES

AUTO = "auto"
CONTEXT = 4096

_LONGEST_CONTEXT = 10**9
_SPELLINGS = {"llamacpp": "llama.cpp", "mac": "mlx", "mlxlm": "mlx", "qlora": "transformers"}


class JobOptions(RecipeOptions, total=False):
    """A recipe's options, and those of a `Goal`."""

    runtime: str | None
    fit: str | float | None
    context: int | str | None
    max_kl: float | str | None


@dataclass(frozen=True)
class Goal:
    runtime: str | None = None
    fit: int | None = None
    """The device's memory, in bytes."""
    context: int = CONTEXT
    max_kl: float | None = None
    open_type: bool = False
    """Whether the plan chooses the type. The recipe's is then only a stand-in."""
    family: str | None = None
    """The one format that it chooses within."""
    open_method: bool = False


def read_options(**options: Any) -> tuple[tuple[Recipe, ...], Goal]:
    """With a runtime, a type or a method that is left out is the plan's to choose."""
    runtime = runtime_name(options.pop("runtime", None))
    fit, context = _bytes(options.pop("fit", None)), _tokens(options.pop("context", None))
    max_kl = _kl(options.pop("max_kl", None))
    kind, method = _word("type", options.get("type")), _word("method", options.get("method"))
    family = kind if fit and kind in (GGUF, MLX) else None
    open_type = kind == AUTO or bool(family) or (kind is None and bool(runtime or fit))
    if size_list(options.get("size")):
        # The size settles what the memory would, which is then only checked.
        if open_type and not family:
            options["type"] = RUNTIMES[runtime].usual[0] if runtime else None
        open_type, family = False, None
    open_method = method == AUTO or (method is None and bool(runtime))
    if open_type and fit and not (runtime or family):
        raise BitkilnError(
            "What fits depends on where the model will run. Say that with ",
            Option("runtime"),
            ", or choose the format with ",
            Option("type"),
            ".",
        )
    if context and not fit:
        raise BitkilnError(
            Option("context"),
            " sizes the KV cache for ",
            Option("fit"),
            ". Give that too, or leave the context out.",
        )
    if open_type:
        options["type"] = family or (RUNTIMES[runtime].usual[0] if runtime else None)
    if open_method:
        own_text = clean_text("calibration", options.get("calibration"))
        options["method"] = "calibrated" if own_text else "nearest"
        open_method = not own_text
    if runtime:
        _check_loads(runtime, type_names(options["type"]))
    goal = Goal(runtime, fit, context or CONTEXT, max_kl, open_type, family, open_method)
    return Recipe.each(**options), goal


def runtime_name(value: object) -> str | None:
    if not (text := clean_text("runtime", value)):
        return None
    word = re.sub(r"[\s._-]", "", text.lower())
    if (name := _SPELLINGS.get(word, word)) not in RUNTIMES:
        raise BitkilnError(
            Option("runtime"), f" cannot be {text[:80]!r}. Use {', '.join(RUNTIMES)}."
        )
    return name


def _check_loads(runtime: str, names: list[str]) -> None:
    found = RUNTIMES[runtime]
    for name in names:
        if TYPES[name].family not in found.families:
            raise BitkilnError(
                f"{found.label} does not load {name}. ",
                Use("type", (AUTO, found.usual[0])),
                ", or ",
                Use("runtime"),
                ".",
            )


def _word(name: str, value: object) -> object:
    """A list stays as it is: it names its types."""
    if isinstance(value, list | tuple):
        return value
    return (clean_text(name, value) or "").lower() or None


def _typed(name: str, value: object) -> str | None:
    """A number is read like its text."""
    number = isinstance(value, int | float) and not isinstance(value, bool)
    text = clean_text(name, str(value) if number else value)
    return text and text[:80].lower()


def _bytes(value: object) -> int | None:
    if not (text := _typed("fit", value)):
        return None
    if not (size := parse_bytes(text, bare_unit="g")):
        raise BitkilnError(
            Option("fit"), f" cannot be {text!r}. Give the device's memory, such as 8GB or 7.5GiB."
        )
    return size


def _tokens(value: object) -> int | None:
    if not (text := _typed("context", value)):
        return None
    found = re.fullmatch(r"(\d+)(?:\.0)?\s*(k?)", re.sub(r"[,_ ](?=\d{3}\b)", "", text))
    count = int(found[1]) * (1024 if found[2] else 1) if found else 0
    if not 0 < count <= _LONGEST_CONTEXT:
        raise BitkilnError(
            Option("context"), f" cannot be {text!r}. Give a number of tokens, such as {CONTEXT}."
        )
    return count


def _kl(value: object) -> float | None:
    if not (text := _typed("max_kl", value)):
        return None
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise BitkilnError(
            Option("max_kl"), f" cannot be {text!r}. Give a number above zero, such as 0.05."
        )
    return number
