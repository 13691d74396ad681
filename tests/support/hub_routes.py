"""The Hub's API, as far as huggingface_hub, `hf` and transformers use it without xet."""

import base64
import fnmatch
import hashlib
import json
import re
import secrets
from pathlib import PurePosixPath
from urllib.parse import unquote, urlencode

from support.hub_cards import card_errors
from support.hub_server import Reply, refusal
from support.hub_store import is_lfs

_ID = r"(?P<id>[^/]+(?:/[^/]+)??)"
_API = rf"/api/(?P<kind>model|dataset)s/{_ID}"
_WEB = rf"/(?:(?P<kind>dataset)s/)?{_ID}"
_ROUTES = (
    ("GET", r"/api/whoami-v2", "whoami"),
    ("POST", r"/api/repos/create", "create"),
    ("DELETE", r"/api/repos/delete", "delete"),
    ("POST", r"/api/validate-yaml", "validate"),
    ("POST", r"/api/jobs/(?P<owner>[^/]+)", "job"),
    ("GET", r"/api/jobs/[^/]+/[^/]+/logs", "job_logs"),
    ("GET", rf"{_API}/auth-check(?P<write>/write)?", "auth_check"),
    ("GET", rf"{_API}/tree/(?P<revision>[^/]+)(?:/(?P<path>.+))?", "tree"),
    ("GET", rf"{_API}/commits/(?P<revision>[^/]+)", "commits"),
    ("GET", rf"{_API}/xet-write-token/(?P<revision>[^/]+)", "xet_token"),
    ("POST", rf"{_API}/preupload/(?P<revision>[^/]+)", "preupload"),
    ("POST", rf"{_API}/commit/(?P<revision>[^/]+)", "commit"),
    ("GET", rf"{_API}(?:/revision/(?P<revision>[^/]+))?", "info"),
    ("POST", rf"{_WEB}\.git/info/lfs/objects/batch", "batch"),
    ("GET", rf"{_WEB}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve"),
)
_PAGE = 1000


def route(hub, request, body):
    for method, pattern, name in _ROUTES:
        found = re.fullmatch(pattern, request.path)
        if found and method == request.method.replace("HEAD", "GET"):
            parts = {key: unquote(value) for key, value in found.groupdict().items() if value}
            content = b"".join(body)
            with hub.lock:
                return getattr(_Call(hub, request, content, parts), name)()
    return refusal(404, "No such route")


def route_storage(hub, request, body):
    """The storage host, which knows signed URLs and no tokens."""
    sha256 = request.path.rpartition("/")[2]
    repo, path = hub.signatures.get(request.query.get("signature")), hub.store.blobs / sha256
    if repo is None or sha256 == "":
        return refusal(403, "Bad signature")
    if request.method != "PUT":
        return Reply(path, headers={"ETag": f'"{sha256}"'})
    digest, scratch = hashlib.sha256(), path.with_name(secrets.token_hex(8))
    try:
        with scratch.open("wb") as stream:
            for chunk in body:
                digest.update(chunk)
                stream.write(chunk)
        if digest.hexdigest() != sha256:
            return refusal(400, "The content does not match its hash")
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    repo.uploads.add(sha256)
    return Reply()


class _Call:
    def __init__(self, hub, request, content, parts):
        self.hub, self.store, self.request = hub, hub.store, request
        self.content, self.parts = content, parts
        self.token = self.store.tokens.get(request.token)
        if request.token and (self.token is None or self.token.expired):
            raise refusal(401, "Invalid credentials in Authorization header")

    def whoami(self):
        token = self._signed_in()
        access = {"displayName": "test", "role": token.role}
        if token.role == "fineGrained":
            rights = {"read": ["repo.content.read"], "write": ["repo.content.read", "repo.write"]}
            scoped = [
                {"entity": {"name": name}, "permissions": rights[right]}
                for name, right in token.scopes.items()
            ]
            access["fineGrained"] = {"global": [], "scoped": scoped}
        auth = {"type": "access_token", "accessToken": access}
        roles = self.store.orgs.get(token.user, {})
        orgs = [{"type": "org", "name": name, "roleInOrg": role} for name, role in roles.items()]
        auth = {"type": "oauth"} if token.role == "oauth" else auth
        return Reply({"type": "user", "name": token.user, "orgs": orgs, "auth": auth})

    def create(self):
        kind, repo_id, fields = self._named_repo()
        url = {"url": f"{self.hub.url}/{'datasets/' if kind == 'dataset' else ''}{repo_id}"}
        if (kind, repo_id.lower()) in self.store.repos:
            return Reply(url | {"error": "You already created this model repo"}, 409)
        self.store.create(kind, repo_id, fields.get("visibility") == "private")
        return Reply(url)

    def delete(self):
        kind, repo_id, _ = self._named_repo()
        if not self.store.repos.pop((kind, repo_id.lower()), None):
            return refusal(404, "Repository not found", "RepoNotFound")
        return Reply({})

    def validate(self):
        errors = [{"message": text} for text in card_errors(json.loads(self.content)["content"])]
        return Reply({"errors": errors, "warnings": []}, 400 if errors else 200)

    def xet_token(self):
        """A token for a xet store that is not there: only refusals can be tried on this path."""
        self._repo("write")
        return Reply({"casUrl": self.hub.storage_url, "accessToken": "xet", "exp": 2**32})

    def job(self):
        user, body = self._signed_in().user, json.loads(self.content)
        self.hub.jobs.append(body)
        owner = {"id": user, "name": user, "type": "user"}
        state = {"id": secrets.token_hex(12), "owner": owner, "status": {"stage": "COMPLETED"}}
        return Reply(body | state | {"secrets": list(body.get("secrets") or ())})

    def job_logs(self):
        return Reply(b"")

    def auth_check(self):
        self._repo("write" if "write" in self.parts else "read")
        return Reply(b"OK")

    def info(self):
        repo = self._repo("see")
        commit = self._commit(repo)
        siblings = [{"rfilename": name, "size": blob.size} for name, blob in commit.files.items()]
        flags = {"private": repo.private, "gated": repo.gated and "auto", "disabled": repo.disabled}
        return Reply({"id": repo.id, "sha": commit.sha, "siblings": siblings, "tags": [], **flags})

    def tree(self):
        files, top = (
            self._commit(self._repo("see")).files,
            PurePosixPath(self.parts.get("path", "")),
        )
        deep = self.request.query.get("recursive", "").lower() in ("true", "1")
        paths = {p for name in files for p in (PurePosixPath(name), *PurePosixPath(name).parents)}
        below = sorted(p for p in paths if top in p.parents and (deep or p.parent == top))
        if not below:
            return refusal(404, "Entry not found", "EntryNotFound")
        start, headers = int(self.request.query.get("cursor", 0)), {}
        if start + _PAGE < len(below):
            query = urlencode(self.request.query | {"cursor": start + _PAGE})
            headers["Link"] = f'<{self.hub.url}{self.request.path}?{query}>; rel="next"'
        page = map(str, below[start : start + _PAGE])
        return Reply([_entry(name, files.get(name)) for name in page], headers=headers)

    def commits(self):
        fixed = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        history = reversed(self._repo("read").commits)
        return Reply([{"id": commit.sha, "title": commit.message, **fixed} for commit in history])

    def resolve(self):
        repo = self._repo("read")
        commit = self._commit(repo)
        headers = {"X-Repo-Commit": commit.sha}
        if (blob := commit.files.get(self.parts["path"])) is None:
            return Reply(b"", 404, headers | {"X-Error-Code": "EntryNotFound"})
        if not blob.lfs:
            return Reply(
                self.store.blobs / blob.sha256, 200, headers | {"ETag": f'"{blob.git_id}"'}
            )
        headers |= {"X-Linked-Etag": f'"{blob.sha256}"', "X-Linked-Size": blob.size}
        return Reply(b"", 302, headers | {"Location": self._signed(repo, blob.sha256)})

    def preupload(self):
        present, fields = self._commit(self._repo("write")).files, json.loads(self.content)
        rules = fields.get("gitIgnore")
        if rules is None and ".gitignore" in present:
            rules = (self.store.blobs / present[".gitignore"].sha256).read_text()
        for file in fields["files"]:
            name, old = file["path"], present.get(file["path"])
            file["uploadMode"] = "lfs" if is_lfs(name, file["size"]) else "regular"
            file["shouldIgnore"] = any(fnmatch.fnmatch(name, r) for r in (rules or "").split())
            file["oid"] = old and (old.sha256 if old.lfs else old.git_id)
        return Reply(fields)

    def batch(self):
        repo, objects = self._repo("write"), json.loads(self.content)["objects"]
        for item in objects:
            if item["oid"] not in repo.uploads:
                item["actions"] = {"upload": {"href": self._signed(repo, item["oid"])}}
        return Reply({"transfer": "basic", "objects": objects})

    def commit(self):
        repo = self._repo("write")
        head = self._commit(repo)
        header, *changes = (json.loads(line) for line in self.content.splitlines())
        if not head.sha.startswith(header["value"].get("parentCommit", "")):
            return refusal(412, "A commit has happened since. Please refresh and try again.")
        files = dict(head.files)
        for change in changes:
            self._apply(repo, files, change["key"], change["value"])
        sha = repo.commit(header["value"]["summary"], files, self.parts["revision"]).sha
        return Reply({"commitUrl": f"{self.hub.url}/{repo.id}/commit/{sha}", "commitOid": sha})

    def _apply(self, repo, files, kind, change):
        name = change["path"]
        if kind == "file":
            files[name] = self.store.put(name, base64.b64decode(change["content"]))
        elif kind == "lfsFile":
            if change["oid"] not in repo.uploads:
                raise refusal(400, "An LFS pointer pointed to a file that does not exist.")
            files[name] = self.store.blob(change["oid"], change["size"], lfs=True)
        elif files.pop(name, None) is None:
            raise refusal(404, "A file with this name doesn't exist", "EntryNotFound")

    def _signed(self, repo, sha256):
        self.hub.signatures[signature := secrets.token_hex(8)] = repo
        return f"{self.hub.storage_url}/lfs/{sha256}?signature={signature}"

    def _signed_in(self):
        if self.token is None:
            raise refusal(401, "Invalid username or password.")
        return self.token

    def _named_repo(self):
        fields = json.loads(self.content)
        repo_id = f"{fields.get('organization') or self._signed_in().user}/{fields['name']}"
        if not self.store.may(self._signed_in(), "write", repo_id):
            raise refusal(403, "You don't have the rights to do that under this namespace")
        return fields.get("type") or "model", repo_id, fields

    def _repo(self, action):
        """The repo, if the token may `see` its details, `read` its files or `write` to it."""
        repo = self.store.find(self.parts.get("kind", "model"), self.parts["id"])
        member = repo and self.store.may(self.token, "read", repo.id)
        if repo is None or (repo.private and not member):
            raise refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        if repo.id != self.parts["id"]:
            path = self.request.path.replace(f"/{self.parts['id']}", f"/{repo.id}", 1)
            raise Reply(
                b"", 307, {"Location": f"{path}?{urlencode(self.request.query)}".rstrip("?")}
            )
        if action == "write" and not self.store.may(self._signed_in(), "write", repo.id):
            raise refusal(403, "You have read access but not the required permissions")
        if action != "see" and repo.disabled:
            raise refusal(403, "Access to this resource is disabled.")
        accepted = self.token and self.token.user in repo.accepted
        if action == "read" and repo.gated and not (member or accepted):
            raise refusal(403 if self.token else 401, "Access is restricted.", "GatedRepo")
        return repo

    def _commit(self, repo):
        if (commit := repo.at(self.parts.get("revision", "main"))) is None:
            raise refusal(404, "Invalid rev id", "RevisionNotFound")
        return commit


def _entry(name, blob):
    if blob is None:
        return {"type": "directory", "path": name, "oid": "0" * 40, "size": 0}
    lfs = {"lfs": {"oid": blob.sha256, "size": blob.size, "pointerSize": 130}} if blob.lfs else {}
    return {"type": "file", "path": name, "oid": blob.git_id, "size": blob.size, **lfs}
