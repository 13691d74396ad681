"""The files that visitors upload."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gradio.utils import get_upload_folder

from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError

KEEP_SECONDS = 3600


def uploaded(name: str, value: object) -> Path | None:
    """The file that an argument names, which must have come through the upload route."""
    if value is None:
        return None
    given = value.get("path") if isinstance(value, dict) else None
    if isinstance(given, str):
        with suppress(OSError, ValueError):
            path = Path(given).resolve()
            if path.is_relative_to(Path(get_upload_folder()).resolve()) and path.is_file():
                os.utime(path)
                return path
    raise BitkilnError(
        Option(name),
        " must be a file that you uploaded in the last hour. Upload it again; from "
        "gradio_client, pass handle_file(path).",
    )


def sweep_uploads(in_use: Collection[Path | None]) -> None:
    for path in list(Path(get_upload_folder()).resolve().rglob("*")):
        with suppress(OSError):
            if path not in in_use and time.time() - path.stat().st_mtime > KEEP_SECONDS:
                path.rmdir() if path.is_dir() else path.unlink()
