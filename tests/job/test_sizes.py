"""Jobs with a size budget."""

import json
import random
import re
import shlex

import pytest
import torch

import bitkiln
from bitkiln.calibration import sensitivity
from bitkiln.commands import quantize
from bitkiln.job.stages import advance
from bitkiln.model.walk.backward import Backward
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from support import llama_cpp, mlx, stock, tiny

pytestmark = pytest.mark.usefixtures("few_windows")

# For each format, its smallest type and one that is larger than most mixes.
SPANS = {"gguf": ("q2_k", "q8_0"), "mlx": ("mlx2", "mlx8"), "w4a16": ("w4a16", "none")}
SPANS |= {"nf4": ("nf4", "none"), "fp8": ("fp8", "none"), "int8": ("int8", "none")}


def weight_files(folder):
    return sorted([*folder.glob("*.gguf"), *folder.glob("*.safetensors")])


def weight_bytes(folder):
    return sum(file.stat().st_size for file in weight_files(folder))


def smallest(source, kind):
    with pytest.raises(bitkiln.BitkilnError, match="smallest mix") as refused:
        bitkiln.plan(source, type=kind, size="1kB")
    return int(re.search(r"\((\d+) bytes\)", str(refused.value))[1])


def between(source, kind, share):
    low, high = (bitkiln.plan(source, type=name).output_bytes for name in SPANS[kind])
    return smallest(source, kind) + int(share * (high - low))


def distance_in_its_loader(out, kind):
    """From bitkiln's own reading of the same files."""
    restored = out.with_name(f"{out.name}-dense")
    bitkiln.quantize(out, type="none", dtype="fp32", measure=False, out=restored)
    model = stock.load_fp32(restored)
    if kind == "gguf":
        return llama_cpp.distance(out, model)
    if kind == "mlx":
        return tiny.distance(mlx.logits(out), mlx.torch_logits(model))
    return tiny.distance(tiny.outputs(stock.load(out)), tiny.outputs(model))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("gguf", "tied_llama"), ("mlx", "qwen3_moe"), ("nf4", "t5")),
        *(("w4a16", "llama"), ("w4a16", "qwen2_moe"), ("w4a16", "llava")),
    ],
)
def test_a_mix_loads_in_its_runtime(kind, name, tiny_folder, make):
    source = tiny_folder(name)
    size = between(source, kind, 0.3)
    out = make(source, type=kind, size=size)
    assert 0.85 * size < weight_bytes(out) <= size
    assert len({row.type for row in make.report.mix}) > 1
    assert all(row.kl for row in make.report.mix if "gate" not in row.name)
    assert distance_in_its_loader(out, kind) < 0.06


def test_transformers_does_not_misread_two_widths_when_told_to_dequantize(tiny_folder, make):
    out = make(tiny_folder(), type="w4a16", size=between(tiny_folder(), "w4a16", 0.2))
    assert {"int4", "int8"} <= {row.type for row in make.report.mix}
    with pytest.raises(RuntimeError):
        stock.load_fp32(out)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 5))]
)
def test_no_file_is_over_its_size(seed, tiny_folder, make):
    seeded, kind = random.Random(seed), list(SPANS)[seed]
    source = tiny_folder(seeded.choice(["llama", "tied_llama"]))
    sizes = [between(source, kind, share) for share in (0, seeded.random(), seeded.random(), 2)]
    out = make(source, type=kind, size=sizes)
    reports = [make.report, *make.report.others]
    assert [report.recipe.size for report in reports] == sizes
    for report in reports:
        files = [out / report.file] if report.file else weight_files(out / report.recipe.name)
        assert 0 < sum(file.stat().st_size for file in files) <= report.recipe.size


@pytest.mark.parametrize("method", ["nearest", "calibrated"])
def test_bits_go_to_the_layers_that_matter(method, tmp_path, make):
    model = tiny.build("llama")
    for layer in model.model.layers[0].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data *= 0.1
    model.save_pretrained(source := tmp_path / "uneven")
    tiny.tokenizer().save_pretrained(source)
    plain = make(source, type="mlx4", method=method, measure=True)
    kl = make.report.quality.kl
    out = make(source, type="mlx", method=method, size=weight_bytes(plain) + 2000, measure=True)
    report = make.report
    assert report.quality.kl < 0.75 * kl
    assert 0.4 < sum(row.kl[row.type] for row in report.mix) / report.quality.kl < 2.5
    stored = json.loads((out / "bitkiln-report.json").read_text())
    assert [row["kl"] for row in stored["mix"]] == [row.kl for row in report.mix]
    assert "(bitkiln-bits.png)" in (out / "README.md").read_text()
    assert (out / "bitkiln-bits.png").exists()
    words = shlex.split(report.command)
    assert Recipe(type="mlx4", size=words[words.index("--size") + 1]).size == report.recipe.size


def test_sizes_share_one_walk_and_take_the_nearest_names(tiny_folder, make, monkeypatch):
    source, walks, walk = tiny_folder(), [], sensitivity._Walk
    monkeypatch.setattr(sensitivity, "_Walk", lambda *given: walks.append(1) or walk(*given))
    out = make(source, type="gguf", size=[between(source, "gguf", s) for s in (0, 1, 1.1)])
    assert len(walks) == 1
    names = [report.recipe.type for report in (make.report, *make.report.others)]
    assert names[1] in ("q8_0", "q6_k") and len(set(names)) == 3
    assert {file.stem.rpartition("-")[2].lower() for file in weight_files(out)} == set(names)


def test_slices_and_a_restart_give_the_same_bytes(tiny_folder, make, tmp_path, gpu_pays):
    source, calls = tiny_folder(), []
    options = {"type": "w4a16", "method": "calibrated", "size": between(source, "w4a16", 0.3)}
    whole = make(source, **options)

    def gpu(folder, need, emit):
        calls.append({event.stage for event in advance(folder, "cpu", 0)})
        if len(calls) in (2, 5, 7):
            raise KeyboardInterrupt

    request = Request.of(str(source), options, out=str(out := tmp_path / "sliced"), measure=False)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            quantize.run(request, gpu=gpu)
    quantize.run(request, gpu=gpu)
    # Three inputs, the head and two blocks on the way back, and two blocks to calibrate.
    assert len(calls) == 8
    for name in ("model.safetensors", "config.json"):
        assert (out / name).read_bytes() == (whole / name).read_bytes()


def test_a_model_without_gradients_gets_an_even_mix_and_says_so(tiny_folder, make, monkeypatch):
    def fail(*given):
        raise RuntimeError("the derivative for 'scan' is not implemented")

    monkeypatch.setattr(Backward, "through_block", fail)
    out = make(tiny_folder(), type="mlx", size=(size := between(tiny_folder(), "mlx", 0.4)))
    assert 0.9 * size < weight_bytes(out) <= size
    assert "The mix is not measured" in (out / "README.md").read_text()


def test_a_format_with_a_memory_size_is_a_mix_of_what_is_left(tiny_folder):
    size = between(tiny_folder(), "gguf", 0.5)
    spare = bitkiln.plan(tiny_folder(), type="gguf", fit="2GB").choice.memory
    fit = f"{spare.needed - 1.05 * (spare.weights - size):.0f}e-9"
    plan = bitkiln.plan(tiny_folder(), type="gguf", fit=f"{float(fit):.9f}")
    assert plan.recipe.size == pytest.approx(size, abs=5)
    assert plan.choice.memory.fits
    assert plan.output_bytes < size


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"type": "none", "size": "1GB"}, "--size does not apply to none"),
        ({"type": "q4_k_m,q6_k", "size": "1GB"}, "Give one --type of gguf"),
        ({"type": "gguf", "size": "9GB", "fit": "8GB"}, "That size does not fit"),
        ({"size": "20kB"}, "the smallest mix of this model in this format takes"),
    ],
)
def test_a_size_that_cannot_be_met_is_refused(options, words, tiny_folder, refusal):
    assert words in refusal(tiny_folder(), **options)
