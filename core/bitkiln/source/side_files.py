"""The files that are copied beside the weights: tokenizer, templates, licence and so on."""

import json
import math
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from bitkiln.formats.reading.source import Component, Model, Source, Whole
from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.adapter.settings import CONFIG
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError
from bitkiln.records.files import SourceFile, readable
from bitkiln.records.limits import MB, limits
from bitkiln.records.types import GGUF
from bitkiln.source.adapter_files import Made, SideFile, combine
from bitkiln.source.files import Folder, matches
from bitkiln.source.repos import Repos
from bitkiln.storage.disk import is_inner_name
from bitkiln.storage.file_kinds import (
    gguf_files,
    gguf_model,
    holds_weights,
    is_gguf,
    is_legal,
    is_loader_file,
    is_projector,
)
from bitkiln.storage.local_paths import without_paths
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.diffusers import PIPELINE_FILE, index_name, with_its_pipeline
from bitkiln.storage.tensors.gguf.read import read_file
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import (
    TOKENIZER_FILE,
    check_config_size,
    decode_text,
    encoding_of,
    refuse_lfs_pointer,
)

_CHUNK = 1 << 24
_CONFIG = re.compile(r".*(config[^/]*|speaker_embeddings_path)\.json")
_INCLUDED = "asked for by name"
_PROJECTOR = "the model's projector"
_UNREAD_TOWER = "a GGUF projector, which bitkiln does not convert"


@dataclass(frozen=True)
class SideFilePlan:
    """The side files of an output, by their names in it."""

    restored: dict[str, bytes]
    copied: dict[str, SideFile]
    made: Made
    files: list[tuple[SourceFile, str | None]]
    """Every file of the model and of the adapter, with its name in the output, if any."""

    @property
    def names(self) -> set[str]:
        """Those of an output that has a config.json, and so no use for a GGUF projector."""
        projectors = {place for file, place in self.files if file.reason == _PROJECTOR}
        return {*self.restored, *self.copied, *self.made} - projectors

    @property
    def standalone_names(self) -> tuple[str, ...]:
        """Those that go beside a weight file which holds its own tokenizer and settings."""
        asked = (place for file, place in self.files if file.reason in (_PROJECTOR, _INCLUDED))
        return tuple(sorted({*filter(is_for_readers, self.names), *filter(None, asked)}))

    def account(self, *, standalone: bool, stray: Container[str] = ()) -> tuple[SourceFile, ...]:
        """What becomes of each file, in an output of this kind that must not hold the `stray`."""
        files = (
            replace(file, action="leave", reason="it would stop the runtime", matters=True)
            if place and place in stray
            else self._in_output(file, place, standalone)
            for file, place in self.files
        )
        return tuple(replace(file, name=readable(file.name)) for file in files)

    def _in_output(self, file: SourceFile, place: str | None, standalone: bool) -> SourceFile:
        if not place and file.action == "copy":
            return replace(file, action="leave", reason="the adapter has its own")
        if file.reason == _PROJECTOR and not standalone:
            return replace(file, action="leave", reason=_UNREAD_TOWER, matters=True)
        if not place or file.reason in (_PROJECTOR, _INCLUDED):
            return file
        if standalone and is_setting(place):
            return replace(file, action="use", reason="read for the weight file's metadata")
        if standalone and not is_for_readers(place):
            reason, matters = "the format has no place for it", holds_weights(place)
            return replace(file, action="leave", reason=reason, matters=matters, includable=True)
        if place in self.made:
            return replace(file, action="use", reason="changed to match the adapter")
        if file.action == "copy":
            return file
        return file.copied("")

    @property
    def size(self) -> int:
        return sum(side.repo.files[side.file] for side in self.copied.values())


def is_for_readers(name: str) -> bool:
    """Whether it is for people, such as a licence or a picture, and not for a loader."""
    return is_legal(name) or name.lower().endswith((".md", ".png", ".jpg", ".jpeg", ".svg"))


def is_setting(name: str) -> bool:
    """Whether a tokenizer, a template or generation may depend on it."""
    weights = holds_weights(name) and not TOKENIZER_FILE.fullmatch(name)
    return not (is_for_readers(name) or weights)


def side_files(repos: Repos, source: Source) -> SideFilePlan:
    checkpoint, adapter = source.checkpoint, source.adapter
    model, prefix = repos.model, checkpoint.prefix
    # Other weights beside a GGUF file or a pipeline's component are no part of it.
    config = source.config if isinstance(source, Model) and checkpoint.format != GGUF else None
    size = sum(info.nbytes for info in checkpoint.stored.infos.values())
    used = _weight_files(model, checkpoint.stored)
    if f"{prefix}config.json" in model.files and (config or isinstance(source, Component)):
        used[f"{prefix}config.json"] = "the config"
    if adapter and adapter.built_in:
        used |= _adapter_files(adapter)
    if isinstance(source, Whole):
        used |= {f"{own.prefix}config.json": "the config" for own in source.parts.values()}
        used[prefix + PIPELINE_FILE] = "the config"
    folder = Folder(model, prefix, used, config, size)
    files = list(folder.files())
    if isinstance(source, Whole):
        files = [file.copied("") if _in_a_part(file, source) else file for file in files]
    elif checkpoint.format == GGUF:
        files = list(_beside_gguf(files, source))
    unmatched = dict.fromkeys(checkpoint.include)
    files = _included(files, prefix, checkpoint.include, unmatched)
    home = model if is_gguf(model.focus) else with_its_pipeline(model, prefix)[0]
    legal = (f for f in Folder(home, "", {}, None, 0).files() if is_legal(f.name))
    copied, made = _copies(home, "", legal) | _copies(model, prefix, files), Made()
    owners = [model] * len(files)
    if isinstance(source, Model) and adapter and not adapter.built_in:
        theirs = list(_account_adapter(adapter, source, size, folder.modules))
        theirs = _included(theirs, adapter.prefix, checkpoint.include, unmatched)
        copied, made = combine(copied, _copies(adapter.repo, adapter.prefix, theirs), source)
        files, owners = files + theirs, owners + [adapter.repo] * len(theirs)
    if isinstance(source, Whole) and source.lora and (repo := repos.adapter):
        name, size = source.lora.file, repo.files[source.lora.file]
        files.append(
            SourceFile(name=name, bytes=size, action="use", reason="merged", of_adapter=True)
        )
        owners.append(repo)
    for pattern in unmatched:
        raise BitkilnError(
            Option("include", readable(pattern)[:200]),
            " matches no file that can be copied. Give a path or a glob within the model's folder, "
            "such as voices/*.pt. A hidden or secret file needs its exact name.",
            about="include",
        )
    names = {side: name for name, side in copied.items()}
    placed = [(f, names.get(SideFile(repo, f.name))) for repo, f in zip(owners, files, strict=True)]
    found = SideFilePlan(checkpoint.side_files(), dict(sorted(copied.items())), made, placed)
    total, count = found.size / MB, len(copied)
    limits().check("max_side_files_mb", total, f"The files beside the weights take {total:,.0f} MB")
    limits().check("max_side_files", count, f"There are {count:,} files beside the weights")
    return found


def _in_a_part(file: SourceFile, source: Whole) -> bool:
    """Whether a pipeline's tokenizer, scheduler or processor loads it."""
    part, _, name = file.name.removeprefix(source.root).partition("/")
    listed = isinstance(source.index.get(part), list) and file.name.startswith(source.root)
    return listed and (is_loader_file(name) or name == "scheduler_config.json")


def _copies(repo: Repo, prefix: str, files: Iterable[SourceFile]) -> dict[str, SideFile]:
    names = [file.name for file in files if file.action == "copy"]
    for name in names:
        check_config_size(name, repo.files[name])
    return {name.removeprefix(prefix): SideFile(repo, name) for name in names}


def _weight_files(repo: Repo, tensors: TensorSource) -> dict[str, str]:
    files = {span.file for key in tensors.infos for span in tensors.spans(key)}
    shards = (file.rsplit("-", 3) for file in files if "-of-" in file)
    indexes = {index_name(repo, f"{stem}.{end.rpartition('.')[2]}") for stem, *_, end in shards}
    return dict.fromkeys(files | (indexes & repo.files.keys()), "the weights")


def _adapter_files(adapter: Adapter) -> dict[str, str]:
    files = [adapter.prefix + CONFIG, *(span.file for span in adapter.spans())]
    files += [f"{adapter.prefix}config.json"] * bool(adapter.trained_config)
    return dict.fromkeys(files, "merged")


def _account_adapter(
    adapter: Adapter, source: Model, size: int, modules: tuple[str, ...]
) -> Iterable[SourceFile]:
    used = _adapter_files(adapter)
    for file in Folder(adapter.repo, adapter.prefix, used, source.config, size, modules).files():
        if file.name in adapter.other_adapters:
            reason = "other factors, which peft does not load"
            yield replace(file, action="leave", reason=reason, matters=True, of_adapter=True)
        else:
            yield replace(file, of_adapter=True)


def _included(
    files: list[SourceFile], prefix: str, patterns: Iterable[str], unmatched: dict[str, None]
) -> list[SourceFile]:
    """Copy the files that a pattern matches, and remove that pattern from `unmatched`."""
    found = list(files)
    for pattern, (number, file) in product(patterns, enumerate(files)):
        name = file.name.removeprefix(prefix)
        if (file.includable or file.action == "copy") and matches(pattern, name):
            unmatched.pop(pattern, None)
            found[number] = file.copied(_INCLUDED)
    return found


def _beside_gguf(files: list[SourceFile], source: Source) -> Iterator[SourceFile]:
    """A GGUF file holds its own tokenizer and settings, and its tower is a second file."""
    repo, prefix = source.checkpoint.repo, source.checkpoint.prefix
    own = gguf_files(source.checkpoint.quantization["file"], repo.files)
    alone = repo.folder or is_gguf(repo.focus)
    room = limits().max_side_files_mb * MB or math.inf
    # Of one tower in several types, the smallest.
    towers = sorted(filter(is_projector, own), key=repo.files.__getitem__)
    tower = next((n for n in towers if n.startswith(prefix) and _fits(n, source)), None)
    for file in files:
        if file.name == tower and file.bytes < room:
            yield file.copied(_PROJECTOR)
        elif file.action == "leave" and is_projector(file.name):
            yield replace(file, reason=_UNREAD_TOWER, matters=not tower or file.name == tower)
        elif file.action == "copy" and alone and not is_legal(file.name.rpartition("/")[2]):
            yield replace(file, action="leave", reason="no part of the GGUF file", includable=True)
        else:
            yield file


def _fits(projector: str, source: Source) -> bool:
    """A local projector that names no model is this model's only if it has the model's width."""
    repo = source.checkpoint.repo
    if gguf_model(projector) or not repo.folder:
        return True
    with suppress(BitkilnError):
        settings = read_file(repo, projector).metadata
        widths = (settings.get(f"clip.{sense}.projection_dim") for sense in ("vision", "audio"))
        return source.config.get("hidden_size", 0) in widths
    return False


def write_side_files(
    repos: Repos, source: Source, folder: Path, only: Container[str] | None = None
) -> tuple[str, ...]:
    found = side_files(repos, source)
    names = found.names if only is None else {n for n in (*found.names, *found.copied) if n in only}
    # Generated files go last, as they may read the copied ones.
    for name in sorted(names, key=found.made.__contains__):
        if name in found.made:
            _place(folder, name).write_bytes(_cleaned(found.made[name](folder).encode(), name))
        elif name in found.copied:
            _copy(found.copied[name], _place(folder, name))
        else:
            _place(folder, name).write_bytes(found.restored[name])
    return tuple(sorted(names))


def _place(folder: Path, name: str) -> Path:
    if not is_inner_name(name):
        raise BitkilnError(f"The source lists a file outside its folder, {name}. Remove it.")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def _copy(side: SideFile, path: Path) -> None:
    repo, file = side.repo, side.file
    first = repo.read(file, 0, _CHUNK)
    if not file.endswith(("png", "jpg", "jpeg")):
        refuse_lfs_pointer(first, file)
    # Stock loaders fail on JSON with a byte order mark.
    if file.endswith(".json") and encoding_of(first) != "utf-8":
        path.write_bytes(_cleaned(decode_text(repo.read(file), file).encode(), file))
        return
    if _CONFIG.fullmatch(file):
        path.write_bytes(_cleaned(repo.read(file), file))
        return
    with path.open("wb") as stream:
        stream.write(first)
        for start in range(_CHUNK, repo.files[file], _CHUNK):
            stream.write(repo.read(file, start, _CHUNK))


def _cleaned(data: bytes, name: str) -> bytes:
    """A config without its local paths. Anything else stays as it is, byte for byte."""
    with suppress(ValueError, RecursionError):
        if _CONFIG.fullmatch(name) and (kept := without_paths(was := json.loads(data))) != was:
            return (json.dumps(kept, indent=2) + "\n").encode()
    return data
