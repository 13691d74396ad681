"""Opening the repos of a model and its adapter, by the names that the user gave."""

from dataclasses import replace
from urllib.parse import unquote

from bitkiln.model.adapter.adapter import read_settings
from bitkiln.model.adapter.folder import has_built_in_adapter, is_adapter
from bitkiln.model.adapter.settings import CONFIG
from bitkiln.records.access import Access
from bitkiln.records.advice import Message, Option, Use
from bitkiln.records.errors import BitkilnError, Interrupted, concerning
from bitkiln.source.repos import Repos, same_place
from bitkiln.storage.locate import open_repo
from bitkiln.storage.repo import FolderRepo, Repo
from bitkiln.storage.tensors.diffusers import pipeline_root


@concerning("source")
def open_repos(source: str, access: Access, revision: str | None, adapter: str | None) -> Repos:
    repo = open_repo(source, access, revision)
    if has_built_in_adapter(repo):
        return _with_built_in(repo, _adapter(adapter, access), access)
    if not is_adapter(repo):
        return Repos(repo, _adapter(adapter, access, one_file=pipeline_root(repo) is not None))
    if adapter:
        raise BitkilnError(
            f"{repo.name} is itself an adapter. Give the base model as the source, or merge one "
            "adapter at a time with ",
            Option("type", "none"),
            ".",
        )
    if has_built_in_adapter(base := _base_of(repo, access)):
        return _with_built_in(base, repo, access)
    return Repos(base, repo)


@concerning("adapter")
def _adapter(name: str | None, access: Access, one_file: bool = False) -> Repo | None:
    """A pipeline's LoRA is `one_file`, which may lie among others."""
    repo = open_repo(name, access) if name else None
    file = unquote(str(name)).partition("?")[0].replace("\\", "/").rpartition("/")[2]
    if not (repo and one_file and file.endswith(".safetensors")):
        return repo
    if repo.folder:
        return FolderRepo(repo.folder, file)
    repo.focus = f"{repo.focus}/{file}".lstrip("/")
    return repo


def _with_built_in(repo: Repo, given: Repo | None, access: Access) -> Repos:
    """transformers applies a built-in adapter to a folder's weights, or a Hub repo's base."""
    if given and not same_place(repo, given):
        raise BitkilnError(
            f"{repo.name} has an adapter of its own ({CONFIG}). Merge that one first with ",
            Option("type", "none"),
            ", and give the result with ",
            Option("adapter"),
            ".",
            about="adapter",
        )
    base = read_settings(repo).base_model_name_or_path.strip()
    if given or repo.folder or base.lower() in ("", repo.name.lower()):
        return Repos(repo, repo)
    advice = Message(
        f"It holds whole weights too. To merge {CONFIG} into those, ",
        Use("adapter", repo.name),
        ". If they are merged already, give a downloaded copy without that file.",
    )
    return Repos(_base_of(repo, access, advice), repo)


def _base_of(repo: Repo, access: Access, advice: str = "") -> Repo:
    settings = read_settings(repo)
    advice = advice or Message(
        "Give the base model as the source, and ", Use("adapter", repo.name), "."
    )
    if not (name := settings.base_model_name_or_path.strip()):
        raise BitkilnError(f"{repo.name} is an adapter that names no base model. ", advice)
    # A Hub repo's config is untrusted, so its base is never read as a local path.
    reach = access if repo.folder else replace(access, hosted=True)
    try:
        base = open_repo(name, reach, settings.revision.strip() or None)
    except Interrupted:
        raise
    except BitkilnError as error:
        raise BitkilnError(
            f"{repo.name} is an adapter whose base cannot be opened: ", error.message, " ", advice
        ) from None
    return (
        base
        if reach == access
        else open_repo(f"https://huggingface.co/{base.name}", access, base.commit)
    )
