"""The check before publishing has to fail for each way in which an output can be wrong."""

import json
from dataclasses import replace

import pytest

import bitkiln
from bitkiln.formats.bitsandbytes.codecs import FourBit
from bitkiln.formats.registry import format_for
from bitkiln.records.tensors import TensorInfo
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.find import open_weights
from support import stock

UP = "model.layers.0.mlp.up_proj"


def skip(config):
    settings = config["quantization_config"]
    return settings.get("ignore") or settings["llm_int8_skip_modules"]


def first(written, layer):
    return next(key for key in written if key.startswith(layer))


def scheme(config):
    return config["quantization_config"]["config_groups"]["group_0"]["weights"]


FAULTS = {
    "is missing": lambda config, written: written.pop(first(written, UP)),
    "is unexpected": lambda config, written: written.update(stray=TensorInfo((1,), "F32")),
    "a loader expects": lambda config, written: written.update(
        {first(written, UP): TensorInfo((3,), "U8")}
    ),
    "model.norm.weight is F16": lambda config, written: written.update(
        {"model.norm.weight": replace(written["model.norm.weight"], dtype="F16")}
    ),
    "the model needs": lambda config, written: config.update(intermediate_size=256),
    "layers.2": lambda config, written: config.update(num_hidden_layers=3),
    "lm_head has no tensors": lambda config, written: skip(config).__setitem__(0, "other"),
    "down_proj.weight is": lambda config, written: skip(config).append(
        "model.layers.0.mlp.down_proj"
    ),
    "vLLM fuses": lambda config, written: skip(config).append(UP),
}


@pytest.fixture
def checker(tiny_folder, make):
    def prepare(kind):
        source = tiny_folder("tied_llama")
        out = make(source, type=kind)
        plan = bitkiln.plan(source, type=kind)
        opened = open_source(Repos(FolderRepo(source)), plan.recipe, pickles=False)
        config, written = (
            stock.config_of(out),
            dict(open_weights(FolderRepo(out), pickles=False).infos),
        )

        def check():
            (out / "config.json").write_text(json.dumps(config))
            format_for(plan.recipe, opened).check(plan, out, written)

        return config, written, check

    return prepare


@pytest.mark.parametrize("kind", ["nf4", "w4a16"])
@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_found(words, kind, checker):
    config, written, check = checker(kind)
    check()
    FAULTS[words](config, written)
    with pytest.raises(bitkiln.BitkilnError, match=words):
        check()


@pytest.mark.parametrize("change", [{"actorder": "group"}, {"group_size": 32}])
def test_a_config_that_vllm_would_refuse_or_misread_is_found(change, checker):
    config, _, check = checker("w4a16")
    scheme(config).update(change)
    with pytest.raises(bitkiln.BitkilnError, match=r"activation ordering|a loader expects"):
        check()


def test_a_faulty_writer_publishes_nothing(tiny_folder, refusal, monkeypatch):
    join = FourBit.join
    monkeypatch.setattr(
        FourBit,
        "join",
        lambda *args: {k: v for k, v in join(*args).items() if "quant_map" not in k},
    )
    assert "quant_map is missing" in refusal(tiny_folder())
