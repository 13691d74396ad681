"""GGUF fixtures from llama.cpp's converter and quantizer."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
import transformers as tf
from conversion import get_model_class

from formats.reading.remake import base
from formats.reading.samples import FIXTURES, digest
from support import tiny

SMALL = {"vocab_size": 32, "hidden_size": 16, "initializer_range": 0.3, **tiny.IDS}
DECODER = SMALL | {
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
}
EXPERTS = DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SHARED = {"shared_expert_intermediate_size": 12}
GEMMA = DECODER | {"head_dim": 4, "query_pre_attn_scalar": 4, "sliding_window": 4}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 16}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONG |= {"short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
DELTA = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
CONVOLUTIONS = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
FAMILIES = {
    "llama3": (
        "Llama",
        DECODER
        | {"rope_parameters": LLAMA3, "attention_bias": True, "max_position_embeddings": 2**17},
    ),
    "qwen2-yarn": ("Qwen2", DECODER | {"rope_parameters": YARN}),
    "qwen3": ("Qwen3", DECODER | {"head_dim": 12, "tie_word_embeddings": True}),
    "qwen2moe": ("Qwen2Moe", EXPERTS | SHARED),
    "qwen3moe": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("Qwen3_5", DECODER | DELTA),
    "qwen35moe": ("Qwen3_5Moe", EXPERTS | SHARED | DELTA),
    "gemma2": ("Gemma2", GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA_ROPES}),
    "phi3-longrope": (
        "Phi3",
        DECODER | {"rope_parameters": LONG, "original_max_position_embeddings": 8},
    ),
    "stablelm": ("StableLm", DECODER | {"use_qkv_bias": True}),
    "lfm2": ("Lfm2", DECODER | CONVOLUTIONS | {"block_auto_adjust_ff_dim": False}),
    "gpt2": ("GPT2LMHeadModel", SMALL | {"n_layer": 1, "n_head": 2, "n_positions": 32}),
    "bloom": ("Bloom", SMALL | {"n_layer": 1, "n_head": 2}),
}


def convert(model, target, vocabulary=False, **more_config):
    """The converter knows only published tokenizers, so it is spared that question."""
    folder = Path(base.saved(model))
    config = json.loads((folder / "config.json").read_text()) | more_config
    (folder / "config.json").write_text(json.dumps(config))
    tiny.tokenizer().save_pretrained(folder)
    # Without a single merge, the converter writes no list of them.
    words = json.loads((folder / "tokenizer.json").read_text())
    words["model"]["vocab"]["~~"] = len(words["model"]["vocab"])
    words["model"]["merges"] = [["~", "~"]]
    (folder / "tokenizer.json").write_text(json.dumps(words))
    kind = get_model_class(type(model).__name__)
    kind.no_mtp = True
    converter = kind(folder, gguf.LlamaFileType.MOSTLY_F16, target)
    converter.get_vocab_base_pre = lambda tokenizer: "default"
    converter.set_vocab = converter._set_vocab_gpt2 if vocabulary else lambda: None
    converter.write()


def family(name):
    """The expected logits are the original's, whose weights fp16 holds exactly."""
    class_name, settings = FAMILIES[name]
    model_class = getattr(tf, class_name, None) or getattr(tf, f"{class_name}ForCausalLM")
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings)).eval()
    for parameter in model.parameters():
        parameter.data = (parameter.data + 0.1 * torch.randn_like(parameter)).half().float()
    target = FIXTURES / "families" / f"{name}.gguf"
    target.parent.mkdir(exist_ok=True)
    convert(model, target, **OLDER_KEYS.get(name, {}))
    expected = {"architecture": model_class.__name__, "logits": base.last_logits(model)}
    target.with_suffix(".json").write_text(json.dumps(expected) + "\n")


# The converter looks for these where published configs have them.
OLDER_KEYS = {
    "phi3-longrope": {"partial_rotary_factor": 0.5},
    "gpt2": {"n_ctx": 32},
    "lfm2": {"block_ff_dim": 16},
}


def quantized(name):
    """K-quants need 256 columns, which only down_proj has here. The rest fall back."""
    dense, folder = base.model(intermediate_size=256), FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        convert(dense, Path(scratch, "f16.gguf"), vocabulary=True)
        command = ["llama-quantize", f"{scratch}/f16.gguf", folder / "model.gguf", "Q4_K_M", "1"]
        subprocess.run(command, check=True, capture_output=True)
    loaded = tf.AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf")
    stored = gguf.GGUFReader(folder / "model.gguf").tensors
    linear = [tensor for tensor in stored if tensor.name[:3] == "blk" and len(tensor.shape) == 2]
    size, count = (sum(int(getattr(t, n)) for t in linear) for n in ("n_bytes", "n_elements"))
    expected = {
        "format": "gguf",
        "library": f"transformers {tf.__version__}",
        "parameters": loaded.num_parameters(),
        "bits_per_weight": 8 * size / count,
        "weights": {key: digest(value) for key, value in loaded.named_parameters()},
        "logits": base.last_logits(loaded),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    base.run(dict.fromkeys(FAMILIES, family) | {"gguf-q4_k_m": quantized})
