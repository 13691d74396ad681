"""The files of a commit, including those that were uploaded earlier and are gone from disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, RepoFile

from bitkiln.compat.huggingface_hub import is_ignored, is_large, is_xet_available, uploaded_addition
from bitkiln.records.errors import Interrupted
from bitkiln.storage.hub.calls import request
from bitkiln.storage.hub.hashes import git_blob_id


@dataclass(frozen=True)
class Uploaded:
    name: str
    sha256: str
    size: int


def additions_of(
    files: Mapping[str, Path], uploaded: Sequence[Uploaded]
) -> list[CommitOperationAdd]:
    """A file that is still on disk replaces its earlier upload, since it may have changed."""
    found = {blob.name: uploaded_addition(blob.name, blob.sha256, blob.size) for blob in uploaded}
    found |= {name: CommitOperationAdd(name, path) for name, path in files.items()}
    return list(found.values())


def send_blobs(api: HfApi, repo_id: str, files: Sequence[CommitOperationAdd]) -> None:
    if is_xet_available():
        # xet makes this request too, but hides its waits and the reason for a refusal.
        url = f"{api.endpoint}/api/models/{repo_id}/xet-write-token/main"
        request("GET", url, str(api.token))
    # Without the empty rules, a .gitignore in the repo would drop files silently.
    try:
        api.preupload_lfs_files(repo_id, files, free_memory=False, gitignore_content="")
    except ValueError as error:
        if not str(error).startswith("LFS batch"):
            raise
        reason = " ".join(str(error).split())
        raise Interrupted(f"{repo_id} refused the upload. {reason} Correct that first.") from None
    if ignored := [file.path_in_repo for file in files if is_ignored(file)]:
        raise Interrupted(f"The .gitignore of {repo_id} excludes {ignored[0]}. Remove that rule.")


def blob_of(file: CommitOperationAdd) -> Uploaded | None:
    if not is_large(file):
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
        return there.blob_id == git_blob_id(stream.read(), len(there.blob_id))
