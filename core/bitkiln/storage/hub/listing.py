"""What a Hub repo holds at one commit, as far as a token may see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import RepoFile, constants

from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.disk import files_under, is_inner_name
from bitkiln.storage.hub.account import check_access
from bitkiln.storage.hub.address import endpoint
from bitkiln.storage.hub.calls import (
    TOKENS_PAGE,
    Refused,
    call,
    client,
    new_token,
    request,
    silence_seconds,
)
from bitkiln.storage.hub.hashes import listed_hash

_MOST_FILES = 200_000


@dataclass(frozen=True)
class Listing:
    name: str
    commit: str
    restricted: bool
    files: dict[str, int]
    hashes: dict[str, str] = field(default_factory=dict)


def list_source(repo_id: str, kind: str, revision: str | None, access: Access) -> Listing:
    """Never cached, since the Hub's answer proves that this token has access."""
    if constants.HF_HUB_OFFLINE and not access.hosted:
        return _list_cached(repo_id, kind, revision)
    try:
        with new_token():
            return call(
                f"look up {repo_id}",
                access.token,
                lambda: _list_online(repo_id, kind, revision, access.token),
                quick=True,
            )
    except Refused as refusal:
        raise _explain(refusal, repo_id, kind, revision, access) from None


def list_files(repo_id: str, kind: str, commit: str, token: str | None) -> dict[str, RepoFile]:
    """The client's `list_repo_tree` takes no time-out."""
    entries: list[dict[str, Any]] = []
    page = {"url": f"{endpoint()}/api/{kind}s/{repo_id}/tree/{commit}?recursive=true"}
    while page:
        response = request("GET", page["url"], token)
        entries += response.json()
        page = response.links.get("next", {})
        if len(entries) > _MOST_FILES:
            raise BitkilnError(f"{repo_id} has over {_MOST_FILES:,} files. Give a smaller repo.")
    files = (RepoFile(**entry) for entry in entries if entry["type"] == "file")  # type: ignore[no-untyped-call]
    return {file.path: file for file in files if is_inner_name(file.path)}


def cache_folder(repo_id: str, kind: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / f"{kind}s--{repo_id.replace('/', '--')}"


def page_of(repo_id: str, kind: str) -> str:
    return f"{endpoint()}/{'datasets/' if kind == 'dataset' else ''}{repo_id}"


def _list_online(repo_id: str, kind: str, revision: str | None, token: str | None) -> Listing:
    info = client(token).repo_info(
        repo_id, repo_type=kind, revision=revision, timeout=silence_seconds()
    )
    if getattr(info, "disabled", False):
        raise _disabled(info.id)
    # A gated repo shows its details and its file names to everyone.
    if restricted := bool(info.private or info.gated):
        check_access(info.id, kind, token)
    if not info.sha:
        raise BitkilnError(f"{info.id} is empty. Give a repo that holds a {kind}.")
    files = list_files(info.id, kind, info.sha, token)
    sizes = {name: file.size for name, file in files.items()}
    hashes = {name: found for name, file in files.items() if (found := listed_hash(file))}
    return Listing(info.id, info.sha, restricted, sizes, hashes)


def _list_cached(repo_id: str, kind: str, revision: str | None) -> Listing:
    folder = cache_folder(repo_id, kind)
    if not folder.is_dir():
        alike = (f for f in folder.parent.glob("*") if f.name.lower() == folder.name.lower())
        folder = next(alike, folder)
    commits = [path.name for path in folder.glob("snapshots/*")]
    ref = revision or "main"
    if is_inner_name(ref) and (folder / "refs" / ref).is_file():
        ref = (folder / "refs" / ref).read_text().strip()
    elif revision is None and len(commits) == 1 and not any(folder.glob("refs/*")):
        # Downloads by commit, as ours are, leave no ref.
        ref = commits[0]
    if ref not in commits:
        raise BitkilnError(
            f"HF_HUB_OFFLINE is set, and the cache does not hold {repo_id} at "
            f"{revision or 'main'}. Unset it, or give the model's folder."
        )
    snapshot = folder / "snapshots" / ref
    files = {name: (snapshot / name).stat().st_size for name in files_under(snapshot)}
    return Listing("/".join(folder.name.split("--")[1:]), ref, False, files)


def _disabled(repo_id: str) -> BitkilnError:
    return BitkilnError(f"{repo_id} has been disabled on the Hub. Use another repo.")


def _explain(
    refusal: Refused, repo_id: str, kind: str, revision: str | None, access: Access
) -> BitkilnError:
    page = page_of(repo_id, kind)
    if refusal.code == "GatedRepo":
        then = "with the token's account" if access.token else "and give a token of that account"
        return BitkilnError(f"{repo_id} is gated. Accept its terms at {page} {then}.")
    if refusal.code == "RevisionNotFound":
        return BitkilnError(
            f"{repo_id} has no revision {revision}. Give a branch, tag or commit from {page}.",
            about="revision",
        )
    if "disabled" in refusal.reason:
        return _disabled(repo_id)
    if refusal.status in (401, 404):
        folder = "" if access.hosted else ", and no folder here has that name"
        hint = "this token cannot read it: give one that can" if access.token else "give a token"
        return BitkilnError(
            f"The {kind} {repo_id} was not found on the Hub{folder}. "
            f"Check the spelling. If it is private, {hint}."
        )
    if refusal.status == 403 and access.token:
        return BitkilnError(
            f"The token may not read {repo_id} ({refusal.reason}). A fine-grained token needs "
            f"read access to that repo, or to public gated repos: see {TOKENS_PAGE}.",
            about="token",
        )
    return refusal
