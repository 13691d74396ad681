"""What to make of a source: every choice that changes the output's weights."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.sizes import size_list, size_text
from bitkiln.records.types import DENSE, GGUF, TYPES, QuantType, unaliased

DTYPES = ("auto", "bf16", "fp16", "fp32")
METHODS = ("nearest", "calibrated")
STORAGES = ("uint8", "bf16", "fp16", "fp32")

_QUOTES = ('""', "''", "``", "\u201c\u201d", "\u2018\u2019")
_SPELLINGS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "f16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "f32": "fp32",
    "float": "fp32",
    "fast": "nearest",
    "best": "calibrated",
}

_TAKEN_BY: dict[str, Callable[[QuantType], bool]] = {
    "method": lambda kind: kind.calibrates,
    "calibration": lambda kind: kind.calibrates,
    "quant_storage": lambda kind: kind.name in ("nf4", "fp4"),
    "double_quant": lambda kind: kind.name in ("nf4", "fp4"),
    "keep": lambda kind: kind.name != "none",
    "group_size": lambda kind: bool(kind.group_sizes),
    "size": lambda kind: kind.mixes,
}


class RecipeOptions(TypedDict, total=False):
    """The fields of `Recipe`, as the public functions take them."""

    type: str | Sequence[str]
    dtype: str
    method: str
    keep: str | Sequence[str]
    adapter: str | os.PathLike[str] | None
    revision: str | None
    calibration: str | os.PathLike[str] | None
    requantize: bool
    double_quant: bool
    quant_storage: str
    trust_remote_code: bool
    group_size: int | None
    size: int | str | Sequence[int | str] | None
    include: str | Sequence[str]


@dataclass(frozen=True)
class Recipe:
    """Values are checked and brought to one spelling on construction."""

    type: str = "nf4"
    dtype: str = "auto"
    method: str = "nearest"
    keep: tuple[str, ...] = ()
    adapter: str | None = None
    revision: str | None = None
    calibration: str | None = None
    requantize: bool = False
    double_quant: bool = True
    quant_storage: str = "uint8"
    trust_remote_code: bool = False
    group_size: int | None = None
    """How many weights share a scale. None leaves that to the type."""
    size: int | None = None
    """The most bytes that the weight files may take. Each tensor then gets its own type."""
    include: tuple[str, ...] = ()
    """Patterns for further files of the source to copy."""

    def __post_init__(self) -> None:
        clean = {
            "type": _choice("type", self.type, tuple(TYPES)),
            "dtype": clean_dtype(self.dtype),
            "method": _choice("method", self.method, METHODS),
            "quant_storage": _choice("quant_storage", self.quant_storage, STORAGES),
            "keep": _patterns("keep", self.keep, r"[\s,]+"),
            "include": _patterns("include", self.include, r"\s*[,\n]\s*"),
            "adapter": clean_text("adapter", self.adapter),
            "revision": clean_text("revision", self.revision),
            "calibration": clean_text("calibration", self.calibration),
            "group_size": _group_size(self.group_size),
            "size": _one_size(self.size),
        }
        for name, value in clean.items():
            object.__setattr__(self, name, value)
        for name in ("requantize", "double_quant", "trust_remote_code"):
            check_flag(name, getattr(self, name))
        self._check_combination()

    @property
    def name(self) -> str:
        """Tells the outputs of one job apart. Runtimes pick a GGUF file by its type alone."""
        plain = not self.size or TYPES[self.type].family == GGUF
        return self.type if plain else f"{self.type}-{size_text(self.size or 0)}"

    @property
    def runs_on_text(self) -> bool:
        """Whether making it runs the model on calibration text."""
        return self.method != "nearest" or bool(self.size)

    @classmethod
    def of(cls, **options: Any) -> "Recipe":
        """Like the constructor, but an unknown option is a refusal and not a TypeError."""
        known = [field.name for field in fields(cls)]
        if unknown := sorted(options.keys() - set(known)):
            raise BitkilnError(f"There is no option {unknown[0]}. Use {', '.join(known)}.")
        return cls(**options).checked()

    def checked(self) -> "Recipe":
        """Refuse options that would do nothing. A report of an earlier release may hold them."""
        if not self.double_quant and self.type not in ("nf4", "fp4"):
            raise BitkilnError(
                Option("double_quant", False),
                f" applies to nf4 and fp4, not to {self.type}. Leave it out.",
            )
        if self.keep and self.type == "none":
            raise BitkilnError(Option("keep"), " does not apply to none. Leave it out.")
        return self

    @classmethod
    def each(cls, **options: Any) -> tuple["Recipe", ...]:
        """One for each type and size. An option goes to the types that take it, if any does."""
        kinds = [TYPES[name] for name in type_names(options.get("type"))]
        recipes = []
        for kind in kinds:
            own = options | {"type": kind.name}
            for name, takes in _TAKEN_BY.items():
                if not takes(kind) and any(map(takes, kinds)):
                    own.pop(name, None)
            # llama.cpp's files have a dtype only for the layers that are kept.
            mixed = any(other.family not in (GGUF, DENSE) for other in kinds)
            if kind.family == GGUF and mixed and not own.get("keep"):
                own.pop("dtype", None)
            sizes = size_list(own.pop("size", None))
            recipes += [cls.of(**own, size=size) for size in sizes] or [cls.of(**own)]
        return tuple(recipes)

    def _check_combination(self) -> None:
        if self.method == "calibrated" and not TYPES[self.type].calibrates:
            offered = ", ".join(kind.name for kind in TYPES.values() if kind.calibrates)
            raise BitkilnError(
                f"The calibrated method works for {offered}, not for {self.type}. "
                "Choose one of those, or ",
                Use("method", "nearest"),
                ".",
            )
        if self.size and not TYPES[self.type].mixes:
            raise BitkilnError(
                Option("size"),
                f" does not apply to {self.type}. ",
                Use("type", ("gguf", "mlx", "w4a16", "nf4")),
                ", or leave the size out.",
            )
        if self.calibration and not self.runs_on_text:
            raise BitkilnError(
                "Calibration text is only read by the calibrated method. ",
                Use("method", "calibrated"),
                ", or leave ",
                Option("calibration"),
                " out.",
            )
        if self.quant_storage != "uint8" and self.type not in ("nf4", "fp4"):
            raise BitkilnError(
                Option("quant_storage"),
                f" applies to nf4 and fp4, not to {self.type}. Leave it out.",
            )
        sizes = TYPES[self.type].group_sizes
        if self.group_size is not None and not sizes:
            offered = ", ".join(kind.name for kind in TYPES.values() if kind.group_sizes)
            raise BitkilnError(
                Option("group_size"), f" applies to {offered}, not to {self.type}. Leave it out."
            )
        if self.group_size not in (None, *sizes):
            raise BitkilnError(
                Option("group_size"),
                f" cannot be {self.group_size} for {self.type}. Use {', '.join(map(str, sizes))}.",
            )

    def arguments(self) -> list[str]:
        """The command-line options that give this recipe."""
        words = ["--type", self.type, "--dtype", self.dtype, "--method", self.method]
        for pattern in self.keep:
            words += ["--keep", pattern]
        for pattern in self.include:
            words += ["--include", pattern]
        for name in ("adapter", "revision", "calibration"):
            if value := getattr(self, name):
                words += [f"--{name}", value]
        if self.quant_storage != "uint8":
            words += ["--quant-storage", self.quant_storage]
        if self.group_size:
            words += ["--group-size", str(self.group_size)]
        if self.size:
            words += ["--size", size_text(self.size)]
        flags = {
            "--requantize": self.requantize,
            "--no-double-quant": not self.double_quant,
            "--trust-remote-code": self.trust_remote_code,
        }
        return words + [flag for flag, on in flags.items() if on]


def type_names(value: object) -> list[str]:
    """From one name, names with commas or spaces between them, or a list. None comes twice."""
    items = value if isinstance(value, list | tuple) else [value]
    texts = (clean_text("type", item) or "" for item in items)
    words = [word for text in texts for word in re.split(r"[\s,;]+", text) if word]
    if not words and items is value:
        raise BitkilnError("The list of types is empty. Give at least one, such as nf4.")
    return list(dict.fromkeys(_choice("type", word, tuple(TYPES)) for word in words or [""]))


def clean_text(name: str, value: object) -> str | None:
    """Typed text without the spaces and quotes that pasting adds; None when empty."""
    if isinstance(value, os.PathLike):
        return str(value)
    if value is None:
        return None
    if not isinstance(value, str):
        raise BitkilnError(Option(name), f" must be text, not {type(value).__name__}.")
    text = value.strip().strip("\ufeff\u200b")
    first, last = 0, len(text) - 1
    while first < last and text[first] + text[last] in _QUOTES:
        first, last = first + 1, last - 1
        while first <= last and text[first].isspace():
            first += 1
        while first <= last and text[last].isspace():
            last -= 1
    return text[first : last + 1] or None


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise BitkilnError(Option(name), f" must be true or false, not {type(value).__name__}.")
    return value


def clean_dtype(value: object) -> str:
    if type(value).__module__ == "torch":
        value = str(value)
    if isinstance(value, str) and any(word in value.lower() for word in ("fp8", "float8")):
        raise BitkilnError(
            "fp8 is a quant type, not a dtype. ",
            Use("type", "fp8"),
            ", and leave the dtype at auto.",
        )
    return _choice("dtype", value, DTYPES)


def _choice(name: str, value: object, allowed: tuple[str, ...]) -> str:
    """One of `allowed`, whose first member is the default."""
    text = (clean_text(name, value) or "default").lower().removeprefix("torch.")
    text = allowed[0] if text == "default" else _SPELLINGS.get(text, text)
    text = unaliased(text) if name == "type" else text
    if text not in allowed:
        raise BitkilnError(
            Option(name), f" cannot be {str(value)[:80]!r}. Use {', '.join(allowed)}."
        )
    return text


def _group_size(value: object) -> int | None:
    text = clean_text("group_size", None if value is None else str(value)[:80]) or "auto"
    if text.lower() in ("auto", "default"):
        return None
    if not (digits := text.removesuffix(".0")).isdecimal():
        raise BitkilnError(
            Option("group_size"), f" cannot be {text!r}. Give a whole number, such as 64."
        )
    return int(digits)


def _one_size(value: object) -> int | None:
    if type(value) is int and value > 0:
        return value
    if len(sizes := size_list(value)) > 1:
        raise BitkilnError(Option("size"), " takes one size here.")
    return sizes[0] if sizes else None


def _patterns(name: str, value: object, separator: str) -> tuple[str, ...]:
    if value is None or isinstance(value, str):
        value = [value]
    if isinstance(value, dict | bytes) or not isinstance(value, Iterable):
        raise BitkilnError(
            Option(name), f" must be a list of patterns, not {type(value).__name__}."
        )
    texts = (clean_text(name, item) or "" for item in value)
    words = (word for text in texts for word in re.split(separator, text) if word)
    return tuple(dict.fromkeys(words))


def required_text(name: str, value: object, advice: str) -> str:
    if not (text := clean_text(name, value)):
        raise BitkilnError(Option(name), f" is empty. {advice}")
    return text
