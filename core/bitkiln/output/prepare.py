"""Writing all of the output but its weights and its card, and the tokens to run it on."""

from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from bitkiln.planning.libraries import library_of
from bitkiln.records.errors import BitkilnError
from bitkiln.records.report import Calibration
from bitkiln.source.open import Component, Repos, Source
from bitkiln.source.side_files import side_files
from bitkiln.storage.mirror.pieces import new_file
from bitkiln.storage.text_files import decode_text, encoding_of, refuse_lfs_pointer, write_json
from bitkiln.text import windows
from bitkiln.text.corpus import Corpus, default_corpus
from bitkiln.workspace import Workspace

_TOKENS = "tokens.safetensors"


def prepare(space: Workspace, corpus: Corpus | None) -> None:
    write_side_files(space.repos, space.source, space.output)
    write_json(space.output / "config.json", library_of(space.plan.kind).config(space))
    if corpus and not (space.folder / _TOKENS).exists():
        skeleton = space.transformers_source.skeleton
        tokenizer = windows.load_tokenizer(space.output, skeleton)
        tokens = windows.cut_for_calibration(
            corpus, tokenizer, skeleton, windows.calibration_count(space.plan.parameters)
        )
        space.remember("text", Calibration(corpus.name, tokens.numel()))
        with new_file(space.folder / _TOKENS) as stream:
            stream.write(save({"windows": tokens}))


def calibration_windows(space: Workspace) -> Tensor:
    return load_file(space.folder / _TOKENS)["windows"]


def measuring_windows(space: Workspace) -> Tensor:
    skeleton = space.transformers_source.skeleton
    tokenizer = windows.load_tokenizer(space.output, skeleton)
    return windows.cut_windows(
        default_corpus("measure"), tokenizer, skeleton, windows.MEASURE_WINDOWS
    )


def write_side_files(repos: Repos, source: Source | Component, folder: Path) -> tuple[str, ...]:
    found, made = side_files(repos, source.checkpoint.prefix), source.checkpoint.side_files()
    for name, content in made.items():
        _write_side_file(folder, name, content)
    for name, file in found.items():
        _write_side_file(folder, name, file.repo.read(file.file))
    return (*made, *found)


def _write_side_file(folder: Path, name: str, content: bytes) -> None:
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise BitkilnError(f"The source lists a file outside its folder, {name}. Remove it.")
    # The one exception to copying byte for byte: stock loaders fail on JSON with a byte order mark.
    if name.endswith(".json") and encoding_of(content) != "utf-8":
        content = decode_text(content, name).encode()
    if not name.endswith(("png", "jpg", "jpeg")):
        refuse_lfs_pointer(content, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
