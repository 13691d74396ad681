"""What the plan chooses by itself: the method, the mix, and how much to measure on."""

import json
import re
import shutil

import pytest
import torch
import transformers

import bitkiln
from bitkiln.commands import quantize
from bitkiln.planning.cost import devices, estimate, measuring, speed
from bitkiln.records.access import Access
from bitkiln.records.request import Request
from bitkiln_ui.web.forms import QuantizeForm, Visitor
from bitkiln_ui.web.site import Site
from support import tiny

pytestmark = pytest.mark.usefixtures("auto_calibrates")

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
TWO_CORES = speed.Speed(8e10, 8e10, 4.5e8, 7e7, 4.5e6, 4)


def weightless(folder, config, like):
    """A real model's header. The rest of its file is a hole, which takes no disk."""
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    header, end = {}, 0
    for key, tensor in tensors.items():
        offsets = [end, end := end + 2 * tensor.numel()]
        header[key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    (folder / "config.json").write_text(config.to_json_string())
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


@pytest.fixture(scope="module")
def eight_billion(tmp_path_factory, tiny_folder):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    config = transformers.LlamaConfig(vocab_size=128_256, **sizes, **HEADS)
    return weightless(tmp_path_factory.mktemp("large") / "8b", config, tiny_folder())


@pytest.fixture
def large(eight_billion, monkeypatch):
    """Llama 3 8B, on two cores with 16 GB and plenty of disk."""
    monkeypatch.setattr(speed, "_cpu", lambda: TWO_CORES)
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 10**12}))
    monkeypatch.setenv("BITKILN_MAX_MEMORY_GB", "16")
    return eight_billion


def test_an_8b_model_on_two_cores_gets_quick_and_a_short_measurement(large):
    plan = bitkiln.plan(large, runtime="mlx")
    assert (plan.recipe.method, plan.measure, plan.measure_stride) == ("quick", True, 4)
    assert plan.stages()["measure"] <= plan.seconds() / 3
    assert 5 * plan.seconds() < plan.seconds(method="calibrated")
    assert "The calibrated method would take about" in plan.choice.why
    whole = bitkiln.plan(large, runtime="mlx", measure=True)
    assert whole.stages()["measure"] > 2.5 * plan.stages()["measure"]
    assert not bitkiln.plan(large, runtime="mlx", method="nearest").measure
    assert bitkiln.plan(large, type="mlx8").measure and not bitkiln.plan(large, type="none").measure


def test_a_list_shares_the_pass_and_the_time_for_measuring(large, monkeypatch):
    monkeypatch.setenv("BITKILN_MAX_MEMORY_GB", "64")
    one, several = (bitkiln.plan(large, type=kind) for kind in ("mlx4", "mlx3,mlx4,mlx5,mlx6"))
    assert {(own.recipe.method, own.measure_stride) for own in several.variants} == {("quick", 4)}
    spared = 4 * one.stages()["calibrate"] - several.stages()["calibrate"]
    assert spared == pytest.approx(3 * one.cpu.quick_pass)
    assert several.stages()["measure"] < 3 * one.stages()["measure"]


def test_plain_rounding_is_the_last_resort_and_is_said_first(large, monkeypatch, refusal):
    monkeypatch.setenv("BITKILN_MAX_MEMORY_GB", "4")
    plan = bitkiln.plan(large, runtime="mlx")
    first, second, *_ = plan.choice.why.split(". ")
    assert plan.recipe.method == "nearest" and "doubles the loss" in first
    assert second.startswith("The quick method needs about")
    assert "without calibration is far" in refusal(large, runtime="mlx", fit="7GB")


def test_a_refusal_of_calibrated_names_quick_where_that_fits(large, monkeypatch, refusal):
    monkeypatch.setenv("BITKILN_MAX_MEMORY_GB", "10")
    assert "Use --method quick" in refusal(large, type="mlx4", method="calibrated")


def test_the_memory_is_filled_with_a_mix_unless_its_walk_does_not_fit(large, monkeypatch):
    plan = bitkiln.plan(large, runtime="mlx", fit="10GB")
    assert plan.recipe.method == "quick" and plan.choice.memory.fits
    assert 0.99 * plan.recipe.size < plan.output_bytes <= plan.recipe.size
    monkeypatch.setenv("BITKILN_MAX_MEMORY_GB", "8.5")
    stock = bitkiln.plan(large, runtime="mlx", fit="10GB")
    assert stock.recipe == bitkiln.Recipe(type="mlx5", method="quick")
    assert "No measured mix" in stock.choice.why and "closest" not in stock.choice.why


def test_too_few_bits_are_said_before_the_job_with_the_memory_that_would_help(large):
    plan = bitkiln.plan(large, runtime="mlx", fit="6GB")
    assert plan.recipe.solves and "far from the original" in plan.choice.why.split(". ")[0]
    enough = float(re.search(r"([\d.]+) GB of memory, which holds mlx4", plan.choice.why)[1])
    assert bitkiln.plan(large, runtime="mlx", type="mlx4", fit=enough + 0.01).choice.memory.fits
    with pytest.raises(bitkiln.BitkilnError, match="mlx4 does not fit"):
        bitkiln.plan(large, runtime="mlx", type="mlx4", fit=enough - 0.01)


def test_the_bits_are_those_of_the_quantized_layers_of_each_type(tiny_folder):
    kept = bitkiln.plan(tiny_folder(), keep="mlp")
    assert kept.bits_per_weight > 8 and kept.recipe.method == "calibrated"
    listed = bitkiln.plan(tiny_folder(), type="mlx8,mlx4,none")
    assert [own.recipe.method for own in listed.variants] == ["nearest", "calibrated", "nearest"]


def test_own_text_takes_a_method_by_time_and_no_minutes_take_none(
    tiny_folder, tmp_path, monkeypatch
):
    (text := tmp_path / "own.txt").write_text("A kiln fires clay until it is hard. " * 200)
    assert bitkiln.plan(tiny_folder(), calibration=text).recipe.method == "calibrated"
    monkeypatch.setenv("BITKILN_AUTO_METHOD_MINUTES", "0")
    assert bitkiln.plan(tiny_folder(), calibration=text).recipe.method == "quick"
    assert bitkiln.plan(tiny_folder()).recipe.method == "nearest"


def test_a_method_is_refused_for_a_type_that_has_none(refusal):
    assert "--method quick does not apply to int8" in refusal("a/b", type="int8", method="Quick")
    assert "--calibration does not apply to int8" in refusal("a/b", type="int8", calibration="a/b")


def test_the_api_leaves_the_method_to_the_plan():
    assert QuantizeForm("a/b").request(Visitor(Site(hosted=True))).goal.open_method


def test_a_tokenizer_that_fails_costs_a_default_job_only_its_calibration(tmp_path, make):
    (tiny.save(tmp_path / "source") / "tokenizer.json").write_text("{}")
    events = []
    make(tmp_path / "source", on_event=events.append)
    assert make.report.recipe.method == "nearest"
    assert any("method is nearest" in e.message and "tokenizer" in e.message for e in events)


def test_a_resumed_job_keeps_its_method_and_its_windows(
    tiny_folder, tmp_path, monkeypatch, few_windows
):
    def stop(event):
        if event.stage == "quantize":
            raise KeyboardInterrupt

    with monkeypatch.context() as slow, pytest.raises(KeyboardInterrupt):
        slow.setenv("BITKILN_AUTO_METHOD_MINUTES", "1e-9")
        slow.setattr(measuring, "AUTO_MEASURE_SECONDS", 0)
        bitkiln.quantize(tiny_folder(), out=tmp_path / "out", on_event=stop)
    events = []
    report = bitkiln.quantize(tiny_folder(), out=tmp_path / "out", on_event=events.append)
    assert report.recipe.method == "quick" and "calibrate" not in {e.stage for e in events}
    assert report.quality.windows == 2 and report.quality.kl_error > 0


def test_a_type_that_joins_others_is_measured_on_their_windows(
    tiny_folder, tmp_path, monkeypatch, few_windows
):
    monkeypatch.setenv("BITKILN_AUTO_METHOD_MINUTES", "0")
    with monkeypatch.context() as slow:
        slow.setattr(measuring, "AUTO_MEASURE_SECONDS", 0)
        first = bitkiln.quantize(tiny_folder(), type="q4_0", out=tmp_path / "out")
    second = bitkiln.quantize(tiny_folder(), type="q8_0", out=tmp_path / "out")
    assert first.quality.windows == second.quality.windows == 2


@pytest.mark.parametrize(
    "beside",
    [{"method": "nearest"}, {"method": "calibrated"}, {"calibration": "a/b"}, {"size": "9GB"}],
)
def test_an_importance_matrix_stands_alone(beside, refusal):
    assert "Leave one of them out" in refusal("a/b", type="q4_0", imatrix="a/b/c", **beside)


@pytest.fixture
def card(monkeypatch):
    """Stands in for a GPU that torch finds. It fails as soon as it is used."""
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")

    def fail():
        raise RuntimeError("CUDA error: no kernel image is available. Compile with more.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (5 * 10**9, 24 * 10**9))


def test_a_card_that_fails_its_probe_is_left_out_or_refused(card, tiny_folder, refusal):
    plan = bitkiln.plan(tiny_folder(), type="mlx4", method="nearest", measure=False)
    assert plan.device == "cpu" and "no kernel image is available)" in plan.choice.why
    assert "Use --device cpu" in refusal(tiny_folder(), device="cuda")


def test_a_card_is_planned_by_its_free_memory_and_the_cpu_takes_over_when_it_fails(
    card, tiny_folder, make, monkeypatch, few_windows
):
    options, events = {"type": "mlx4", "method": "quick"}, []
    expected = (make(tiny_folder(), device="cpu", **options) / "model.safetensors").read_bytes()
    monkeypatch.setattr(devices, "gpu_problem", str)
    assert bitkiln.plan(tiny_folder(), **options).gpu.memory == 5 * 10**9
    out = make(tiny_folder(), on_event=events.append, **options)
    assert (out / "model.safetensors").read_bytes() == expected
    assert sum("goes on from the same point on the CPU" in e.message for e in events) == 1


def test_a_gpu_needs_room_for_a_batch_of_experts(large, tiny_folder, tmp_path, monkeypatch):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 1}
    config = transformers.Qwen3MoeConfig(num_experts=128, num_experts_per_tok=8, **sizes, **HEADS)
    source = str(weightless(tmp_path / "moe", config, tiny_folder()))
    monkeypatch.setenv("BITKILN_MAX_GPU_MEMORY_GB", "12")
    monkeypatch.setattr(quantize, "choose_device", lambda asked: "cuda")

    def device(method):
        request = Request.of(source, {"type": "mlx4", "method": method}, access=Access())
        return quantize.preview(request).device_of("calibrate")

    assert (device("calibrated"), device("quick")) == ("cpu", "cuda")
    monkeypatch.setattr(estimate, "EXPERT_BATCH_VALUES", 0)
    assert device("calibrated") == "cuda"
