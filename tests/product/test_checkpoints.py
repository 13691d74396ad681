"""Checkpoints as people bring them."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import bitkiln
from support import stock, tiny

LAYER = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def copy_of(tiny_folder, tmp_path):
    return lambda name="llama", to="source": shutil.copytree(tiny_folder(name), tmp_path / to)


@pytest.fixture
def same_as_clean(tiny_folder, make):
    def check(source, name="llama"):
        found, expected = (stock.tensors_of(make(folder)) for folder in (source, tiny_folder(name)))
        assert found.keys() == expected.keys()
        assert all(torch.equal(found[key], expected[key]) for key in expected)

    return check


def rewrite(source, change):
    tensors = {
        key: tensor.clone() for key, tensor in load_file(source / "model.safetensors").items()
    }
    save_file(change(tensors) or tensors, source / "model.safetensors")
    return source


def edit_config(source, **changes):
    (source / "config.json").write_text(json.dumps(stock.config_of(source) | changes))
    return source


@pytest.mark.parametrize(
    "prefix", ["_fsdp_wrapped_module.", "_orig_mod.", "module.", "module._orig_mod."]
)
def test_a_training_wrappers_prefix_is_dropped(prefix, copy_of, same_as_clean):
    same_as_clean(rewrite(copy_of(), lambda tensors: {prefix + k: t for k, t in tensors.items()}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_gives_a_loadable_output(encoding, tmp_path, same_as_clean, make):
    source = tiny.save(tmp_path / "source", shard_size="60KB")
    for path in source.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    same_as_clean(source)
    out = make(source)
    assert (out / "config.json").read_bytes().startswith(b"{\n")
    assert tf.AutoTokenizer.from_pretrained(out)("hi").input_ids == tiny.tokenizer()("hi").input_ids


def test_pickled_weights_with_shared_storage_become_safetensors(copy_of, same_as_clean, make):
    source = copy_of("gpt2")
    (source / "model.safetensors").unlink()
    torch.save(tiny.build("gpt2").state_dict(), source / "pytorch_model.bin")
    same_as_clean(source, "gpt2")
    assert not list(make(source).glob("*.bin"))


def test_a_stored_copy_of_a_tied_head_is_written_only_if_it_differs(copy_of, make):
    def add_head(change):
        def add(tensors):
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors["lm_head.weight"][-1, -1] += change

        return add

    equal, differing = (rewrite(copy_of("tied_llama", f"s{n}"), add_head(n)) for n in (0, 1))
    assert "lm_head.weight" not in stock.tensors_of(make(equal))
    heads = [stock.load(folder).lm_head.weight for folder in (make(differing), differing)]
    assert torch.equal(*heads)


def test_extra_tensors_are_copied_unchanged(copy_of, make):
    extras = {"mtp.fc.weight": torch.randn(64, 128), "mtp.steps": torch.arange(3)}
    out = make(rewrite(copy_of(), lambda tensors: tensors | extras), dtype="fp16")
    stock.load(out, unexpected=extras)
    assert all(torch.equal(stock.tensors_of(out)[key], tensor) for key, tensor in extras.items())


def test_side_files_are_copied_byte_for_byte_and_other_weights_are_not(copy_of, make):
    source = copy_of("llava", "modèle d'été [v2]")
    wanted = ["LICENSE", "NOTICE.txt", "USE_POLICY.md", "chat_template.jinja", "tokenizer.model"]
    wanted += ["additional_chat_templates/tools.jinja", "preprocessor_config.json", "merges.txt"]
    unwanted = ["onnx/model.onnx", "onnx/config.json", "original/consolidated.00.pth", ".env"]
    unwanted += ["consolidated.safetensors", "optimizer.pt", "tf_model.h5", "quantize_config.json"]
    for name in wanted + unwanted:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(f'{{"name":\r\n"{name} é"}}'.encode())
    before = {path: path.read_bytes() for path in source.rglob("*") if path.is_file()}
    out = make(source)
    for name in [*wanted, "tokenizer.json", "tokenizer_config.json", "generation_config.json"]:
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not [name for name in unwanted if (out / name).exists()]
    assert {path: path.read_bytes() for path in source.rglob("*") if path.is_file()} == before


def test_a_classifier_keeps_its_labels_and_its_head(make, tmp_path):
    labels = {0: "calm", 1: "cross", 2: "glad"}
    source = tiny.save(tmp_path / "source", "llama_classifier", id2label=labels)
    model = stock.load(make(source))
    assert model.config.id2label == labels
    assert torch.equal(model.score.weight, stock.load(source).score.weight)


@pytest.mark.parametrize("key", [LAYER, "model.embed_tokens.weight", "model.norm.weight"])
@pytest.mark.parametrize(
    "options", [{}, {"type": "none"}, {"type": "nvfp4", "method": "calibrated"}]
)
def test_nan_is_refused_with_the_tensors_name(key, options, copy_of, refusal, few_windows):
    source = rewrite(copy_of(), lambda tensors: tensors[key].view(-1).__setitem__(9, torch.nan))
    assert f"{key} holds NaN" in refusal(source, **options)


def test_a_value_that_the_dtype_cannot_hold_is_refused(copy_of, refusal):
    source = rewrite(copy_of(), lambda tensors: tensors[LAYER].view(-1).__setitem__(9, 1e6))
    assert f"{LAYER} holds 9.99e+05, which is too large for fp16" in refusal(source, dtype="fp16")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: rewrite(s, lambda t: t.__delitem__(LAYER)), f"{LAYER} is missing"),
        (
            lambda s: rewrite(s, lambda t: t.__delitem__("lm_head.weight")),
            "lm_head.weight is missing",
        ),
        (lambda s: edit_config(s, vocab_size=300), "the model needs [300, 64]"),
        (lambda s: edit_config(s, num_hidden_layers=3), "model.layers.2"),
        (lambda s: edit_config(s, hidden_size="wide"), "hidden_size"),
        (lambda s: edit_config(s, model_type="llama9"), "may be newer"),
        (
            lambda s: edit_config(s, model_type="own", auto_map={"AutoModel": "m.M"}),
            "--trust-remote-code",
        ),
        (lambda s: (s / "model.safetensors").unlink(), "has no weights"),
        (lambda s: (s / "config.json").write_text("{,}"), "not valid JSON"),
        (
            lambda s: (s / "tokenizer.json").write_text(
                "version https://git-lfs.github.com/spec/v1"
            ),
            "LFS pointer",
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_right_is_refused(change, words, copy_of, refusal):
    change(source := copy_of())
    assert words in refusal(source)


def test_keep_takes_paths_runs_and_globs_and_refuses_what_matches_nothing(tiny_folder, refusal):
    def kept(pattern):
        weights = bitkiln.plan(tiny_folder("tied_llama"), keep=pattern).weights
        return {
            weight.module.removeprefix("model.layers.")
            for weight in weights
            if "kept as asked" in weight.reason
        }

    assert kept("down_proj") == kept("*.down_*") == {"0.mlp.down_proj", "1.mlp.down_proj"}
    assert kept("layers.0.mlp") == {f"0.mlp.{name}_proj" for name in ("gate", "up", "down")}
    assert kept("model.layers.1.self_attn.o_proj") == {"1.self_attn.o_proj"}
    assert kept("lm_head") == set()
    assert "--keep proj matches no layer" in refusal(tiny_folder(), keep="proj")
    assert "No layer of this model would be quantized" in refusal(tiny_folder(), keep="layers")


def test_every_tensor_is_accounted_for_and_the_planned_size_is_the_real_one(tiny_folder, make):
    for name, kind in (("llava", "nf4"), ("t5", "int8"), ("deepseek_v3", "w4a16")):
        plan = bitkiln.plan(tiny_folder(name), type=kind)
        assert {weight.key for weight in plan.weights} == set(stock.tensors_of(tiny_folder(name)))
        assert all(weight.reason for weight in plan.weights if weight.action != "quantize")
        written = sum(
            t.nbytes for t in stock.tensors_of(make(tiny_folder(name), type=kind)).values()
        )
        assert plan.output_bytes == pytest.approx(written, rel=0.002)


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_trusted_remote_code_is_run_and_travels_with_the_output(
    copy_of, make, few_windows, monkeypatch, tmp_path
):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    source = edit_config(
        copy_of(), model_type="own", architectures=["OwnForCausalLM"], auto_map=classes
    )
    (source / "own.py").write_text(REMOTE_CODE)
    out = make(source, trust_remote_code=True, measure=True)
    assert make.report.quality.kl < 0.02
    model = tf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM"
    assert tiny.distance(tiny.outputs(model), tiny.outputs(tiny.build())) < 0.3
