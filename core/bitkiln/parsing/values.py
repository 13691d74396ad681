"""Reading the values that people type or paste. `name` is the option to blame for a bad one."""

import math
import os
import re
from collections.abc import Collection, Iterable

from bitkiln.parsing.sizes import parse_bytes, size_list
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.types import TYPES, unaliased
from bitkiln.runtimes import RUNTIMES

_QUOTES = ('""', "''", "``", "\u201c\u201d", "\u2018\u2019")
_SPELLINGS = {
    **dict.fromkeys(("float16", "f16", "half"), "fp16"),
    **dict.fromkeys(("float32", "f32", "float"), "fp32"),
    "bfloat16": "bf16",
    "fast": "nearest",
    "best": "calibrated",
}
_RUNTIMES = {"llamacpp": "llama.cpp", "mac": "mlx", "mlxlm": "mlx", "qlora": "transformers"}
_MOST_GPUS = 64
_TIMES = re.compile(r"(.+?)\s*[x*\u00d7]\s*(.+)")
_LONGEST_CONTEXT = 10**9


def clean_text(name: str, value: object) -> str | None:
    """Text without the spaces and quotes that pasting adds, or None if that leaves nothing."""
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


def required_text(name: str, value: object, advice: str) -> str:
    if not (text := clean_text(name, value)):
        raise BitkilnError(Option(name), f" is empty. {advice}")
    return text


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise BitkilnError(Option(name), f" must be true or false, not {type(value).__name__}.")
    return value


def one_of(name: str, value: object, allowed: Collection[str]) -> str | None:
    """None for an empty value or the word `default`."""
    text = (clean_text(name, value) or "default").lower().removeprefix("torch.")
    if (text := _SPELLINGS.get(text, text)) != "default" and text not in allowed:
        raise _cannot_be(name, value, f"Use {', '.join(allowed)}.")
    return text if text in allowed else None


def type_name(name: str, value: object) -> str | None:
    text = clean_text(name, value)
    return one_of(name, text and unaliased(text.lower()), TYPES)


def dtype_name(name: str, value: object) -> str | None:
    text = str(value) if type(value).__module__ == "torch" else clean_text(name, value)
    if re.search("(?i)fp8|float8", text or ""):
        raise BitkilnError(
            "fp8 is a quant type, not a dtype. ",
            Use("type", "fp8"),
            ", and leave the dtype at auto.",
        )
    return text


def runtime_name(name: str, value: object) -> str | None:
    if not (text := clean_text(name, value)):
        return None
    word = re.sub(r"[\s._-]", "", text.lower())
    return one_of(name, _RUNTIMES.get(word, word if word in RUNTIMES else text), RUNTIMES)


def words(name: str, value: object, separator: str = r"[\s,]+") -> tuple[str, ...]:
    """From one text or a list of texts, without repeats."""
    if isinstance(value, str | os.PathLike):
        value = [value]
    if isinstance(value, dict | bytes) or not isinstance(value, Iterable):
        raise BitkilnError(Option(name), f" must be text or a list, not {type(value).__name__}.")
    texts = (clean_text(name, item) or "" for item in value)
    return tuple(dict.fromkeys(w for text in texts for w in re.split(separator, text) if w))


def file_patterns(name: str, value: object) -> tuple[str, ...]:
    """A file's name may hold spaces."""
    return words(name, value, r"\s*[,\n]\s*")


def whole_number(name: str, value: object) -> int | None:
    if (text := _number_text(name, value)) in ("", "auto", "default"):
        return None
    if not (digits := text.removesuffix(".0")).isdecimal():
        raise _cannot_be(name, text, "Give a whole number, such as 64.")
    return int(digits)


def positive_number(name: str, value: object) -> float | None:
    if not (text := _number_text(name, value)):
        return None
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise _cannot_be(name, text, "Give a number above zero, such as 0.05.")
    return number


def token_count(name: str, value: object) -> int | None:
    if not (text := _number_text(name, value)):
        return None
    found = re.fullmatch(r"(\d+)(?:\.0)?\s*(k?)", re.sub(r"[,_ ](?=\d{3}\b)", "", text))
    count = int(found[1]) * (1024 if found[2] else 1) if found else 0
    if not 0 < count <= _LONGEST_CONTEXT:
        raise _cannot_be(name, text, "Give a number of tokens, such as 4096.")
    return count


def memory_size(name: str, value: object) -> int | None:
    """In bytes. A bare number is gigabytes."""
    text = _number_text(name, value)
    if not (size := parse_bytes(text, bare_unit="g")) and text:
        raise _cannot_be(name, text, "Give the device's memory, such as 8GB or 7.5GiB.")
    return size


def gpu_count(name: str, value: object) -> int | None:
    if (count := whole_number(name, value)) is not None and not 0 < count <= _MOST_GPUS:
        raise _cannot_be(name, count, f"Give a number from 1 to {_MOST_GPUS}.")
    return count


def count_and_size(name: str, value: object) -> tuple[str | None, object]:
    """The two parts of 2x48GB or 48GB x 2. Anything else is one size."""
    text = "" if value is None else _number_text(name, value)
    if found := _TIMES.fullmatch(text):
        first, second = found.groups()
        return (first, second) if first.isdecimal() else (second, first)
    return None, value


def file_size(name: str, value: object) -> int | None:
    if type(value) is int and value > 0:
        return value
    if len(sizes := size_list(value)) > 1:
        raise BitkilnError(Option(name), " takes one size here.")
    return sizes[0] if sizes else None


def _number_text(name: str, value: object) -> str:
    return (clean_text(name, str(value)) or "")[:80].lower()


def _cannot_be(name: str, value: object, advice: str) -> BitkilnError:
    return BitkilnError(Option(name), f" cannot be {str(value)[:80]!r}. {advice}")
