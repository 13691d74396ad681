"""Judging outputs with the stock loader."""

import json

import torch
import transformers as tf
from safetensors.torch import load_file


def config_of(folder):
    return json.loads((folder / "config.json").read_text(encoding="utf-8"))


def tensors_of(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def load(folder, unexpected=(), **options):
    """The model, which must load with no key missing and none but `unexpected` left over."""
    model_class = getattr(tf, config_of(folder)["architectures"][0])
    model, info = model_class.from_pretrained(
        folder, device_map="cpu", output_loading_info=True, **options
    )
    assert not info["missing_keys"]
    assert not info["mismatched_keys"]
    assert set(info["unexpected_keys"]) == set(unexpected)
    return model


def load_fp32(folder):
    """Unpacked by transformers itself, and widened."""
    method = config_of(folder).get("quantization_config", {}).get("quant_method")
    if method == "compressed-tensors":
        model = load(folder, quantization_config=tf.CompressedTensorsConfig(dequantize=True))
    else:
        model = load(folder).dequantize() if method else load(folder)
    return torch.nn.Module.float(model).eval()


def bitsandbytes_config(kind, skip=None, **options):
    if kind == "int8":
        return tf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skip)
    settings = {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.bfloat16}
    return tf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        llm_int8_skip_modules=skip,
        **settings | options,
    )


@torch.no_grad()
def divergence(original, other, batches):
    """Mean KL over whole-model passes."""
    total = []
    for inputs in batches:
        p, q = (model(**inputs).logits[0].log_softmax(-1) for model in (original, other))
        total.append((p.exp() * (p - q)).sum(-1))
    return torch.cat(total).mean().item()
