"""A Hugging Face Hub on loopback, for the real client, the `hf` command and transformers.

    def test_something(hub, tiny_folder):        # the fixture points this process at it
        token = hub.add_user("alice")
        hub.add_repo("acme/tiny", tiny_folder())
        hub.fail("POST", "/commit/", drop="after")
        subprocess.run([...], env=hub.env(HF_TOKEN=token))
        assert "config.json" in hub.files("alice/tiny-nf4")

Outside pytest: `with Hub(folder) as hub`, and `with hub.connected()` to use it in this process.

Files are kept on disk. As on the real Hub, weights come from and go to a second origin by signed
URLs (`GET` and `PUT /lfs/<sha256>`), after `/<id>/resolve/<rev>/<file>` or the LFS batch call.
"""

import os
import re
import secrets
import shutil
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from support.hub_routes import route, route_storage
from support.hub_server import Fault, Link, Server
from support.hub_store import Store, Token


class Hub:
    """Attributes to read or set:

    url         the endpoint
    home, cache the client's HF_HOME and its Hub cache, both empty at first
    requests    every request so far, with method, path, headers, token, status, sent, received
    down, up    `.bytes` counts the bodies sent and received; set `.rate` to bytes a second
    ranges      set to False to answer range requests with the whole file
    jobs        the body of each `POST /api/jobs/<namespace>`
    """

    def __init__(self, folder):
        self.home = Path(folder) / "home"
        self.cache = self.home / "hub"
        self.store = Store(Path(folder) / "blobs")
        self.requests, self.faults, self.jobs, self.signatures = [], [], [], {}
        self.down, self.up, self.ranges = Link(), Link(), True
        self.lock = threading.RLock()
        self._servers = [Server(self, partial(routes, self)) for routes in (route, route_storage)]
        self.url, self.storage_url = (server.url for server in self._servers)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        for server in self._servers:
            server.stop()

    def add_user(self, name, role="write", *, orgs=None, scopes=None):
        """A new token of that user. `role` is write, read, oauth or fineGrained.

        `orgs` maps organisations to the user's role there, and `scopes` the namespaces or repo ids
        of a fine-grained token to its right: "read" or "write".
        """
        token = "hf_" + secrets.token_hex(17)
        self.store.tokens[token] = Token(name, role, scopes or {})
        self.store.orgs.setdefault(name, {}).update(orgs or {})
        return token

    def expire(self, token):
        self.store.tokens[token].expired = True

    def add_repo(
        self,
        repo_id,
        files=None,
        *,
        private=False,
        gated=False,
        dataset=False,
        revision="main",
        old_ids=(),
        link=False,
    ):
        """Commit a folder, or a dict of names to text, bytes or None (delete); returns the sha.

        The repo is made if it is new. `link` saves copying a big folder that will not change.
        """
        if isinstance(files, str | Path):
            paths = (path for path in Path(files).rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path for path in paths}
        files, kind = files or {}, "dataset" if dataset else "model"
        blobs = {n: self.store.put(n, c, link) for n, c in files.items() if c is not None}
        with self.lock:
            repo = self.store.find(kind, repo_id) or self.store.create(kind, repo_id, private)
            repo.gated |= gated
            repo.uploads |= {blob.sha256 for blob in blobs.values()}
            self.store.old_ids |= {(kind, old.lower()): repo for old in old_ids}
            head = repo.at(revision) or repo.at("main")
            kept = {name: blob for name, blob in head.files.items() if name not in files}
            return (repo.commit("Add files", kept | blobs, revision) if files else head).sha

    def repo(self, repo_id, dataset=False):
        """None if absent. Set its private, gated or disabled; add users to `accepted` (the gate's
        terms); clear `uploads` to lose the blobs that no commit has named yet."""
        return self.store.find("dataset" if dataset else "model", repo_id)

    def commits(self, repo_id):
        """Oldest first, each with sha, message and files; the repo's first is left out."""
        return self.repo(repo_id).commits[1:]

    def files(self, repo_id, revision="main"):
        """Each name but .gitattributes, with the path of its content. Never write to those."""
        files = sorted(self.repo(repo_id).at(revision).files.items())
        return {n: self.store.blobs / blob.sha256 for n, blob in files if n != ".gitattributes"}

    def export(self, repo_id, folder, revision="main"):
        for name, path in self.files(repo_id, revision).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, Path(folder, name))
        return Path(folder)

    def seen(self, method="*", pattern=""):
        """The requests whose path has a match for the regular expression."""
        found = (request for request in list(self.requests) if re.search(pattern, request.path))
        return [request for request in found if method in ("*", request.method)]

    def fail(self, method, pattern, status=None, **how):
        """Spoil requests that match as in `seen`. Returns the fault, whose `hits` counts them.

        status      answer with this and do nothing; also `message`, and `retry_after` (seconds or
                    None; 0 by default, which keeps retries quick in any process)
        drop        cut the connection "before" doing anything, in the "middle" of the body (the
                    request's, if it has one), or "after" doing it all, in place of the reply
        call        first call this with the request: to stall, kill a process or expire a token
        headers     set these on the reply
        times, skip how many to spoil (1; None for all), after letting `skip` pass
        """
        self.faults.append(fault := Fault(method, pattern, status, **how))
        return fault

    def env(self, **more):
        """A whole environment for a subprocess, without this machine's token or cache."""
        theirs = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_OFFLINE")
        env = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
        switches = ("DISABLE_XET", "DISABLE_TELEMETRY", "DISABLE_UPDATE_CHECK")
        env |= {f"HF_HUB_{name}": "1" for name in switches}
        return env | {"HF_ENDPOINT": self.url, "HF_HOME": str(self.home), **more}

    @contextmanager
    def connected(self):
        """Point this process and its children here, with short pauses between retries."""
        from huggingface_hub import HfApi, constants

        from bitkiln.storage.hub import calls

        real = constants.ENDPOINT
        # Libraries keep clients of their own, made before or during the test.
        endpoint = property(lambda api: self.url, lambda api, _: vars(api).update(endpoint=real))
        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.cache),
            "HF_TOKEN_PATH": str(self.home / "token"),
            "HF_STORED_TOKENS_PATH": str(self.home / "stored_tokens"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }
        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(constants, **settings))
            stack.enter_context(mock.patch.object(HfApi, "endpoint", endpoint, create=True))
            stack.enter_context(mock.patch.object(calls, "PAUSES", (0.01,) * 5))
            stack.enter_context(_environment(self.env()))
            yield self


@contextmanager
def _environment(env):
    """Undoes only its own changes, since other fixtures make and undo theirs meanwhile."""
    old = {name: os.environ.get(name) for name in {*env, *os.environ}}
    old = {name: value for name, value in old.items() if value != env.get(name)}
    _assign({name: env.get(name) for name in old})
    try:
        yield
    finally:
        _assign(old)


def _assign(values):
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
