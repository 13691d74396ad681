"""GGUF files as dense checkpoints: llama.cpp's models, and diffusers' under their own keys."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from bitkiln.formats.reading.detect import split_config
from bitkiln.formats.reading.packed import Packed, Unpacked
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import CONFIG_NAMES
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.gguf.read import Gguf
from bitkiln.storage.text_files import read_json


@dataclass(frozen=True)
class DenseView:
    config: dict[str, Any]
    tensors: Unpacked
    stored: Gguf
    side_files: Callable[[], dict[str, bytes]] = dict


def dense_view(repo: Repo, file: Gguf, prefix: str) -> DenseView:
    file.require_decodable()
    if is_llama_cpp(file):
        return _language_model(file)
    name = f"{prefix}config.json"
    config = split_config(read_json(repo, name))[0] if name in repo.files else {}
    if "_class_name" not in config:
        raise BitkilnError(
            "This GGUF file is not one of llama.cpp's models, and no diffusers config lies beside "
            "it. Put the config.json of the component that it holds into the same folder."
        )
    return DenseView(config, own_keys(file), file)


def is_llama_cpp(file: Gguf) -> bool:
    return "block_count" in file.settings


def own_keys(file: Gguf) -> Unpacked:
    """The file's values under the names that they have in it."""
    packed = [
        Packed(
            key,
            tensor.shape,
            (key,),
            tensor.kind,
            partial(file.decode, key),
            decode_chunks=partial(file.decode_chunks, key),
        )
        for key, tensor in file.tensors.items()
        if tensor.quantized
    ]
    return Unpacked(file, packed, _dtype(file), wide=True)


def _language_model(file: Gguf) -> DenseView:
    from bitkiln.formats.gguf.llama_cpp import pooling
    from bitkiln.formats.gguf.llama_cpp.read import read_config, read_tensors
    from bitkiln.formats.gguf.llama_cpp.tokenizers.read import side_files

    dtype = _dtype(file)
    config = read_config(file) | {"dtype": CONFIG_NAMES[dtype]}
    stored, tensors = read_tensors(file, config, dtype)
    made = cache(lambda: side_files(file.metadata) | pooling.side_files(file))
    return DenseView(config, tensors, stored, made)


def _dtype(file: Gguf) -> str:
    """A file does not state its source's dtype. fp16 keeps the most of a quant's precision."""
    large = [tensor for tensor in file.tensors.values() if len(tensor.shape) > 1]
    if all(tensor.kind == "F32" for tensor in large):
        return "F32"
    # Gemma's activations overflow fp16.
    in_bf16 = any(tensor.kind == "BF16" for tensor in large)
    return "BF16" if in_bf16 or file.architecture.startswith("gemma") else "F16"
