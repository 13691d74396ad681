"""How much of a merged adapter survives, against the figure from the stock loader's weights."""

import json

import pytest
import torch

from support import adapters, stock, tiny


def light(folder, base, strength):
    """Its change is about `strength` of the weights' own size."""
    adapters.save(folder, base)
    adapters.edit_config(folder, lora_alpha=strength * 10)
    return folder


def share_in(out, base, adapter):
    before, after = stock.load_fp32(base).state_dict(), stock.load_fp32(out).state_dict()
    config, factors = json.loads((adapter / "adapter_config.json").read_text()), {}
    with adapters.editing_tensors(adapter) as tensors:
        for key in [key for key in tensors if "lora_A" in key]:
            change = tensors[key.replace("lora_A", "lora_B")] @ tensors[key]
            name = key.removeprefix("base_model.model.").replace(".lora_A", "")
            factors[name] = change * config["lora_alpha"] / config["r"]
    kept = sum(((after[name] - before[name]) * change).sum() for name, change in factors.items())
    return float(kept / sum(change.square().sum() for change in factors.values()))


@pytest.mark.parametrize(
    ("kind", "method"), [("nf4", "nearest"), ("nvfp4", "nearest"), ("nf4", "calibrated")]
)
def test_a_light_adapter_lost_in_a_quantized_base_is_refused(
    kind, method, tiny_folder, make, refusal, tmp_path, few_windows
):
    adapter = light(tmp_path / "adapter", tiny_folder(), 0.02)
    base = make(tiny_folder(), type=kind, double_quant=kind != "nf4")
    options = {"type": kind, "method": method, "adapter": adapter, "double_quant": kind != "nf4"}
    assert "dense original" in refusal(base, requantize=True, **options)
    make(tiny_folder(), **options)
    assert not make.report.warnings
    assert not make.report.adapter_survival.is_below(0.9)


@pytest.mark.parametrize(("strength", "warned"), [(0.06, True), (1, False)])
def test_the_share_is_the_one_in_the_loaded_weights(strength, warned, tiny_folder, make, tmp_path):
    adapter, base = light(tmp_path / "adapter", tiny_folder(), strength), make(tiny_folder())
    out = make(base, adapter=adapter, requantize=True)
    found = make.report.adapter_survival
    assert found.share == pytest.approx(share_in(out, base, adapter), abs=0.06)
    assert ("dense original" in make.report.warnings[0]) == warned
    assert (
        json.loads((out / "bitkiln-report.json").read_text())["adapter_survival"]["share"]
        == found.share
    )


def test_an_adapter_that_bf16_rounds_away_warns_and_fp32_keeps_it(tiny_folder, make, tmp_path):
    adapter = light(tmp_path / "adapter", tiny_folder(), 0.0005)
    out = make(tiny_folder(), adapter=adapter, type="none")
    assert 'dtype="fp32"' in make.report.warnings[0]
    share = share_in(out, tiny_folder(), adapter)
    assert make.report.adapter_survival.share == pytest.approx(share, abs=0.06)
    make(tiny_folder(), adapter=adapter, type="none", dtype="fp32")
    assert (make.report.adapter_survival.share, make.report.warnings) == (1, ())


@pytest.mark.parametrize(
    ("name", "kind", "method"),
    [
        ("gpt2", "int8", "nearest"),
        ("gpt2", "nf4", "calibrated"),
        ("llama", "nvfp4", "nearest"),
        ("llama", "q4_0", "nearest"),
        ("llama", "q4_1", "calibrated"),
        ("llama", "mlx4", "calibrated"),
    ],
)
def test_every_kind_of_output_is_measured(
    name, kind, method, tiny_folder, make, tmp_path, few_windows
):
    layers = {"target_modules": ["c_attn"], "fan_in_fan_out": True} if name == "gpt2" else {}
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name), **layers)
    make(tuned.base, adapter=tuned.folder, type=kind, method=method)
    found = make.report.adapter_survival
    assert found.share == pytest.approx(1, abs=0.05)
    assert 0 < found.error < 0.02


def test_an_untrained_adapter_is_a_warning(tiny_folder, make, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder())
    with adapters.editing_tensors(tuned.folder) as tensors:
        tensors |= {key: torch.zeros_like(t) for key, t in tensors.items() if "lora_B" in key}
    out = make(tuned.base, adapter=tuned.folder, type="none")
    assert "changes no weight" in make.report.warnings[0]
    assert torch.equal(tiny.outputs(stock.load(out)), tiny.outputs(stock.load(tuned.base)))
