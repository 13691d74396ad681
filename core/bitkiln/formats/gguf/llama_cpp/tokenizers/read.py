"""The tokenizer and generation files of a llama.cpp model, from its metadata."""

import json
import tempfile
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from bitkiln.compat.transformers import gguf_tokenizer_tools
from bitkiln.formats.gguf.llama_cpp.tokenizers import MODELS
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.tensors.gguf.read import Gguf

_SPECIAL = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}


def side_files(file: Gguf) -> dict[str, bytes]:
    """Empty for a file that holds no vocabulary."""
    if not file.metadata.get("tokenizer.ggml.tokens"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            _tokenizer(file).save_pretrained(folder)
        except Exception as error:
            raise BitkilnError(
                f"transformers cannot rebuild this GGUF file's tokenizer ({str(error)[:200]}). "
                "Use the model's dense original."
            ) from None
        saved = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    return saved | {"generation_config.json": json.dumps(_generation(file), indent=2).encode()}


def token_id(file: Gguf, role: str) -> int | None:
    token = file.metadata.get(f"tokenizer.ggml.{role}_token_id")
    return token if type(token) is int else None


def _tokenizer(file: Gguf) -> PreTrainedTokenizerFast:
    """As transformers' `gguf_file=`, which needs the whole file on disk."""
    fields, convert = gguf_tokenizer_tools()
    vocabulary, options = (
        {
            ours: file.metadata[f"tokenizer.{theirs}"]
            for theirs, ours in fields[group].items()
            if f"tokenizer.{theirs}" in file.metadata
        }
        for group in ("tokenizer", "tokenizer_config")
    )
    for theirs, ours in _SPECIAL.items():
        if (token := token_id(file, theirs)) is not None:
            options[f"{ours}_token"] = vocabulary["tokens"][token]
    backend, _ = convert(file.architecture, vocabulary)
    for model in MODELS:
        if model.name == vocabulary["tokenizer_type"]:
            model.restore(backend, vocabulary, options)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def _generation(file: Gguf) -> dict[str, object]:
    """A chat model also stops at the end of its turn."""
    ends = (token_id(file, role) for role in ("eos", "eot", "eom"))
    return {
        "bos_token_id": token_id(file, "bos"),
        "eos_token_id": list(dict.fromkeys(end for end in ends if end is not None)) or None,
        "pad_token_id": token_id(file, "padding"),
    }
