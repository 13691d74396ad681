"""A Hub repo that takes a finished output in one commit."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from posixpath import dirname
from typing import TypeVar
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, RepoFile
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from bitkiln.parsing.values import clean_text
from bitkiln.records.access import Access
from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError, Interrupted, concerning
from bitkiln.storage.file_kinds import is_legal
from bitkiln.storage.hub.account import Account, check_access, create_repo
from bitkiln.storage.hub.address import is_repo_id, parse_address
from bitkiln.storage.hub.calls import (
    TOKENS_PAGE,
    BadReply,
    Refused,
    call,
    client,
    request,
    silence_seconds,
)
from bitkiln.storage.hub.listing import list_files
from bitkiln.storage.locate import hub_url
from bitkiln.storage.publish.commit import Uploaded, additions_of, blob_of, holds, send_blobs
from bitkiln.storage.publish.contents import LARGEST_TEXT, Contents
from bitkiln.storage.repo import Repo

__all__ = ["HubTarget", "Uploaded", "default_repo_name"]

_LONGEST_NAME = 96

T = TypeVar("T")


@dataclass
class HubContents(Contents):
    """A repo at one commit. One that does not exist has no commit and no files."""

    place: str
    commit: str | None
    private: bool
    files: dict[str, RepoFile]
    token: str | None = field(repr=False)
    on_hub = True

    def __post_init__(self) -> None:
        self._downloaded = cache(self._download)

    @property
    def empty(self) -> bool:
        return not self.files.keys() - {".gitattributes"}

    def size_of(self, name: str) -> int | None:
        return self.files[name].size if name in self.files else None

    def names_in(self, folder: str) -> list[str]:
        return [name for name in self.files if dirname(name) == folder]

    def read(self, name: str) -> bytes | None:
        fits = name in self.files and self.files[name].size <= LARGEST_TEXT
        return self._downloaded(name) if fits else None

    def sha256(self, name: str) -> str | None:
        if name in self.files and (large := self.files[name].lfs):
            return large.sha256
        return None if (content := self.read(name)) is None else sha256(content).hexdigest()

    def is_newer_than_report(self, name: str) -> bool:
        """A listing has no times. People edit a licence, and the history keeps any other file."""
        return is_legal(name)

    def _download(self, name: str) -> bytes:
        url = f"{hub_url(self.place)}/resolve/{self.commit}/{quote(name)}"
        return call(
            f"look up {self.place}", self.token, lambda: request("GET", url, self.token)
        ).content


class HubTarget:
    """The constructor checks the token and the repo's visibility, and writes nothing.

    `created_earlier` says whether an interrupted run, by its `identity`, created the repo. If that
    is still empty, its visibility binds nothing.
    """

    def __init__(
        self,
        repo_id: str,
        access: Access,
        *,
        private: bool,
        sources: Sequence[Repo] = (),
        created_earlier: Callable[[str], bool] = lambda identity: False,
    ) -> None:
        owner, _, name = _clean_id(repo_id).rpartition("/")
        self._token, self._api = access.token, client(access.token)
        self._private = private
        self._sources = {repo.name.lower() for repo in sources if repo.folder is None}
        self._ready = False
        account = Account(access.token)
        self.user = account.name
        self.repo_id = f"{account.spelling_of(owner or self.user)}/{name}"
        self._refuse_source()
        account.check_may_write(self.repo_id)
        head = self._call("look up", self._find, quick=True)
        self.created = bool(head and head.empty and created_earlier(self.identity))
        if head and self.created and head.private != private:
            head = None
        self.existed = head is not None
        self.private = head.private if head else private
        """What the repo is or will be. An existing repo's visibility is never changed."""
        if head:
            # The id may be another spelling, or the old name of a repo that was moved.
            self.repo_id = head.place
            self._refuse_source()
            self._check_visibility(head)
            self._prove_write_access()
        self.found = head or HubContents(self.repo_id, None, private, {}, self._token)
        """What it held when it was last looked at."""
        self.url = hub_url(self.repo_id)

    @property
    def identity(self) -> str:
        return f"{self.user} to {self.repo_id.lower()}"

    def contents(self) -> HubContents:
        """Looks anew, once the repo is created."""
        self.found = self._call("look up", self._head)
        self._check_visibility(self.found)
        return self.found

    def create(self) -> None:
        if self._ready:
            return
        if not self.existed:
            self.abandon()
            self._create_repo()
        self._prove_write_access()
        self.contents()
        self._ready = True

    def abandon(self) -> None:
        def delete() -> None:
            if (head := self._find()) and head.empty:
                self._api.delete_repo(self.repo_id, missing_ok=True)
                self._ready = False

        if self.created:
            with suppress(BitkilnError):
                self._call("delete", delete, quick=True)

    def upload(self, path: Path, name: str) -> Uploaded | None:
        """Send a file ahead of the commit. Unless the result is None, it may then be deleted."""
        self.create()
        file = CommitOperationAdd(name, path)
        self._write(f"upload {name} to", lambda: send_blobs(self._api, self.repo_id, [file]))
        return blob_of(file)

    def commit(
        self,
        files: Mapping[str, Path],
        uploaded: Sequence[Uploaded],
        deleted: Sequence[str],
        seen: Contents,
        message: str,
    ) -> str:
        """One commit on top of what was `seen`. `uploaded` files are no longer on the disk."""
        assert isinstance(seen, HubContents)
        self.create()
        added = additions_of(files, uploaded)
        self._write("upload to", lambda: send_blobs(self._api, self.repo_id, added))
        try:
            return self._write(
                "commit to", lambda: self._try_commit(added, deleted, seen.commit, message)
            )
        except Refused as refusal:
            if uploaded and re.search(r"\b(lfs|xet)\b", refusal.reason, re.IGNORECASE):
                raise BitkilnError(
                    f"The Hub no longer has a file that was uploaded to {self.repo_id} earlier, so "
                    "that repo got no commit. Run the job again: it will start afresh."
                ) from None
            raise

    def _try_commit(
        self,
        added: list[CommitOperationAdd],
        deleted: Sequence[str],
        parent: str | None,
        message: str,
    ) -> str:
        """Looks before it writes, because the last try may have landed without a reply."""
        head = self._head()
        self.private = head.private
        if head.commit and not head.files.keys() & deleted and holds(head.files, added):
            return head.commit
        if head.commit != parent:
            raise Interrupted(
                f"Someone else changed {self.repo_id} meanwhile, so that repo got no commit. Look "
                "at it, then run the job again: finished work is kept."
            )
        try:
            self._check_visibility(head)
        except BitkilnError as error:
            raise Interrupted(error.message) from None
        try:
            return self._api.create_commit(
                self.repo_id,
                [*added, *map(CommitOperationDelete, deleted)],
                commit_message=message,
                parent_commit=parent,
            ).oid
        except HfHubHTTPError as error:
            if error.response.status_code in (409, 412):
                raise BadReply("the repo changed during the commit") from None
            raise

    def _create_repo(self) -> None:
        def create() -> None:
            # After a lost reply, the 409 of the next try is about our own repo.
            ours, self.created = self.created, True
            try:
                create_repo(self.repo_id, self._token, private=self._private)
            except HfHubHTTPError as error:
                taken = (
                    error.response.status_code == 409 and "conflicting" not in error.response.text
                )
                self.created = ours or error.response.status_code >= 500
                if not taken:
                    raise

        try:
            self._call("create", create)
        except Refused as refusal:
            raise self._explain(refusal) from None

    def _prove_write_access(self) -> None:
        try:
            self._call(
                "check", lambda: check_access(self.repo_id, "model", self._token, write=True)
            )
        except Refused as refusal:
            raise self._explain(refusal) from None

    def _write(self, verb: str, work: Callable[[], T]) -> T:
        """A right that was withdrawn in mid-job can be given back, so the work is kept."""
        try:
            return self._call(verb, work)
        except Refused as refusal:
            if refusal.status != 403:
                raise
            raise Interrupted(
                f"Could not {verb} {self.repo_id}: the Hub refused (403 {refusal.reason}). Check "
                f"that the token has write permission for this repo ({TOKENS_PAGE}) and that the "
                "account has storage left, then run it again: finished work is kept."
            ) from None

    def _explain(self, refusal: Refused) -> BitkilnError:
        if refusal.status not in (403, 404):
            return refusal
        return BitkilnError(
            f"The token may not write to {self.repo_id} ({refusal.reason}). "
            f"Choose another repo, or give a token with write access from {TOKENS_PAGE}.",
            about="token",
        )

    def _refuse_source(self) -> None:
        if self.repo_id.lower() in self._sources:
            raise BitkilnError(
                f"{self.repo_id} is the source, which is never overwritten. ", Use("push"), "."
            )

    def _check_visibility(self, head: HubContents) -> None:
        if self._private and not head.private:
            raise BitkilnError(
                f"{self.repo_id} exists and is public, but a private repo was asked for. "
                "Make it private in its settings, ",
                Use("push"),
                ", or ",
                Use("private", False),
                ".",
                about="private",
            )

    def _head(self) -> HubContents:
        info = self._api.model_info(self.repo_id, timeout=silence_seconds())
        files = list_files(info.id, "model", info.sha, self._token) if info.sha else {}
        return HubContents(info.id, info.sha, bool(info.private), files, self._token)

    def _find(self) -> HubContents | None:
        try:
            return self._head()
        except RepositoryNotFoundError as error:
            if error.response.status_code != 404:
                raise
            return None

    def _call(self, verb: str, work: Callable[[], T], *, quick: bool = False) -> T:
        return call(f"{verb} {self.repo_id}", self._token, work, quick=quick)


def default_repo_name(source_name: str, quant_type: str) -> str:
    quant_type = "dense" if quant_type == "none" else quant_type
    model = source_name.rstrip("/").rpartition("/")[2].removesuffix(".gguf")
    model = re.sub(r"[-.]{2,}", "-", re.sub(r"[^\w.-]+", "-", model, flags=re.ASCII)).strip("-.")
    return f"{model[: _LONGEST_NAME - len(quant_type) - 1].rstrip('-.') or 'model'}-{quant_type}"


@concerning("push")
def _clean_id(typed: str) -> str:
    text = clean_text("push", typed) or ""
    address = parse_address(text)
    if address.kind not in (None, "model"):
        raise BitkilnError(f"The target is a {address.kind}. Give a model id such as owner/name.")
    if not is_repo_id(address.repo_id) or address.path or text.startswith("/"):
        raise BitkilnError(
            f"{text[:200]!r} is not a valid repo id. Give name or owner/name, made of at most "
            f"{_LONGEST_NAME} letters, digits, '-', '_' and '.', without '--' or '..'."
        )
    if address.revision not in (None, "main"):
        raise BitkilnError("bitkiln publishes to the main branch. Give the repo's id alone.")
    return address.repo_id
