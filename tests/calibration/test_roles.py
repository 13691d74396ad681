"""Heads, embeddings, stacked experts and reordered columns, through a format that takes them."""

import pytest
import torch
import transformers as tf

from bitkiln.calibration import matrices
from support import tiny, toy

pytestmark = pytest.mark.usefixtures("few_windows")


@pytest.fixture
def kl(make, monkeypatch):
    """Of `nearest` and of `calibrated`, when only these roles are quantized."""

    def measure(source, *roles):
        monkeypatch.setattr(toy.Toy, "roles", roles)
        monkeypatch.setattr(toy.Toy, "block", 32)
        monkeypatch.setattr(matrices, "WEIGHTS_AT_ONCE", 4096)
        found = []
        with toy.registered():
            for method in ("nearest", "calibrated"):
                make(source, type="toy3", method=method, measure=True)
                found.append(make.report.quality.kl)
        assert not make.report.calibration.fallback_layers
        return found

    return measure


@pytest.mark.parametrize(
    ("name", "role", "ratio"), [("llama", "head", 0.6), ("tied_llama", "embedding", 0.9)]
)
def test_the_head_is_solved_tied_or_not(name, role, ratio, kl, tmp_path):
    # A tied table's KL turns on how a few frequent tokens happen to round, so several are summed.
    model, found = tiny.build(name, torch.float32), []
    for seed in range(5):
        torch.manual_seed(seed)
        (table := model.get_input_embeddings().weight.data).normal_(0, table.std().item())
        model.save_pretrained(source := tmp_path / f"source-{seed}")
        tiny.tokenizer().save_pretrained(source)
        found.append(kl(source, role))
    nearest, calibrated = map(sum, zip(*found, strict=True))
    assert 0 < calibrated < ratio * nearest


@pytest.mark.parametrize("model_class", [tf.GraniteMoeForCausalLM, tf.GptOssForCausalLM])
def test_stacked_experts_are_solved_one_by_one(model_class, kl, tmp_path):
    torch.manual_seed(0)
    config = model_class.config_class(**tiny.DECODER, num_local_experts=4, num_experts_per_tok=2)
    model_class(config).save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    nearest, calibrated = kl(tmp_path / "source", "stack")
    assert 0 < calibrated < 0.6 * nearest


def test_columns_are_solved_in_the_files_order(kl, tiny_folder, monkeypatch):
    monkeypatch.setattr(toy.Toy, "reversed_columns", True)
    nearest, calibrated = kl(tiny_folder(), "linear")
    assert 0 < calibrated < 0.6 * nearest < 0.1
