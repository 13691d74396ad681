"""A matrix is rounded in chunks and on several threads, and neither may show in the output."""

import pytest
import torch

import bitkiln
from bitkiln.formats import encoder
from support import adapters, mlx


@pytest.fixture
def in_small_chunks(make, monkeypatch):
    def run(source, **options):
        monkeypatch.setattr(encoder, "CHUNK", 64 * 7)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
        return make(source, **options)

    return run


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("kind", ["mlx3", "mlx4"])
def test_an_adapted_model_gets_the_same_bytes_and_share(
    kind, tiny_folder, make, in_small_chunks, tmp_path
):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder())
    expected = weights(make(tuned.base, adapter=tuned.folder, type=kind))
    survival = make.report.adapter_survival
    assert weights(in_small_chunks(tuned.base, adapter=tuned.folder, type=kind)) == expected
    assert make.report.adapter_survival == survival


def test_a_stack_of_experts_gets_the_same_bytes(make, in_small_chunks, tmp_path):
    source = mlx.save(tmp_path / "source", "granitemoe")
    assert any(weight.role == "stack" for weight in bitkiln.plan(source, type="mlx4").quantized)
    expected = weights(make(source, type="mlx4"))
    assert weights(in_small_chunks(source, type="mlx4")) == expected
