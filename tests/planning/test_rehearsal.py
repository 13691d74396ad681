"""Plans try a tiny model of any family that the tests do not prove."""

import json

import pytest
import transformers as tf
from safetensors import SafetensorError

import bitkiln
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.replay import Replay
from bitkiln.planning.rehearsal import trials, verdicts
from bitkiln.planning.rehearsal.shrink import kinds_of_block, shrink
from support import families


@pytest.fixture
def hybrid(tmp_path, monkeypatch):
    """A family that is on no list, and no earlier verdicts."""
    monkeypatch.setenv("BITKILN_CACHE_DIR", str(tmp_path / "cache"))
    families.save(tmp_path / "source", "lfm2")
    return tmp_path / "source"


def test_a_pass_counts_as_tested_and_is_remembered(hybrid, monkeypatch):
    def notes():
        return " ".join(bitkiln.plan(hybrid, type="w4a16", method="calibrated").notes)

    assert "untested" not in notes()
    monkeypatch.setattr(trials, "random_model", lambda *_: 1 / 0)
    assert "untested" not in notes()
    monkeypatch.setattr(verdicts, "_versions", lambda: ["newer"])
    assert "in w4a16 is untested" in notes()


def test_a_passing_failure_is_not_remembered(hybrid, monkeypatch):
    def notes():
        return " ".join(bitkiln.plan(hybrid, type="w4a16", method="calibrated").notes)

    def no_room(*_, **__):
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    with monkeypatch.context() as patch:
        patch.setattr(tf.Lfm2ForCausalLM, "save_pretrained", no_room)
        assert notes().count("untested") == 2
    assert "untested" not in notes()


def test_an_output_that_fails_is_refused_with_the_cause_and_a_type_that_works(
    hybrid, refusal, monkeypatch
):
    tie = tf.Lfm2ForCausalLM.tie_weights

    def tie_unless_packed(model, *arguments, **options):
        if any(hasattr(layer, "weight_packed") for layer in model.modules()):
            raise KeyError("no weight to tie")
        return tie(model, *arguments, **options)

    monkeypatch.setattr(tf.Lfm2ForCausalLM, "tie_weights", tie_unless_packed)
    message = refusal(hybrid, type="w4a16")
    assert message.endswith("it raises KeyError: 'no weight to tie'. Use --type fp8.")
    monkeypatch.setattr(tf.Lfm2ForCausalLM, "tie_weights", tie)
    assert bitkiln.plan(hybrid, type="w4a16").quantized


def test_a_wrong_walk_stops_calibrating_and_kl(hybrid, refusal, monkeypatch):
    right = Replay.first_output
    monkeypatch.setattr(Replay, "first_output", lambda *given: 1.5 * right(*given))
    assert "50.0% off. Use --method nearest" in refusal(hybrid, method="calibrated")
    plan = bitkiln.plan(hybrid, measure=True)
    assert not plan.measures_text and not plan.can_calibrate


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Qwen3_5MoeForCausalLM", {}),
        ("DeepseekV32ForCausalLM", {}),
        ("NemotronHForCausalLM", {}),
        ("Gemma4ForCausalLM", {"num_kv_shared_layers": 18}),
    ],
)
def test_a_full_sized_config_shrinks_and_keeps_every_kind_of_block(kind, settings):
    config = getattr(tf, kind).config_class(architectures=[kind], **settings)
    full = Skeleton(json.loads(config.to_json_string(use_diff=False)))
    small = Skeleton(shrink(full))
    assert kinds_of_block(small) == kinds_of_block(full)
    assert sum(parameter.numel() for parameter in small.module.parameters()) < 20e6
