"""From the names that a user gave to the repos of a model and its adapter."""

import shlex
from dataclasses import replace

from bitkiln.model.adapter.adapter import read_settings
from bitkiln.model.adapter.folder import is_adapter
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.source.open import Repos
from bitkiln.storage.locate import open_repo
from bitkiln.storage.repo import Repo


def open_repos(source: str, access: Access, revision: str | None, adapter: str | None) -> Repos:
    repo = open_repo(source, access, revision)
    if not is_adapter(repo):
        return Repos(repo, open_repo(adapter, access) if adapter else None)
    if adapter:
        raise BitkilnError(
            f"{repo.name} is itself an adapter. Give the base model as the source, or merge one "
            "adapter at a time with --type none."
        )
    return Repos(_base_of(repo, access), repo)


def _base_of(repo: Repo, access: Access) -> Repo:
    settings = read_settings(repo)
    advice = f"Give the base model as the source, with --adapter {shlex.quote(repo.name)}."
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
