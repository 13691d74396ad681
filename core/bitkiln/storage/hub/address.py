"""Repo ids and Hub URLs as people paste them."""

import re
from dataclasses import dataclass, replace
from urllib.parse import parse_qs, unquote, urlsplit

from bitkiln.records.errors import BitkilnError, redact

_HOSTS = ("huggingface.co", "hf.co")
_KINDS = {"datasets": "dataset", "spaces": "Space", "collections": "collection", "papers": "paper"}
_VIEWS = ("tree", "blob", "resolve", "raw", "blame", "commit", "commits")
_TABS = ("discussions", "settings", "viewer")
_HOST_FIRST = re.compile(r"[\w.-]+(\.(com?|org|net|cn|workspace)(:\d+)?|:\d+)(/|$)", re.IGNORECASE)
_ID_PART = re.compile(r"\w([\w.-]{0,94}\w)?", re.ASCII)


@dataclass(frozen=True)
class Address:
    repo_id: str
    kind: str | None = None
    """model, dataset, Space and so on; None where a bare id does not say."""
    revision: str | None = None
    path: str = ""


def endpoint() -> str:
    from huggingface_hub import constants

    return constants.ENDPOINT


def is_url(text: str) -> bool:
    return "://" in text or text.startswith("git@")


def is_repo_id(text: str) -> bool:
    parts = text.split("/")
    banned = "--" in text or ".." in text or text.endswith(".git")
    return len(parts) <= 2 and not banned and all(_ID_PART.fullmatch(part) for part in parts)


def parse_address(text: str) -> Address:
    """Split an id or a URL. The caller checks `repo_id` with `is_repo_id`."""
    address, query = _split(text), parse_qs(text.partition("?")[2].partition("#")[0])
    return replace(address, path=address.path or query.get("show_file_info", [""])[0])


def _split(text: str) -> Address:
    url = is_url(text) or bool(_HOST_FIRST.match(text))
    path = _path_of(text) if url else re.split("[?#]", text)[0]
    parts = [part for raw in path.split("/") if (part := unquote(raw).strip())]
    kind = "model" if url else None
    if len(parts) > 1 and parts[0].lower() in _KINDS:
        kind = _KINDS[parts.pop(0).lower()]
    elif url and parts[:2] == ["api", "models"]:
        parts = parts[2:]
    ownerless = len(parts) > 2 and parts[1] in _VIEWS and parts[2] not in _VIEWS
    cut = 1 if ownerless else 2
    repo_id, rest = "/".join(parts[:cut]).removesuffix(".git"), parts[cut:]
    if redact(repo_id) != repo_id:
        raise BitkilnError("That is a token, not a repo id. Give an id such as owner/name.")
    if url and (not repo_id or repo_id in (*_KINDS, "models")):
        raise BitkilnError("That URL names no repo. Open the model's page and copy its address.")
    if rest and rest[0] in _VIEWS and (url or len(rest) > 1):
        cut = 4 if rest[1:2] == ["refs"] else 2
        return Address(repo_id, kind, "/".join(rest[1:cut]) or None, "/".join(rest[cut:]))
    return Address(repo_id, kind, None, "" if url and rest and rest[0] in _TABS else "/".join(rest))


def _path_of(url: str) -> str:
    if url.startswith("hf://"):
        return url.removeprefix("hf://")
    if url.startswith("git@"):
        url = url.replace(":", "/", 1)
    try:
        parts = urlsplit(url if "://" in url else f"https://{url}")
        host, port = (parts.hostname or "").removeprefix("www."), parts.port
    except ValueError:
        raise BitkilnError("That URL is malformed. Copy it again, or give the repo's id.") from None
    own = urlsplit(endpoint())
    if (host, port) == ((own.hostname or "").removeprefix("www."), own.port):
        return parts.path.removeprefix(own.path)
    if host in _HOSTS:
        return parts.path
    if host.endswith(".hf.space"):
        raise BitkilnError("That is a Space, not a model. Give the id of the model that it runs.")
    raise BitkilnError(
        f"{host[:80] or 'That URL'} is not the Hugging Face Hub. "
        "Give a huggingface.co URL, or an id such as owner/name."
    )
