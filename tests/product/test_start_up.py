"""The command line leaves modules out of its start-up, and nothing else may change."""

import subprocess
import sys

import pytest

LATER = """
from bitkiln_ui.cli.start_up import keep_imports_light

keep_imports_light()
import bitkiln.commands.quantize
import numba, pytest, torch, transformers

with torch.device("meta"):
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(4, 6, 3))
    assert layer.weight.flip(0).abs().shape == (6, 4, 3)
    assert layer(torch.empty(1, 4, 9)).shape == (1, 6, 7)
    with pytest.raises(NotImplementedError):
        torch.equal(layer.weight, layer.weight)
assert bitkiln.numerics.rounding.absmax(-torch.ones(1, 4)) == 1
assert numba.njit(lambda x: abs(x) + 1)(-2) == 3
assert transformers.models.t5.T5Config is transformers.T5Config
assert torch._dynamo.is_compiling() is False

import dataclasses, inspect

@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int
    y: int = 2

assert Point(1) == Point(1, 2) < Point(2) and len({Point(1), Point(1)}) == 1
assert repr(Point(1)) == "Point(x=1, y=2)" and [*inspect.signature(Point).parameters] == ["x", "y"]
with pytest.raises(dataclasses.FrozenInstanceError):
    Point(1).x = 3
"""

ENDING = """
import atexit, sys, threading, time
import bitkiln_ui.__main__ as command

def main():
    atexit.register(print, "cleaned", end="")
    threading.Thread(target=lambda: time.sleep(0.1) or print("joined", end=" ")).start()
    sys.exit(int(sys.argv[1]))

command.main = main
command.run()
"""


def python(*words):
    done = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stderr


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("kind", ["nf4", pytest.param("mlx4", marks=pytest.mark.slow)])
def test_rounding_imports_no_compiler_and_writes_the_same_bytes(kind, tiny_folder, make, tmp_path):
    expected, out = make(tiny_folder(), type=kind), tmp_path / "light"
    options = "--type", kind, "--no-measure", "--device", "cpu", "--out", out
    log = python("-X", "importtime", "-m", "bitkiln_ui", "quantize", tiny_folder(), *options)
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert {"torch.nn", "transformers.modeling_utils"} <= imported
    assert not imported & {"torch._dynamo", "torch._prims", "sympy"}
    assert weights(out) == weights(expected)


def test_what_was_left_out_comes_when_it_is_used():
    python("-c", LATER)


@pytest.mark.parametrize("status", [0, 2])
def test_a_quick_exit_keeps_threads_clean_ups_output_and_status(status):
    words = [sys.executable, "-E", "-c", ENDING, str(status)]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (status, "joined cleaned")
