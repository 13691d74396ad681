"""All that differs between the libraries whose models bitkiln takes. The steps are the same."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bitkiln.formats import hf_checkpoint
from bitkiln.formats.gguf import diffusers
from bitkiln.model.diffusion import DIFFUSION
from bitkiln.planning import diffusion_plan, transformers_plan
from bitkiln.planning.draft import Draft
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import TensorInfo
from bitkiln.workspace import Workspace


@dataclass(frozen=True)
class Library:
    name: str
    draft: Callable[[Any, Recipe, tuple[str, ...]], Draft]
    """From a source of this library, the recipe and the names of the side files."""
    config: Callable[[Workspace], dict[str, Any]]
    check: Callable[[Workspace, Mapping[str, Any], Mapping[str, TensorInfo]], tuple[str, ...]]
    """Refuses written tensors that do not fit the written config, or gives notes for the card."""
    snippet: Callable[[Plan, str], str]


_TRANSFORMERS = Library(
    "transformers",
    transformers_plan.draft,
    hf_checkpoint.config,
    hf_checkpoint.check,
    hf_checkpoint.snippet,
)
_DIFFUSERS = Library(
    "diffusers",
    diffusion_plan.draft,
    diffusers.config,
    diffusers.check,
    diffusers.snippet,
)


def library_of(kind: str) -> Library:
    return _DIFFUSERS if kind == DIFFUSION else _TRANSFORMERS
