"""The command that makes an output again."""

import shlex
from dataclasses import replace

from bitkiln.records.files import readable
from bitkiln.records.plan import Origin, Plan
from bitkiln.records.recipe import Recipe

PRIVATE_DATA = "private data"
"""Stands for the name of a local calibration file or a private dataset."""


def address(origin: Origin) -> str:
    """How to give this source. A local file goes by its name alone."""
    if not origin.on_hub:
        return readable(origin.focus) or origin.name
    return f"{origin.name}/{origin.focus}".rstrip("/")


def shareable_recipe(plan: Plan, calibration_name: str | None) -> Recipe:
    """The recipe pinned to the source's commit, with names in place of this machine's paths."""
    adapter = plan.adapter
    if calibration_name == PRIVATE_DATA:
        calibration_name = "YOUR_DATA"
    pinned = (
        adapter
        and adapter.on_hub
        and f"https://huggingface.co/{adapter.name}/tree/{adapter.commit}/{adapter.focus}".rstrip(
            "/"
        )
    )
    return replace(
        plan.recipe,
        revision=plan.source.commit,
        adapter=pinned or (adapter.name if adapter else None),
        calibration=plan.recipe.calibration and calibration_name,
        imatrix=plan.recipe.imatrix and "YOUR_IMATRIX",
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
    return shlex.join([*command_words(source, recipe), "--out", f"{recipe.name}-output"])
