"""Fixtures in the forms that only earlier versions of compressed-tensors write and read."""

import json
import tempfile
from functools import partial
from pathlib import Path

import compressed_tensors
import torch
from compressed_tensors import ModelCompressor, SparsityCompressionConfig
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

from formats.reading.remake import base, calibrate


def make(name, sparse=None, layout=None, weights=None):
    dense, sparsity = base.model(torch.bfloat16), None
    if sparse:
        width, structure = (4, "2:4") if "24" in sparse else (32, "unstructured")
        for module in base.linears(dense).values():
            runs = module.weight.data.view(-1, width)
            runs.scatter_(1, runs.abs().topk(width // 2, largest=False).indices, 0)
        sparsity = SparsityCompressionConfig.load_from_registry(
            sparse, targets=["Linear"], ignore=["lm_head"], sparsity_structure=structure
        )
    if weights:
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        apply_quantization_config(
            dense, QuantizationConfig(config_groups=groups, ignore=["lm_head"])
        )
        calibrate.set_scales(dense)
    compressor = ModelCompressor.from_pretrained_model(dense, sparsity, layout)
    compressor.compress_model(dense)
    with tempfile.TemporaryDirectory() as scratch:
        dense.config.save_pretrained(scratch)
        compressor.update_config(scratch)
        quantization = json.loads(Path(scratch, "config.json").read_text())["quantization_config"]
    folder = base.write(name, dense, dense.state_dict(), quantization)
    compressor.decompress_model(dense)
    found = {path: module.weight for path, module in base.linears(dense).items()}
    library = f"compressed-tensors {compressed_tensors.__version__}"
    base.record(folder, "compressed-tensors", library, found, torch.bfloat16)


FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
REORDERED = {"num_bits": 3, "group_size": 16, "actorder": "group"}

if __name__ == "__main__":
    base.run(
        {
            "ct-bitmask": partial(make, sparse="sparse-bitmask"),
            "ct-24": partial(make, sparse="sparse-24-bitmask"),
            "ct-24-fp8": lambda name: make(name, "sparse-24-bitmask", "float-quantized", FP8),
            "ct-old-3bit-reordered": partial(make, layout="pack-quantized", weights=REORDERED),
        }
    )
