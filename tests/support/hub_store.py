"""What the loopback Hub knows: accounts, repos, commits, and blobs on disk."""

import hashlib
import os
import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path

LFS_SUFFIXES = (".safetensors", ".bin", ".gguf", ".model", ".onnx", ".pt", ".pth", ".h5")


def is_lfs(name, size):
    return size > 0 and (name.endswith(LFS_SUFFIXES) or size >= 10_000_000)


@dataclass
class Token:
    user: str
    role: str
    scopes: dict
    expired: bool = False


@dataclass(frozen=True)
class Blob:
    sha256: str
    size: int
    git_id: str
    lfs: bool


@dataclass(frozen=True)
class Commit:
    sha: str
    message: str
    files: dict


@dataclass
class Repo:
    id: str
    kind: str
    private: bool
    gated: bool = False
    disabled: bool = False
    accepted: set = field(default_factory=set)
    commits: list = field(default_factory=list)
    refs: dict = field(default_factory=dict)
    uploads: set = field(default_factory=set)

    def at(self, revision):
        sha = self.refs.get(revision, revision)
        return next((c for c in self.commits if len(sha) >= 7 and c.sha.startswith(sha)), None)

    def commit(self, message, files, branch="main"):
        self.commits.append(commit := Commit(secrets.token_hex(20), message, files))
        self.refs[branch] = commit.sha
        return commit


class Store:
    def __init__(self, folder):
        self.blobs = Path(folder)
        self.blobs.mkdir(parents=True, exist_ok=True)
        self.tokens = {}
        self.orgs = {}
        self.repos = {}
        self.old_ids = {}

    def find(self, kind, repo_id):
        key = kind, repo_id.lower()
        return self.repos.get(key) or self.old_ids.get(key)

    def create(self, kind, repo_id, private):
        repo = self.repos[kind, repo_id.lower()] = Repo(repo_id, kind, private)
        rules = "".join(f"*{suffix} filter=lfs -text\n" for suffix in LFS_SUFFIXES)
        repo.commit("initial commit", {".gitattributes": self.put(".gitattributes", rules)})
        return repo

    def put(self, name, content, link=False):
        """Store text, bytes or the file at a Path."""
        scratch = self.blobs / secrets.token_hex(8)
        if isinstance(content, Path):
            (os.link if link else shutil.copyfile)(content.resolve(), scratch)
        else:
            scratch.write_bytes(content.encode() if isinstance(content, str) else content)
        with scratch.open("rb") as stream:
            sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
        size = scratch.stat().st_size
        scratch.replace(self.blobs / sha256)
        scratch.unlink(missing_ok=True)
        return self.blob(sha256, size, is_lfs(name, size))

    def blob(self, sha256, size, lfs):
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"
        in_git = pointer.encode() if lfs else (self.blobs / sha256).read_bytes()
        return Blob(
            sha256, size, hashlib.sha1(b"blob %d\0" % len(in_git) + in_git).hexdigest(), lfs
        )

    def role(self, token, owner):
        """What the token's user is to a namespace: write, read or None."""
        if token is None:
            return None
        own = token.user.lower() == owner.lower()
        return "write" if own else self.orgs.get(token.user, {}).get(owner)

    def may(self, token, action, repo_id):
        role = self.role(token, repo_id.partition("/")[0])
        if role is None or (action == "write" and "read" in (role, token.role)):
            return False
        if token.role != "fineGrained":
            return True
        granted = [token.scopes.get(name) for name in (repo_id, repo_id.partition("/")[0])]
        return "write" in granted or action in granted
