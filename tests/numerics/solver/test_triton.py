"""The Triton kernels: interpreted and compiled without a GPU, and run with `-m gpu`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bitkiln.numerics import gpu
from support import tools, triton_checks

ROOT = Path(__file__).parents[3]
FIRST, *REST = triton_checks.GRIDS
each_grid = pytest.mark.parametrize("names", [[FIRST], pytest.param(REST, marks=pytest.mark.slow)])
SHARED_MEMORY_OF_SM_120 = 99 * 1024


def checked(check, names, folder):
    # Triton stays off the other tests' path, where torch and transformers would take it up.
    paths = [ROOT / ".tools" / "triton", *sys.path]
    if not any((Path(path) / "triton").is_dir() for path in paths):
        tools.missing("Triton", "Run tests/get-tools.sh, on Linux.")
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "TRITON_INTERPRET": str(int(check == "interpreted")),
        "TRITON_CACHE_DIR": str(folder),
    }
    command = [sys.executable, "-m", "support.triton_checks", check, *names]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    return json.loads(done.stdout)


@each_grid
def test_interpreted_kernels_solve_as_well_as_the_cpu(names, tmp_path):
    ratios = checked("interpreted", names, tmp_path)
    print(ratios)
    assert ratios == pytest.approx(dict.fromkeys(names, 1), abs=0.01)


@each_grid
def test_kernels_compile_for_an_h100_and_for_zerogpu(names, tmp_path):
    shared = checked("compiled", names, tmp_path)
    assert {key.split()[-1] for key in shared} == {"sm_90", "sm_120"}
    assert {"round_in_turn", "refit_panel", "search_groups"} <= {key.split()[0] for key in shared}
    assert max(shared.values()) <= SHARED_MEMORY_OF_SM_120


@pytest.mark.gpu
@pytest.mark.parametrize("name", triton_checks.GRIDS)
def test_kernels_on_a_gpu_solve_as_well_as_the_cpu(name):
    assert gpu.takes(torch.ones(1, device="cuda"))
    assert triton_checks.error(name, "cuda") == pytest.approx(triton_checks.error(name), rel=0.01)
