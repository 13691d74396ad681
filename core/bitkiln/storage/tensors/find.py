"""Which of a repo's files hold its weights, and the tensors in them."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import PurePosixPath
from typing import TypeVar

from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import limits
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.diffusers import index_name
from bitkiln.storage.tensors.pickle import PickleLoader, Pickles
from bitkiln.storage.tensors.safetensors import Safetensors, read_header
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import read_json

_WRAPPER_ANYWHERE = re.compile(
    r"(?<![^.])(_fsdp_wrapped_module|_orig_mod|_checkpoint_wrapped_module)\."
)

T = TypeVar("T")


def open_weights(repo: Repo, *, pickles: bool, stem: str = "model") -> TensorSource:
    """The tensors of `<stem>.safetensors`, its shards, or with `pickles` its `.bin` form.

    As in the stock loaders, a single file wins over an index. Keys lose training wrappers.
    """
    if names := _files_of(repo, f"{stem}.safetensors"):
        return _open_safetensors(repo, names)
    old = "pytorch_model.bin" if stem == "model" else f"{stem}.bin"
    if old in repo.files or index_name(repo, old) in repo.files:
        if not pickles:
            raise BitkilnError(
                f"{repo.name} has only pickled weights ({old}), which a hosted app does not open. "
                "Convert them to safetensors, or run bitkiln on your own machine."
            )
        files, loader = _files_of(repo, old), PickleLoader(repo)
        return Pickles(loader, _gather(files, map(loader.entries, files)))
    shard = re.compile(rf"{re.escape(stem)}-\d+-of-\d+\.safetensors")
    if any(shard.fullmatch(name) for name in repo.files):
        raise BitkilnError(
            f"{repo.name} has weight shards but no {stem}.safetensors.index.json. "
            "Restore that file from the original model."
        )
    raise BitkilnError(
        f"{repo.name} has no weights that bitkiln reads: no {stem}.safetensors, index or {old}. "
        "Give the repo or folder that holds the model's PyTorch weights."
    )


def clean_keys(tensors: dict[str, T]) -> dict[str, T]:
    """Drop what FSDP, torch.compile and DataParallel put into keys."""
    keys = [_WRAPPER_ANYWHERE.sub("", key) for key in tensors]
    while keys and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    cleaned: dict[str, T] = {}
    for key, value in zip(keys, tensors.values(), strict=True):
        if key in cleaned:
            raise BitkilnError(
                f"{key} is stored twice, with and without a training wrapper's prefix. "
                "Save the model again with one copy."
            )
        cleaned[key] = value
    return cleaned


def _files_of(repo: Repo, single: str) -> dict[str, list[str]]:
    """Each weight file, with the keys that the index expects in it."""
    if single in repo.files:
        return {single: []}
    index = index_name(repo, single)
    if index not in repo.files:
        return {}
    weight_map = read_json(repo, index, "max_header_mb").get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise BitkilnError(f"{index} has no weight_map. Restore it from the original model.")
    limits().check("max_tensors", len(weight_map), f"{index} lists {len(weight_map):,} tensors")
    named: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        named.setdefault(str(name), []).append(key)
    files: dict[str, list[str]] = {}
    for name, keys in sorted(named.items()):
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or ":" in name:
            raise BitkilnError(
                f"{index} names {name}, which is outside the model's folder. "
                "Move the shard into the folder and correct the index."
            )
        file = (PurePosixPath(index).parent / path).as_posix()
        if file not in repo.files:
            raise BitkilnError(f"{index} names {name}, which is missing. Download it again.")
        files.setdefault(file, []).extend(keys)
    return files


def _open_safetensors(repo: Repo, files: dict[str, list[str]]) -> Safetensors:
    pool = ThreadPoolExecutor(8)
    try:
        return Safetensors(repo, _gather(files, pool.map(partial(read_header, repo), files)))
    finally:
        pool.shutdown(cancel_futures=True)


def _gather(files: dict[str, list[str]], contents: Iterable[dict[str, T]]) -> dict[str, T]:
    entries: dict[str, T] = {}
    for keys, content in zip(files.values(), contents, strict=True):
        indexed = set(keys)
        # Where shards repeat a key, the index says which copy counts.
        entries |= {k: entry for k, entry in content.items() if k in indexed or k not in entries}
        limits().check("max_tensors", len(entries), f"There are over {len(entries):,} tensors")
    cleaned = clean_keys(entries)
    for file, keys in files.items():
        if missing := [key for key in keys if key not in entries and key not in cleaned]:
            raise BitkilnError(
                f"The index puts {missing[0]} in {file}, but no shard holds it. "
                "Download the shards and the index again, from one revision."
            )
    if not cleaned:
        raise BitkilnError(f"{next(iter(files))} holds no tensors. Give a model with weights.")
    return cleaned
