"""How diffusers lays a repo out: a folder for each component, and variants such as `.fp16`."""

import re
from collections.abc import Iterable

from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits
from bitkiln.storage.repo import FolderRepo, Repo

PIPELINE_FILE = "model_index.json"
STEM = "diffusion_pytorch_model"

_DENOISER = re.compile(r"\w*(transformer|unet)\w*")
_WEIGHTS = re.compile(
    r"\w*model(?:\.(\w+))?(?:-\d+-of-\d+)?(?:\.(\w+))?\.(?:safetensors|bin)", re.ASCII
)


def denoiser_prefix(repo: Repo) -> str | None:
    """The folder of the transformer or UNet, with its slash, if the user pointed at a pipeline."""
    root = f"{repo.focus.strip('/')}/".lstrip("/")
    if root + PIPELINE_FILE not in repo.files:
        return None
    _check_size(repo.files[root + PIPELINE_FILE])
    configs = (re.fullmatch(rf"{re.escape(root)}(\w+)/config\.json", name) for name in repo.files)
    components = sorted(found[1] for found in configs if found)
    denoisers = [name for name in components if _DENOISER.fullmatch(name)]
    if len(denoisers) == 1:
        return f"{root}{denoisers[0]}/"
    problem = "more than one transformer or UNet" if denoisers else "no transformer or UNet"
    choices = ", ".join((denoisers or components)[:8]) or "it has none with a config.json"
    raise BitkilnError(
        f"The pipeline {repo.name} has {problem}. Give the folder or URL of one component: "
        f"{choices}."
    )


def with_its_pipeline(repo: Repo, prefix: str) -> tuple[Repo, str]:
    """A local component's folder as part of the pipeline around it; anything else as it is."""
    if repo.folder and not prefix:
        folder = repo.folder.resolve()
        index = folder.parent / PIPELINE_FILE
        if index.is_file():
            _check_size(index.stat().st_size)
            # An output that was saved inside a pipeline's folder is not one of its components.
            if f'"{folder.name}"'.encode() in index.read_bytes():
                return FolderRepo(folder.parent), f"{folder.name}/"
    return repo, prefix


def _check_size(size: int) -> None:
    limits().check("max_config_mb", size / MB, f"{PIPELINE_FILE} is {size / MB:,.0f} MB")


def needed_variant(files: Iterable[str], prefix: str) -> str | None:
    """The variant that a component must be loaded as; None if it has plain weights, or none."""
    names = (name.removeprefix(prefix) for name in files if name.startswith(prefix))
    found = {match[1] or match[2] for match in map(_WEIGHTS.fullmatch, names) if match}
    if not found or None in found:
        return None
    return next((name for name in ("fp32", "bf16", "fp16") if name in found), min(found))


def index_name(repo: Repo, single: str) -> str:
    """The index of the shards that stand for one file. A variant's name goes near its end."""
    plain = f"{single}.index.json"
    moved = re.sub(r"\.(\w+)\.(safetensors|bin)$", r".\2.index.\1.json", single)
    return moved if moved != single and moved in repo.files else plain
