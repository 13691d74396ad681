import json
import shutil

import pytest
import torch

import bitkiln
from bitkiln.commands.generate import answer_prompt
from bitkiln.model.walk.replay import Replay
from bitkiln.records.access import Access
from formats.reading import samples
from support import adapters, stock, tiny

TEXT = "Kilns fire clay slowly, and cool more slowly still. " * 20


def test_compare_agrees_with_whole_models_and_runs_the_original_once(
    tiny_folder, make, tmp_path, monkeypatch
):
    source = tiny_folder()
    others = [make(source, type=kind) for kind in ("nf4", "w8a16", "nvfp4")]
    (text := tmp_path / "text.txt").write_text(TEXT)
    loads, loaded = [], Replay.loaded
    monkeypatch.setattr(
        Replay, "loaded", lambda self, index: loads.append(index) or loaded(self, index)
    )
    found = bitkiln.compare(source, *others, text=text, plot=tmp_path / "plot.png")
    assert loads == [0] * 4 + [1] * 4
    ids = tiny.tokenizer()(TEXT, return_tensors="pt").input_ids
    batches = [{"input_ids": ids[:, start : start + 512]} for start in (0, 512)]
    for row, other in zip(found.results, others, strict=True):
        expected = stock.divergence(stock.load_fp32(source), stock.load_fp32(other), batches)
        assert row.kl == pytest.approx(expected, rel=0.02)
    assert [row.bits_per_weight for row in found.results[1:]] == pytest.approx(
        [8.25, 4.5], abs=0.03
    )
    assert (found.tokens, (tmp_path / "plot.png").read_bytes()[:4]) == (1024, b"\x89PNG")


def test_compare_refuses_other_models(tiny_folder, tmp_path):
    renumbered = shutil.copytree(tiny_folder(), tmp_path / "renumbered")
    settings = json.loads((renumbered / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = settings["model"]["vocab"]
    vocabulary |= {token: 263 - number for token, number in vocabulary.items() if number > 3}
    (renumbered / "tokenizer.json").write_text(json.dumps(settings))
    cases = {
        "vocabulary of 320": tiny.save(tmp_path / "larger", vocab_size=320),
        "numbered differently": renumbered,
        "another architecture": tiny_folder("qwen3"),
        "another architecture or size": tiny_folder("granite"),
    }
    for words, other in cases.items():
        with pytest.raises(bitkiln.BitkilnError, match=words):
            bitkiln.compare(tiny_folder(), other)
    with pytest.raises(bitkiln.BitkilnError, match="language models"):
        bitkiln.compare(tiny_folder("whisper"), tiny_folder("whisper"))


@pytest.mark.parametrize("name", ["llama", "t5", "llava", "whisper", "bert_classifier"])
def test_load_gives_the_right_class_and_the_stock_values(name, tiny_folder, work_root):
    model, tokenizer = bitkiln.load(tiny_folder(name), dtype="fp32")
    assert type(model).__name__ == tiny.ARCHITECTURES[name][0]
    assert torch.equal(
        tiny.outputs(model), tiny.outputs(stock.load(tiny_folder(name), dtype=torch.float32))
    )
    assert tokenizer.padding_side == ("left" if name in ("llama", "llava") else "right")
    assert not list(work_root.iterdir())


def test_load_supplies_a_pad_token(tiny_folder, tmp_path):
    source, tokenizer = shutil.copytree(tiny_folder(), tmp_path / "source"), tiny.tokenizer()
    tokenizer.pad_token = None
    tokenizer.save_pretrained(source)
    assert bitkiln.load(source)[1](["a", "abc"], padding=True).input_ids[0][:2] == [2, 2]


@pytest.mark.parametrize("kind", ["nf4", "int8", "w4a16", "nvfp4"])
def test_load_computes_in_fp32_on_a_cpu_that_is_slow_at_bf16(kind, tiny_folder, make, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    out = make(tiny_folder(), type=kind)
    model, _ = bitkiln.load(out, device="cpu")
    assert model.lm_head.weight.dtype == torch.float32
    assert {getattr(layer, "compute_dtype", torch.float32) for layer in model.modules()} == {
        torch.float32
    }
    assert tiny.distance(tiny.outputs(model), tiny.outputs(stock.load_fp32(out))) < 0.06


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_load_can_quantize_and_merge(kind, tiny_folder, tmp_path):
    tuned = adapters.save(
        tmp_path / "adapter", tiny_folder(), target_modules=["q_proj", "down_proj"]
    )
    merged, _ = bitkiln.load(tiny_folder(), adapter=tuned.folder, dtype="fp32")
    assert tiny.distance(tiny.outputs(merged), tiny.outputs(tuned.model)) < 1e-4
    for adapter, expected in ((None, tiny.build()), (tuned.folder, tuned.model)):
        model, _ = bitkiln.load(tiny_folder(), adapter=adapter, quantize=kind)
        assert model.is_quantized
        assert tiny.distance(tiny.outputs(model), tiny.outputs(expected)) < 0.3


def test_an_adapter_stays_beside_a_four_bit_model(tiny_folder, make, tmp_path):
    tuned = adapters.save(
        tmp_path / "adapter", tiny_folder(), target_modules=["q_proj", "down_proj"]
    )
    model, _ = bitkiln.load(make(tiny_folder()), adapter=tuned.folder)
    assert model.peft_config
    assert tiny.distance(tiny.outputs(model), tiny.outputs(tuned.model)) < 0.3


@pytest.mark.parametrize("name", ["awq", "ct-24", "gguf-q4_k_m"])
def test_load_takes_formats_that_the_stock_loader_cannot_read_alone(name, tmp_path):
    state = bitkiln.load(samples.copy(name, tmp_path), dtype="fp32")[0].state_dict()
    expected = samples.expected(name)["weights"]
    assert {key: samples.digest(state[key]) for key in expected} == expected


def test_an_answer_is_the_stock_models_greedy_one(tiny_folder, monkeypatch):
    recipe = bitkiln.Recipe(type="none", dtype="fp32")
    (answer,) = answer_prompt(
        [str(tiny_folder())], "Hello", Access(), recipe=recipe, max_new_tokens=6
    )
    inputs = tiny.tokenizer()("Hello", return_tensors="pt")
    expected = stock.load_fp32(tiny_folder()).generate(**inputs, max_new_tokens=6)[0, 5:]
    assert answer.text == tiny.tokenizer().decode(expected, skip_special_tokens=True)
    monkeypatch.setenv("BITKILN_MAX_MEMORY_GB", "0.1")
    with pytest.raises(bitkiln.BitkilnError, match="of memory"):
        answer_prompt([str(tiny_folder())], "Hello", Access(), device="cpu")
