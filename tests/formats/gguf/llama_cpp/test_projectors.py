"""Vision towers and draft blocks, judged by llama.cpp."""

import pytest
import torch
import yaml

import bitkiln
from support import adapters, families, llama_cpp, servers, tiny, towers


def _task(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---")[1])["pipeline_tag"]


@pytest.mark.parametrize("name", towers.MODELS)
def test_the_projector_gives_the_originals_features(name, tmp_path, make):
    model = towers.save(tmp_path / name, name)
    out = make(tmp_path / name, type="gguf_f16")
    assert llama_cpp.distance(out, model) < 4e-3
    stated = llama_cpp.metadata(out / make.report.projector)
    colours = (stated[f"clip.vision.image_{what}"] for what in ("mean", "std"))
    expected = towers.features(model, towers.tower_inputs(model, name, *colours))
    ends, shape, deviation = llama_cpp.picture_features(out, towers.picture(name))
    if name == "gemma4":
        # Build 9222 normalizes after the projection, and later ones before it.
        expected /= 1 if deviation < 0.9 else expected.square().mean(1, keepdim=True).sqrt()
    assert tiny.distance(ends, torch.cat([expected[0, :16], expected[0, -16:]])) < 0.01
    # Pixtral's rows of tokens each end in a line break.
    if name != "mistral3":
        assert shape == expected.shape
        assert deviation == pytest.approx(expected.std(correction=0).item(), rel=2e-3)


def test_types_share_a_projector_and_are_measured_with_a_picture(tmp_path, make, few_windows):
    towers.save_with_processor(folder := tmp_path / "seer")
    out = make(folder, type=["q4_0", "q8_0"], method="quick", measure=True)
    reports = {own.recipe.type: own for own in (make.report, *make.report.others)}
    assert [path.name for path in out.glob("mmproj*")] == ["mmproj-seer-F16.gguf"]
    assert 0 < reports["q8_0"].quality.picture_kl < reports["q4_0"].quality.picture_kl / 20
    assert "pictures" in reports["q4_0"].calibration.inputs
    assert "--mmproj" in make.report.snippet
    assert "FROM ./mmproj-seer-F16.gguf" in (out / "Modelfile").read_text()
    assert _task(out) == "image-text-to-text"
    bitkiln.quantize(folder, type="q5_0", out=out, measure=False)
    assert len(list(out.glob("*.gguf"))) == 4


def test_text_only_leaves_the_tower_out_and_the_card_says_so(tmp_path, make):
    towers.save_with_processor(folder := tmp_path / "seer")
    out = make(folder, type="q8_0", text_only=True)
    assert not list(out.glob("mmproj*"))
    assert _task(out) == "text-generation"
    whole, text = (bitkiln.plan(folder, type="q8_0", text_only=own) for own in (False, True))
    assert whole.output_bytes > text.output_bytes == make.report.output_bytes


def save_with_drafts(folder):
    model = families.save(folder, "qwen3_5")
    with adapters.editing_tensors(folder, "model.safetensors") as tensors:
        last = {key: tensor for key, tensor in tensors.items() if ".layers.1." in key}
        tensors |= {"mtp.layers.0." + key.split(".1.")[1]: t.clone() for key, t in last.items()}
        tensors["mtp.fc.weight"] = torch.randn(64, 128) / 10
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{norm}.weight"] = torch.randn(64) / 10
    return model


@pytest.mark.parametrize(
    "options", [{"method": "quick"}, {"type": "gguf", "size": "150kB", "method": "calibrated"}]
)
def test_llama_cpp_drafts_with_the_blocks_that_were_kept(options, tmp_path, make, few_windows):
    save_with_drafts(folder := tmp_path / "drafter")
    out = make(folder, measure=True, **{"type": "q5_0"} | options)
    assert make.report.quality.kl < 0.1
    with servers.llama_server(llama_cpp.file_in(out), "--spec-type", "draft-mtp") as server:
        reply = server.ask(
            "completion", prompt="Twelve kilns", n_predict=8, grammar="root ::= [a-z]{9}"
        )
    assert reply["timings"]["draft_n"] > 0


def test_a_ladders_card_links_its_files_and_makes_them_all_again(tmp_path, make):
    towers.save_with_processor(folder := tmp_path / "seer")
    card = (make(folder, type=["q4_0", "q8_0"]) / "README.md").read_text(encoding="utf-8")
    assert "](seer-Q4_0.gguf) | " in card and "| Size | Memory |" in card
    assert "```text\n{system}\n{prompt}\n" in card
    assert "quantize seer --type q4_0,q8_0 " in card


@pytest.mark.parametrize("name", ["drafts", "lfm2_vl", "idefics3"])
def test_what_is_made_for_ollama_runs_there(name, tmp_path, make):
    save_with_drafts(tmp_path / name) if name == "drafts" else towers.save(tmp_path / name, name)
    make(tmp_path / name, runtime="ollama", type="q8_0")
    with servers.Ollama(tmp_path).started() as ollama:
        asked = {"prompt": "Hello", "stream": False, "options": {"num_predict": 2}}
        model = ollama.create(make.report.run_line)
        assert ollama.ask("api/generate", model=model, **asked)["done"]
        sees = "vision" in ollama.ask("api/show", model=model)["capabilities"]
    assert sees == (name == "idefics3")
