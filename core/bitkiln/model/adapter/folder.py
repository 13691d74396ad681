"""The files of an adapter's folder that hold weights: LoRA factors, and fully trained layers."""

import re
from collections.abc import Collection
from dataclasses import replace

import torch

from bitkiln.model.adapter import mlx
from bitkiln.model.adapter.keys import WHOLE, read_parts
from bitkiln.model.adapter.settings import CONFIG
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span
from bitkiln.storage import file_kinds
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.find import clean_keys, open_weights
from bitkiln.storage.tensors.pickle import PickleLoader, Pickles
from bitkiln.storage.tensors.safetensors import Safetensors, read_header
from bitkiln.storage.tensors.source import TensorSource

_STEM = "adapter_model"
_FULL_WEIGHTS = [
    name + index
    for name in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]


def adapter_prefix(repo: Repo) -> str:
    """The subfolder that the user pointed at, with its slash, or nothing."""
    return f"{repo.focus.strip('/')}/".lstrip("/")


def is_adapter(repo: Repo) -> bool:
    """Whether it holds an adapter and no model."""
    prefix = adapter_prefix(repo)
    return prefix + CONFIG in repo.files and not any(
        prefix + name in repo.files for name in _FULL_WEIGHTS
    )


def has_built_in_adapter(repo: Repo) -> bool:
    prefix = adapter_prefix(repo)
    factors = any(f"{prefix}{_STEM}.{ending}" in repo.files for ending in ("safetensors", "bin"))
    return factors and prefix + CONFIG in repo.files and not is_adapter(repo)


class AdapterTensors(TensorSource):
    """The adapter's tensors. One from a file other than peft's has that file's name in its key.

    A file that is named as one of `base_files` replaces that one, and is not merged. Without
    them only peft's own file is read.
    """

    def __init__(self, repo: Repo, base_files: Collection[str] | None, *, pickles: bool) -> None:
        prefix = adapter_prefix(repo)
        main = _open_factors(repo, prefix, pickles)
        own = {span.file for key in main.infos for span in main.spans(key)}
        self._places = {key: (main, key) for key in main.infos}
        self.parts = read_parts(main.infos)
        self.other_adapters: list[str] = []
        """Files with factors of their own, which peft does not load."""
        for file in sorted(repo.files.keys() - own) if base_files is not None else ():
            name = file.removeprefix(prefix)
            if file.startswith(prefix) and name not in (base_files or ()) and _may_be_layers(name):
                self._add_file(repo, file, pickles)
        self.infos = {key: source.infos[inner] for key, (source, inner) in self._places.items()}

    def read(self, key: str) -> torch.Tensor:
        source, inner = self._places[key]
        return source.read(inner)

    def spans(self, key: str) -> list[Span]:
        source, inner = self._places[key]
        return source.spans(inner)

    def sample(self, key: str) -> bytes | None:
        source, inner = self._places[key]
        return source.sample(inner)

    def _add_file(self, repo: Repo, file: str, pickles: bool) -> None:
        """Add a file's fully trained layers. A local file that is no state dict is skipped."""
        try:
            source = _open_file(repo, file, pickles)
        except BitkilnError:
            if repo.folder and not re.search("lora|trainable|projector|embed|state_dict", file):
                return
            raise
        if repo.folder and not any(re.search(r"\.|weight|bias", key) for key in source.infos):
            return
        if any("lora_" in key.lower() for key in source.infos):
            self.other_adapters.append(file)
            return
        # peft loads its own file last.
        held = {part.owner for part in self.parts if part.role in WHOLE}
        fresh = [part for part in read_parts(source.infos) if part.owner not in held]
        self.parts += [replace(part, key=f"{file}:{part.key}", file=file) for part in fresh]
        self._places |= {f"{file}:{part.key}": (source, part.key) for part in fresh}


def _open_factors(repo: Repo, prefix: str, pickles: bool) -> TensorSource:
    of_peft = any(name.startswith(prefix + _STEM) for name in repo.files)
    if not of_peft and f"{prefix}{mlx.STEM}.safetensors" in repo.files:
        return mlx.MlxFactors(open_weights(repo, pickles=False, stem=prefix + mlx.STEM))
    return open_weights(repo, pickles=pickles, stem=prefix + _STEM)


def _may_be_layers(name: str) -> bool:
    """Whether a file's name allows that it holds fully trained layers of the model."""
    others = [file_kinds.is_export, file_kinds.is_training_state, file_kinds.is_main_weights]
    others += (file_kinds.is_training_data, file_kinds.is_loader_file)
    known = any(test(name) for test in others)
    tensors = name.endswith((".safetensors", ".bin", ".pt", ".pth", ".ckpt"))
    return tensors and not (known or "/" in name or name.startswith("."))


def _open_file(repo: Repo, file: str, pickles: bool) -> TensorSource:
    if file.endswith(".safetensors"):
        return Safetensors(repo, clean_keys(read_header(repo, file)))
    advice = "If it is no part of the model, give a copy of the adapter's folder without it."
    if not pickles:
        raise BitkilnError(
            f"The adapter's {file} may hold trained weights, and a hosted app opens only "
            f"safetensors. Convert it, or run bitkiln on your own machine. {advice}"
        )
    loader = PickleLoader(repo)
    try:
        entries = loader.entries(file)
    except BitkilnError as error:
        if type(error) is not BitkilnError:
            raise
        raise BitkilnError(f"The adapter's {error} {advice}") from None
    return Pickles(loader, clean_keys(entries))
