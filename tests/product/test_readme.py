"""The README's lines, unchanged, in a shell in a clone. Its model is a tiny one on a loopback Hub.

The clone's `.venv` leads to this environment, so nothing is installed.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from support import llama_cpp, stock
from support.app import App, wait_for
from support.manual import MODELS, README, REFERENCE, ROOT, blocks

LINES = [line for block in blocks(README, "sh") for line in block.splitlines()]


@pytest.fixture
def clone(hub, tiny_folder, tmp_path):
    hub.add_repo(MODELS[0], tiny_folder())
    for name in ("Makefile", "pyproject.toml", "app.py", "core", "ui"):
        (tmp_path / name).symlink_to(ROOT / name)
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    roots = shlex.quote(f"{ROOT / 'core'}:{ROOT / 'ui'}")
    for name in ("python", "pytest", "bitkiln"):
        real = shlex.quote(str(Path(sys.executable).with_name(name)))
        _script(programs / name, f'PYTHONPATH={roots} exec {real} "$@"')
    for mark in (".torch", ".installed", ".installed-dev"):
        (tmp_path / ".venv" / mark).touch()
    return tmp_path


def _script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


def _shell(line, clone, **options):
    done = subprocess.run(line, shell=True, cwd=clone, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_first_command_opens_the_page_and_serves_the_api_example(clone, hub):
    browser = _script(clone / "browser", 'echo "$1" > opening && mv opening opened')
    with App(hub, clone, command=["sh", "-c", LINES[0]], BROWSER=str(browser)) as app:
        wait_for((clone / "opened").exists)
        assert "Where it will run" in httpx.get((clone / "opened").read_text().strip()).text
        example = blocks(REFERENCE, "python")[1].replace("http://127.0.0.1:7860", app.url)
        exec(example.replace("hf_...", hub.add_user("you")), {})
    assert "model.safetensors" in hub.files("you/SmolLM2-135M-Instruct-int8")


def test_the_other_commands_run(clone, hub, tiny_folder):
    # The suite cannot run within itself, so `make test` only has to reach pytest.
    env = hub.env(ARGS="--version", MAKEFLAGS="")
    printed = "".join(_shell(line, clone, env=env) for line in LINES[1:])
    assert "ollama create" in printed
    assert f"pytest {pytest.__version__}" in printed
    assert llama_cpp.distance(clone / "smol", stock.load_fp32(tiny_folder())) < 0.05


def test_the_python_snippets_run(clone, monkeypatch, capsys):
    monkeypatch.chdir(clone)
    for snippet in blocks(README, "python"):
        exec(snippet, {})
    assert f"vllm serve {clone / 'smol-vllm'}" in capsys.readouterr().out
    assert stock.config_of(clone / "smol-vllm")["quantization_config"]["format"] == "pack-quantized"
