"""The account behind a token: its name, its permissions and its repos."""

from typing import Any

from bitkiln.records.errors import BitkilnError, concerning
from bitkiln.storage.hub.address import endpoint
from bitkiln.storage.hub.calls import TOKENS_PAGE, call, new_token, request


class Account:
    @concerning("token")
    def __init__(self, token: str | None) -> None:
        if not token:
            raise BitkilnError(
                "Uploading needs a token with write access. Sign in (`hf auth login` in a shell), "
                f"or give one from {TOKENS_PAGE}."
            )
        with new_token():
            url = f"{endpoint()}/api/whoami-v2"
            self._details = call(
                "check the token", token, lambda: request("GET", url, token).json(), quick=True
            )
        self.name: str = self._details["name"]
        self._orgs: dict[str, Any] = {o["name"].lower(): o for o in self._details.get("orgs") or []}

    def spelling_of(self, owner: str) -> str:
        if owner.lower() == self.name.lower():
            return self.name
        return str(self._orgs.get(owner.lower(), {}).get("name", owner))

    @concerning("token")
    def check_may_write(self, repo_id: str) -> None:
        owner, _, name = repo_id.partition("/")
        token = (self._details.get("auth") or {}).get("accessToken") or {}
        if token.get("role") == "read":
            raise BitkilnError(f"The token is read-only. Make a write token at {TOKENS_PAGE}.")
        granted = _grants_write(token.get("fineGrained") or {}, repo_id)
        org = self._orgs.get(owner.lower())
        # A fine-grained token may hide its user's organisations, so its own grant counts.
        outsider = owner != self.name and org is None and not granted
        if outsider or (org or {}).get("roleInOrg") in ("read", "no_access"):
            raise BitkilnError(
                f"{self.name} cannot write to {owner}. If that is an organisation, ask its admin "
                f"for the write role, and allow it when you sign in. Or use {self.name}/{name}.",
                about="push",
            )
        if token.get("fineGrained") and not granted:
            raise BitkilnError(
                f"This fine-grained token lacks the permission to write to {repo_id}. "
                f"Give it write access to the repos of {owner} at {TOKENS_PAGE}."
            )


def check_access(repo_id: str, kind: str, token: str | None, *, write: bool = False) -> None:
    request("GET", f"{endpoint()}/api/{kind}s/{repo_id}/auth-check" + "/write" * write, token)


def create_repo(repo_id: str, token: str | None, *, private: bool) -> None:
    """The client's own method repeats a busy Hub's 409 without pause or end."""
    owner, _, name = repo_id.partition("/")
    visibility = "private" if private else "public"
    body = {"name": name, "organization": owner, "visibility": visibility}
    request("POST", f"{endpoint()}/api/repos/create", token, json=body)


def _grants_write(scopes: dict[str, Any], repo_id: str) -> bool:
    names = (repo_id.lower(), repo_id.partition("/")[0].lower())
    permissions = list(scopes.get("global") or [])
    for scope in scopes.get("scoped") or []:
        # An entity that comes without its name could be this one.
        if (scope.get("entity", {}).get("name") or repo_id).lower() in names:
            permissions += scope.get("permissions") or []
    return any(word in ("repo.write", "repo.content.write") for word in permissions)
