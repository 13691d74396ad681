"""The command that runs a job on Hugging Face Jobs, for one that is too large for this app."""

import math
import os
import shlex
from dataclasses import dataclass, replace

from bitkiln.options import AUTO, changed, flags
from bitkiln.planning.cost.resources import TooLarge
from bitkiln.records.command import command_words, shareable_recipe
from bitkiln.records.limits import GB
from bitkiln.records.plan import Origin
from bitkiln.records.request import Request
from bitkiln.storage.file_kinds import gguf_name, is_gguf
from bitkiln.storage.publish.hub import default_repo_name

_IMAGE = "ghcr.io/astral-sh/uv:python3.12-bookworm"
# torch comes with its CUDA libraries, on any flavour.
_INSTALL_GB = 15


@dataclass(frozen=True)
class Flavour:
    name: str
    device: str
    memory_gb: int
    disk_gb: int

    @property
    def usable_gb(self) -> int:
        return int(0.9 * self.disk_gb) - _INSTALL_GB


# Cheapest first. The memory of a GPU flavour is the card's.
FLAVOURS = (
    Flavour("cpu-upgrade", "cpu", 32, 50),
    Flavour("cpu-xl", "cpu", 124, 1000),
    Flavour("l40sx1", "cuda", 48, 380),
    Flavour("a100-large", "cuda", 80, 1000),
    Flavour("h200", "cuda", 141, 3000),
)


def jobs_command(refusal: TooLarge, request: Request) -> str:
    """A sentence, and on a line of its own the command, if any flavour fits."""
    plan, chooses = replace(refusal.plan, measure=bool(request.measure)), request.goal.open_method
    flavour = next(
        (
            flavour
            for flavour in FLAVOURS
            if refusal.memory <= flavour.memory_gb * GB
            and refusal.disk <= flavour.usable_gb * GB
            and (flavour.device == "cuda" or not plan.recipe.solves)
        ),
        None,
    )
    if not flavour or not (package := _package()):
        return "On your own machine, `bitkiln quantize` has no such limit."
    # The estimate rests on assumed speeds, and a job that times out is lost.
    hours = math.ceil(3 * plan.seconds(flavour.device, "quick" if chooses else None) / 3600 + 0.5)
    text = None if request.calibration_uploaded else plan.recipe.calibration
    repo = request.push or default_repo_name(
        _model_name(plan.adapter or plan.source), plan.recipe.name
    )
    job = changed(request) | {"push": repo, "private": request.private}
    job |= {"out": None, "device": None, "max_kl": request.goal.max_kl}
    recipe = replace(shareable_recipe(plan, text), imatrix=plan.recipe.imatrix)
    words = [
        *("hf", "jobs", "run", "--flavor", flavour.name, "--timeout", f"{hours}h"),
        *("--secrets", "HF_TOKEN", "--env", f"BITKILN_MAX_DISK_GB={flavour.usable_gb}"),
        *("--", _IMAGE, "uvx", "--from", package),
        *command_words(plan.source, replace(recipe, method=AUTO) if chooses else recipe),
        *flags(job),
    ]
    own_text = " It uses the default text, not your upload." * request.calibration_uploaded
    return (
        "This command does it on Hugging Face Jobs, billed to your account, with your saved "
        f"login passed as a secret.{own_text}\n{shlex.join(words)}"
    )


def _model_name(origin: Origin) -> str:
    return gguf_name(origin.focus) if is_gguf(origin.focus) else origin.name


def _package() -> str | None:
    """Where a job can install bitkiln from: a Space is a git repo of it."""
    if package := os.environ.get("BITKILN_PACKAGE"):
        return package
    space = os.environ.get("SPACE_ID")
    return (
        space
        and f"bitkiln[audio,diffusers,parquet,plots,tasks] @ git+https://huggingface.co/spaces/{space}"
    )
