import re
import shlex
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import bitkiln
from bitkiln.wording.markdown import code, plain
from bitkiln_ui.cli.commands import app
from support import stock, tiny

HEADER = "license: other\nlicense_name: own\nlanguage:\n- en\n- no\npipeline_tag: text-generation\n"
CARD = f"---\n{HEADER}extra_gated_prompt: Agree\n---\n# Their title\n\nTheir text.\n"
HOSTILE = 'a`b\' "c" $(x) <img src=x> [l](u) *e* | #\n--- ``` \\'


def block(card, language):
    tokens = MarkdownIt().parse(card)
    return next(
        token.content for token in tokens if token.type == "fence" and token.info == language
    )


@pytest.fixture
def with_card(tiny_folder, tmp_path):
    def source(content):
        folder = shutil.copytree(tiny_folder(), tmp_path / "source")
        (folder / "README.md").write_bytes(content)
        return folder

    return source


def test_the_card_of_a_hub_model_inherits_and_pins_its_source(hub, with_card, make):
    hub.add_repo("acme/tiny", with_card(CARD.encode()))
    out = make("acme/tiny", keep="down_proj")
    card = ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {
        "base_model": "acme/tiny",
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "own",
        "language": ["en", "no"],
        "pipeline_tag": "text-generation",
        "library_name": "transformers",
        "tags": ["bitkiln", "bitsandbytes", "nf4"],
    }
    commit = bitkiln.plan("acme/tiny").source.commit
    assert f"(https://huggingface.co/acme/tiny/tree/{commit})" in card.text
    assert "127.0.0.1" not in card.text
    assert "`model.layers.*.mlp.down_proj` | kept as asked: down_proj" in MarkdownIt().renderInline(
        card.text
    ).replace("<code>", "`").replace("</code>", "`")
    assert "# Their title\n\nTheir text.\n" in card.text


def test_the_cards_command_makes_the_same_weights(hub, tiny_folder, make, tmp_path, monkeypatch):
    hub.add_repo("acme/tiny", tiny_folder())
    out = make("acme/tiny", type="fp4", dtype="fp16", keep=["*.0.mlp"], double_quant=False)
    monkeypatch.chdir(tmp_path)
    program, *words = shlex.split(block((out / "README.md").read_text(), "sh"))
    app([*words, "--no-measure"], standalone_mode=False)
    assert (program, words[-1]) == ("bitkiln", "fp4-output")
    assert (tmp_path / "fp4-output/model.safetensors").read_bytes() == (
        out / "model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("name", ["llama", "t5", "llava", "whisper"])
def test_the_cards_snippet_runs_for_each_kind(name, tiny_folder, make, tmp_path, monkeypatch):
    out = make(tiny_folder(name))
    monkeypatch.chdir(tmp_path)
    exec(block((out / "README.md").read_text(), "python"), names := {})
    assert type(names["model"]).__name__ == tiny.ARCHITECTURES[name][0]
    assert names["model"].is_loaded_in_4bit


@pytest.mark.parametrize(
    "saved", [CARD.replace("\n", "\r\n").encode("utf-8-sig"), CARD.encode("utf-16")]
)
def test_a_card_saved_on_windows_reads_the_same(saved, with_card, make):
    card = ModelCard.load(make(with_card(saved)) / "README.md")
    assert (card.data.license, card.data.language) == ("other", ["en", "no"])
    assert "Their text.\n" in card.text
    assert not make.report.notes


@pytest.mark.parametrize(
    "broken", [CARD.replace("Agree", "[a: b: 'c"), CARD.replace("Agree\n---", "Agree\n")]
)
def test_broken_yaml_keeps_the_licence_and_is_named(broken, with_card, make):
    card = ModelCard.load(make(with_card(broken.encode())) / "README.md")
    assert card.data.license == "other"
    assert "YAML header of the source's README.md is broken" in make.report.notes[0]


def test_text_from_a_repo_stays_text(tiny_folder, tmp_path, monkeypatch):
    source = shutil.copytree(tiny_folder(), tmp_path / HOSTILE)
    (source / "README.md").write_text(f"---\n{yaml.safe_dump({'license': HOSTILE})}---\n")
    out = tmp_path / f"{HOSTILE}2"
    bitkiln.quantize(source, out=out, measure=False)
    card = ModelCard.load(out / "README.md")
    assert card.data.license == HOSTILE
    assert shlex.split(block(card.text, "sh"))[2] == HOSTILE
    monkeypatch.chdir(tmp_path)
    exec(block(card.text, "python"), names := {})
    assert names["repo"] == f"./{HOSTILE}2"
    assert stock.config_of(out)["model_type"] == "llama"
    assert not re.search("<img|<a |<em>", MarkdownIt().render(card.text))


@pytest.mark.parametrize("wrap", [plain, code])
def test_escaped_text_renders_as_itself(wrap):
    for text in ("*a* _b_ [c](d) <e> `f` \\g ~~h~~ &amp; | http://i", "# a", "- a", "a_b.c"):
        (inline,) = MarkdownIt().enable("strikethrough").parse(wrap(text))[1:-1]
        assert [child.content for child in inline.children] == [text]
