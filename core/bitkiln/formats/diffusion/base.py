"""What the outputs for diffusers share: their config, their pipeline and their snippet."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitkiln.formats.base import Format, failed
from bitkiln.formats.reading.source import Component, Whole
from bitkiln.formats.snippets import repo_line
from bitkiln.model.config import without_redirects
from bitkiln.model.diffusion import DiffusionSkeleton, pipeline_class
from bitkiln.records.plan import Pipeline, Plan
from bitkiln.records.tensors import CONFIG_NAMES
from bitkiln.runtimes import Runnable
from bitkiln.storage.tensors.diffusers import PIPELINE_FILE, needed_variant, with_its_pipeline
from bitkiln.storage.text_files import parse_json, read_json

Loading = tuple[list[str], list[str], str]
"""More names to import from diffusers, more imports, and the expression that loads a model."""
SENSITIVE = "an input, time or output layer"


class Diffusers(Format[Component]):
    source_type = Component
    library = "diffusers"

    def obstacle_in(self, runtime: str) -> str | None:
        return "it takes GGUF files" if runtime == "comfyui" else None

    def config(self, plan: Plan) -> dict[str, Any]:
        return without_redirects(self.source.config)

    def loaded_skeleton(self, folder: Path, written: Mapping[str, object]) -> DiffusionSkeleton:
        """The model of the written config, which must have exactly the written tensors."""
        config = parse_json((folder / "config.json").read_bytes(), "config")
        skeleton = DiffusionSkeleton(
            {k: v for k, v in config.items() if k != "quantization_config"}
        )
        for key in sorted(written.keys() ^ skeleton.tensors.keys()):
            raise failed(f"{key} is {'unexpected' if key in written else 'missing'}")
        return skeleton

    def loading_lines(self, on_hub: bool, folder: str = "") -> Loading:
        """`folder` is its place in a whole pipeline."""
        return [], [], f"{self.source.skeleton.loader}.from_pretrained(repo, dtype=dtype)"

    def snippet(self, plan: Plan, location: str) -> str:
        """Local paths appear only if `location` is absolute, which a card's never is."""
        pipeline, absolute = pipeline_of(self.source), Path(location).is_absolute()
        lines = loading_code(
            {pipeline.component: self}, pipeline, location, self.source.dtype, whole=False
        )
        return "\n".join([*lines, *_pipeline_lines(pipeline, plan.source.commit, absolute)])


def loading_code(
    parts: Mapping[str, Diffusers], pipeline: Pipeline, location: str, dtype: str, *, whole: bool
) -> list[str]:
    """The imports, and the lines that load each of these under its name."""
    on_hub = Runnable(location=location).on_hub
    names, imports, loads = {pipeline.loader}, set[str](), []
    for name, format in parts.items():
        classes, more, loading = format.loading_lines(on_hub, name * whole)
        names |= {format.source.skeleton.loader, *classes}
        imports.update(more)
        loads.append(f"{name} = {loading}")
    return [
        "import torch",
        f"from diffusers import {', '.join(sorted(names))}",
        *imports,
        "",
        repo_line(location),
        f"dtype = torch.{CONFIG_NAMES[dtype]}",
        *loads,
    ]


def _loader_of(index: Mapping[str, Any]) -> str:
    return (
        str(kind.__name__)
        if (kind := pipeline_class(index.get("_class_name")))
        else Pipeline.loader
    )


def pipeline_of(source: Component | Whole) -> Pipeline:
    if isinstance(source, Whole):
        name = source.checkpoint.repo.name
        return Pipeline(component=source.large[0], loader=_loader_of(source.index), name=name)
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
        loader=_loader_of(read_json(home, PIPELINE_FILE)),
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
    return [f"pipe = {pipeline.loader}.from_pretrained(", *(f"    {a}" for a in arguments), ")"]


def _text(value: str | None) -> str:
    return json.dumps(value, ensure_ascii=False)
