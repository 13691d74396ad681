"""The files of a commit, including those that were uploaded earlier and are gone from disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, RepoFile, get_session, hf_raise_for_status
from huggingface_hub.lfs import UploadInfo
from huggingface_hub.utils._runtime import is_xet_available
from huggingface_hub.utils.sha import git_hash

from bitkiln.records.errors import Interrupted
from bitkiln.storage.disk import files_under

# The client has no public way to ask how a file is stored, or to name a blob that it did not
# upload itself. Only this module uses the private fields for that.


@dataclass(frozen=True)
class Uploaded:
    name: str
    sha256: str
    size: int


def additions(staging: Path, uploaded: Sequence[Uploaded]) -> list[CommitOperationAdd]:
    return additions_of({name: staging / name for name in files_under(staging)}, uploaded)


def additions_of(
    files: Mapping[str, Path], uploaded: Sequence[Uploaded]
) -> list[CommitOperationAdd]:
    """A file that is still on disk replaces its earlier upload, since it may have changed."""
    found = {blob.name: _addition_of(blob) for blob in uploaded}
    found |= {name: CommitOperationAdd(name, path) for name, path in files.items()}
    return list(found.values())


def send_blobs(api: HfApi, repo_id: str, files: Sequence[CommitOperationAdd]) -> None:
    if is_xet_available():
        # xet's native code asks this too, but loses the reply's reason and waits without a word.
        url = f"{api.endpoint}/api/models/{repo_id}/xet-write-token/main"
        hf_raise_for_status(get_session().get(url, headers=api._build_hf_headers()))
    # Without the empty rules, a .gitignore in the repo would drop files without a word.
    try:
        api.preupload_lfs_files(repo_id, files, free_memory=False, gitignore_content="")
    except ValueError as error:
        if not str(error).startswith("LFS batch"):
            raise
        reason = " ".join(str(error).split())
        raise Interrupted(f"{repo_id} took no upload. {reason} Correct that first.") from None
    if ignored := [file.path_in_repo for file in files if file._should_ignore]:
        raise Interrupted(f"The .gitignore of {repo_id} excludes {ignored[0]}. Remove that rule.")


def blob_of(file: CommitOperationAdd) -> Uploaded | None:
    if file._upload_mode != "lfs":
        return None
    return Uploaded(file.path_in_repo, file.upload_info.sha256.hex(), file.upload_info.size)


def holds(present: Mapping[str, RepoFile], files: Sequence[CommitOperationAdd]) -> bool:
    """Whether the repo has every one of these files, with the same content."""
    return all(_same(present.get(file.path_in_repo), file) for file in files)


def _same(there: RepoFile | None, file: CommitOperationAdd) -> bool:
    if there is None or there.size != file.upload_info.size:
        return False
    if there.lfs:
        return there.lfs.sha256 == file.upload_info.sha256.hex()
    with file.as_file() as stream:
        return there.blob_id == git_hash(
            stream.read(), "sha256" if len(there.blob_id) == 64 else "sha1"
        )


def _addition_of(blob: Uploaded) -> CommitOperationAdd:
    file = CommitOperationAdd(blob.name, b"")
    file.upload_info = UploadInfo(size=blob.size, sample=b"", sha256=bytes.fromhex(blob.sha256))
    file._upload_mode, file._is_uploaded = "lfs", True
    return file
