"""What a checkpoint's config files and tensor names say about its quantization."""

import re
from collections.abc import Mapping
from typing import Any

from bitkiln.formats.reading.layer import section
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import FLOATS, TensorInfo
from bitkiln.records.types import MLX
from bitkiln.storage.repo import Repo
from bitkiln.storage.text_files import read_json

_KEYS = ("quantization_config", "compression_config")
_SIDE_CONFIGS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_CODES = re.compile(r"\w*weight\w*|W_q|codes|qzeros|trellis|Qidxs|bitmask|\w+_(blocks|proj)|_data")
_SCALES = re.compile(r"weight_scale\w*|scale_weight|weight_g_idx|absmax|SCB|compressed|codebooks")
_DEEPEST = 16
_AUTO_ROUND = {
    "auto_round:auto_gptq": {"quant_method": "gptq", "checkpoint_format": "gptq"},
    "auto_round:gptqmodel": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:auto_awq": {"quant_method": "awq", "version": "gemm"},
}


def split_config(
    config: Mapping[str, Any], depth: int = 0
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config of the dense model, and the outermost quantization config that was in it."""
    if depth > _DEEPEST:
        raise BitkilnError("config.json is nested too deeply. Restore it from the original model.")
    dense = {key: value for key, value in config.items() if key not in _KEYS}
    found = [config.get(key) for key in _KEYS]
    # MLX names no method, and its older configs have this key alone.
    if {"bits", "group_size"} <= section(config, "quantization").keys():
        found.insert(0, {"quant_method": MLX} | dense.pop("quantization"))
    for key, value in dense.items():
        if isinstance(value, dict):
            dense[key], inner = split_config(value, depth + 1)
            found.append(inner)
    first: object = next((value for value in found if value), {})
    return dense, first if isinstance(first, dict) else {"quant_method": str(first)}


def side_config(repo: Repo, prefix: str) -> dict[str, Any]:
    """Before transformers took these formats in, their settings lay in a file of their own."""
    for name, method in _SIDE_CONFIGS.items():
        if prefix + name in repo.files:
            return {"quant_method": method} | read_json(repo, prefix + name)
    return {}


def standard(quantization: Mapping[str, Any]) -> Mapping[str, Any]:
    """auto-round's integer checkpoints are GPTQ or AWQ under another name."""
    if (
        quantization.get("quant_method") not in ("auto-round", "auto_round", "intel/auto-round")
        or quantization.get("data_type", "int") != "int"
        or quantization.get("act_bits", 16) not in (16, 32, None)
        or quantization.get("rotation_config")
    ):
        return quantization
    return {**quantization, **_AUTO_ROUND.get(str(quantization.get("packing_format")), {})}


def method_of(quantization: Mapping[str, Any]) -> str:
    if method := quantization.get("quant_method"):
        return re.sub(r"[^\w.:+ -]", "", str(method))[:40].lower()
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        return "bitsandbytes"
    if "config_groups" in quantization or section(quantization, "sparsity_config"):
        return "compressed-tensors"
    return ""


def first_undecoded(infos: Mapping[str, TensorInfo]) -> str | None:
    """A tensor that only a quantized model has."""
    return next(
        (key for key, info in infos.items() if _is_part(key.rpartition(".")[2], info)), None
    )


def _is_part(name: str, info: TensorInfo) -> bool:
    if info.dtype.startswith("F8") or _SCALES.fullmatch(name):
        return True
    # Dense models do hold integers: masks, positions and look-up tables.
    if info.dtype in FLOATS or info.dtype == "C64":
        return False
    if name == "indices":
        return len(info.shape) == 3
    matrix = info.dtype in ("I8", "U8") and len(info.shape) == 2 and min(info.shape) > 1
    return bool(_CODES.fullmatch(name)) or (matrix and "mask" not in name and name != "bias")
