"""Only the model leaves a local folder, and nothing published names what is private."""

import json
import os
import shutil

import gguf
import pytest
import torch
import transformers as tf

import bitkiln
from bitkiln.records.files import left_out, missing_weights
from bitkiln.storage.local_paths import text_without_paths, without_paths
from support import tiny
from support.files import edit_json, put

SECRET = "glaze-recipe-9"
STRAY = [
    *("train.py", "notes.txt", "sweep.yaml", "reviews.json", "scan.jpg", "medical_vocab.csv"),
    *("search_terms.txt", "churn.model", "tokenizer_training_corpus.txt", "2024_taxes/a.json"),
    *("eviction_notice.txt", "license_key.txt", "drivers_license.pdf", "assets/me.png"),
    *("figures/loss.png", "train_config.json", "old_tokenizer/tokenizer.json", "llama/notes.md"),
    *("1_Pooling/notes.txt", "speech_tokenizer/speakers.json", "licenses/customer.txt"),
    *("additional_chat_templates/draft.txt", "pkg/unused.py", "test_cases.json", "voices/a.txt"),
]
NEEDED = [
    *("LICENSE", "NOTICE.txt", "USE_POLICY.md", "LICENSE-MODEL", "spk_dict.pt", "mel.mvn"),
    *("1_Pooling/config.json", "speech_tokenizer/model.safetensors", "codec/model.safetensors"),
    *("additional_chat_templates/tools.jinja", "tables/mel.npz", "pkg/__init__.py"),
]
CODE = {
    "modeling_pot.py": '"""See train.py."""\nfrom .pkg.layers import Layer\n'
    'if __name__ == "__main__":\n    open("test_cases.json")\n',
    "pkg/layers.py": 'from .. import shapes  # notes.txt\nTABLE = join("tables", "mel.npz")\n',
    "shapes.py": "",
}


def holding(folder, word):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if word.encode() in path.read_bytes()]


def test_a_training_folder_gives_only_what_the_model_needs(source, make):
    before = {path.name for path in source.iterdir()}
    put(source, dict.fromkeys(STRAY, f'"{SECRET}"') | {name: {} for name in NEEDED} | CODE)
    put(source, {"modules.json": [{"path": "1_Pooling"}]})
    torch.save({SECRET: torch.ones(2)}, source / "customers.pt")
    names = {"stats": "mel.mvn", "codec_path": "codec", "train_file": "reviews.json"}
    edit_json(source, auto_map={"AutoModel": "modeling_pot.Pot"}, **names)
    files, out = bitkiln.plan(source).files, make(source)
    copied = {file.name for file in files if file.action == "copy"}
    assert copied - before == {*NEEDED, *CODE, "modules.json"}
    assert all((out / name).exists() for name in copied)
    assert not holding(out, SECRET)
    (warning,), (note,) = missing_weights(files), left_out(files)
    assert "customers.pt" in warning and "--include" in warning
    assert "notes.txt" in note and "--include" in note


def test_an_adapters_folder_gives_no_stray_file(tuned, make):
    put(tuned.folder, dict.fromkeys([*STRAY, "broken.pt"], f'"{SECRET}"'))
    torch.save({SECRET: torch.ones(2)}, tuned.folder / "customers.pt")
    assert not holding(out := make(tuned.folder), SECRET)
    assert not holding(out, str(tuned.base.parent))
    assert "customers.pt" in missing_weights(bitkiln.plan(tuned.folder).files)[0]


@pytest.mark.parametrize("kind", ["nf4", "q8_0"])
def test_include_takes_what_it_matches_and_secrets_only_by_name(kind, source, make):
    names = ["a b.txt", "voices/ann.pt", "voices/.token", "sub/c.txt", "api_key.txt", ".env"]
    out = make(put(source, dict.fromkeys(names, "x")), type=kind, include=["*.txt,voices", ".env"])
    assert [name for name in names if (out / name).exists()] == ["a b.txt", "voices/ann.pt", ".env"]
    assert "--include '*.txt'" in make.report.command


@pytest.mark.parametrize("pattern", ["*.csv", ".*", "../source/*", "pytorch_model.bin"])
def test_a_pattern_that_takes_nothing_is_refused(pattern, source, refusal):
    put(source, {".env": "x", "pytorch_model.bin": "x"})
    assert f"--include {pattern} matches no file" in refusal(source, include=pattern)


@pytest.fixture
def downloads(source, make, tmp_path):
    (file,) = make(source, type="q8_0").glob("*.gguf")
    names = ["README.md", "LICENSE", "tokenizer.json", "config.json", "mmproj-other-F16.gguf"]
    folder = put(tmp_path / "Downloads", dict.fromkeys([*names, "mmproj-F16.gguf"], SECRET))
    shutil.move(file, folder / "pot-Q8_0.gguf")
    return put(folder, {"mmproj-pot-F16.gguf": "tower"})


def test_a_named_gguf_file_is_the_whole_source(downloads, make):
    out = make(downloads / "pot-Q8_0.gguf", type="none")
    assert not holding(out, SECRET) and not holding(out, "Downloads")
    assert not list(out.glob("*.gguf")) and "mmproj-pot" in make.report.warnings[0]
    assert make.report.command.startswith("bitkiln quantize pot-Q8_0.gguf ")
    assert len(tf.AutoTokenizer.from_pretrained(out)) >= len(tiny.tokenizer())
    out = make(downloads / "pot-Q8_0.gguf", type="q4_0", requantize=True)
    assert {path.name for path in out.glob("*.gguf")} == {"pot-Q4_0.gguf", "mmproj-pot-F16.gguf"}
    assert not holding(out, SECRET)


def test_a_gguf_file_on_the_hub_keeps_its_licence_and_its_own_tokenizer(downloads, hub, make):
    hub.add_repo("them/many", put(downloads, {"README.md": "Pots."}))
    url = "https://huggingface.co/them/many/blob/main/pot-Q8_0.gguf"
    out = make(url, type="q4_0", requantize=True)
    assert (out / "pot-Q4_0.gguf").exists()
    assert holding(make(url, type="none"), SECRET) == ["LICENSE"]


@pytest.mark.parametrize("kind", ["nf4", "mlx4", "q8_0"])
def test_no_config_keeps_a_local_path(kind, source, make):
    home = f"/home/{SECRET}/run"
    edit_json(source, "tokenizer_config.json", name_or_path=f"{SECRET}/run", vocab_file=home)
    edit_json(source, "generation_config.json", _from=rf"C:\Users\{SECRET}")
    edit_json(source, teacher={"weights": [home]}, output_dir=f"./{SECRET}")
    assert not holding(make(source, type=kind), SECRET)


def test_tokens_and_labels_that_look_like_paths_stay():
    same = {"id2label": {"0": "/m/09x0r"}, "eos_token": "/end/", "tower": "openai/clip"}
    assert without_paths(same | {"tokenizer_file": "/a/b.json", "labels": "/home/me/a.csv"}) == same
    named = {"auto_map": {"AutoModel": "/home/me/pot--pot.Pot"}}
    assert without_paths(named) == {"auto_map": {"AutoModel": "pot.Pot"}}
    text = "From [/home/me/base](https://huggingface.co//home/me/base), https://a.org/data/x"
    assert (
        text_without_paths(text) == "From [base](https://huggingface.co/base), https://a.org/data/x"
    )


@pytest.mark.parametrize("place", ["file", "latin-1", "dataset"])
def test_private_calibration_text_is_not_named(place, source, make, hub, tmp_path, few_windows):
    text = " ".join(f"Firing {n} held at {900 + 7 * n} degrees." for n in range(60))
    options = {"calibration": tmp_path / f"{SECRET}.txt"}
    if place == "latin-1":
        options["calibration"] = tmp_path / os.fsdecode(SECRET.encode() + b"\xe9.txt")
        source = put(source, {os.fsdecode(b"\xe9.pt"): "x"}).rename(tmp_path / "caf\udce9")
    options["calibration"].write_text(text)
    if place == "dataset":
        hub.add_repo(f"alice/{SECRET}", {"train.txt": text}, private=True, dataset=True)
        options = {"calibration": f"alice/{SECRET}", "token": hub.add_user("alice")}
    out = make(source, type="q4_0", method="calibrated", **options)
    assert not holding(out, SECRET)
    fields = gguf.GGUFReader(next(out.glob("*.gguf"))).fields
    stored = json.loads((out / "bitkiln-report.json").read_text())
    assert fields["bitkiln.calibration.text"].contents() == stored["calibration"]["text"]
