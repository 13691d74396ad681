"""An output is a list of parts, and a job's parts share their source."""

import json

import pytest

import bitkiln
from bitkiln.formats.gguf.llama_cpp import contents
from bitkiln.records.recipe import Recipe
from bitkiln.records.types import TYPES
from bitkiln.source import open as opening
from support import llama_cpp, toy
from support.hub_jobs import TARGET


@pytest.mark.parametrize("target", ["folder", "repo"])
def test_one_output_takes_two_parts_in_two_formats(
    jobs, model, make, tmp_path, monkeypatch, target
):
    alone = llama_cpp.tensors(make(model.folder, type="q8_0"))
    monkeypatch.setattr(toy.Toy, "companions", lambda self: [Recipe(type="q8_0")])
    where = {"push": None, "out": str(tmp_path / "both")} if target == "folder" else {}
    with toy.registered():
        jobs.interrupt("card", type="toy3", **where)
        report = jobs.run(type="toy3", **where)
    out = tmp_path / "both" if where else jobs.hub.export(TARGET, tmp_path / "both")
    assert "Resuming" in jobs.notices and not report.others
    assert llama_cpp.tensors(out) == alone
    assert json.loads((out / "config.json").read_text())["quantization_config"]["shapes"]
    assert sorted(report.manifest) == sorted(path.name for path in out.iterdir())
    assert {name.rpartition(".")[2] for name in report.files} >= {"gguf", "safetensors"}


def test_every_gguf_type_shares_one_source_and_one_vocabulary(tiny_folder, tmp_path, monkeypatch):
    calls = []
    for module, name in ((opening, "open_checkpoint"), (contents, "vocabulary_of")):
        real = getattr(module, name)

        def counted(*given, real=real, name=name, **named):
            calls.append(name)
            return real(*given, **named)

        monkeypatch.setattr(module, name, counted)
    kinds = [name for name, kind in TYPES.items() if kind.format == "gguf" and name[:2] != "iq"]
    kinds.remove("q2_k_s")
    report = bitkiln.quantize(tiny_folder(), out=tmp_path / "out", type=kinds, measure=False)
    assert len(report.others) == len(kinds) - 1 > 10
    # The source is opened for the plan, and again on the work folder's copy of its files.
    assert sorted(calls) == ["open_checkpoint", "open_checkpoint", "vocabulary_of"]
