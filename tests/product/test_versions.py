"""The core tests in new environments, on the lowest and the newest versions that are allowed.

Each downloads torch with its CUDA libraries. This file needs only pytest and uv.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = (
    "calibration/test_calibrate.py",
    "commands/test_compare_and_load.py",
    "commands/test_restore_and_merge.py",
    "formats/gguf/llama_cpp/test_jobs.py",
    "formats/gguf/llama_cpp/test_vocabulary.py",
    "formats/diffusion/test_stock_pipelines.py",
    "formats/mlx/test_mlx_codecs.py",
    "formats/reading/test_fixtures.py",
    "formats/reading/test_gguf.py",
    "formats/test_bitsandbytes.py",
    "formats/test_compressed_tensors.py",
    "formats/test_experts.py",
    "inputs/media",
    "inputs/text/test_datasets.py",
    "job/test_hub_contracts.py",
    "planning/test_rehearsal.py",
    "product/test_libraries.py",
    "storage/test_hub_repo.py",
    "storage/test_hub_target.py",
)
BASE_JOBS = """
import importlib.util, sys, bitkiln

assert not any(map(importlib.util.find_spec, ["gradio", "pyarrow", "matplotlib", "skimage"]))
assert "site-packages" in bitkiln.__file__
for name in ("nf4", "q4_k_m", "mlx4", "w4a16"):
    report = bitkiln.quantize(sys.argv[1], type=name, out=name, method="nearest", measure=True)
    assert report.quality.kl
"""
SAVE_TINY = "from support import tiny; import sys; tiny.save(sys.argv[1])"


def run(*words, cwd=ROOT):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # bitsandbytes would spend minutes on compiling kernels for the tiny models.
    env["TORCHDYNAMO_DISABLE"] = "1"
    subprocess.run([str(word) for word in words], cwd=cwd, env=env, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"], ids=["lowest", "newest"])
def test_a_base_install_quantizes_and_the_core_tests_pass(resolution, tmp_path):
    uv, python = (sys.executable, "-m", "uv"), tmp_path / "venv/bin/python"
    install = (*uv, "pip", "install", "--quiet", "--python", python)
    declared = (*install, "--resolution", resolution, "--requirements", "pyproject.toml")
    run(*uv, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv")
    run(*uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path)
    run(*declared)
    run(*install, *tmp_path.glob("*.whl"))
    run(python, "-c", SAVE_TINY, tmp_path / "tiny", cwd=ROOT / "tests")
    run(python, "-c", BASE_JOBS, "tiny", cwd=tmp_path)
    run(*declared, *(f"--extra={name}" for name in ("audio", "diffusers", "parquet", "plots")))
    run(*install, "pytest")
    run(python, "-m", "pytest", "-q", "--tb=short", *(f"tests/{name}" for name in CORE))
