"""Writing all of the output but its weights and its card, and the tokens to run it on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from bitkiln.model.config import without_redirects
from bitkiln.records.errors import BitkilnError
from bitkiln.records.report import Calibration
from bitkiln.records.tensors import CONFIG_NAMES, FROM_RECIPE
from bitkiln.steps import windows
from bitkiln.steps.corpus import Corpus, default_corpus
from bitkiln.steps.side_files import side_files
from bitkiln.steps.source import Repos, Source
from bitkiln.steps.workspace import Workspace
from bitkiln.storage.text_files import decode_text, encoding_of, refuse_lfs_pointer, write_json

_TOKENS = "tokens.safetensors"


def prepare(space: Workspace, corpus: Corpus | None) -> None:
    source = space.source
    write_side_files(space.repos, source, space.output)
    write_json(space.output / "config.json", output_config(space))
    if corpus and not (space.folder / _TOKENS).exists():
        tokenizer = windows.load_tokenizer(space.output, source.skeleton)
        tokens = windows.cut_windows(
            corpus, tokenizer, source.skeleton, windows.CALIBRATION_WINDOWS
        )
        space.remember("text", Calibration(corpus.name, tokens.numel()))
        save_file({"windows": tokens}, partial := space.folder / f"{_TOKENS}.partial")
        partial.replace(space.folder / _TOKENS)


def calibration_windows(space: Workspace) -> Tensor:
    return load_file(space.folder / _TOKENS)["windows"]


def measuring_windows(space: Workspace) -> Tensor:
    skeleton = space.source.skeleton
    tokenizer = windows.load_tokenizer(space.output, skeleton)
    return windows.cut_windows(
        default_corpus("measure"), tokenizer, skeleton, windows.MEASURE_WINDOWS
    )


def output_config(space: Workspace) -> dict[str, Any]:
    source = space.source
    dtype = CONFIG_NAMES[FROM_RECIPE[space.plan.dtype]]
    config = _with_dtype(without_redirects(source.config), dtype) | {"dtype": dtype}
    if not source.skeleton.remote:
        config["architectures"] = [source.skeleton.architecture]
    if space.format:
        config["quantization_config"] = space.format.config(space.plan.weights, source.skeleton)
    return config


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    return {
        key: _with_dtype(value, dtype)
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder"))
        else dtype
        if key in ("dtype", "torch_dtype")
        else value
        for key, value in config.items()
    }


def write_side_files(repos: Repos, source: Source, folder: Path) -> tuple[str, ...]:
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
