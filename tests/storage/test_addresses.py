"""A GGUF file, as run lines and the Hub's pages name it."""

import pytest

import bitkiln
from bitkiln.records.access import Access
from bitkiln.storage.locate import open_repo

FILES = ("m-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m.Q8_0.gguf", "mmproj-m-Q8_0.gguf")
PARTS = ("big/m-Q6_K-00001-of-00002.gguf", "big/m-Q6_K-00002-of-00002.gguf")


@pytest.mark.parametrize(
    ("given", "file"),
    [
        ("acme/m:Q8_0", FILES[2]),
        ("hf.co/acme/m:iq4_xs", FILES[1]),
        ("hf.co/acme/m:latest", FILES[0]),
        ("acme/m:Q6_K", PARTS[0]),
        ("https://huggingface.co/acme/m?show_file_info=m.Q8_0.gguf", FILES[2]),
        ("https://huggingface.co/acme/m/tree/main?show_file_info=m-IQ4_XS.gguf", FILES[1]),
    ],
)
def test_a_type_or_a_query_picks_the_file(given, file, hub):
    hub.add_repo("acme/m", dict.fromkeys((*FILES, *PARTS), b"GGUF"))
    assert open_repo(given, Access()).focus == file


def test_a_type_that_is_not_there_is_refused_with_those_that_are(tmp_path):
    for name in FILES:
        (tmp_path / name).write_bytes(b"GGUF")
    assert open_repo(f"{tmp_path}:Q8_0", Access()).focus == FILES[2]
    with pytest.raises(bitkiln.BitkilnError, match=r"type Q4_K\..*m-Q4_K_M\.gguf"):
        open_repo(f"{tmp_path}:Q4_K", Access())
