"""The files that travel with the weights: tokenizer, templates, processor, licence and so on."""

import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bitkiln.formats.reading.source import Component, Source
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.disk import is_inner_name
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.diffusers import with_its_pipeline
from bitkiln.storage.text_files import (
    TOKENIZER_FILE,
    decode_text,
    encoding_of,
    has_tokenizer,
    refuse_lfs_pointer,
)

if TYPE_CHECKING:
    from bitkiln.source.open import Repos

CARD_FILE = "README.md"
PLOT_FILE = "bitkiln-error.png"

_LEGAL = re.compile(r"(?i)[\w .-]*(licen[cs]e|notice|copying|use_policy|terms)[\w .-]*")
_USEFUL = re.compile(r"(?i).+\.(json|jinja2?|txt|md|ya?ml|py|png|jpe?g|svg)")
_FOLDERS = re.compile(r"additional_chat_templates|licenses?|\d+_\w+|\w*tokenizer|assets|figures")
_WEIGHTS = re.compile(r"(?i).+\.(safetensors|bin|pth?|ckpt|onnx\w*|gguf|h5|msgpack|ot|npz|pkl)")
# Our own files, and what would tell a loader something that is no longer true.
_STALE = re.compile(
    r"(?i)config\.json|readme\.md|adapter_config\.json|.*\.index\.(\w+\.)?json|params\.json|recipe\.yaml"
    r"|(hf_)?quant(ize|ization)?_config\.json|trainer_state\.json|\..*|bitkiln-.*"
    r"|(stored_)?tokens?(\.txt)?|.*(secret|credential).*"
)
_LARGEST_PICTURE = 5 * MB


@dataclass(frozen=True)
class SideFile:
    repo: Repo
    file: str


def side_files(repos: "Repos", prefix: str) -> dict[str, SideFile]:
    """By their names in the output. `prefix` is the model's subfolder in its repo."""
    home, _ = with_its_pipeline(repos.model, prefix)
    found = {
        name: SideFile(home, name)
        for name in home.files
        if is_legal(name) and not _STALE.fullmatch(name)
    }
    found |= _wanted(repos.model, prefix)
    if repos.adapter:
        theirs = _wanted(repos.adapter, "")
        # Leftovers of the base's tokenizer could contradict the adapter's.
        if has_tokenizer(theirs):
            found = {
                name: file for name, file in found.items() if not TOKENIZER_FILE.fullmatch(name)
            }
        for name, file in theirs.items():
            found[f"ADAPTER_{name}" if is_legal(name) and name in found else name] = file
    size = sum(file.repo.files[file.file] for file in found.values()) / MB
    limits().check("max_side_files_mb", size, f"The files beside the weights take {size:,.0f} MB")
    limits().check(
        "max_side_files", len(found), f"There are {len(found):,} files beside the weights"
    )
    return dict(sorted(found.items()))


def is_legal(name: str) -> bool:
    return bool(_LEGAL.fullmatch(name)) and not _WEIGHTS.fullmatch(name)


def is_for_readers(name: str) -> bool:
    """Whether it is for people, such as a licence or a picture, and not for a loader."""
    return is_legal(name) or name.lower().endswith((".md", ".png", ".jpg", ".jpeg", ".svg"))


def _wanted(repo: Repo, prefix: str) -> dict[str, SideFile]:
    found = {}
    for file, size in repo.files.items():
        name = file.removeprefix(prefix)
        folder, _, base = name.rpartition("/")
        if not file.startswith(prefix) or (folder and not _FOLDERS.fullmatch(folder)):
            continue
        if base.lower().endswith(("png", "jpg", "jpeg", "svg")) and size > _LARGEST_PICTURE:
            continue
        # A sentence-transformers module, such as 2_Dense, is a small model of its own.
        if folder[:1].isdigit():
            wanted = base in ("config.json", "model.safetensors")
        else:
            useful = _USEFUL.fullmatch(base) or TOKENIZER_FILE.fullmatch(base) or is_legal(base)
            wanted = bool(useful) and not _WEIGHTS.fullmatch(base) and not _STALE.fullmatch(base)
        if wanted and name != REPORT_FILE:
            found[name] = SideFile(repo, file)
    return found


def write_side_files(
    repos: "Repos", source: Source | Component, folder: Path, only: Container[str] | None = None
) -> tuple[str, ...]:
    found, made = side_files(repos, source.checkpoint.prefix), source.checkpoint.side_files()
    if only is not None:
        found, made = {name: file for name, file in found.items() if name in only}, {}
    for name, content in made.items():
        write_side_file(folder, name, content)
    for name, file in found.items():
        write_side_file(folder, name, file.repo.read(file.file))
    return (*made, *found)


def write_side_file(folder: Path, name: str, content: bytes) -> None:
    path = folder / name
    if not is_inner_name(name):
        raise BitkilnError(f"The source lists a file outside its folder, {name}. Remove it.")
    # The one exception to copying byte for byte: stock loaders fail on JSON with a byte order mark.
    if name.endswith(".json") and encoding_of(content) != "utf-8":
        content = decode_text(content, name).encode()
    if not name.endswith(("png", "jpg", "jpeg")):
        refuse_lfs_pointer(content, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
