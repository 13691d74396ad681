"""The model that every fixture starts from, and the record of what a library reads back."""

import json
import shutil
import sys
import tempfile

import torch
from safetensors.torch import load_file, save_file

from formats.reading.samples import FIXTURES, PROMPT, digest
from support import tiny

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}


def model(dtype=torch.float16, **changes):
    return tiny.build("tied_llama", dtype, **SIZES | changes)


def saved(dense):
    folder = tempfile.mkdtemp()
    dense.save_pretrained(folder)
    return folder


def linears(dense):
    return {name: module for name, module in dense.named_modules() if name.endswith("_proj")}


def write(name, dense, tensors, quantization):
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    tensors = {key: value.detach().clone().contiguous() for key, value in tensors.items()}
    tensors.pop("lm_head.weight", None)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads(dense.config.to_json_string()) | {
        "architectures": [type(dense).__name__],
        "dtype": str(dense.dtype).removeprefix("torch."),
        "quantization_config": quantization,
    }
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    return folder


@torch.no_grad()
def last_logits(loaded):
    logits = loaded(torch.tensor(PROMPT)).logits[0, -1, :32]
    return [round(value, 5) for value in logits.tolist()]


def record(folder, kind, library, weights, dtype, **sizes):
    """`weights` are the library's own decodings, by module."""
    stored = load_file(folder / "model.safetensors")
    inside = tuple(f"{name}." for name in weights)
    size = sum(value.nbytes for key, value in stored.items() if key.startswith(inside))
    weights = {f"{name}.weight": value.to(dtype) for name, value in weights.items()}
    dense = model(dtype, **sizes)
    dense.load_state_dict(weights, strict=False)
    expected = {
        "format": kind,
        "library": library,
        "parameters": dense.num_parameters(),
        "bits_per_weight": 8 * size / sum(value.numel() for value in weights.values()),
        "weights": {key: digest(value) for key, value in weights.items()},
        "logits": last_logits(dense.float()),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def run(makers):
    """All of them, or those that the command line names."""
    for name in sys.argv[1:] or makers:
        makers[name](name)
        print("made", name)
