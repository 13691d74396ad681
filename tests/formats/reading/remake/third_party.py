"""Fixtures from libraries that do not install beside bitkiln."""

import json
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file

from formats.reading.remake import base
from support import tiny


def library(name):
    return f"{name} {version(name)}"


def with_layers(dense, layers):
    tensors = dense.state_dict()
    for path, layer in layers.items():
        del tensors[f"{path}.weight"]
        tensors |= {f"{path}.{key}": value for key, value in layer.state_dict().items()}
    return tensors


def applied(layer, inputs, dtype):
    """A layer's weight, as its own forward pass has it."""
    with torch.no_grad():
        return layer(torch.eye(inputs, dtype=dtype)).T


def min_max(weight, bits, size, order):
    groups = weight.float()[:, order.argsort()].unflatten(1, (-1, size))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    # Slack, so that no code leaves its range: the packers do not clamp.
    scales = ((high - low) / (2**bits - 2.1)).half()
    return scales, (-low / scales).ceil()


def gptq(name, bits, layout, reorder):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    dense, layers = base.model(), {}
    for path, linear in base.linears(dense).items():
        count = linear.in_features
        order = (torch.randperm(count) if reorder else torch.arange(count)).int() // 16
        layer = TorchLinear(bits, 16, False, reorder, count, linear.out_features)
        layer.pack_original(linear, *min_max(linear.weight, bits, 16, order), order)
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits))
        layers[path] = layer
    settings = {"bits": bits, "group_size": 16, "sym": False, "desc_act": reorder}
    settings |= {"quant_method": "gptq", "checkpoint_format": layout}
    settings["meta"] = {"quantizer": [f"gptqmodel:{version('gptqmodel')}"]}
    folder = base.write(name, dense, with_layers(dense, layers), settings)
    config = tf.GPTQConfig(bits, backend="gptq_torch")
    loaded = tf.AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", quantization_config=config
    )
    found = {path: layer.dequantize_weight().T for path, layer in base.linears(loaded).items()}
    base.record(folder, "gptq", library("gptqmodel"), found, dense.dtype)


def awq(name):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    dense, layers = base.model(), {}
    for path, linear in base.linears(dense).items():
        scales, zeros = min_max(linear.weight, 4, 16, torch.arange(linear.in_features))
        layers[path] = WQLinear_GEMM.from_linear(linear, 4, 16, False, scales.T, zeros.T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm"}
    folder = base.write(name, dense, with_layers(dense, layers), settings | {"zero_point": True})
    found = {
        path: dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 16).T
        for path, layer in layers.items()
    }
    base.record(folder, "awq", library("autoawq"), found, dense.dtype)


def auto_round(name):
    """It writes GPTQ's tensors without g_idx."""
    from auto_round import AutoRound

    dense = base.model(torch.bfloat16)
    with tempfile.TemporaryDirectory() as scratch:
        rounder = AutoRound(
            base.model(torch.bfloat16),
            tiny.tokenizer(),
            group_size=32,
            iters=0,
            disable_opt_rtn=True,
        )
        rounder.quantize_and_save(scratch, format="auto_round")
        written = next(Path(scratch).rglob("model.safetensors"))
        settings = json.loads((written.parent / "config.json").read_text())["quantization_config"]
        folder = base.write(name, dense, load_file(written), settings)
    config = tf.AutoRoundConfig(backend="torch")
    loaded = tf.AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", quantization_config=config
    )
    found = {
        path: applied(layer, base.linears(dense)[path].in_features, torch.float16)
        for path, layer in base.linears(loaded).items()
    }
    base.record(folder, "gptq", library("auto-round"), found, dense.dtype)


def aqlm(name, books, bits, height, width):
    """The package only runs models, so codes and books are random."""
    from aqlm import QuantizedLinear
    from aqlm.utils import _dequantize_weight, pack_int_data, unpack_int_data

    dense, layers = base.model(), {}
    for path, linear in base.linears(dense).items():
        sizes = (linear.in_features, linear.out_features, width, height, books, bits)
        layer = layers[path] = QuantizedLinear(*sizes, bias=False, dtype=torch.float16)
        layer.codebooks.data.normal_()
        layer.scales.data.uniform_(0.02, 0.06)
        layer.codes.data = pack_int_data(torch.randint(2**bits, layer.codes.shape), bits)
    settings = tf.AqlmConfig(width, height, books, bits, ["lm_head"]).to_dict()
    folder = base.write(name, dense, with_layers(dense, layers), settings)
    loaded = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = {
        path: _dequantize_weight(
            unpack_int_data(layer.codes, bits), layer.codebooks.float(), layer.scales.float()
        )
        for path, layer in base.linears(loaded).items()
    }
    base.record(folder, "aqlm", library("aqlm"), found, dense.dtype)


def vptq(name, extras):
    """transformers loads VPTQ only on a GPU, so each layer is built and run apart."""
    from vptq import VQuantLinear
    from vptq.utils.pack import pack_index

    dense, layers, configs, found = base.model(), {}, {}, {}
    for path, linear in base.linears(dense).items():
        outliers, books = (4, 2) if extras else (0, 1)
        configs[path] = {
            "in_features": linear.in_features,
            "out_features": linear.out_features,
            "vector_lens": [3, 6] if extras else [-1, 4],
            "num_centroids": [8, 32] if extras else [-1, 64],
            "num_res_centroids": [-1, 16 if extras else -1],
            "group_num": books,
            "group_size": (linear.in_features - outliers) // books,
            "outlier_size": outliers,
            "indices_as_float": False,
            "enable_norm": extras,
            "enable_perm": extras,
            "is_indice_packed": True,
        }
        layer = VQuantLinear(**configs[path], dtype=torch.float16, enable_proxy_error=False)
        for parameter in layer.parameters():
            if parameter.is_floating_point():
                parameter.data.normal_(0, 0.05)
        codes = partial(torch.randint, size=(books, layer.num_indices, layer.group_size))
        residual = codes(16).short() if extras else None
        main = codes(layer.num_centroids).short()
        layer.indices.data = pack_index(main, layer.index_bits, residual, layer.res_index_bits)
        if extras:
            layer.outlier_indices.data.random_(8)
            layer.perm.data = torch.randperm(linear.in_features).short()
            layer.weight_scale.data.add_(1)
        layers[path], found[path] = layer, applied(layer, linear.in_features, torch.float16)
    settings = {"quant_method": "vptq", "config_for_layers": configs}
    folder = base.write(name, dense, with_layers(dense, layers), settings)
    base.record(folder, "vptq", library("vptq"), found, dense.dtype)


if __name__ == "__main__":
    base.run(
        {
            "gptq-2bit": partial(gptq, bits=2, layout="gptq_v2", reorder=False),
            "gptq-3bit": partial(gptq, bits=3, layout="gptq", reorder=True),
            "gptq-4bit": partial(gptq, bits=4, layout="gptq", reorder=True),
            "gptq-8bit": partial(gptq, bits=8, layout="gptq", reorder=False),
            "awq": awq,
            "aqlm": partial(aqlm, books=2, bits=8, height=1, width=2),
            "aqlm-tiles": partial(aqlm, books=1, bits=5, height=2, width=4),
            "vptq": partial(vptq, extras=False),
            "vptq-residual": partial(vptq, extras=True),
            "auto-round": auto_round,
        }
    )
