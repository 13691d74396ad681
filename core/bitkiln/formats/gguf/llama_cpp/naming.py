"""What a file is called, and what it says about itself."""

import re
from collections.abc import Mapping
from typing import Any

from bitkiln.formats.reading.source import Model
from bitkiln.records.results.report import Calibration
from bitkiln.records.version import VERSION
from bitkiln.storage.local_paths import without_paths

# Runtimes pick a file by the type in its name, and pass over names that hold these words.
_OLD_TYPE = re.compile(
    r"(?i)(^|[-._])(gguf|b?f(p?16|p?32)|i?q\d_[a-z0-9]+(_[sml]|_xl)?|\d{5}-of-\d{5})(?=[-.]|$)"
)
_COMPANION = re.compile(r"(?i)imatrix|mmproj|(mtp|eagle3|dflash|dspark)(?=-|$)")
_OF_THE_FILE = re.compile(
    r"general\.(architecture|file_type|alignment|quantiz)|(tokenizer|quantize|split|bitkiln)\."
)
_PHI3 = re.compile("(?i)(phi)-?(3)")


def model_name(source: str, adapter: str | None = None) -> str:
    """From the names of the repos or folders. Safe in a file's name and in a command."""
    base, added = (name.rpartition("/")[2] for name in (source, adapter or ""))
    name = added if base.lower() in added.lower() else f"{base}-{added}"
    name = re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[:100]
    while (shorter := _COMPANION.sub("", _OLD_TYPE.sub("", name)).strip("-._")) != name:
        name = shorter
    return re.sub("-+", "-", name) or "model"


def general(name: str, parameters: int, strips_like_phi3: bool) -> dict[str, Any]:
    # llama.cpp changes its tokenizer for a model of this name, and fails if that is another one.
    if not strips_like_phi3:
        name = _PHI3.sub(r"\1 \2", name)
    elif not _PHI3.search(name):
        name += " (Phi-3)"
    scale, unit = next(pair for pair in ((1e9, "B"), (1e6, "M"), (0, "K")) if parameters >= pair[0])
    count = parameters / (scale or 1e3)
    size = f"{count:.{int(count < 10)}f}{unit}"
    return {"general.type": "model", "general.name": name, "general.size_label": size}


def carried(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What a GGUF source says of itself that still holds in another type, but for its tokenizer."""
    own = f"{metadata.get('general.architecture')}."
    kept = {k: v for k, v in metadata.items() if not (k.startswith(own) or _OF_THE_FILE.match(k))}
    return dict(without_paths(kept))


def history(source: Model, method: str, calibration: Calibration | None) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    card, repos = (
        source.beside.card(),
        (source.checkpoint.repo, source.adapter and source.adapter.repo),
    )
    for name in ("license", "license_name", "license_link"):
        if isinstance(text := card.get(name), str):
            entries[f"general.{name.replace('_', '.')}"] = text
    if hubs := [repo.name for repo in repos if repo and not repo.folder]:
        entries["general.base_model.count"] = len(hubs)
    for number, name in enumerate(hubs):
        entries[f"general.base_model.{number}.name"] = name.rpartition("/")[2]
        entries[f"general.base_model.{number}.repo_url"] = f"https://huggingface.co/{name}"
    entries |= {"bitkiln.version": VERSION, "bitkiln.method": method}
    if calibration:
        entries["bitkiln.calibration.text"] = calibration.text
        entries["bitkiln.calibration.tokens"] = calibration.tokens
    return entries
