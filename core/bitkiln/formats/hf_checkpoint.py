"""A transformers output's config, its check, and the code that loads it."""

import json
from collections.abc import Mapping
from typing import Any

from bitkiln.formats import vllm
from bitkiln.formats.base import stored_key
from bitkiln.formats.registry import FORMATS
from bitkiln.model.config import without_redirects
from bitkiln.model.names import Names, first_misfit
from bitkiln.model.skeleton import CAUSAL, ENCODER_DECODER, VISION_LANGUAGE, Skeleton
from bitkiln.output.expected import expect, failed
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.tensors import CONFIG_NAMES, FROM_RECIPE, TensorInfo
from bitkiln.source.side_files import has_tokenizer
from bitkiln.workspace import Workspace

_GENERATE = (
    'inputs = {reader}({argument}"{prompt}", return_tensors="pt").to(model.device)\n'
    "output = model.generate(**inputs, max_new_tokens=20)\n"
    "print({reader}.decode(output[0], skip_special_tokens=True))"
)
_PROMPTS = {
    CAUSAL: "The capital of France is",
    VISION_LANGUAGE: "The capital of France is",
    ENCODER_DECODER: "Translate to German: Good morning.",
}


def config(space: Workspace) -> dict[str, Any]:
    source = space.transformers_source
    dtype = CONFIG_NAMES[FROM_RECIPE[space.plan.dtype]]
    config = _with_dtype(without_redirects(source.config), dtype) | {"dtype": dtype}
    if not source.skeleton.remote:
        config["architectures"] = [source.skeleton.architecture]
    if space.format:
        config["quantization_config"] = space.format.config(space.plan.weights, source.skeleton)
    return config


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    return {
        key: _with_dtype(value, dtype)
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder"))
        else dtype
        if key in ("dtype", "torch_dtype")
        else value
        for key, value in config.items()
    }


def check(
    space: Workspace, config: Mapping[str, Any], written: Mapping[str, TensorInfo]
) -> tuple[str, ...]:
    check_tensors(config, written, space.weights, FROM_RECIPE[space.plan.dtype], space.source.code)
    return ()


def check_tensors(
    config: Mapping[str, Any],
    written: Mapping[str, TensorInfo],
    weights: Mapping[str, Weight],
    dtype: str,
    code: Mapping[str, bytes] | None = None,
) -> None:
    quantization = config.get("quantization_config") or {}
    skeleton = Skeleton(
        {k: v for k, v in config.items() if k != "quantization_config"}, dtype, code
    )
    left = dict(written)
    dense: dict[str, TensorInfo] = {}
    fused: dict[str, bool] = {}
    method = quantization.get("quant_method")
    format = FORMATS[method].described_by(quantization, dtype) if method else None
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
                raise failed(f"vLLM fuses {module} with a layer in another format")
            if group is not None:
                parts = format.layout(*weight.matrix, group)
                layout = {stored_key(key, name): info for name, info in parts.items()}
        for name, info in layout.items():
            expect(name, left.pop(name, None), info)
        dense[key] = TensorInfo(weight.shape, weight.dtype)
    if left:
        raise failed(f"{next(iter(left))} is unexpected")
    names = Names(skeleton, dense)
    if misfit := first_misfit(names, dense):
        raise failed(misfit)
    for module in skeleton.linears:
        absent = f"{module}.weight" not in names.keys
        if format and absent and format.loaded_group(quantization, skeleton, module, 0) is not None:
            raise failed(f"{module} has no tensors of its own, yet is not marked as dense")


def snippet(plan: Plan, location: str) -> str:
    trust = ", trust_remote_code=True" if plan.recipe.trust_remote_code else ""
    processes = any(name.endswith("processor_config.json") for name in plan.side_files)
    reader, auto = ("processor", "AutoProcessor") if processes else ("tokenizer", "AutoTokenizer")
    has_reader = processes or has_tokenizer(plan.side_files)
    lines = [
        f"from transformers import {', '.join(sorted([plan.loader, *[auto] * has_reader]))}",
        "",
        f"repo = {json.dumps(location, ensure_ascii=False)}",
        f'model = {plan.loader}.from_pretrained(repo, device_map="auto"{trust})',
    ]
    if has_reader:
        lines.append(f"{reader} = {auto}.from_pretrained(repo{trust})")
    if plan.measures_text:
        argument = "text=" if processes else ""
        lines.append(_GENERATE.format(reader=reader, argument=argument, prompt=_PROMPTS[plan.kind]))
    return "\n".join(lines)
