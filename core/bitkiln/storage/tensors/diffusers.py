"""How diffusers lays a repo out: a folder for each component, and variants such as `.fp16`."""

import re
from collections.abc import Iterable

from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits
from bitkiln.storage.repo import FolderRepo, Repo
from bitkiln.storage.text_files import read_json

PIPELINE_FILE = "model_index.json"
STEM = "diffusion_pytorch_model"

_DENOISER = re.compile(r"\w*(transformer|unet)\w*")
_NAME = re.compile(r"[a-z]\w*", re.ASCII)
_WEIGHTS = re.compile(
    r"\w*model(?:\.(\w+))?(?:-\d+-of-\d+)?(?:\.(\w+))?\.(?:safetensors|bin)", re.ASCII
)


def pipeline_root(repo: Repo) -> str | None:
    """The folder with its slash, or nothing for the top, if the user pointed at a pipeline."""
    root = f"{repo.focus.strip('/')}/".lstrip("/")
    return root if root + PIPELINE_FILE in repo.files else None


def listed_parts(repo: Repo, root: str) -> list[str]:
    """The pipeline's components that have a folder: the denoisers first. Refuses if it has none."""
    index = read_json(repo, root + PIPELINE_FILE)
    folders = {name.removeprefix(root).partition("/")[0] for name in repo.files}
    names = [
        name
        for name, kind in index.items()
        if isinstance(kind, list) and any(kind) and name in folders and _NAME.fullmatch(name)
    ]
    if not any(map(is_denoiser, names)):
        raise BitkilnError(
            f"The pipeline {repo.name} has no transformer or UNet. Give the folder or URL of one "
            f"component: {', '.join(names[:8]) or 'it has none'}."
        )
    return sorted(names, key=lambda name: (not is_denoiser(name), name))


def is_denoiser(part: str) -> bool:
    return bool(_DENOISER.fullmatch(part))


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
