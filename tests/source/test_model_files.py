"""Every file of a model's folder is used, copied, or left out with a reason."""

import random
import shutil

import pytest
import torch
import transformers as tf

import bitkiln
from bitkiln.wording.markdown import plain
from bitkiln_ui.views import plan_view
from support import adapters, stock, tiny
from support.files import edit_json, put

MODULES = [{"path": path} for path in ("", "1_Pooling", "projection", "2_Router")]
COPIED = [
    *("spk_dict.pt", "sparse_linear.pt", "value_head.safetensors", "model_mtp.safetensors"),
    *("speech_tokenizer/model.safetensors", "speech_tokenizer/config.json", "voices/ann.npy"),
    *("language_model/5gram.arpa", "vision-lora/adapter_model.safetensors", "LICENSE"),
    *("vision-lora/adapter_config.json", "1_Pooling/config.json", "projection/pytorch_model.bin"),
    *("2_Router/router_config.json", "2_Router/query_0_Dense/model.safetensors"),
]
LEFT = [
    *("optimizer.pt", "rng_state_3.pth", "training_args.bin", "checkpoint-9/model.safetensors"),
    *("pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5", "model-q4.gguf", ".env"),
    *("onnx/model.onnx", "original/params.json", "data/train.csv", "notes.docx", "secrets.json"),
    *("2_Router/.token", "adapter_config.json", "quantize_config.json", "runs/a/events.out.1"),
    *("data/train.bin", "val.bin", "voices/speakers.csv"),
]


def fates(plan):
    return {file.label: file for file in plan.files}


def test_side_weights_and_modules_of_a_hub_repo_are_copied_and_leftovers_are_not(source, hub, make):
    put(source, {name: {"is": name} for name in COPIED + LEFT} | {"modules.json": MODULES})
    hub.add_repo("them/model", source)
    out = make("them/model")
    assert [name for name in COPIED + LEFT if (out / name).exists()] == COPIED
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in COPIED)
    assert not make.report.warnings


@pytest.mark.parametrize("seed", range(4))
def test_the_plan_says_what_becomes_of_every_file(seed, tuned, make):
    chosen = random.Random(seed).sample
    put(tuned.base, {name: {"base": name} for name in chosen(COPIED + LEFT, 14)})
    theirs = [name for name in COPIED + LEFT if "/" in name or name.startswith(("LIC", "opt"))]
    put(tuned.folder, {name: {"adapter": name} for name in chosen(theirs, 6)})
    plan = bitkiln.plan(tuned.base, adapter=tuned.folder)
    out = make(tuned.base, adapter=tuned.folder)
    written = {path.read_bytes() for path in out.rglob("*") if path.is_file()}
    for folder, of_adapter in ((tuned.base, False), (tuned.folder, True)):
        files = {file.name: file for file in plan.files if file.of_adapter == of_adapter}
        assert set(files) == {str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()}
        for name, file in files.items():
            assert ((folder / name).read_bytes() in written) == (file.action == "copy"), file
            assert file.reason or file.action == "copy"
            assert plain(file.reason) in plan_view(plan)


def test_weights_that_cannot_travel_are_a_warning(source, hub, make, monkeypatch):
    shutil.copy(source / "model.safetensors", source / "ema.safetensors")
    put(source, {"codec/weights.pt": b"x" * 900_000, "codec/setup.json": {}})
    monkeypatch.setenv("BITKILN_MAX_SIDE_FILES_MB", "0.5")
    hub.add_repo("them/model", source)
    out = make("them/model")
    assert not (out / "codec").exists() and not (out / "ema.safetensors").exists()
    warned = " ".join(make.report.warnings)
    assert "ema.safetensors" in warned and "codec/" in warned and "MAX_SIDE_FILES_MB" in warned


def test_a_file_that_the_config_names_is_copied_or_refused(source, make, refusal, monkeypatch):
    put(edit_json(source, stats="mel.mvn", codec="codec.pt"), {"mel.mvn": "1", "other.mvn": "2"})
    put(source, {"codec.pt": b"x" * 900_000})
    assert {path.name for path in make(source).glob("*.mvn")} == {"mel.mvn"}
    monkeypatch.setenv("BITKILN_MAX_SIDE_FILES_MB", "0.5")
    assert "BITKILN_MAX_SIDE_FILES_MB" in refusal(source)


def test_other_models_inside_the_folder_stay_behind(source, make):
    shutil.copytree(make(source), source / "earlier")
    tiny.save(source / "small", num_hidden_layers=1)
    files = fates(bitkiln.plan(source))
    assert files["earlier/model.safetensors"].reason == "another output of bitkiln"
    assert files["small/tokenizer.json"].reason == "another model or adapter"


def test_shards_and_their_index_count_as_used(tmp_path):
    files = fates(bitkiln.plan(tiny.save(tmp_path / "source", shard_size="60KB")))
    assert {file.action for name, file in files.items() if name.startswith("model")} == {"use"}


def build_in(tuned):
    for name in ("adapter_config.json", adapters.WEIGHTS):
        shutil.copy(tuned.folder / name, tuned.base)
    return tuned.base


def test_a_built_in_adapter_is_merged_as_the_stock_loader_applies_it(tuned, make, refusal):
    source = build_in(tuned)
    expected = tiny.outputs(tf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32))
    for options in ({}, {"adapter": source}):
        out = make(source, type="none", dtype="fp32", **options)
        assert tiny.distance(tiny.outputs(stock.load(out)), expected) < 1e-4
        assert not list(out.glob("adapter*"))
    assert "adapter_config.json" in refusal(source, adapter=tuned.folder)


def test_a_hub_repo_with_merged_weights_and_their_adapter_is_merged_once(tuned, hub, make, refusal):
    hub.add_repo("them/base", tuned.base)
    tuned.merged().save_pretrained(tuned.folder)
    adapters.edit_config(tuned.folder, base_model_name_or_path="them/base")
    hub.add_repo("them/both", tuned.folder)
    out = make("them/both", type="none", dtype="fp32")
    assert tiny.distance(tiny.outputs(stock.load(out)), tiny.outputs(tuned.model)) < 1e-4
    adapters.edit_config(tuned.folder, base_model_name_or_path="them/gone")
    hub.add_repo("them/orphan", tuned.folder)
    assert "adapter_config.json" in refusal("them/orphan")


def test_the_url_of_a_checkpoint_gives_that_checkpoints_adapter(tuned, hub, make):
    earlier = adapters.save(tuned.folder / "checkpoint-5", tuned.base, seed=1)
    hub.add_repo("them/lora", tuned.folder)
    url = "https://huggingface.co/them/lora/tree/main/checkpoint-5"
    out = make(tuned.base, adapter=url, type="none", dtype="fp32")
    assert tiny.distance(tiny.outputs(stock.load(out)), tiny.outputs(earlier.model)) < 1e-4
    assert "/checkpoint-5" in make.report.command
