"""Llama checkpoints of any size, with random weights, written without holding them."""

import json
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.safetensors import write_shard


def write_llama(folder, layers, hidden=2048, intermediate=8192, vocabulary=49152, shard_bytes=4e9):
    """The default width is SmolLM2-1.7B's."""
    folder = Path(folder)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=intermediate,
        vocab_size=vocabulary,
        num_attention_heads=hidden // 64,
        tie_word_embeddings=True,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = LlamaForCausalLM(config).named_parameters()
    shards = [{}]
    for key, parameter in parameters:
        info = TensorInfo(tuple(parameter.shape), "BF16")
        if (
            shards[-1]
            and sum(held.nbytes for held in shards[-1].values()) + info.nbytes > shard_bytes
        ):
            shards.append({})
        shards[-1][key] = info
    seeded = torch.Generator().manual_seed(0)
    noise = (0.02 * torch.randn(1 << 24, generator=seeded)).bfloat16()
    weight_map = {}
    for number, infos in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        with write_shard(folder / file, infos.items()) as shard:
            for key, info in infos.items():
                shard.add_chunks(key, info, noise_chunks(noise, info.numel, seeded))
                weight_map[key] = file
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def noise_chunks(noise, count, seeded):
    """Slices of one pool at random offsets: as varied as fresh numbers, and far quicker."""
    step = len(noise) // 2
    for done in range(0, count, step):
        start = int(torch.randint(step, (), generator=seeded))
        yield noise[start : start + min(step, count - done)]
