"""The files that are copied beside the weights: tokenizer, templates, licence and so on."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from bitkiln.formats.reading.source import Component, Source
from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.adapter.settings import CONFIG
from bitkiln.records.errors import BitkilnError
from bitkiln.records.files import SourceFile
from bitkiln.records.limits import MB, limits
from bitkiln.records.types import GGUF
from bitkiln.source.adapter_files import Made, SideFile, combine
from bitkiln.source.files import Folder
from bitkiln.storage.disk import is_inner_name
from bitkiln.storage.file_kinds import holds_weights, is_legal
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.diffusers import index_name, with_its_pipeline
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import (
    TOKENIZER_FILE,
    check_config_size,
    decode_text,
    encoding_of,
    refuse_lfs_pointer,
)

if TYPE_CHECKING:
    from bitkiln.source.open import Repos

CARD_FILE = "README.md"
PLOT_FILE = "bitkiln-error.png"

_CHUNK = 1 << 24


@dataclass(frozen=True)
class SideFiles:
    """By their names in the output."""

    restored: dict[str, bytes]
    copied: dict[str, SideFile]
    made: Made
    files: list[tuple[SourceFile, str | None]]
    """Every file of the model and of the adapter, with that name if it has one."""

    @property
    def names(self) -> set[str]:
        return {*self.restored, *self.copied, *self.made}

    @property
    def standalone_names(self) -> tuple[str, ...]:
        """Those that go beside a weight file which holds its own tokenizer and settings."""
        return tuple(sorted(filter(is_for_readers, self.names)))

    def account(self, *, standalone: bool) -> tuple[SourceFile, ...]:
        return tuple(self._settled(file, place, standalone) for file, place in self.files)

    def _settled(self, file: SourceFile, place: str | None, standalone: bool) -> SourceFile:
        if not place:
            replaced = file.action == "copy"
            return (
                replace(file, action="leave", reason="the adapter has its own")
                if replaced
                else file
            )
        if standalone and is_setting(place):
            return replace(file, action="use", reason="read for the weight file's metadata")
        if standalone and not is_for_readers(place):
            reason = "the format has no place for it"
            return replace(file, action="leave", reason=reason, matters=holds_weights(place))
        if place in self.made:
            return replace(file, action="use", reason="brought in line with the adapter")
        return file if file.action == "copy" else replace(file, action="copy", reason="")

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


def side_files(repos: "Repos", source: Source | Component) -> SideFiles:
    checkpoint, adapter = source.checkpoint, source.adapter
    model, prefix = repos.model, checkpoint.prefix
    # What lies beside a GGUF file or a pipeline's component is not a part of it.
    config = source.config if isinstance(source, Source) and checkpoint.format != GGUF else None
    size = sum(info.nbytes for info in checkpoint.stored.infos.values())
    used = _weight_files(model, checkpoint.stored)
    if f"{prefix}config.json" in model.files:
        used[f"{prefix}config.json"] = "the config"
    if adapter and adapter.built_in:
        used |= _adapter_files(adapter)
    files = [_flag_projector(file) for file in Folder(model, prefix, used, config, size).files()]
    home, _ = with_its_pipeline(model, prefix)
    legal = (f for f in Folder(home, "", {}, None, 0).files() if is_legal(f.name))
    copied, made = _copies(home, "", legal) | _copies(model, prefix, files), Made()
    owners = [model] * len(files)
    if isinstance(source, Source) and adapter and not adapter.built_in:
        theirs = list(_account_adapter(adapter, source, size))
        copied, made = combine(copied, _copies(adapter.repo, adapter.prefix, theirs), source)
        files, owners = files + theirs, owners + [adapter.repo] * len(theirs)
    names = {side: name for name, side in copied.items()}
    placed = [(f, names.get(SideFile(repo, f.name))) for repo, f in zip(owners, files, strict=True)]
    found = SideFiles(checkpoint.side_files(), dict(sorted(copied.items())), made, placed)
    total, count = found.size / MB, len(copied)
    limits().check("max_side_files_mb", total, f"The files beside the weights take {total:,.0f} MB")
    limits().check("max_side_files", count, f"There are {count:,} files beside the weights")
    return found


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


def _account_adapter(adapter: Adapter, source: Source, size: int) -> Iterable[SourceFile]:
    used = _adapter_files(adapter)
    for file in Folder(adapter.repo, adapter.prefix, used, source.config, size).files():
        if file.name in adapter.other_adapters:
            reason = "other factors, which peft does not load"
            yield SourceFile(file.name, file.bytes, "leave", reason, True, True)
        else:
            yield replace(file, of_adapter=True)


def _flag_projector(file: SourceFile) -> SourceFile:
    """A GGUF model that sees or hears has that part in a file of its own."""
    apart = file.action == "leave" and "mmproj" in file.name and file.name.endswith(".gguf")
    return replace(file, reason="a tower, which is not read", matters=True) if apart else file


def write_side_files(
    repos: "Repos", source: Source | Component, folder: Path, only: Container[str] | None = None
) -> tuple[str, ...]:
    found = side_files(repos, source)
    names = [name for name in found.names if only is None or name in only]
    # Those that are made may read the others.
    for name in sorted(names, key=found.made.__contains__):
        if name in found.made:
            _place(folder, name).write_bytes(found.made[name](folder).encode())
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
    # The one exception to copying byte for byte: stock loaders fail on JSON with a byte order mark.
    if file.endswith(".json") and encoding_of(first) != "utf-8":
        path.write_bytes(decode_text(repo.read(file), file).encode())
        return
    with path.open("wb") as stream:
        stream.write(first)
        for start in range(_CHUNK, repo.files[file], _CHUNK):
            stream.write(repo.read(file, start, _CHUNK))
