"""Cost follows the input's size, counted in work done, or is refused at a stated limit."""

import json
import os
import random
import shutil
import zipfile
from fnmatch import fnmatchcase

import pytest
import torch

import bitkiln
from bitkiln import BitkilnError
from bitkiln.parsing.values import clean_text
from bitkiln.planning.assign import patterns
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.diffusers import listed_parts, with_its_pipeline
from bitkiln.storage.tensors.find import open_weights

BIN = "pytorch_model.bin"


def counted(monkeypatch, owner, name):
    """The arguments of each call from here on."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


def views_of_one_storage():
    flat = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    return {
        "slice": flat[100:400].view(10, 30),
        "transposed": flat[500:800].view(10, 30).T,
        "strided": flat[7:1000:3],
        "repeated": flat[5:8].expand(4, 3),
        "scalar": flat[9],
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(flat[:64].bfloat16()),
        "flags": flat[:5] > 0,
    } | {f"layer.{n}": flat[:n].half() for n in range(1, 100)}


@pytest.mark.parametrize("form", ["zip", "old", "zipped again", "compressed"])
def test_a_bin_file_is_unpickled_once_and_read_exactly(form, tmp_path, monkeypatch):
    state = views_of_one_storage()
    torch.save(state, tmp_path / BIN, _use_new_zipfile_serialization=form != "old")
    if form in ("zipped again", "compressed"):
        how = zipfile.ZIP_DEFLATED if form == "compressed" else zipfile.ZIP_STORED
        with zipfile.ZipFile(tmp_path / BIN) as old:
            records = {name: old.read(name) for name in reversed(old.namelist())}
        with zipfile.ZipFile(tmp_path / BIN, "w", how) as new:
            for name, content in records.items():
                new.writestr(name, content)
    loads = counted(monkeypatch, torch, "load")
    source = open_weights(FolderRepo(tmp_path), pickles=True)
    found = {key: source.read(key) for key in source.infos}
    torch.testing.assert_close(found, state, rtol=0, atol=0)
    assert all(tensor.is_contiguous() for tensor in found.values())
    assert len(loads) == 1


def test_a_tensor_of_a_bin_file_costs_only_its_own_bytes(tmp_path, monkeypatch):
    torch.save(views_of_one_storage(), tmp_path / BIN)
    source = open_weights(repo := FolderRepo(tmp_path), pickles=True)
    reads = counted(monkeypatch, repo, "read_into")
    assert source.read("slice").untyped_storage().nbytes() == 1200
    assert [len(buffer) for _, _, buffer in reads] == [1200]


def test_an_old_bin_file_past_its_limit_is_not_loaded(tmp_path, monkeypatch):
    torch.save({"a": torch.ones(1)}, tmp_path / BIN, _use_new_zipfile_serialization=False)
    monkeypatch.setenv("BITKILN_MAX_OLD_PICKLE_GB", "0.001")
    os.truncate(tmp_path / BIN, 2 * 10**6)
    loads = counted(monkeypatch, torch, "load")
    with pytest.raises(BitkilnError, match="BITKILN_MAX_OLD_PICKLE_GB"):
        open_weights(FolderRepo(tmp_path), pickles=True)
    assert not loads


def layer_names(layers):
    kinds = ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")
    return [f"model.layers.{n}.{kind}.weight" for n in range(layers) for kind in kinds]


@pytest.mark.parametrize("form", ["model.layers.{}.mlp.up_proj", "*.{}.*_proj", "*s.{}.mlp*"])
def test_keep_patterns_are_tried_on_few_names(form, monkeypatch):
    tried = counted(monkeypatch, patterns, "fnmatchcase")
    names = patterns.NamePatterns(layer_names(300))
    assert all(names.add(form.format(n)) for n in range(300))
    assert len(tried) <= 4 * 300


def test_indexed_patterns_match_as_plain_globs_do():
    chance, names = random.Random(0), layer_names(12)
    pieces = [*"*?..1[]!", "[0-3]", "[!.]", "[].]", "[a.b.1]", "mlp", "proj", "layers", "up_"]
    matched = 0
    for _ in range(400):
        index, first = patterns.NamePatterns(names), {}
        for _ in range(4):
            pattern = "".join(chance.choices(pieces, k=chance.randint(1, 4)))
            hits = [n for n in names if fnmatchcase(f".{n}.", f"*.{pattern.strip('.')}.*")]
            assert index.add(pattern) == bool(hits), pattern
            first = dict.fromkeys(hits, pattern) | first
        assert [index.first_match(name) for name in names] == list(map(first.get, names))
        matched += bool(first)
    assert matched > 50


def test_nested_quotes_are_not_copied_once_for_each_pair():
    copied = []

    class Counted(str):
        def __getitem__(self, index):
            copied.append(len(part := str.__getitem__(self, index)))
            return Counted(part)

        def strip(self, *letters):
            return Counted(str.strip(self, *letters))

    text = "\" '" * 2000 + "a b" + "' \"" * 2000
    assert clean_text("source", Counted(text)) == "a b"
    assert sum(copied) < 10 * len(text)


def test_a_huge_pipeline_index_is_refused_unread(tmp_path):
    (tmp_path / "unet").mkdir()
    (tmp_path / "model_index.json").write_text(json.dumps({"unet": []}))
    os.truncate(tmp_path / "model_index.json", 9 * 10**6)
    with pytest.raises(BitkilnError, match=r"model_index\.json is 9 MB"):
        listed_parts(FolderRepo(tmp_path), "")
    with pytest.raises(BitkilnError, match=r"model_index\.json is 9 MB"):
        with_its_pipeline(FolderRepo(tmp_path / "unet"), "")


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_a_huge_side_config_is_refused_in_the_plan(name, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "model")
    os.truncate(folder / name, 300 * 10**6)
    with pytest.raises(BitkilnError, match=f"{name} is 300 MB"):
        bitkiln.plan(folder)
