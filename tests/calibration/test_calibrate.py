import pytest
import torch
import transformers as tf

import bitkiln
from bitkiln.calibration import experts
from bitkiln.inputs.text import windows
from bitkiln.inputs.text.corpus import default_corpus
from bitkiln.numerics.solver.statistics import Statistics
from support import stock, tiny

pytestmark = pytest.mark.usefixtures("few_windows")

CASES = [
    *((name, "nf4") for name in ("llama", "gemma3", "gpt2", "gpt_neox", "t5", "llava")),
    *(("llama", kind) for kind in ("w4a16", "nvfp4")),
    *((name, "w4a16") for name in ("mixtral", "deepseek_v3")),
]
_RARER = [
    *((name, "nf4") for name in ("gemma3n", "opt", "bart")),
    *(("llama", kind) for kind in ("fp4", "w8a16")),
    *((name, "w4a16") for name in tiny.MIXTURES),
]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in _RARER if case not in CASES]


def held_out(model):
    text = " ".join(d for d in default_corpus("measure").documents if isinstance(d, str))
    ids = tiny.tokenizer()(text[:1000], return_tensors="pt").input_ids[:, :768].view(-1, 1, 128)
    if getattr(model.config, "is_encoder_decoder", False):
        return [{"input_ids": row[:, :64], "decoder_input_ids": row[:, 64:]} for row in ids]
    return [{"input_ids": row} for row in ids]


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_calibrated_is_closer_than_nearest_in_the_same_layout(name, kind, tiny_folder, make):
    source = tiny_folder(name)
    outs = [make(source, type=kind, method=method) for method in ("nearest", "calibrated")]
    layouts = [{k: (t.shape, t.dtype) for k, t in stock.tensors_of(out).items()} for out in outs]
    assert layouts[0] == layouts[1]
    assert not make.report.calibration.fallback_layers
    original = stock.load_fp32(source)
    plain, ours = (
        stock.divergence(original, stock.load_fp32(out), held_out(original)) for out in outs
    )
    assert ours < 0.7 * plain


def test_an_encoder_calibrates_too(tiny_folder, make):
    source = tiny_folder("bert")
    models = [stock.load_fp32(make(source, method=method)) for method in ("nearest", "calibrated")]
    original = stock.load_fp32(source)
    plain, ours = (
        tiny.distance(m(**held_out(m)[0])[0], original(**held_out(m)[0])[0]) for m in models
    )
    assert ours < 0.85 * plain


def test_experts_with_too_few_tokens_are_counted(tiny_folder, make, monkeypatch):
    monkeypatch.setattr(experts, "FEWEST_EXPERT_TOKENS", 10**6)
    out = make(tiny_folder("mixtral"), type="w4a16", method="calibrated")
    assert make.report.calibration.starved_experts == 8
    assert "8 experts saw too few" in (out / "README.md").read_text()
    original = stock.load(tiny_folder("mixtral"))
    assert tiny.distance(tiny.outputs(stock.load(out)), tiny.outputs(original)) < 0.35


def test_layers_with_unusable_statistics_are_rounded_plainly_and_named(
    tiny_folder, make, monkeypatch
):
    monkeypatch.setattr(Statistics, "hessian", lambda self: self.gram * torch.nan)
    out = make(tiny_folder(), method="calibrated")
    assert len(make.report.calibration.fallback_layers) == 14
    assert "unusable statistics" in (out / "README.md").read_text()
    plain = make(tiny_folder())
    assert (out / "model.safetensors").read_bytes() == (plain / "model.safetensors").read_bytes()


@pytest.mark.parametrize("method", ["nearest", "calibrated"])
@pytest.mark.parametrize("kind", ["nf4", "w4a16"])
def test_a_pruned_model_keeps_its_zeros_and_the_report_says_so(kind, method, make, tmp_path):
    model = tiny.build()
    layers = {n: p for n, p in model.named_parameters() if n.endswith("proj.weight")}
    for weight in layers.values():
        runs = weight.view(-1, 4)
        runs.scatter_(1, runs.abs().argsort(1)[:, :2], 0)
    model.save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    loaded = stock.load_fp32(make(tmp_path / "source", type=kind, method=method))
    for name, weight in layers.items():
        assert (loaded.get_parameter(name)[weight == 0] == 0).all()
    assert any("2:4" in note for note in make.report.notes)


def test_the_users_text_is_what_calibrates(tiny_folder, make, tmp_path):
    (text := tmp_path / "mine.txt").write_text("0123456789 " * 40)
    out = make(tiny_folder(), method="calibrated", calibration=text)
    assert (make.report.calibration.text, make.report.calibration.tokens) == (
        "private data",
        3 * windows.WINDOW,
    )
    default = make(tiny_folder(), method="calibrated")
    assert (out / "model.safetensors").read_bytes() != (default / "model.safetensors").read_bytes()
    assert str(tmp_path) not in (out / "README.md").read_text()


def saved(model_class, folder, **settings):
    model_class(model_class.config_class(**settings)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_a_rehearsed_architecture_is_not_labelled_untested(tmp_path):
    plan = bitkiln.plan(saved(tf.ArceeForCausalLM, tmp_path, **tiny.DECODER), method="calibrated")
    assert plan.can_calibrate and not any("untested" in note for note in plan.notes)


def test_what_cannot_be_walked_is_refused(tiny_folder, refusal, tmp_path):
    rwkv = saved(
        tf.RwkvForCausalLM, tmp_path / "rwkv", vocab_size=288, hidden_size=64, num_hidden_layers=2
    )
    assert "rwkv model cannot be calibrated" in refusal(rwkv, method="calibrated")
    assert "no preprocessor_config.json" in refusal(tiny_folder("whisper"), method="calibrated")
    assert "calibrated does not apply to int8" in refusal(
        tiny_folder(), type="int8", method="calibrated"
    )
