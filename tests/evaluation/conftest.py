import functools

import pytest

import bitkiln
from support import kinds


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """A tiny model of a task by name, and its nf4. Shared between tests, so never change them."""

    @functools.cache
    def pair(name):
        root = tmp_path_factory.mktemp(name)
        bitkiln.quantize(kinds.save(root / "source", name), out=root / "nf4", measure=False)
        return root / "source", root / "nf4"

    return pair


@pytest.fixture
def texts(tmp_path):
    """A file with a passage on each line, and the passages."""
    words = ["cats", "rivers", "bread", "engines", "winter", "music", "letters", "stones"]
    lines = [f"Of {one} and {words[3 * n % 8]}, {n * 37}." for n, one in enumerate(words * 2)]
    (path := tmp_path / "texts.txt").write_text("\n".join(lines))
    return path, lines
