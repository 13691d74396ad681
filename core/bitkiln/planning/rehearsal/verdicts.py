"""The results of rehearsals. Only passes are cached, since a failure may be temporary."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from bitkiln.compat.transformers import quietly
from bitkiln.model.skeleton import Skeleton
from bitkiln.planning.rehearsal.shrink import kinds_of_block, shrink
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe
from bitkiln.records.types import BITSANDBYTES, COMPRESSED, TYPES
from bitkiln.records.version import VERSION

# The test suite takes these through bitsandbytes, compressed-tensors and the walk.
PROVEN = frozenset(
    {
        *("bart", "bert", "bloom", "cohere", "deepseek_v3", "gemma", "gemma2", "gemma3"),
        *("gemma3_text", "gemma3n_text", "glm4_moe", "gpt2", "gpt_neox", "granite", "idefics3"),
        *("llama", "llava", "mistral", "mixtral", "olmo2", "olmo3", "olmoe", "opt", "phi", "phi3"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2", "t5", "whisper"),
    }
)
# The test suite takes these through the walk on pictures or sound, which no rehearsal does.
WALKED = frozenset({"clip", "dinov2", "siglip", "vit", "wav2vec2"})
_LIBRARIES = ("torch", "transformers", "compressed-tensors", "bitsandbytes")
_MOST_WEIGHTS = 60_000_000
_MOST_KEPT = 2000
_OUT_OF_ROOM = (OSError, MemoryError, SafetensorError)


@dataclass(frozen=True)
class Verdict:
    tested: bool = True
    problem: str = ""
    """Why it failed, as a clause."""


def of_walk(skeleton: Skeleton) -> Verdict:
    """Whether running one block at a time gives what the whole model gives."""
    walked = skeleton.model_type in WALKED and not skeleton.remote
    return Verdict() if walked or _is_proven(skeleton) else _verdict(skeleton, None)


def of_output(skeleton: Skeleton, recipe: Recipe) -> Verdict:
    """Whether transformers loads the type's output, and computes with the weights written."""
    if _is_proven(skeleton) and TYPES[recipe.type].format in (BITSANDBYTES, COMPRESSED):
        return Verdict()
    return _verdict(skeleton, Recipe(type=recipe.type, group_size=recipe.group_size))


def walk_notes(skeleton: Skeleton, verdict: Verdict | None = None) -> list[str]:
    verdict = verdict or of_walk(skeleton)
    if verdict.tested and not verdict.problem:
        return []
    finding = f"failed a rehearsal ({verdict.problem})" if verdict.problem else "is untested"
    return [
        f"Running {skeleton.model_type} one block at a time {finding}, so treat its calibration "
        "and its figures with care."
    ]


def _is_proven(skeleton: Skeleton) -> bool:
    text_type = skeleton.config.get_text_config(decoder=True).model_type
    return not skeleton.remote and {skeleton.model_type, text_type} <= PROVEN


def _verdict(skeleton: Skeleton, recipe: Recipe | None) -> Verdict:
    """The verdict on the recipe's output or, without a recipe, on the walk."""
    if skeleton.remote:
        return Verdict(tested=False)
    try:
        config = shrink(skeleton)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return Verdict(tested=False)
    config.pop("_name_or_path", None)
    key = json.dumps([config, skeleton.dtype, repr(recipe), _versions()], sort_keys=True)
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.passed"
    with suppress(OSError):
        if path.exists():
            return Verdict()
    try:
        verdict = _rehearse(skeleton, config, recipe)
    except OSError:
        return Verdict(tested=False)
    if verdict == Verdict():
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            for old in sorted(path.parent.glob("*.passed"), key=os.path.getmtime)[:-_MOST_KEPT]:
                old.unlink()
            path.touch()
    return verdict


def _rehearse(skeleton: Skeleton, config: Mapping[str, Any], recipe: Recipe | None) -> Verdict:
    from bitkiln.planning.rehearsal.trials import Inconclusive, Mismatch, TinyModel

    with tempfile.TemporaryDirectory(prefix="bitkiln-") as folder, quietly():
        try:
            if not _is_representative(config, skeleton):
                raise Inconclusive
            tiny = TinyModel(config, skeleton.dtype, Path(folder))
            tiny.try_output(recipe) if recipe else tiny.try_walk()
        except (Inconclusive, *_OUT_OF_ROOM):
            return Verdict(tested=False)
        except Mismatch as error:
            return Verdict(problem=str(error))
        except Exception as error:
            cause = " ".join(str(error).replace(folder, "").split())[:200].rstrip(".")
            return Verdict(problem=f"it raises {type(error).__name__}: {cause}")
    return Verdict()


def _is_representative(config: Mapping[str, Any], skeleton: Skeleton) -> bool:
    """Whether the shrunk config builds, is small, and has lost no kind of block."""
    with suppress(BitkilnError):
        tiny = Skeleton(config)
        size = sum(t.numel() for t in (*tiny.module.parameters(), *tiny.module.buffers()))
        return size <= _MOST_WEIGHTS and kinds_of_block(tiny) >= kinds_of_block(skeleton)
    return False


def cache_folder() -> Path:
    usual = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/bitkiln"
    return Path(os.environ.get("BITKILN_CACHE_DIR", "").strip() or usual, "rehearsals").expanduser()


@cache
def _versions() -> list[str]:
    return [VERSION, *map(version, _LIBRARIES)]
