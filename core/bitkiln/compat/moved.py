"""A clear error for a private name that a library has moved."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from bitkiln.records.errors import BitkilnError


@contextmanager
def private_names(library: str) -> Iterator[None]:
    """Import or read the library's private names in here."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise BitkilnError(
            f"bitkiln does not work with {library} {version(library)}: {error}. "
            f"Upgrade bitkiln, or install an earlier {library}."
        ) from error
