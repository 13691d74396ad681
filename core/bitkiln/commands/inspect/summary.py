"""A checkpoint's format, sizes and memory needs, from its headers and config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitkiln.commands.inspect.layers import LINEAR, Inventory
from bitkiln.formats.gguf import read as gguf
from bitkiln.formats.reading.checkpoint import open_checkpoint
from bitkiln.formats.reading.packed import Unpacked
from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.parsing.values import check_flag, clean_text
from bitkiln.planning.cost.kv_cache import Cache, cache_of_config, cache_of_gguf
from bitkiln.records.access import Access
from bitkiln.records.advice import Option
from bitkiln.records.command import address
from bitkiln.records.errors import BitkilnError, concerning
from bitkiln.records.events import Emit, Event, ignore
from bitkiln.records.results.inspection import GPU_SIZES_GB, Inspection, Sparsity
from bitkiln.records.serving import Serving
from bitkiln.records.types import COMPRESSED, GGUF
from bitkiln.runtimes import Load, Runtime
from bitkiln.storage.hub.waits import shows_waits
from bitkiln.storage.locate import open_repo
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.gguf.find import find_gguf, read_gguf
from bitkiln.storage.tensors.source import TensorSource

_LONGEST_CONTEXT = 10**9
_GIB = 2**30
_CONV1D = re.compile(r".*\.h\.\d+\.\w+\.(c_attn|c_proj|c_fc)\.weight")


@dataclass(frozen=True)
class _Subject:
    format: str
    architecture: str | None
    tensors: TensorSource
    inventory: Inventory
    cache: Cache | None
    notes: tuple[str, ...] = ()


def inspect_repo(
    repo: Repo, *, pickles: bool, context: int = 4096, weights: bool = False, emit: Emit = ignore
) -> Inspection:
    """Reads no weights unless `weights` asks for their sparsity."""
    check_flag("weights", weights)
    if type(context) is not int or not 0 < context <= _LONGEST_CONTEXT:
        raise BitkilnError(
            Option("context"),
            f" must be a count, not {str(context)[:40]!r}. Give a number of tokens, such as 4096.",
        )
    file = find_gguf(repo)
    subject = _gguf(repo, file, weights) if file else _safetensors(repo, pickles)
    inventory = subject.inventory
    cache = subject.cache.bytes_for(context) if subject.cache else None
    memory = Runtime().memory(inventory.bytes, Load(kv_cache=cache or 0), Serving()).needed
    return Inspection(
        source=address(repo.origin),
        format=subject.format,
        architecture=subject.architecture,
        parameters=inventory.parameters,
        weight_bytes=inventory.bytes,
        bits_per_weight=inventory.bits_per_weight,
        head_bits_per_weight=inventory.head_bits_per_weight,
        layers=inventory.rows(),
        context=context,
        kv_cache_bytes=cache,
        memory_bytes=memory,
        fits_gpus_gb=tuple(size for size in GPU_SIZES_GB if memory <= size * _GIB),
        sparsity=_sparsity(subject, emit) if weights and inventory.known else None,
        notes=subject.notes + (subject.cache.notes(context) if subject.cache else ()),
    )


def _safetensors(repo: Repo, pickles: bool) -> _Subject:
    checkpoint = open_checkpoint(repo, pickles=pickles)
    config, notes = checkpoint.config, []
    if checkpoint.unknown:
        notes.append(f"{checkpoint.problem}, so only its sizes are given.")
    if checkpoint.format == COMPRESSED:
        notes.append(
            "The memory figures hold in vLLM. transformers unpacks this format as it runs."
        )
    if checkpoint.rounds_activations:
        notes.append("This checkpoint also rounds activations or the KV cache as it runs.")
    inventory = Inventory(
        checkpoint.tensors,
        checkpoint.stored,
        known=not checkpoint.unknown,
        has_head="_class_name" not in config,
        tied=_predicts_tokens(config),
    )
    cache = cache_of_config(config)
    return _Subject(
        checkpoint.format, _architecture(config), checkpoint.tensors, inventory, cache, tuple(notes)
    )


def _gguf(repo: Repo, name: str, weights: bool) -> _Subject:
    """Inspect a GGUF by its own tensor names, so that any architecture works."""
    file = read_gguf(repo, name)
    if weights:
        file.require_decodable()
    tensors, language = gguf.own_keys(file), gguf.is_llama_cpp(file)
    cache = cache_of_gguf(file.architecture, file.settings) if language else None
    tied = language and file.settings.get("attention.causal") is not False
    inventory = Inventory(tensors, file, known=True, has_head=language, tied=tied)
    return _Subject(GGUF, file.architecture or None, tensors, inventory, cache)


def _architecture(config: Mapping[str, Any]) -> str | None:
    named = config.get("architectures")
    first = named[0] if isinstance(named, list) and named else None
    found = first or config.get("_class_name") or config.get("model_type")
    return str(found)[:80] if found else None


def _predicts_tokens(config: Mapping[str, Any]) -> bool:
    """Whether it is a language model, whose embedding is its head if none is stored."""
    if not config.get("architectures"):
        return config.get("tie_word_embeddings") is True
    return re.search("LM|Generation|PreTraining", str(config["architectures"])) is not None


def _sparsity(subject: _Subject, emit: Emit) -> Sparsity:
    source, tally, done = subject.tensors, SparsityTally(), 0
    packed = source.packed if isinstance(source, Unpacked) else {}
    entries = [entry for entry in subject.inventory.entries if entry.role == LINEAR]
    total = sum(entry.bytes for entry in entries)
    for entry in entries:
        emit(
            Event(
                stage="measure",
                message=f"Counting the zeros of {entry.key}",
                done=done,
                total=total,
            )
        )
        if entry.key in packed:
            tally.add(packed[entry.key].decode())
        else:
            matrix = source.read(entry.key)
            tally.add(matrix.T if _CONV1D.fullmatch(f".{entry.key}") else matrix)
        done += entry.bytes
    return tally.result()


@shows_waits
@concerning("source")
def inspect_source(
    source: str,
    access: Access,
    *,
    revision: str | None = None,
    context: int = 4096,
    weights: bool = False,
    emit: Emit = ignore,
) -> Inspection:
    repo = open_repo(source, access, clean_text("revision", revision))
    return inspect_repo(
        repo, pickles=not access.hosted, context=context, weights=weights, emit=emit
    )
