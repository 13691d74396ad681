"""A diffusers output's config, its check, and the code that loads it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitkiln.formats.gguf import write as gguf
from bitkiln.model.config import without_redirects
from bitkiln.model.diffusion import DiffusionSkeleton
from bitkiln.output.expected import expect, failed
from bitkiln.records.plan import Pipeline, Plan
from bitkiln.records.tensors import CONFIG_NAMES, FROM_RECIPE, TensorInfo
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.gguf.read import read_file
from bitkiln.workspace import Workspace


def config(space: Workspace) -> dict[str, Any]:
    return without_redirects(space.source.config)


def check(
    space: Workspace, config: Mapping[str, Any], written: Mapping[str, TensorInfo]
) -> tuple[str, ...]:
    """Gives notes on where the output rightly differs from its plan."""
    skeleton = DiffusionSkeleton(config)
    if extra := sorted(written.keys() - skeleton.tensors.keys()):
        raise failed(f"{extra[0]} is unexpected")
    if space.plan.recipe.type != "none":
        return _check_gguf(space, skeleton)
    for key, tensor in skeleton.tensors.items():
        expect(key, written.get(key), TensorInfo(tuple(tensor.shape), space.weights[key].dtype))
    return ()


def _check_gguf(space: Workspace, skeleton: DiffusionSkeleton) -> tuple[str, ...]:
    format = gguf.Gguf.of(space.plan.recipe.type)
    tensors = read_file(FolderRepo(space.output), space.plan.parts[0].file).tensors
    widened = []
    for key, tensor in skeleton.tensors.items():
        if not (found := tensors.get(key)):
            raise failed(f"{key} is missing")
        planned = format.kind_of(space.weights[key])
        if found.kind not in (planned, gguf.WIDE) or (
            found.quantized and skeleton.reason_to_keep(key)
        ):
            raise failed(f"{key} is stored as {found.kind}, which does not suit it")
        expect(key, found.info, gguf.layout(tuple(tensor.shape), found.kind))
        if found.kind != planned:
            widened.append(key)
    if not widened:
        return ()
    more = f" and {len(widened) - 1} more" if len(widened) > 1 else ""
    return (f"Stored in fp32, for values too large or too small for fp16: {widened[0]}{more}.",)


def snippet(plan: Plan, location: str) -> str:
    """`location` is the output's Hub id or folder. Only an absolute one brings other paths in."""
    pipeline = plan.pipeline
    assert pipeline
    quantized, absolute = plan.recipe.type != "none", Path(location).is_absolute()
    on_hub = not absolute and not location.startswith("./")
    classes = ["DiffusionPipeline", plan.loader, *["GGUFQuantizationConfig"] * quantized]
    lines = [
        "import torch",
        f"from diffusers import {', '.join(sorted(classes))}",
        *["from huggingface_hub import hf_hub_download"] * (quantized and on_hub),
        "",
        f"repo = {_text(location)}",
        f"dtype = torch.{CONFIG_NAMES[FROM_RECIPE[plan.dtype]]}",
    ]
    if quantized:
        file = plan.parts[0].file
        lines += [
            f"{pipeline.component} = {plan.loader}.from_single_file(",
            f'    hf_hub_download(repo, "{file}"),' if on_hub else f'    f"{{repo}}/{file}",',
            "    config=repo,",
            "    quantization_config=GGUFQuantizationConfig(compute_dtype=dtype),",
            "    dtype=dtype,",
            ")",
        ]
    else:
        lines.append(f"{pipeline.component} = {plan.loader}.from_pretrained(repo, dtype=dtype)")
    return "\n".join([*lines, *_pipeline_lines(pipeline, plan.source.commit, absolute)])


def _pipeline_lines(pipeline: Pipeline, commit: str | None, absolute: bool) -> list[str]:
    given = f"{pipeline.component}={pipeline.component}"
    if not pipeline.name:
        return [
            "# The source names no pipeline. Put the id or folder of its pipeline here:",
            f'# pipe = DiffusionPipeline.from_pretrained("owner/name", {given}, dtype=dtype)',
        ]
    if not pipeline.folder:
        source = [f"{_text(pipeline.name)},", f"revision={_text(commit)},"]
    elif absolute:
        source = [f"{_text(pipeline.folder)},"]
    else:
        source = [f"{_text('./' + pipeline.name)},  # the folder of the original pipeline"]
    variant = [f"variant={_text(pipeline.variant)},"] if pipeline.variant else []
    arguments = [*source, *variant, f"{given},", "dtype=dtype,"]
    return ["pipe = DiffusionPipeline.from_pretrained(", *(f"    {a}" for a in arguments), ")"]


def _text(value: str | None) -> str:
    return json.dumps(value, ensure_ascii=False)
