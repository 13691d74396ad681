"""Fixtures from the libraries that bitkiln installs anyway."""

import json
import tempfile
from functools import partial
from pathlib import Path

import bitsandbytes as bnb
import compressed_tensors
import torch
import transformers as tf
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers import AutoHfQuantizer

from formats.reading.remake import base, calibrate


def bitsandbytes(name, **options):
    # With AVX-512 the library decodes wrongly where the block size does not divide the width.
    sizes = {"hidden_size": 64, "num_attention_heads": 4}
    dense, config = base.model(torch.bfloat16, **sizes), tf.BitsAndBytesConfig(**options)
    load = partial(tf.AutoModelForCausalLM.from_pretrained, device_map="cpu")
    written = Path(base.saved(load(base.saved(dense), quantization_config=config)))
    quantization = json.loads((written / "config.json").read_text())["quantization_config"]
    folder = base.write(name, dense, load_file(written / "model.safetensors"), quantization)
    weights = {}
    for path, module in base.linears(load(folder)).items():
        weight = module.weight
        if config.load_in_8bit:
            weights[path] = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            weights[path] = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    base.record(
        folder, "bitsandbytes", f"bitsandbytes {bnb.__version__}", weights, dense.dtype, **sizes
    )


def compressed(name, *groups, **more):
    dense = base.model(torch.bfloat16)
    named = {
        f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)
    }
    apply_quantization_config(
        dense, QuantizationConfig(config_groups=named, ignore=["lm_head"], **more)
    )
    calibrate.set_scales(dense)
    compressor = ModelCompressor.from_pretrained_model(dense)
    compressor.compress_model(dense)
    with tempfile.TemporaryDirectory() as scratch:
        dense.config.save_pretrained(scratch)
        compressor.update_config(scratch)
        quantization = json.loads(Path(scratch, "config.json").read_text())["quantization_config"]
    folder = base.write(name, dense, dense.state_dict(), quantization)
    loaded = tf.AutoModelForCausalLM.from_pretrained(folder)
    # The first forward pass unpacks it.
    base.last_logits(loaded)
    weights = {path: module.weight for path, module in base.linears(loaded).items()}
    library = f"compressed-tensors {compressed_tensors.__version__}"
    base.record(folder, "compressed-tensors", library, weights, torch.bfloat16)


def fp8(name):
    """Its quantizer wants a GPU for a whole model, so its own step is run on each tensor."""
    dense, config = base.model(torch.bfloat16), tf.FineGrainedFP8Config(weight_block_size=(16, 32))
    tensors = dense.state_dict()
    plain = {f"{path}.weight": module.weight for path, module in base.linears(dense).items()}
    tensors |= Fp8Quantize(AutoHfQuantizer.from_config(config)).convert(plain)
    folder = base.write(name, dense, tensors, config.to_dict())
    unpack = tf.FineGrainedFP8Config(weight_block_size=(16, 32), dequantize=True)
    loaded = tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=unpack)
    weights = {path: module.weight for path, module in base.linears(loaded).items()}
    base.record(folder, "fp8", f"transformers {tf.__version__}", weights, dense.dtype)


def weights(bits, kind="int", **more):
    return {"weights": {"num_bits": bits, "type": kind, **more}}


STATIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
NVFP4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
MXFP4 = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
NESTED = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}

if __name__ == "__main__":
    base.run(
        {
            "bnb-nf4": partial(bitsandbytes, load_in_4bit=True, **NESTED),
            "bnb-fp4": partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_storage="bfloat16"),
            "bnb-int8": partial(bitsandbytes, load_in_8bit=True),
            "ct-mixed": lambda name: compressed(
                name,
                weights(4, group_size=32, symmetric=False),
                weights(8, group_size=16) | {"targets": ["re:.*down_proj"]},
                weights(3, strategy="channel") | {"targets": ["re:.*[qk]_proj"]},
            ),
            "ct-fp8-static": lambda name: compressed(
                name,
                {"weights": STATIC_FP8, "input_activations": STATIC_FP8},
                kv_cache_scheme=STATIC_FP8,
            ),
            "ct-nvfp4": lambda name: compressed(name, weights(4, "float", **NVFP4)),
            "ct-mxfp4": lambda name: compressed(name, weights(4, "float", **MXFP4)),
            "fp8-block": fp8,
        }
    )
