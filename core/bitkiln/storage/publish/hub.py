"""A Hub repo that takes a finished output in one commit."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    RepoFile,
    get_session,
    hf_raise_for_status,
)
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from bitkiln.records.access import Access
from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError, Interrupted, concerning
from bitkiln.records.recipe import clean_text
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.hub.account import Account
from bitkiln.storage.hub.address import is_repo_id, parse_address
from bitkiln.storage.hub.calls import TOKENS_PAGE, BadReply, Refused, call, client, headers
from bitkiln.storage.hub.listing import list_files
from bitkiln.storage.locate import hub_url
from bitkiln.storage.publish.commit import Uploaded, additions, blob_of, holds, send_blobs
from bitkiln.storage.publish.files import LARGEST_REPORT, listed_in, stale_weights
from bitkiln.storage.publish.siblings import Contents, Siblings
from bitkiln.storage.repo import Repo

__all__ = ["HubTarget", "Uploaded", "default_repo_name"]

_LONGEST_NAME = 96

T = TypeVar("T")


@dataclass(frozen=True)
class _Head:
    repo_id: str
    commit: str | None
    private: bool
    files: dict[str, RepoFile]

    @property
    def empty(self) -> bool:
        return not self.files.keys() - {".gitattributes"}


class HubTarget:
    """The constructor makes every check that needs no write.

    `own_report` gives, for an `identity`, the report that an interrupted run was committing.
    `created_earlier` says whether such a run created the repo. If that is empty, it binds nothing.
    """

    def __init__(
        self,
        repo_id: str,
        access: Access,
        *,
        private: bool,
        overwrite: bool,
        sources: Sequence[Repo],
        own_report: Callable[[str], bytes | None] = lambda identity: None,
        siblings: Siblings | None = None,
        created_earlier: Callable[[str], bool] = lambda identity: False,
    ) -> None:
        self._siblings = siblings
        owner, _, name = _clean_id(repo_id).rpartition("/")
        self._token, self._api = access.token, client(access.token)
        self._private, self._overwrite, self._own_report = private, overwrite, own_report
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
        self.existed, self.found_commit = head is not None, head.commit if head else None
        self.private = head.private if head else private
        """What the repo is or will be. An existing repo's visibility is never changed."""
        if head:
            # The id may be another spelling, or the old name of a repo that was moved.
            self.repo_id = head.repo_id
            self._refuse_source()
            self._check_head(head, ours=self._is_ours(head))
            self._prove_write_access()
        self.url = hub_url(self.repo_id)

    @property
    def identity(self) -> str:
        return f"{self.user} to {self.repo_id.lower()}"

    def contents(self) -> Contents:
        return self._call("look up", lambda: self._contents(self._find()))

    def create(self) -> None:
        if self._ready:
            return
        if not self.existed:
            self.abandon()
            self._create_repo()
        self._prove_write_access()
        head = self._call("look up", self._head)
        self._check_head(head, ours=self._is_ours(head))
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

    def commit(self, staging: Path, uploaded: Sequence[Uploaded], message: str) -> str:
        self.create()
        files = additions(staging, uploaded)
        self._write("upload to", lambda: send_blobs(self._api, self.repo_id, files))
        parents: list[str | None] = []
        try:
            return self._write("commit to", lambda: self._try_commit(files, message, parents))
        except Refused as refusal:
            if uploaded and re.search(r"\b(lfs|xet)\b", refusal.reason, re.IGNORECASE):
                raise BitkilnError(
                    f"The Hub no longer has a file that was uploaded to {self.repo_id} earlier. "
                    "Nothing was published. Run the job again: it will start afresh."
                ) from None
            raise

    def _try_commit(
        self, files: list[CommitOperationAdd], message: str, parents: list[str | None]
    ) -> str:
        """Looks before it writes, because the last try may have landed without a reply."""
        head = self._head()
        self.private = head.private
        names = {file.path_in_repo for file in files}
        kept = self._siblings.kept(self._contents(head)) if self._siblings else set()
        stale = stale_weights(head.files, names) - kept
        if head.commit and not stale and holds(head.files, files):
            return head.commit
        if parents and parents[-1] != head.commit:
            raise Interrupted(
                f"Someone else changed {self.repo_id} during the commit, so nothing was "
                "published. Look at the repo, then run it again: finished work is kept."
            )
        try:
            self._check_head(head)
        except BitkilnError as error:
            raise Interrupted(error.message) from None
        stale |= (listed_in(self._contents(head).report) & head.files.keys()) - names - kept
        parents.append(head.commit)
        try:
            return self._api.create_commit(
                self.repo_id,
                [*files, *(CommitOperationDelete(name) for name in sorted(stale))],
                commit_message=message,
                parent_commit=head.commit,
            ).oid
        except HfHubHTTPError as error:
            if error.response.status_code in (409, 412):
                raise BadReply("the repo changed during the commit") from None
            raise

    def _contents(self, head: _Head | None) -> Contents:
        if not head:
            return Contents(self.repo_id, b"", ())
        if REPORT_FILE not in head.files or head.files[REPORT_FILE].size > LARGEST_REPORT:
            return Contents(self.repo_id, b"", head.files)
        url = f"{hub_url(self.repo_id)}/resolve/{head.commit}/{REPORT_FILE}"
        response = get_session().get(url, headers=headers(self._token))
        hf_raise_for_status(response)
        return Contents(self.repo_id, response.content, head.files)

    def _create_repo(self) -> None:
        def create() -> None:
            # After a lost reply, the 409 of the next try is about our own repo.
            ours, self.created = self.created, True
            try:
                self._api.create_repo(self.repo_id, private=self._private)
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
            self._call("check", lambda: self._api.auth_check(self.repo_id, write=True))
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

    def _is_ours(self, head: _Head) -> bool:
        """This only lets a rerun go on. Its commit still changes nothing without overwrite."""
        report = self._own_report(self.identity)
        return report is not None and holds(head.files, [CommitOperationAdd(REPORT_FILE, report)])

    def _adds_to(self, head: _Head) -> bool:
        if not self._siblings:
            return False
        return self._siblings.admit(self._call("look up", lambda: self._contents(head)))

    def _check_head(self, head: _Head, *, ours: bool = False) -> None:
        if not (head.empty or self._overwrite or ours or self._adds_to(head)):
            raise BitkilnError(
                f"{self.repo_id} already exists, at {hub_url(self.repo_id)}. ",
                Use("push"),
                ", or ",
                Use("overwrite", True),
                ".",
                about="overwrite",
            )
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

    def _head(self) -> _Head:
        info = self._api.model_info(self.repo_id)
        files = list_files(info.id, "model", info.sha, self._token) if info.sha else {}
        return _Head(info.id, info.sha, bool(info.private), files)

    def _find(self) -> _Head | None:
        try:
            return self._head()
        except RepositoryNotFoundError as error:
            if error.response.status_code != 404:
                raise
            return None

    def _call(self, verb: str, work: Callable[[], T], *, quick: bool = False) -> T:
        return call(f"{verb} {self.repo_id}", self._token, work, quick=quick)


def default_repo_name(source_name: str, quant_type: str) -> str:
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
