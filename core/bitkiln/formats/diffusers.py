"""What the outputs for diffusers share: their config, their pipeline and their snippet."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitkiln.formats.base import Format, failed
from bitkiln.formats.reading.source import Component
from bitkiln.formats.snippets import repo_line
from bitkiln.model.config import without_redirects
from bitkiln.model.diffusion import DiffusionSkeleton
from bitkiln.records.plan import Pipeline, Plan
from bitkiln.records.tensors import CONFIG_NAMES, TensorInfo
from bitkiln.storage.tensors.diffusers import PIPELINE_FILE, needed_variant, with_its_pipeline
from bitkiln.storage.text_files import parse_json


class Diffusers(Format[Component]):
    source_type = Component
    library = "diffusers"

    def config(self, plan: Plan) -> dict[str, Any]:
        return without_redirects(self.source.config)

    def loaded_skeleton(self, folder: Path, written: Mapping[str, TensorInfo]) -> DiffusionSkeleton:
        """The model of the written config, which must have exactly the written tensors."""
        skeleton = DiffusionSkeleton(parse_json((folder / "config.json").read_bytes(), "config"))
        for key in sorted(written.keys() ^ skeleton.tensors.keys()):
            raise failed(f"{key} is {'unexpected' if key in written else 'missing'}")
        return skeleton

    def loading_lines(self, plan: Plan, on_hub: bool) -> tuple[list[str], list[str], str]:
        """More names to import from diffusers, more imports, and the expression that loads it."""
        return [], [], f"{plan.loader}.from_pretrained(repo, dtype=dtype)"

    def snippet(self, plan: Plan, location: str) -> str:
        """Local paths appear only if `location` is absolute, which a card's never is."""
        pipeline, absolute = pipeline_of(self.source), Path(location).is_absolute()
        on_hub = not absolute and not location.startswith("./")
        classes, imports, loading = self.loading_lines(plan, on_hub)
        names = sorted(["DiffusionPipeline", plan.loader, *classes])
        lines = [
            "import torch",
            f"from diffusers import {', '.join(names)}",
            *imports,
            "",
            repo_line(location),
            f"dtype = torch.{CONFIG_NAMES[self.source.dtype]}",
            f"{pipeline.component} = {loading}",
        ]
        return "\n".join([*lines, *_pipeline_lines(pipeline, plan.source.commit, absolute)])


def pipeline_of(source: Component) -> Pipeline:
    home, prefix = with_its_pipeline(source.checkpoint.repo, source.checkpoint.prefix)
    root, _, component = prefix.rstrip("/").rpartition("/")
    # A pipeline on the Hub is loaded by its id, so only one at the top of its repo has a name.
    if root or PIPELINE_FILE not in home.files or not re.fullmatch(r"[a-z]\w*", component, re.A):
        return Pipeline(
            component="unet" if "UNet" in source.skeleton.architecture else "transformer"
        )
    others = sorted({name[: name.find("/") + 1] for name in home.files} - {"", prefix})
    variants = (needed_variant(home.files, other) for other in others)
    return Pipeline(
        component=component,
        name=home.name,
        folder=str(home.folder) if home.folder else None,
        variant=next(filter(None, variants), None),
    )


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
