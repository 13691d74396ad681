"""Private names of huggingface_hub."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from huggingface_hub import CommitOperationAdd, set_client_factory

from bitkiln.compat.moved import private_names

with private_names("huggingface_hub"):
    from huggingface_hub.lfs import UploadInfo
    from huggingface_hub.utils._headers import build_hf_headers
    from huggingface_hub.utils._http import default_client_factory, parse_ratelimit_headers
    from huggingface_hub.utils._runtime import is_xet_available

    # Assigning to a field that was renamed would raise nothing.
    _ = CommitOperationAdd._upload_mode, CommitOperationAdd._is_uploaded

if TYPE_CHECKING:
    import httpx2 as httpx
else:
    # httpx in version 1, and httpx2 in version 2.
    from huggingface_hub.utils import httpx

__all__ = ["build_hf_headers", "httpx", "is_xet_available", "parse_ratelimit_headers"]


def uploaded_addition(name: str, sha256: str, size: int) -> CommitOperationAdd:
    """An addition whose content the Hub already has."""
    file = CommitOperationAdd(name, b"")
    file.upload_info = UploadInfo(size=size, sample=b"", sha256=bytes.fromhex(sha256))
    file._upload_mode, file._is_uploaded = "lfs", True
    return file


def is_large(file: CommitOperationAdd) -> bool:
    """Whether the Hub stores the file outside git. Known once it has been pre-uploaded."""
    return file._upload_mode == "lfs"


@private_names("huggingface_hub")
def is_ignored(file: CommitOperationAdd) -> bool:
    return bool(file._should_ignore)


@contextmanager
def on_retry(callback: Callable[[float], None]) -> Iterator[None]:
    """Pass on the seconds that the client is about to wait in this thread, which it only logs."""
    thread = threading.get_ident()

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            found = re.search(r"(?:Waiting|Retrying in) ([\d.]+)s.*\[Retry", record.getMessage())
            if found and threading.get_ident() == thread:
                callback(float(found[1]))

    logger = logging.getLogger("huggingface_hub")
    logger.addHandler(listener := Listener())
    try:
        yield
    finally:
        logger.removeHandler(listener)


def set_process_timeout(timeout: httpx.Timeout) -> None:
    """For bitkiln's own processes only: it replaces the client that all Hub calls share."""

    def client() -> Any:
        session = default_client_factory()
        session.timeout = timeout
        return session

    set_client_factory(client)
