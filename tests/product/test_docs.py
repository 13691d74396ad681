"""The manual's examples, run on a loopback Hub that has tiny models under the real names."""

import re
import shlex

import pytest

from bitkiln_ui.cli.commands import app
from support import pipelines
from support.manual import MODELS, PAGES, REFERENCE, ROOT, blocks


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    words = (shlex.split(line, comments=True) for line in lines)
    return [line[1:] for line in words if line and line[0].endswith("bitkiln")]


@pytest.fixture
def reader(hub, tiny_folder, tmp_path, monkeypatch, few_windows):
    """Someone who is logged in as `you`, in an empty folder."""
    for name in MODELS:
        hub.add_repo(name, tiny_folder())
    monkeypatch.setenv("HF_TOKEN", hub.add_user("you"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", list(filter(commands, PAGES[1:])), ids=lambda page: page.name)
def test_commands_run(page, reader, hub, tmp_path, capsys):
    if page.name == "diffusion.md":
        hub.add_repo("black-forest-labs/FLUX.1-schnell", pipelines.save(tmp_path / "flux"))
    for words in commands(page):
        assert not app(words, standalone_mode=False)
        assert capsys.readouterr().out


def test_the_python_example_runs(reader):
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
