"""Checking what was written against what a loader will make of the written config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitkiln.formats import vllm
from bitkiln.formats.bitsandbytes import STATE
from bitkiln.formats.format import stored_key
from bitkiln.formats.registry import FORMATS
from bitkiln.model.fit import first_misfit
from bitkiln.model.names import Names
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Weight
from bitkiln.records.tensors import FROM_RECIPE, TensorInfo
from bitkiln.steps.workspace import Workspace
from bitkiln.storage.text_files import parse_json, write_json

INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Verified:
    tensors: int
    weight_bytes: int


def verify(space: Workspace) -> None:
    """Also writes the index, once its content is known to be right."""
    if space.has("verify"):
        return
    places = {part.file: space.receipt(part).tensors for part in space.plan.parts}
    written = {key: info for tensors in places.values() for key, info in tensors.items()}
    config = parse_json((space.output / "config.json").read_bytes(), "config.json")
    if len(written) != sum(map(len, places.values())):
        raise _failed("a tensor was written twice")
    check_tensors(config, written, space.weights, FROM_RECIPE[space.plan.dtype], space.source.code)
    size = sum(info.nbytes for info in written.values())
    if len(places) > 1:
        weight_map = {key: file for file, tensors in places.items() for key in tensors}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        write_json(space.output / INDEX_FILE, index)
    space.remember("verify", Verified(len(written), size))


def check_tensors(
    config: Mapping[str, Any],
    written: Mapping[str, TensorInfo],
    weights: Mapping[str, Weight],
    dtype: str,
    code: Mapping[str, bytes] | None = None,
) -> None:
    quantization = config.get("quantization_config")
    skeleton = Skeleton(
        {k: v for k, v in config.items() if k != "quantization_config"}, dtype, code
    )
    left = dict(written)
    dense: dict[str, TensorInfo] = {}
    fused: dict[str, bool] = {}
    format = quantization and FORMATS[quantization["quant_method"]].described_by(
        quantization, dtype
    )
    names = Names(skeleton, weights)
    for key, weight in weights.items():
        if weight.action == "drop" or (weight.action == "tie" and key not in left):
            continue
        module = names.module_of(key)
        layout = {key: TensorInfo(weight.shape, weight.dtype)}
        if (
            format
            and key.endswith("weight")
            and (module in skeleton.linears or names.expert_of(key))
        ):
            group = format.loaded_group(quantization, skeleton, module, weight.matrix[1])
            if fused.setdefault(vllm.fused_name(module), group is None) != (group is None):
                raise _failed(f"vLLM fuses {module} with a layer in another format")
            if group is not None:
                parts = format.layout(*weight.matrix, group)
                layout = {stored_key(key, name): info for name, info in parts.items()}
        for name, info in layout.items():
            _expect(name, left.pop(name, None), info)
        dense[key] = TensorInfo(weight.shape, weight.dtype)
    if left:
        raise _failed(f"{next(iter(left))} is unexpected")
    names = Names(skeleton, dense)
    if misfit := first_misfit(names, dense):
        raise _failed(misfit)
    for module in skeleton.linears if format else ():
        absent = f"{module}.weight" not in names.keys
        if absent and format.loaded_group(quantization, skeleton, module, 0) is not None:
            raise _failed(f"{module} has no tensors of its own, yet is not marked as dense")


def _expect(key: str, found: TensorInfo | None, wanted: TensorInfo) -> None:
    if found is None:
        raise _failed(f"{key} is missing")
    # The quant state is JSON text, whose length varies.
    if found.dtype != wanted.dtype or (found.shape != wanted.shape and STATE not in key):
        raise _failed(
            f"{key} is {found.dtype} {list(found.shape)}, and a loader expects "
            f"{wanted.dtype} {list(wanted.shape)}"
        )


def _failed(problem: str) -> BitkilnError:
    return BitkilnError(
        f"The output failed its check, so nothing was published: {problem}. "
        "This is a fault in bitkiln; please report it with the model's name."
    )
