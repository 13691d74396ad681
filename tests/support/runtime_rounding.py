"""Weights as each runtime's own quantizer rounds them. All take and give dense matrices."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
import torch

from support import mlx, tools

_LIBRARIES = Path(__file__).parents[2] / ".tools" / "lib"


def by_ggml(name, weight):
    """With the function that llama-quantize calls."""
    if not (library := next(_LIBRARIES.glob("libggml-base.*"), None)):
        tools.missing("llama.cpp", "Run tests/get-tools.sh, which needs micromamba.")
    quantize, kind = ctypes.CDLL(str(library)).ggml_quantize_chunk, gguf.GGMLQuantizationType[name]
    quantize.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    values = weight.float().contiguous()
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    quantize(kind, values.data_ptr(), blocks.ctypes.data, 0, *values.shape, None)
    return torch.from_numpy(gguf.dequantize(blocks, kind))


def by_mlx(bits, group, weight):
    mx, _ = mlx.libraries()
    given = mx.array(weight.float().numpy()).astype(getattr(mx, str(weight.dtype)[6:]))
    words, *pair = mx.quantize(given, group, bits)
    wide = mx.dequantize(words, *(part.astype(mx.float32) for part in pair), group, bits)
    return mlx.as_torch(wide).to(weight.dtype)


def by_bitsandbytes(kind, weight):
    import bitsandbytes.functional as functions

    if kind == "int8":
        codes, peaks, _ = functions.int8_vectorwise_quant(weight.half())
        return functions.int8_vectorwise_dequant(codes, peaks).to(weight.dtype)
    packed = functions.quantize_4bit(
        weight, blocksize=64, quant_type=kind, compress_statistics=True
    )
    return functions.dequantize_4bit(*packed)


def by_compressed_tensors(preset, weight):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"]).weights
    if preset == "FP8_BLOCK":
        groups = weight.view(len(weight) // 128, 128, -1, 128).transpose(1, 2).flatten(2)
    else:
        groups = weight.view(len(weight), -1, scheme.group_size or weight.shape[1])
    shared = generate_gparam(weight.min(), weight.max()) if preset == "NVFP4A16" else None
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme, shared)
    rounded = fake_quantize(weight, scales, zeros, scheme, global_scale=shared)
    # This format is unpacked to bf16 whatever the model's dtype.
    return rounded if shared is None else rounded.bfloat16()
