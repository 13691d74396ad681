"""llama.cpp's rules for splitting text before byte-level BPE, and which a tokenizer follows."""

import json
import random
from functools import cache
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from bitkiln.formats.gguf.llama_cpp.tokenizers.base import Spec

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_WORDS = _SUFFIX, _LEAD + r"\p{L}+"
_SIGNS, _PATHS = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_THREE, _ONE = r"\p{N}{1,3}", r"\p{N}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_ASCII_SIGN = r"[!-/:-@\[-`{-~]"
_ASIAN = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff"
    "\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)


def _first_of(*choices: str) -> str:
    return "|".join([*choices, r"\s*[\r\n]+|\s+(?!\S)|\s+"])


def _cased(ending: str = "", without: str = "") -> tuple[str, str]:
    upper, lower = (f"[{letters}{without}]" for letters in (_UPPER, _LOWER))
    return f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"


_DEEPSEEK3 = _first_of(
    _ASCII_SIGN + "[A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*"
)
# Each rule has the names that files give it, and the patterns that it splits by, in order.
_RULES: dict[str, tuple[str, ...]] = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat mellum a.x-4.0 jina-es "
    "jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe modern-bert": (_GPT2,),
    "dbrx smaug-bpe glm4 chatglm-bpe": (_first_of(*_WORDS, _THREE, _SIGNS),),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2": (
        _first_of(*_WORDS, _THREE, _SIGNS),
    ),
    "qwen2 deepseek-r1-qwen kormo stablelm2 hunyuan megrez grok-2 bailingmoe bailingmoe2 "
    "llada-moe": (_first_of(*_WORDS, _ONE, _SIGNS),),
    "qwen35": (
        _first_of(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _ONE, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    ),
    "tekken": (_first_of(*_cased(), _ONE, _PATHS),),
    "gpt-4o llama4 minimax-m2": (_first_of(*_cased(f"{_SUFFIX}?"), _THREE, _PATHS),),
    "kimi-k2": (_first_of(r"\p{Han}+", *_cased(f"{_SUFFIX}?", r"&&[^\p{Han}]"), _THREE, _SIGNS),),
    "seed-coder": (_first_of(*_WORDS, _ONE, r" ?[^\s\p{L}\p{N}\r\n]+"),),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": (_ONE, _GPT2),
    "bloom poro-chat gpt3-finnish": (_BLOOM,),
    "viking": (_BLOOM, _ONE),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _ONE),
    "deepseek-llm": (
        *(r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+"),
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        *(r"\s+$", _CJK, r"\p{N}+"),
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": (_THREE, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3),
    "afmoe": (r"\p{Nd}+", r"\p{Nd}{1,3}(?=(?:\p{Nd}{3})*\z)", _ASIAN, _DEEPSEEK3),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "chameleon": ("[\\t\\n]| {4}| {2}", _ONE, rf"\p{{P}}|{_ASCII_SIGN}", _GPT2),
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "superbpe": (r"\p{N}+", r"(?=(\d{3})+(?!\d))"),
}
RULES = {name: patterns for names, patterns in _RULES.items() for name in names.split()}
WRITTEN = [names.split()[0] for names in _RULES]
LOOK_UP_WORDS = (*next(n for n in _RULES if n.startswith("llama-bpe")).split(), "tekken")
"""The rules that take a word from the vocabulary, if it is there, without any merges."""

_PIECES = (
    *(
        "kiln",
        "Kiln",
        "KILN",
        "é",
        "É",
        "e\u0301",
        "ж",
        "窯",
        "窯炉",
        "かま",
        "가마",
        "भट्ठी",
        "ก",
        "ع",
    ),
    *("1", "12", "123", "1234", "1234567", "\u0663", "½", "'s", "'S", "'ll", "'", "🔥", "€", "…"),
    *("\u3002", "\uff0c", " ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0"),
    *'.,!?/\\()[]{}<>=+-_*&^%$#@~`|:;"',
)


def splitter(rule: str) -> Any:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in RULES[rule]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def rules_like(step: Spec) -> list[str]:
    """The rules that cut mixed text as this pre-tokenizer does, however that is spelled."""
    empty = json.loads(Tokenizer(models.BPE()).to_str())
    own = _cuts(Tokenizer.from_str(json.dumps(empty | {"pre_tokenizer": step})).pre_tokenizer)
    return [rule for rule in WRITTEN if _cuts_of(rule) == own]


@cache
def _cuts_of(rule: str) -> list[list[str]]:
    return _cuts(splitter(rule))


def _cuts(pre_tokenizer: Any) -> list[list[str]]:
    draw = random.Random(0)
    texts = ("".join(draw.choices(_PIECES, k=12)) for _ in range(200))
    return [[piece for piece, _ in pre_tokenizer.pre_tokenize_str(text)] for text in texts]
