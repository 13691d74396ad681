from types import SimpleNamespace
from unittest import mock

import pytest

import bitkiln
from bitkiln.job import progress
from bitkiln.output.weights import ShardWriter
from bitkiln.planning.cost import shards
from support import tiny
from support.hub_jobs import SOURCE, TEXT, Jobs, tensor_bytes, weight_files

SHARD_BYTES = 40_000


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A source, a text, and what unbroken local runs make of them, by method."""
    root = tmp_path_factory.mktemp("jobs")
    folder = tiny.save(root / "tiny", num_hidden_layers=3, shard_size="200KB")
    (text := root / "text.txt").write_text(TEXT)
    recipes = {"nearest": {}, "calibrated": {"method": "calibrated", "calibration": str(text)}}
    with mock.patch.object(shards, "SHARD_BYTES", SHARD_BYTES), pytest.MonkeyPatch.context() as env:
        env.setenv("BITKILN_WORK_DIR", str(root / "work"))
        for name, recipe in recipes.items():
            bitkiln.quantize(folder, out=root / name, measure=False, device="cpu", **recipe)
    files = {name: weight_files(root / name) for name in recipes}
    return SimpleNamespace(folder=folder, recipes=recipes, files=files)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """A source of 13 MB, against which a job's records and side files are small."""
    root = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 10}
    folder = tiny.save(root / "tiny", shard_size="7MB", **sizes)
    with pytest.MonkeyPatch.context() as env:
        env.setenv("BITKILN_WORK_DIR", str(root / "work"))
        bitkiln.quantize(folder, out=root / "out", measure=False, device="cpu")
    return SimpleNamespace(folder=folder, tensors=tensor_bytes(root.glob("out/*.safetensors")))


@pytest.fixture
def jobs(hub, model, monkeypatch):
    """Alice, with `model` on the Hub. Her outputs have several parts, and she sees every event."""
    monkeypatch.setattr(shards, "SHARD_BYTES", SHARD_BYTES)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    hub.add_repo(SOURCE, model.folder)
    return Jobs(hub, hub.add_user("alice"))


@pytest.fixture
def written(monkeypatch):
    """The names of the parts that this process has begun to write."""
    names, write = [], ShardWriter.write

    def recorded(writer, part):
        for number, event in enumerate(write(writer, part)):
            names.extend([part.file] * (number == 0))
            yield event

    monkeypatch.setattr(ShardWriter, "write", recorded)
    return names
