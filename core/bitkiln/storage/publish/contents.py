"""What a repo or folder holds at one moment, and which of those files are bitkiln's."""

from abc import ABC, abstractmethod
from functools import cached_property

from bitkiln.records.limits import MB
from bitkiln.records.results.report import Report
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.publish.manifest import Stored

LARGEST_TEXT = 64 * MB


class Contents(ABC):
    place: str
    on_hub: bool

    @property
    @abstractmethod
    def empty(self) -> bool: ...

    @abstractmethod
    def size_of(self, name: str) -> int | None:
        """None if nothing has that name."""

    @abstractmethod
    def names_in(self, folder: str) -> list[str]:
        """The full names of what lies directly in a subfolder, or for "" at the top."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """None unless it is a plain file of at most `LARGEST_TEXT` bytes."""

    @abstractmethod
    def sha256(self, name: str) -> str | None:
        """None unless it is a plain file."""

    @abstractmethod
    def is_newer_than_report(self, name: str) -> bool:
        """The only sign of an edit in an output that has no manifest."""

    def has(self, name: str) -> bool:
        return self.size_of(name) is not None

    @cached_property
    def report(self) -> bytes:
        return self.read(REPORT_FILE) or b""

    @cached_property
    def stored(self) -> Stored:
        return Stored.of(self.report)

    def is_ours(self, name: str) -> bool:
        """Whether bitkiln wrote the file, and it has not changed since."""
        stored = self.stored
        if name not in stored.files or not self.has(name):
            return False
        if name == REPORT_FILE:
            return not stored.edited
        if stored.digests is None:
            return not self.is_newer_than_report(name)
        return name in stored.digests and self.sha256(name) == stored.digests[name]

    def digest_to_keep(self, name: str) -> str | None:
        """The next manifest's entry for a file that stays. An edited file never gets a new one."""
        if self.stored.digests is not None:
            return self.stored.digests.get(name)
        return self.sha256(name) if self.is_ours(name) else None

    def still_has(self, report: Report) -> bool:
        """Whether a type's file is still the one that its report describes."""
        if not report.file or (size := self.size_of(report.file)) is None:
            return False
        if report.file in (self.stored.digests or ()):
            return all(map(self.is_ours, report.own_files))
        header = size - report.output_bytes
        return size == report.file_bytes if report.file_bytes else 0 < header < LARGEST_TEXT
