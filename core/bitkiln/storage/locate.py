"""Resolving a Hub id, URL or path to a repo."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from bitkiln.parsing.values import clean_text
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.gguf_files import file_of_type
from bitkiln.storage.hub.address import Address, endpoint, is_repo_id, is_url, parse_address
from bitkiln.storage.repo import FolderRepo, Repo

_WITH_TYPE = re.compile(r"(.{2,}):([a-zA-Z][\w.-]*)")
_PATH_LIKE = re.compile(
    r"[/~]|\.\.?(/|$)|[a-z]:/(?!/)|.*\\|file:|[^/]*\.(gguf|safetensors)$", re.IGNORECASE
)
_MODEL_FILES = (".json", ".safetensors", ".bin")


def open_repo(
    source: str | os.PathLike[str],
    access: Access,
    revision: str | None = None,
    *,
    dataset: bool = False,
) -> Repo:
    """A folder where one of that name exists and the request is not hosted, else a Hub repo."""
    text, revision = clean_text("source", source), clean_text("revision", revision)
    if not text:
        raise BitkilnError("No model was given. Give a Hub id such as owner/name, or its URL.")
    is_there = not access.hosted and os.path.exists(text)  # noqa: PTH110
    if not (dataset or is_there) and (typed := _WITH_TYPE.fullmatch(text)):
        whole = open_repo(typed[1], access, revision)
        if whole.folder:
            return _open_folder(whole.folder / file_of_type(whole, typed[2]), None)
        whole.focus = file_of_type(whole, typed[2])
        return whole
    path_like = isinstance(source, os.PathLike) or bool(_PATH_LIKE.match(text))
    if access.hosted and path_like:
        raise BitkilnError(
            "A hosted app reads no local paths. Give a Hub id such as owner/name, or its URL."
        )
    if not access.hosted and (path_like or not is_url(text)):
        path = _local_path(text)
        if path_like or os.path.exists(path):  # noqa: PTH110 - Path.exists raises on long names
            return _open_folder(path, revision)
    address = parse_address(text)
    _check_address(address, access, "dataset" if dataset else "model")
    if revision and address.revision and revision != address.revision:
        raise BitkilnError(
            f"The URL names the revision {address.revision}, but {revision} was asked for. "
            "Give only one of them.",
            about="revision",
        )
    from bitkiln.storage.hub.repo import HubRepo

    repo = HubRepo(address.repo_id, access, revision or address.revision, dataset=dataset)
    repo.focus = _focus(repo, address.path, dataset)
    return repo


def saved_token() -> str | None:
    """HF_TOKEN, or else the token of `hf auth login`."""
    from huggingface_hub import get_token

    return get_token() or None


def hub_url(repo_id: str) -> str:
    return f"{endpoint()}/{repo_id}"


def _local_path(text: str) -> Path:
    if text.lower().startswith("file://"):
        text = unquote(text[len("file://") :])
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on ~unknown


def _open_folder(path: Path, revision: str | None) -> FolderRepo:
    try:
        path.stat()
        if revision:
            raise BitkilnError(
                f"{path} is local, and only Hub repos have a revision. Leave it out.",
                about="revision",
            )
        if path.is_dir():
            os.scandir(path).close()
            return FolderRepo(path)
        if path.suffix.lower() == ".gguf":
            return FolderRepo(path.parent, path.name)
        if path.suffix.lower() in _MODEL_FILES:
            return FolderRepo(path.parent)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise BitkilnError(
            f"{path} does not exist. Check the path, or give a Hub id such as owner/name."
        ) from None
    except OSError as error:
        raise BitkilnError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    raise BitkilnError(f"{path} is not a model. Give the model's folder, or a .gguf file.")


def _check_address(address: Address, access: Access, wanted: str) -> None:
    name = address.repo_id[:200]
    if address.kind not in (None, wanted):
        raise BitkilnError(
            f"{name} is a {address.kind}, not a {wanted}. Give the id or URL of a {wanted}: "
            f"see https://huggingface.co/{wanted}s."
        )
    if not is_repo_id(address.repo_id):
        folder = "" if access.hosted else ", and no folder here has that name"
        raise BitkilnError(
            f"{name!r} is not a valid Hub id{folder}. An id looks like owner/name, "
            "made of letters, digits, '-', '_' and '.'."
        )


def _focus(repo: Repo, path: str, dataset: bool) -> str:
    if not path:
        return ""
    places = set(repo.files)
    places.update(str(parent) for name in repo.files for parent in Path(name).parents)
    found = [path] if path in places else [name for name in places if name.lower() == path.lower()]
    if len(found) != 1:
        raise BitkilnError(
            f"{repo.name} has no file or folder {path[:200]} at that revision. "
            "Check the name, or give the repo's id alone."
        )
    if found[0] not in repo.files or dataset or path.lower().endswith(".gguf"):
        return found[0]
    return found[0].rpartition("/")[0]
