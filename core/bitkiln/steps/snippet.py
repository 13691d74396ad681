"""Code that loads an output, and the command that makes it again."""

import json
import shlex
from dataclasses import replace

from bitkiln.model import skeleton
from bitkiln.records.plan import Origin, Plan
from bitkiln.records.recipe import Recipe
from bitkiln.steps.side_files import has_tokenizer

_GENERATE = (
    'inputs = {reader}({argument}"{prompt}", return_tensors="pt").to(model.device)\n'
    "output = model.generate(**inputs, max_new_tokens=20)\n"
    "print({reader}.decode(output[0], skip_special_tokens=True))"
)
_PROMPTS = {
    skeleton.CAUSAL: "The capital of France is",
    skeleton.VISION_LANGUAGE: "The capital of France is",
    skeleton.ENCODER_DECODER: "Translate to German: Good morning.",
}


def loading_snippet(plan: Plan, location: str) -> str:
    """`location` is the output's Hub id or folder."""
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


def address(origin: Origin) -> str:
    return f"{origin.name}/{origin.focus}" if origin.focus else origin.name


def shareable_recipe(plan: Plan, calibration_name: str | None) -> Recipe:
    """The recipe pinned to the source's commit, with names in place of this machine's paths."""
    adapter = plan.adapter
    pinned = (
        adapter
        and adapter.on_hub
        and f"https://huggingface.co/{adapter.name}/tree/{adapter.commit}"
    )
    return replace(
        plan.recipe,
        revision=plan.source.commit,
        adapter=pinned or (adapter.name if adapter else None),
        calibration=plan.recipe.calibration and calibration_name,
    )


def command_words(source: Origin, recipe: Recipe) -> list[str]:
    name = address(source)
    return [
        "bitkiln",
        "quantize",
        f"./{name}" if name.startswith("-") else name,
        *recipe.arguments(),
    ]


def command(source: Origin, recipe: Recipe) -> str:
    return shlex.join([*command_words(source, recipe), "--out", f"{recipe.type}-output"])
