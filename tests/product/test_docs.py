"""The manual's examples, run on a loopback Hub that has tiny models under the real names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import adapters, pipelines
from support.manual import MODELS, PAGES, REFERENCE, ROOT, blocks, commands

# Their commands repeat those of another page, with another model or type.
REPEATS = ("benchmarks.md", "gguf.md", "inspecting.md", "mlx.md")
# test_readme.py runs the README's, in a shell.
WITH_COMMANDS = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in REPEATS))
    for page in PAGES[1:]
    if commands(page)
]


@pytest.fixture
def reader(hub, tmp_path, monkeypatch):
    """Someone who is logged in as `you`, in an empty folder."""
    monkeypatch.setenv("HF_TOKEN", hub.add_user("you"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "core"), str(ROOT / "ui")]))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", WITH_COMMANDS)
def test_commands_run_in_a_process_of_their_own(page, reader, hub, tiny_folder, tmp_path_factory):
    model = tiny_folder("qwen3_moe" if page.name == "benchmarks.md" else "llama")
    if page.name == "diffusion.md":
        model = pipelines.save(tmp_path_factory.mktemp("flux"))
    for variables, words in commands(page):
        if words[1:] and "/" in words[1] and not hub.repo(words[1]):
            hub.add_repo(words[1], model)
        if "--adapter" in words:
            adapter = adapters.save(tmp_path_factory.mktemp("adapter"), model).folder
            hub.add_repo(words[words.index("--adapter") + 1], adapter)
        done = subprocess.run(
            [Path(sys.executable).with_name("bitkiln"), *words],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, bool(done.stdout)) == (0, True), (words, done.stderr)
        if "--out" in words:
            assert Path(words[words.index("--out") + 1], "bitkiln-report.json").is_file()
        if "--push" in words and words[0] == "quantize":
            assert "README.md" in hub.files(f"you/{words[words.index('--push') + 1]}")


def test_a_job_with_a_size_is_among_the_quick_commands():
    pages = (case.values[0] for case in WITH_COMMANDS if not case.marks)
    assert any({"quantize", "--size"} <= {*words} for page in pages for _, words in commands(page))


def test_the_python_example_runs(reader, hub, tiny_folder, few_windows):
    for name in MODELS:
        hub.add_repo(name, tiny_folder())
    exec(blocks(REFERENCE, "python")[0], names := {})
    assert names["report"].quality.kl > 0
    assert type(names["model"]).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for path in re.findall(r"\b(?:core|ui|tests|benchmarks)/[\w/]+\.(?:py|sh)", text):
        assert (ROOT / path).is_file(), path
