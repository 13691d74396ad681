"""Any model's files, quantized or not, opened as the dense model that they stand for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from bitkiln.formats.bitsandbytes import read as bitsandbytes
from bitkiln.formats.mlx import read as mlx
from bitkiln.formats.reading import detect
from bitkiln.formats.reading.packed import Packed, Reader, Unpacked, Unreadable, View
from bitkiln.formats.reading.readers import readers
from bitkiln.records.advice import Message, Option
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import CONFIG_NAMES, Span, commonest_dtype
from bitkiln.records.types import BITSANDBYTES, DENSE, GGUF
from bitkiln.storage.local_paths import without_paths
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors import diffusers
from bitkiln.storage.tensors.find import open_weights
from bitkiln.storage.tensors.gguf.find import find_gguf, read_gguf
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import read_json

_MODEL_DTYPES = ("BF16", "F16", "F32")
# Methods without a reader whose checkpoints never hold dense weights alone.
_PACKING = ("mxfp4", "hqq", "eetq", "quanto", "torchao")


@dataclass(frozen=True)
class Checkpoint:
    repo: Repo
    config: dict[str, Any]
    """config.json as a dense model would have it."""
    tensors: TensorSource
    """The dense view: an `Unpacked` when quantized. In an unknown format it refuses to be read."""
    stored: TensorSource
    format: str
    quantization: dict[str, Any]
    prefix: str = ""
    """The model's subfolder in the repo with its slash, or nothing."""
    problem: str = ""
    """Why the format is unknown or the model cannot be run, as a clause with no full stop."""
    make_side_files: Callable[[], dict[str, bytes]] = field(default=dict, repr=False)
    stale_method: str = ""
    """What config.json claims, over weights that are dense."""
    include: tuple[str, ...] = ()
    """Patterns for further files that the user counts as part of the model."""
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """That of a GGUF file."""

    @property
    def quantized(self) -> bool:
        return self.format != DENSE

    @property
    def rounded(self) -> bool:
        """Whether any weight is stored quantized. In a 16-bit GGUF file none is."""
        tensors = self.tensors
        return isinstance(tensors, Unpacked) and any(w.scheme for w in tensors.packed.values())

    @property
    def unknown(self) -> bool:
        return self.format.startswith("unknown")

    @property
    def rounds_activations(self) -> bool:
        """Whether the format also rounds activations or the KV cache as the model runs."""
        known = (kind for kind in readers() if kind.name == self.format)
        return any(kind.rounds_activations(self.quantization) for kind in known)

    def require_readable(self) -> None:
        if self.problem:
            raise BitkilnError(
                f"{self.problem.rstrip('.')}, so bitkiln cannot read its weights. "
                "Use the unquantized original."
            )

    def side_files(self) -> dict[str, bytes]:
        """Files that a restored copy needs and the repo lacks, such as a GGUF's tokenizer."""
        return self.make_side_files()


def open_checkpoint(
    repo: Repo, *, pickles: bool, include: tuple[str, ...] = (), folder: str = ""
) -> Checkpoint:
    """Reads configs and headers, and no weights. Of a pipeline, `folder` or its first denoiser."""
    if not folder and (root := diffusers.pipeline_root(repo)) is not None:
        folder = f"{root}{diffusers.listed_parts(repo, root)[0]}/"
    file = find_gguf(repo, folder)
    found = _open_gguf(repo, file) if file else _open_folder(repo, folder, pickles)
    return replace(found, config=without_paths(found.config), include=include)


def _open_folder(repo: Repo, folder: str, pickles: bool) -> Checkpoint:
    prefix = folder or _model_prefix(repo)
    if f"{prefix}config.json" not in repo.files:
        raise _no_config(repo)
    config, quantization = detect.split_config(read_json(repo, f"{prefix}config.json"))
    stored = open_weights(repo, pickles=pickles, stem=_stem(repo, prefix))
    undecoded = detect.first_undecoded(stored.infos)
    # A side config often stays behind in the folder of a model that was made dense again.
    if undecoded and not quantization:
        quantization = detect.side_config(repo, prefix)
    if not undecoded and not quantization:
        return _open_dense(repo, config, stored, prefix)
    settings = detect.standard(quantization)
    method = detect.method_of(settings)
    if not undecoded and _would_pack(method, settings):
        return Checkpoint(repo, config, stored, stored, DENSE, {}, prefix, stale_method=method)
    try:
        kind = _format(method, stored, undecoded)
        if kind.view:
            view = kind.view(config, settings, stored)
        else:
            view = View(config, stored, kind.find(settings, stored))
        tensors = _unpack(kind, settings, view)
    except Unreadable as error:
        name, refusing = f"unknown ({method or 'undeclared'})", _Refusing(stored, error.fact)
        return Checkpoint(repo, config, refusing, stored, name, quantization, prefix, error.fact)
    return Checkpoint(
        repo, view.config, tensors, view.stored, kind.name, quantization, prefix, view.problem
    )


def _open_dense(
    repo: Repo, config: dict[str, Any], stored: TensorSource, prefix: str
) -> Checkpoint:
    if not mlx.is_rearranged(config, stored):
        return Checkpoint(repo, config, stored, stored, DENSE, {}, prefix)
    view = mlx.view(config, {}, stored)
    dtype = _dense_dtype(view.config, view.stored, ())
    tensors = Unpacked(view.stored, view.packed, dtype, wide=True)
    return Checkpoint(repo, view.config, tensors, view.stored, DENSE, {}, prefix, view.problem)


def _open_gguf(repo: Repo, file: str) -> Checkpoint:
    from bitkiln.formats.gguf import read as gguf

    opened, prefix = read_gguf(repo, file), file[: file.rfind("/") + 1]
    view = gguf.dense_view(repo, opened, prefix)
    quantization = {"quant_method": GGUF, "file": file}
    return Checkpoint(
        repo,
        view.config,
        view.tensors,
        view.stored,
        GGUF,
        quantization,
        prefix,
        "",
        view.side_files,
        metadata=opened.metadata,
    )


def _model_prefix(repo: Repo) -> str:
    folder = repo.focus.strip("/")
    return f"{folder}/" if f"{folder}/config.json" in repo.files else ""


def _no_config(repo: Repo) -> BitkilnError:
    folders = [name.rpartition("/")[0] for name in repo.files if name.endswith("/config.json")]
    if "adapter_config.json" in repo.files:
        advice: str = Message(
            "It is an adapter: give its base model, and name this one with ", Option("adapter"), "."
        )
    elif "params.json" in repo.files:
        advice = (
            "It is in its maker's own layout, with params.json, which bitkiln does not read. "
            "Give the model's repo for transformers."
        )
    elif folders and "modules.json" in repo.files:
        advice = (
            "Its sentence-transformers modules each have a folder. Quantize the one with the "
            "transformer, and put the output in its place in a copy of the whole."
        )
    elif folders:
        advice = f"Give one of its folders that has one: {', '.join(sorted(folders)[:8])}."
    else:
        advice = "Give the repo or folder that holds the model's config and weights."
    return BitkilnError(f"{repo.name} has no config.json. ", advice, about="source")


def _stem(repo: Repo, prefix: str) -> str:
    def present(stem: str, endings: tuple[str, ...] = (".safetensors", ".bin")) -> bool:
        names = (f"{prefix}{stem}{end}{index}" for end in endings for index in ("", ".index.json"))
        return any(name in repo.files for name in names)

    if present("model", (".safetensors",)):
        return f"{prefix}model"
    stem = prefix + diffusers.STEM
    if any(name.startswith(stem) for name in repo.files):
        variant = diffusers.needed_variant(repo.files, prefix)
        return f"{stem}.{variant}" if variant else stem
    if prefix and (variant := diffusers.needed_variant(repo.files, prefix)):
        return f"{prefix}model.{variant}"
    if present("pytorch_model"):
        return f"{prefix}pytorch_model" if prefix else "model"
    # AutoGPTQ names its one file for its settings, such as gptq_model-4bit-128g.
    if prefix + "quantize_config.json" in repo.files:
        beside = [name for name in repo.files if name.rpartition("/")[0] == prefix[:-1]]
        if len(found := [name for name in beside if name.endswith(".safetensors")]) == 1:
            return found[0].removesuffix(".safetensors")
    return f"{prefix}model"


def _would_pack(method: str, settings: Mapping[str, Any]) -> bool:
    """Other methods may round or rotate plain weights as the model runs."""
    if settings.get("transform_config") or settings.get("rotation"):
        return False
    known = (kind for kind in readers() if method in (kind.name, *kind.aliases))
    return method in _PACKING or any(kind.packs_weights(settings) for kind in known)


def _format(method: str, stored: TensorSource, undecoded: str | None) -> Reader:
    if not method and bitsandbytes.find({}, stored):
        method = BITSANDBYTES
    for kind in readers():
        if method in (kind.name, *kind.aliases):
            return kind
    if method:
        raise Unreadable(f"The model is quantized by an unknown method, {method}")
    raise Unreadable(f"{undecoded or 'The model'} is quantized, and no config names the method")


def _unpack(kind: Reader, quantization: Mapping[str, Any], view: View) -> Unpacked:
    stored, packed = view.stored, view.packed
    tensors = Unpacked(stored, packed, _dense_dtype(view.config, stored, packed), kind.wide)
    if key := detect.first_undecoded(tensors.infos):
        raise Unreadable(f"{key} is not laid out as in any known {kind.name} checkpoint")
    if kind.packs_weights(quantization) and not any(weight.scheme for weight in packed):
        raise Unreadable(f"The config says {kind.name}, but no weight is stored that way")
    return tensors


def _dense_dtype(config: Mapping[str, Any], stored: TensorSource, packed: Sequence[Packed]) -> str:
    """That of the weights that were left alone, since a config's word is often stale."""
    parts = {part for weight in packed if weight.scheme for part in weight.parts}
    plain = (info for key, info in stored.infos.items() if key not in parts)
    if found := commonest_dtype(plain):
        return found
    named = config.get("dtype") or config.get("torch_dtype")
    return next((dtype for dtype in _MODEL_DTYPES if CONFIG_NAMES[dtype] == named), "F32")


class _Refusing(TensorSource):
    def __init__(self, stored: TensorSource, problem: str) -> None:
        self._stored = stored
        self._problem = problem
        self.infos = stored.infos

    def read(self, key: str) -> torch.Tensor:
        raise Unreadable(self._problem)

    def spans(self, key: str) -> list[Span]:
        return self._stored.spans(key)
