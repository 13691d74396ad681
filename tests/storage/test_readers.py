"""Weight and text files as they turn up: sharded, wrapped, damaged or saved by an editor."""

import json
import os

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save, save_file

from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.locate import open_repo
from bitkiln.storage.mirror.mirror import Mirror
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.find import open_weights
from bitkiln.storage.text_files import decode_text, parse_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 12345\n"
TENSORS = {
    "layer.weight": torch.linspace(-1, 1, 80_000).view(200, 400).bfloat16(),
    "layer.bias": torch.arange(3.0),
    "step": torch.tensor(7),
    "mask": torch.tensor([True, False]),
    "nothing": torch.empty(0, 4),
}


def read_all(repo, pickles=False):
    source = open_weights(repo if hasattr(repo, "files") else FolderRepo(repo), pickles=pickles)
    return {key: source.read(key) for key in source.infos}


def assert_same(found):
    torch.testing.assert_close(found, TENSORS, rtol=0, atol=0)


def save_shards(folder, encoding="utf-8", **moved):
    places = {key: f"model-{n % 2}-of-2.safetensors" for n, key in enumerate(TENSORS)}
    for name in set(places.values()):
        save_file({key: TENSORS[key] for key in TENSORS if places[key] == name}, folder / name)
    index = json.dumps({"weight_map": places | moved}, indent=2)
    (folder / INDEX).write_text(index, encoding=encoding, newline="\r\n")
    return folder


def with_header(**fields):
    text = json.dumps(fields).encode()
    return len(text).to_bytes(8, "little") + text + bytes(16)


def entry(shape=(2,), dtype="F32", offsets=(0, 8)):
    return {"shape": shape, "dtype": dtype, "data_offsets": offsets}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_shards_are_read_through_an_index_in_any_encoding(tmp_path, encoding):
    assert_same(read_all(save_shards(tmp_path, encoding)))


def test_the_hub_a_mirror_and_the_caches_links_read_alike(hub, tmp_path, tmp_path_factory):
    hub.add_repo("acme/tiny", save_shards(tmp_path))
    repo, job = open_repo("acme/tiny", Access(hosted=True)), tmp_path_factory.mktemp("job")
    open_weights(repo, pickles=False)
    hub.requests.clear()
    mirror = Mirror(job, repo, use_cache=False)
    source = open_weights(mirror, pickles=False)
    assert not hub.requests

    mirror.fetch([span for key in source.infos for span in source.spans(key)], lambda count: None)
    assert_same(read_all(Mirror.reopen(job)))
    assert_same(read_all(repo))
    snapshot = open_repo(snapshot_download("acme/tiny"), Access())
    assert (snapshot.folder / INDEX).is_symlink()
    assert_same(read_all(snapshot))
    assert snapshot.name == "tiny"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (save(TENSORS)[:-1], "truncated"),
        (save(TENSORS)[:40], "truncated"),
        (b"", "truncated"),
        (POINTER, "Git LFS pointer"),
        (b"<!doctype html><html>", "not a safetensors file"),
        ((10**12).to_bytes(8, "little") + b"{}", "claims 1 TB"),
        ((4).to_bytes(8, "little") + b"{]]]", "damaged"),
        (with_header(), "no tensors"),
        (with_header(a=entry(shape=[250_000_000_000], offsets=[0, 10**12])), "truncated"),
        (with_header(a=entry(shape=[3])), "does not fit"),
        (with_header(a=entry(shape=[-2])), "damaged at a"),
        (with_header(a=None), "damaged at a"),
        (with_header(a=entry(dtype="F4")), "dtype F4"),
        (with_header(a=entry(), b=entry(offsets=[4, 12])), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_from_its_header(tmp_path, content, words):
    (tmp_path / WEIGHTS).write_bytes(content)
    with pytest.raises(BitkilnError, match=words):
        open_weights(FolderRepo(tmp_path), pickles=False)


def test_a_huge_header_in_a_huge_file_is_not_read(tmp_path):
    (tmp_path / WEIGHTS).write_bytes((10**8).to_bytes(8, "little") + b"{")
    os.truncate(tmp_path / WEIGHTS, 10**8 + 8)
    with pytest.raises(BitkilnError, match="BITKILN_MAX_HEADER_MB"):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("moved", "words"),
    [
        ({"step": "../outside.safetensors"}, "outside"),
        ({"step": "..\\outside.safetensors"}, "outside"),
        ({"step": "/outside.safetensors"}, "outside"),
        ({"step": "gone.safetensors"}, "missing"),
        ({"unknown": "model-0-of-2.safetensors"}, "no shard holds it"),
    ],
)
def test_an_index_that_points_astray_is_refused(tmp_path, moved, words):
    save_file(TENSORS, tmp_path / "outside.safetensors")
    (folder := tmp_path / "model").mkdir()
    with pytest.raises(BitkilnError, match=words):
        read_all(save_shards(folder, **moved))


def test_a_folder_without_weights_or_index_says_which(tmp_path):
    with pytest.raises(BitkilnError, match="has no weights"):
        read_all(tmp_path)
    (save_shards(tmp_path) / INDEX).unlink()
    with pytest.raises(BitkilnError, match=f"no {INDEX}"):
        read_all(tmp_path)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._fsdp_wrapped_module."])
def test_training_wrappers_are_taken_off(tmp_path, prefix):
    inner = {key.replace(".", "._fsdp_wrapped_module."): value for key, value in TENSORS.items()}
    save_file({prefix + key: value for key, value in inner.items()}, tmp_path / WEIGHTS)
    assert_same(read_all(tmp_path))


def test_a_key_with_and_without_its_wrapper_is_refused(tmp_path):
    save_file({"a": torch.ones(1), "_orig_mod.a": torch.zeros(1)}, tmp_path / WEIGHTS)
    with pytest.raises(BitkilnError, match="stored twice"):
        read_all(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_are_read_only_where_allowed(hub, tmp_path, zipped):
    torch.save(TENSORS, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    hub.add_repo("acme/old", tmp_path)
    assert_same(read_all(tmp_path, pickles=True))
    assert_same(read_all(open_repo("acme/old", Access()), pickles=True))
    with pytest.raises(BitkilnError, match="only pickled weights"):
        read_all(tmp_path)


def test_a_pickle_that_would_run_code_does_not(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"a": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(BitkilnError, match="not safe to load"):
        read_all(tmp_path, pickles=True)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "pytorch_model.bin").write_bytes(POINTER)
    with pytest.raises(BitkilnError, match="Git LFS pointer"):
        read_all(tmp_path, pickles=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_reads_the_same_from_any_editor(encoding):
    data = "Grüße aus Köln\r\nand 東京\r\n".encode(encoding)
    assert decode_text(data, "a.txt") == "Grüße aus Köln\nand 東京\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ('{"a": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        (b" \n", "is empty"),
        (b'{"a": 1,}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "not valid JSON"),
        (POINTER, "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_json_is_refused_with_its_cause(data, words):
    with pytest.raises(BitkilnError, match=words):
        parse_json(data, "config.json")
