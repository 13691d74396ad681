"""The report in a repo or folder, whose manifest says which files there are bitkiln's."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from bitkiln.records.errors import BitkilnError
from bitkiln.records.results.report import Report
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.disk import is_inner_name

# Stands in the manifest for the report's own digest while that is computed.
_BLANK = "0" * 64
_REPORT = TypeAdapter(Report)


def sealed(report: Report) -> bytes:
    """The report's file. Its manifest gains the file's own digest, which shows later edits."""
    fields = replace(report, manifest={**(report.manifest or {}), REPORT_FILE: _BLANK}).to_dict()
    fields["manifest"][REPORT_FILE] = hashlib.sha256(_encoded(fields)).hexdigest()
    return _encoded(fields)


def _encoded(fields: object) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()


@dataclass(frozen=True)
class Stored:
    """What an earlier job recorded. It is empty where there is no readable report."""

    reports: tuple[Report, ...] = ()
    """One for each type."""
    files: tuple[str, ...] = ()
    digests: dict[str, str] | None = None
    """None for an output from before manifests."""
    edited: bool = False

    @classmethod
    def of(cls, content: bytes) -> "Stored":
        with suppress(ValueError, RecursionError, BitkilnError):
            first = _REPORT.validate_python(json.loads(content))
            digests = first.manifest
            return cls(
                tuple(replace(report, others=()) for report in (first, *first.others)),
                # Anyone may have edited the list.
                tuple(n for n in first.files if is_inner_name(n) and "/.git/" not in f"/{n}"),
                digests,
                digests is not None and not _is_sealed(content, digests.get(REPORT_FILE, _BLANK)),
            )
        return cls()


def _is_sealed(content: bytes, digest: str) -> bool:
    # git on Windows changes line ends on checkout.
    blanked = content.replace(b"\r\n", b"\n").replace(digest.encode(), _BLANK.encode())
    return hashlib.sha256(blanked).hexdigest() == digest
