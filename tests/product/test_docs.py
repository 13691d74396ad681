"""The manual's examples, run on a loopback Hub that has tiny models under the real names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bitkiln.formats.registry import TYPES
from figures import tables
from support import adapters, pipelines, tiny
from support.manual import MODELS, PAGES, REFERENCE, ROOT, blocks, commands

# test_readme.py runs the README's, in a shell.
WITH_COMMANDS = [page for page in PAGES[1:] if commands(page)]
# Between them these have every command, and a job with a size.
ALWAYS_INSTALLED = ("reference.md", "sizes.md")
RUNS = [
    *((page, "in_this_process") for page in WITH_COMMANDS if page.name not in ALWAYS_INSTALLED),
    *(
        pytest.param(
            page, "installed", marks=[pytest.mark.slow] * (page.name not in ALWAYS_INSTALLED)
        )
        for page in WITH_COMMANDS
    ),
]


@pytest.fixture
def reader(hub, tmp_path, monkeypatch):
    """Someone who is logged in as `you`, in an empty folder."""
    monkeypatch.setenv("HF_TOKEN", hub.add_user("you"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "core"), str(ROOT / "ui")]))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_this_process(command, few_windows):
    return command


@pytest.fixture
def installed():
    """Runs the installed program, each time in a process of its own."""

    def run(*words):
        program = Path(sys.executable).with_name("bitkiln")
        done = subprocess.run([program, *words], capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize(("page", "how"), RUNS, ids=lambda value: getattr(value, "name", value))
def test_commands_run(page, how, request, reader, hub, tmp_path_factory, monkeypatch):
    name = "qwen3_moe" if page.name == "benchmarks.md" else "llama"
    # A short context makes short windows.
    model = tiny.save(tmp_path_factory.mktemp(name), name, max_position_embeddings=130)
    if page.name == "diffusion.md":
        model = pipelines.save(tmp_path_factory.mktemp("flux"))
    for variables, words in commands(page):
        if words[1:] and "/" in words[1] and not hub.repo(words[1]):
            hub.add_repo(words[1], model)
        if "--adapter" in words:
            adapter = adapters.save(tmp_path_factory.mktemp("adapter"), model).folder
            hub.add_repo(words[words.index("--adapter") + 1], adapter)
        run = request.getfixturevalue(how)
        with monkeypatch.context() as patch:
            for variable, value in variables.items():
                patch.setenv(variable, value)
            status, out, err = run(*words)
        assert (status, bool(out)) == (0, True), (words, err)
        if "--out" in words:
            assert Path(words[words.index("--out") + 1], "bitkiln-report.json").is_file()
        if "--push" in words and words[0] == "quantize":
            assert "README.md" in hub.files(f"you/{words[words.index('--push') + 1]}")


def test_every_command_and_a_job_with_a_size_always_run_in_the_installed_program():
    pages = (page for page in WITH_COMMANDS if page.name in ALWAYS_INSTALLED)
    lines = [words for page in pages for _, words in commands(page)]
    assert {words[0] for words in lines} >= {"plan", "quantize", "inspect", "compare", "generate"}
    assert any({"quantize", "--size"} <= {*words} for words in lines)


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


@pytest.mark.parametrize("table", tables.TABLES, ids=lambda table: table.page)
def test_a_table_of_losses_is_its_data_file(table):
    text = (ROOT / table.page).read_text(encoding="utf-8")
    assert f"\n\n{table.text(tables.recorded())}\n" in text


def test_every_type_that_calibrates_is_recorded_as_closer_by_quick_on_two_models():
    results = {run: r["loss"] for run, r in tables.recorded().items() if run.judge == "compare"}
    for kind in (kind for kind in TYPES.values() if kind.calibrates):
        quick = [run for run in results if (run.type, run.by) == (kind.name, "quick")]
        assert len(quick) == 2, kind.name
        for run in quick * (not kind.needs_importance):
            assert results[run] < results[run._replace(by="nearest")], run
