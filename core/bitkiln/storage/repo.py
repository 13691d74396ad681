"""A set of named files that can be read in part: a local folder, or a Hub repo (`hub/repo.py`)."""

import hashlib
import os
import stat
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from bitkiln.records.errors import BitkilnError
from bitkiln.records.files import readable
from bitkiln.records.plan import Origin
from bitkiln.storage.file_kinds import gguf_files, gguf_name, is_gguf

_DEEPEST = 3


class Repo(ABC):
    """Reads are safe from several threads."""

    name: str
    """The Hub id, or the name of the folder or `.gguf` file. Never a path, so fit for a card."""
    commit: str
    """Changes whenever the content does."""
    files: dict[str, int]
    """Sizes by relative name, with forward slashes."""
    focus: str = ""
    """The `.gguf` file, the LoRA file or the subfolder that the user pointed at, if any."""
    folder: Path | None = None
    """Where the user keeps the files; None for a Hub repo and its mirrors."""
    restricted: bool = False
    """Private or gated on the Hub."""

    @property
    def model_name(self) -> str:
        """What an output is named after."""
        return readable(gguf_name(self.focus)) if is_gguf(self.focus) else self.name

    @property
    def origin(self) -> Origin:
        commit = None if self.folder else self.commit
        return Origin(name=self.name, commit=commit, focus=self.focus, restricted=self.restricted)

    @abstractmethod
    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        """Fill the whole buffer, or raise `BitkilnError`."""

    def read(self, file: str, start: int = 0, size: int | None = None) -> bytes:
        """`size` bytes from `start`, or as many as the file has."""
        left = max(self.files[file] - start, 0)
        buffer = bytearray(left if size is None else min(size, left))
        if buffer:
            self.read_into(file, start, memoryview(buffer))
        return bytes(buffer)

    def version_of(self, file: str) -> str:
        """Changes whenever the file does."""
        return self.commit

    def local_path(self, file: str) -> Path:
        """The whole file on disk, for libraries that take nothing but a path."""
        raise BitkilnError(f"{file} cannot be read without downloading it whole.")


class FolderRepo(Repo):
    def __init__(self, folder: Path, focus: str = "") -> None:
        self.folder = self._root = folder.absolute()
        self.focus = focus
        if is_gguf(focus):
            name, found = gguf_name(focus), _list_gguf(self._root, focus)
        elif focus.endswith(".safetensors"):
            name, found = Path(focus).stem, {focus: (self._root / focus).stat()}
        else:
            name, found = _folder_name(folder.resolve()), _list_files(self._root)
        self.name = readable(name)
        self.files = {name: status.st_size for name, status in found.items()}
        self.times = {name: status.st_mtime_ns for name, status in found.items()}
        stamps = [(name, status.st_size, status.st_mtime_ns) for name, status in found.items()]
        self.commit = hashlib.sha256(repr(stamps).encode()).hexdigest()[:40]

    def version_of(self, file: str) -> str:
        return f"{self.files[file]} {self.times[file]}"

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        read_exactly(self._root / file, start, buffer)

    def local_path(self, file: str) -> Path:
        return self._root / file


def read_exactly(path: Path, start: int, buffer: memoryview) -> None:
    # Not mmap: mapped pages stay resident, so memory would follow the file's size.
    try:
        with path.open("rb", buffering=0) as stream:
            stream.seek(start)
            while len(buffer):
                if not (count := stream.readinto(buffer)):
                    raise BitkilnError(f"{path.name} is truncated. Download or copy it again.")
                buffer = buffer[count:]
    except OSError as error:
        raise BitkilnError(
            f"{path.name} cannot be read: {error.strerror}. Check the file and try again."
        ) from None


def _list_files(root: Path, depth: int = _DEEPEST) -> dict[str, os.stat_result]:
    """Links to files are followed, as the Hub cache is made of them; links to folders are not."""
    found = {}
    for parent, folders, names in os.walk(root):
        relative = Path(parent).relative_to(root)
        deeper = len(relative.parts) < depth
        folders[:] = sorted(name for name in folders if deeper and not name.startswith("."))
        for name in sorted(names):
            # A link may be broken, and a file may be deleted since it was listed.
            with suppress(OSError):
                if stat.S_ISREG((status := Path(parent, name).stat()).st_mode):
                    found[(relative / name).as_posix()] = status
    return found


def _list_gguf(root: Path, file: str) -> dict[str, os.stat_result]:
    """The file's parts and projector. Other files in its folder may be anything at all."""
    found = _list_files(root, 0)
    own = gguf_files(file, found)
    # A diffusion model's file cannot be read without its component's config.
    with suppress(OSError), (root / "config.json").open("rb") as config:
        own += ["config.json"] * (b'"_class_name"' in config.read(1 << 16))
    return {name: status for name, status in found.items() if name in own}


def _folder_name(folder: Path) -> str:
    """A snapshot in the Hub cache goes by its model's name and not by its commit."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name
