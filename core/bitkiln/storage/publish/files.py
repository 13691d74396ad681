"""Which files in a target an earlier run wrote, and which ones a loader takes for weights."""

import json
import re
from collections.abc import Iterable
from posixpath import basename, dirname

from bitkiln.storage.disk import is_inner_name

LARGEST_REPORT = 1 << 26

_LOADED = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model|consolidated)"
    r"(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|adapter_config\.json"
)
_OTHER_WEIGHTS = re.compile(r".*\.(safetensors|gguf|h5|msgpack)(\.index\.json)?")


def listed_in(report: bytes) -> set[str]:
    """The files that a report names. Anyone may have edited it, so odd names are left out."""
    try:
        files = json.loads(report)["files"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return set()
    entries = files if isinstance(files, list | dict) else []
    names = (entry.get("name") if isinstance(entry, dict) else entry for entry in entries)
    inner = (name for name in names if isinstance(name, str) and is_inner_name(name))
    return {name for name in inner if not any(part[0] == "." for part in name.split("/"))}


def is_loaded(name: str) -> bool:
    """Whether a stock loader picks this file up by its name."""
    return bool(_LOADED.fullmatch(basename(name)))


def stale_weights(present: Iterable[str], written: Iterable[str]) -> set[str]:
    """Weights of any format in the folders that `written` fills, which it does not replace."""
    written = set(written)
    folders = {dirname(name) for name in written}
    beside = (name for name in present if name not in written and dirname(name) in folders)
    return {name for name in beside if is_loaded(name) or _OTHER_WEIGHTS.fullmatch(name)}
