"""Models like Pythia, whose queries and keys are huge along one direction in each head."""

import pytest
import torch

from bitkiln.calibration import block, run
from bitkiln.numerics import matmul, rounding
from bitkiln.numerics.solver import solve
from support import stock, tiny

pytestmark = pytest.mark.usefixtures("few_windows")


def projections(name, layer):
    """Views of the query's bias, and of the key's weight and bias, with the heads first."""
    if name == "gpt_neox":
        fused = layer.attention.query_key_value
        weight, bias = fused.weight.view(2, 3, 32, -1), fused.bias.view(2, 3, 32)
        return bias[:, 0], weight[:, 1], bias[:, 1]
    query, key = layer.self_attn.q_proj, layer.self_attn.k_proj
    return query.bias.view(2, 32), key.weight.view(2, 32, -1), key.bias.view(2, 32)


def sensitive(folder, name="gpt_neox", blocks=(0, 1)):
    """Keys are constant along the huge direction, so the dense model's attention is ordinary."""
    model = tiny.build(name, torch.float32)
    layers = model.gpt_neox.layers if name == "gpt_neox" else model.model.decoder.layers
    for index in blocks:
        for query_bias, key, key_bias in zip(*projections(name, layers[index]), strict=True):
            # Clear of the rotary dimensions.
            direction = torch.nn.functional.normalize(
                torch.randn(32) * (torch.arange(32) > 15), 2, 0
            )
            key -= direction.outer(direction @ key)
            query_bias += 150 * direction
            key_bias += 100 * direction
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def weights(out):
    return (out / "model.safetensors").read_bytes()


@pytest.fixture
def decisions(monkeypatch):
    """Pretend that bf16 is fast, and give the list of each block's choice."""

    def start():
        def record(*arguments):
            made.append(suits(*arguments))
            return made[-1]

        made, suits = [], block.bf16_suits
        monkeypatch.setattr(matmul, "fast_at_bf16", lambda device: True)
        monkeypatch.setattr(block, "bf16_suits", record)
        return made

    monkeypatch.setattr(matmul, "fast_at_bf16", lambda device: False)
    return start


def test_bf16_hardware_changes_nothing_in_a_model_that_bf16_harms(make, decisions, tmp_path):
    source = sensitive(tmp_path / "source")
    expected = weights(make(source, method="calibrated"))
    made = decisions()
    assert weights(make(source, method="calibrated")) == expected
    assert made == [False, False]


def test_bf16_is_used_in_the_blocks_that_it_does_not_harm(make, decisions, tmp_path):
    source = sensitive(tmp_path / "source", blocks=[1])
    in_fp32 = weights(make(source, method="calibrated"))
    made = decisions()
    assert weights(make(source, method="calibrated")) != in_fp32
    assert made == [True, False]


@pytest.mark.parametrize(("name", "kind"), [("gpt_neox", "nf4"), ("opt", "w4a16")])
def test_errors_in_the_keys_cancel_along_the_queries(name, kind, make, monkeypatch, tmp_path):
    source = sensitive(tmp_path / "source", name)
    outs = [make(source, type=kind, method="calibrated")]
    monkeypatch.setattr(solve, "find_directions", lambda *arguments: None)
    outs.append(make(source, type=kind, method="calibrated"))
    original = stock.load_fp32(source)
    ours, row_by_row = (
        stock.divergence(original, stock.load_fp32(out), [tiny.inputs(original, 128)])
        for out in outs
    )
    assert ours < 0.5 * row_by_row


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_an_ordinary_model_is_rounded_row_by_row(name, tiny_folder, make, monkeypatch):
    expected = weights(make(tiny_folder(name), method="calibrated"))
    monkeypatch.setattr(block, "attention_gradients", lambda *arguments: ())
    assert weights(make(tiny_folder(name), method="calibrated")) == expected


def test_errors_cancel_on_the_path_that_a_gpu_takes(make, monkeypatch, decisions, tmp_path):
    source = sensitive(tmp_path / "source")
    make(source, method="calibrated", measure=True)
    expected = make.report.quality.kl
    decisions()
    monkeypatch.setattr(rounding, "fused", lambda tensor: False)
    with torch.device("meta"):
        make(source, method="calibrated", measure=True)
    assert make.report.quality.kl == pytest.approx(expected, rel=0.25)


def test_a_resumed_job_makes_the_same_choices(make, decisions, monkeypatch, tmp_path):
    source = sensitive(tmp_path / "source", blocks=[1])
    made = decisions()
    expected = weights(make(source, method="calibrated"))

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run, "_SAVE_EVERY_SECONDS", 0)
        # Only the second block has errors to cancel.
        patch.setattr(solve, "cancel_errors", interrupt)
        make(source, method="calibrated")
    assert weights(make(source, method="calibrated")) == expected
    assert made == [True, False, True, False, False]
