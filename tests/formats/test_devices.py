"""The torch path that a GPU takes: rehearsed on the CPU, and run for real with `-m gpu`."""

import pytest
import torch

from bitkiln.numerics import rounding
from support import stock, tiny

TYPES = ("nf4", "fp4", "int8", "w4a16", "w8a16", "fp8", "nvfp4")
CALIBRATED = [("llama", "nf4"), ("mixtral", "w4a16")]
CALIBRATED += [
    pytest.param(*case, marks=pytest.mark.slow)
    for case in (("t5", "fp4"), ("bart", "nvfp4"), ("qwen3_moe", "mlx3"))
]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """No fused kernels, and any tensor that is made without a device is unusable."""

    def start():
        monkeypatch.setattr(rounding, "fused", lambda tensor: False)
        torch.set_default_device("meta")

    yield start
    torch.set_default_device(None)


@pytest.mark.parametrize("kind", TYPES)
def test_the_torch_path_writes_the_bytes_of_the_kernels(kind, tiny_folder, make, as_on_a_gpu):
    expected = make(tiny_folder(), type=kind) / "model.safetensors"
    as_on_a_gpu()
    assert (
        make(tiny_folder(), type=kind) / "model.safetensors"
    ).read_bytes() == expected.read_bytes()


@pytest.mark.parametrize(("name", "kind"), CALIBRATED)
def test_the_torch_path_calibrates_as_well(name, kind, tiny_folder, make, as_on_a_gpu, few_windows):
    make(tiny_folder(name), type=kind, method="calibrated", measure=True)
    expected = make.report.quality.kl
    as_on_a_gpu()
    make(tiny_folder(name), type=kind, method="calibrated", measure=True)
    assert make.report.quality.kl == pytest.approx(expected, rel=0.25)


def test_the_torch_path_measures_the_same_mix(tiny_folder, make, as_on_a_gpu, few_windows):
    def harms():
        make(tiny_folder("mixtral"), type="mlx", size="200kB")
        return [row.kl["mlx8"] for row in make.report.mix]

    expected = harms()
    as_on_a_gpu()
    assert harms() == pytest.approx(expected, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", TYPES)
def test_a_gpu_rounds_like_the_cpu(kind, tiny_folder, make):
    outs = [make(tiny_folder(), type=kind, device=device) for device in ("cpu", "cuda")]
    cpu, cuda = (tiny.outputs(stock.load_fp32(out)) for out in outs)
    assert tiny.distance(cuda, cpu) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kind"), CALIBRATED)
def test_a_gpu_calibrates_and_measures_like_the_cpu(name, kind, tiny_folder, make, few_windows):
    figures = []
    for device in ("cpu", "cuda"):
        make(tiny_folder(name), type=kind, method="calibrated", measure=True, device=device)
        figures.append(make.report.quality.kl)
    assert figures[1] == pytest.approx(figures[0], rel=0.25)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
def test_bitsandbytes_runs_the_output_on_a_gpu(kind, tiny_folder, make):
    out = make(tiny_folder(), type=kind, device="cuda")
    model = type(dense := stock.load_fp32(out)).from_pretrained(out, device_map="cuda")
    with torch.no_grad():
        logits = model(input_ids=tiny.inputs(model)["input_ids"].cuda()).logits
    assert tiny.distance(logits.cpu(), tiny.outputs(dense)) < 0.06
