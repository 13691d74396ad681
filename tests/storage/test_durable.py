"""A file's digest is kept in work folders, so it may never change."""

import zlib

import numpy as np
import pytest

from bitkiln.storage import durable


@pytest.mark.parametrize("size", [0, 5, 4096, 3 << 15, (3 << 15) + 4099])
def test_a_digest_does_not_depend_on_how_the_file_is_read(size, monkeypatch, tmp_path):
    (path := tmp_path / "file").write_bytes(data := np.random.default_rng(size).bytes(size))
    pages = np.frombuffer(data + bytes(-size % 4096), "<u4").reshape(-1, 1024)
    sums = pages.sum(1, dtype=np.uint64).tobytes()
    expected = f"{zlib.crc32(sums + str(size).encode()):08x}"
    assert durable.digest(path) == expected
    monkeypatch.setattr(durable, "_READ", 1 << 13)
    monkeypatch.setattr(durable, "_SPAN", 1 << 15)
    assert durable.digest(path) == expected
