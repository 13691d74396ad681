"""From the names that a user gave to the repos of a model and its adapter."""

import shlex
from dataclasses import replace

from bitkiln.model.adapter.adapter import read_settings
from bitkiln.model.adapter.folder import has_built_in_adapter, is_adapter
from bitkiln.model.adapter.settings import CONFIG
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.source.open import Repos, same_place
from bitkiln.storage.locate import open_repo
from bitkiln.storage.repo import Repo


def open_repos(source: str, access: Access, revision: str | None, adapter: str | None) -> Repos:
    repo = open_repo(source, access, revision)
    if has_built_in_adapter(repo):
        return _with_built_in(repo, open_repo(adapter, access) if adapter else None, access)
    if not is_adapter(repo):
        return Repos(repo, open_repo(adapter, access) if adapter else None)
    if adapter:
        raise BitkilnError(
            f"{repo.name} is itself an adapter. Give the base model as the source, or merge one "
            "adapter at a time with --type none."
        )
    if has_built_in_adapter(base := _base_of(repo, access)):
        return _with_built_in(base, repo, access)
    return Repos(base, repo)


def _with_built_in(repo: Repo, given: Repo | None, access: Access) -> Repos:
    """transformers puts it on a folder's own weights, but for a Hub id on the base it names."""
    if given and not same_place(repo, given):
        raise BitkilnError(
            f"{repo.name} has an adapter of its own ({CONFIG}). Merge that one first with "
            "--type none, and give the result with --adapter."
        )
    base = read_settings(repo).base_model_name_or_path.strip()
    if given or repo.folder or base.lower() in ("", repo.name.lower()):
        return Repos(repo, repo)
    advice = (
        f"It holds whole weights too. To merge {CONFIG} into those, add --adapter {repo.name}. "
        "If they are merged already, give a downloaded copy without that file."
    )
    return Repos(_base_of(repo, access, advice), repo)


def _base_of(repo: Repo, access: Access, advice: str = "") -> Repo:
    settings = read_settings(repo)
    advice = (
        advice or f"Give the base model as the source, with --adapter {shlex.quote(repo.name)}."
    )
    if not (name := settings.base_model_name_or_path.strip()):
        raise BitkilnError(f"{repo.name} is an adapter that names no base model. {advice}")
    # What a Hub repo's config names is a stranger's text, and never a path on this machine.
    reach = access if repo.folder else replace(access, hosted=True)
    try:
        base = open_repo(name, reach, settings.revision.strip() or None)
    except Interrupted:
        raise
    except BitkilnError as error:
        raise BitkilnError(
            f"{repo.name} is an adapter whose base cannot be opened: {error} {advice}"
        ) from None
    return (
        base
        if reach == access
        else open_repo(f"https://huggingface.co/{base.name}", access, base.commit)
    )
