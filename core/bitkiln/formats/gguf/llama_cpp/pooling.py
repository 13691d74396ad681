"""What turns a model's states into a vector or a score, in a file for llama.cpp and back."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from bitkiln.formats.gguf.llama_cpp.families.base import Family
from bitkiln.formats.reading.source import Model
from bitkiln.model.pooling import modes_of
from bitkiln.records import tasks
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tasks import Task
from bitkiln.storage.tensors.gguf.read import Gguf

DENSE = ("dense_2.weight", "dense_3.weight")
SCORES = "cls.output.weight"
_MODES = {"mean": 1, "cls": 2, "lasttoken": 3}
_RANK = 4
# The prompt that Qwen3-Reranker was trained on, for a repo whose template is a chat model's.
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)

Table = tuple[tuple[int, ...], Callable[[], Tensor]]
"""A tensor's shape, and what reads it."""


@dataclass(frozen=True, kw_only=True)
class Pooled:
    task: Task | None = None
    """None for a model that generates."""
    settings: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def pooled(source: Model, family: Family) -> Pooled:
    if _answers_yes_or_no(source, family):
        return _yes_or_no(source, family)
    if source.task is tasks.EMBEDDING:
        return _embedding(source, family)
    if source.task is not tasks.RANKING:
        return Pooled()
    note = (
        "llama.cpp reads a query and its document as one segment, and this model was trained on "
        "two. The file holds their mean, so its scores differ from the original's at any size."
    )
    segments = getattr(family.config, "type_vocab_size", 1) > 1
    return Pooled(task=tasks.RANKING, settings={"pooling_type": _RANK}, notes=(note,) * segments)


def _embedding(source: Model, family: Family) -> Pooled:
    beside, settings, tables = source.beside, {"pooling_type": _MODES["mean"]}, dict[str, Table]()
    given = beside.json("config_sentence_transformers.json").get("prompts")
    prompts = {n: text for n, text in given.items() if text} if isinstance(given, dict) else {}
    for kind, folder in beside.modules:
        config = beside.json(f"{folder}config.json")
        if kind == "Pooling":
            if (mode := " and ".join(modes_of(config))) not in _MODES:
                raise _unmatched(f"it pools by {mode[:80]}")
            if prompts and not config.get("include_prompt", True):
                raise _unmatched("it leaves its prompt out of the pooling")
            settings["pooling_type"] = _MODES[mode]
        elif kind == "Dense" and _takes_dense(family, config) and len(tables) < len(DENSE):
            name, shape = DENSE[len(tables)], (config["out_features"], config["in_features"])
            tables[name] = shape, partial(_dense_weight, source, folder)
            sides = zip(("out", "in"), shape, strict=True)
            settings |= {name.replace(".weight", f"_feat_{side}"): n for side, n in sides}
        elif kind not in ("Transformer", "Normalize", "Dropout"):
            raise _unmatched(f"it has a {kind[:40]} module, which llama.cpp does not run here")
    notes = [
        f"llama.cpp adds no prompt. Put {text[:200]!r} before each {name[:40]}."
        for name, text in list(prompts.items())[:4]
    ]
    return Pooled(task=tasks.EMBEDDING, settings=settings, tables=tables, notes=tuple(notes))


def _takes_dense(family: Family, config: dict[str, Any]) -> bool:
    plain = str(config.get("activation_function")).endswith("Identity") and not config.get("bias")
    return plain and family.architecture == "gemma-embedding" and not config.get("use_residual")


def _dense_weight(source: Model, folder: str) -> Tensor:
    return source.beside.weights(folder)["linear.weight"]


def _answers_yes_or_no(source: Model, family: Family) -> bool:
    """Nothing in the config of a Qwen3 reranker tells it from a chat model."""
    if family.architecture != "qwen3" or not family.head:
        return False
    signs = (
        any(kind == "LogitScore" for kind, _ in source.beside.modules),
        source.checkpoint.metadata.get("qwen3.pooling_type") == _RANK,
        "rerank" in source.checkpoint.repo.model_name.rpartition("/")[2].lower(),
    )
    return any(signs) or source.beside.card().get("pipeline_tag") == "text-ranking"


def _yes_or_no(source: Model, family: Family) -> Pooled:
    beside, labels = source.beside, ["yes", "no"]
    answers = [beside.tokenizer(word, add_special_tokens=False).input_ids for word in labels]
    if any(len(tokens) != 1 for tokens in answers):
        raise _unmatched('it ranks by the tokens "yes" and "no", and has no such tokens')
    path = family.head if family.head in source.names.keys else source.skeleton.ties[family.head]

    def rows() -> Tensor:
        return source.tensors.read(source.names.keys[path][0])[[own[0] for own in answers]]

    pair = [{"role": role, "content": f"{{{role}}}"} for role in ("query", "document")]
    prompt = beside.chat_template.render(pair) or ""
    stated = "{query}" in prompt and "{document}" in prompt and "yes" in prompt
    return Pooled(
        task=tasks.RANKING,
        settings={"pooling_type": _RANK, "classifier.output_labels": labels},
        tables={SCORES: ((len(labels), family.config.hidden_size), rows)},
        metadata={"tokenizer.chat_template.rerank": prompt if stated else _QWEN_PROMPT},
    )


def side_files(file: Gguf) -> dict[str, bytes]:
    """sentence-transformers' files for an embedding model."""
    if not (modes := [m for m, n in _MODES.items() if n == file.settings.get("pooling_type")]):
        return {}
    pooling = {
        "word_embedding_dimension": file.settings["embedding_length"],
        "pooling_mode": modes[0],
    }
    files, folders = {"1_Pooling/config.json": json.dumps(pooling).encode()}, ["", "1_Pooling"]
    for name in filter(file.tensors.__contains__, DENSE):
        folders.append(folder := f"{len(folders)}_Dense")
        weight = file.decode(name).to(torch.float32)
        dense = {"out_features": len(weight), "in_features": weight.shape[1], "bias": False}
        dense_text = json.dumps(dense | {"activation_function": "torch.nn.Identity"})
        files[f"{folder}/config.json"] = dense_text.encode()
        files[f"{folder}/model.safetensors"] = save({"linear.weight": weight})
    kinds = ("sentence_transformers.models." + (own[2:] or "Transformer") for own in folders)
    modules = [
        {"idx": number, "name": str(number), "path": folder, "type": kind}
        for number, (folder, kind) in enumerate(zip(folders, kinds, strict=True))
    ]
    return files | {"modules.json": json.dumps(modules).encode()}


def _unmatched(problem: str) -> BitkilnError:
    return BitkilnError(
        f"llama.cpp would not give this model's results: {problem}. "
        "Use a type that sentence-transformers loads, such as w8a16 or nf4.",
        about="type",
    )
