"""Configs as they are found, and outputs as they are used."""

import re

import pytest
import torch
import transformers as tf

from support import adapters, stock, tiny
from support.files import edit_json, put

WEIGHTS = "model.safetensors"
OWN_HEAD = """
from torch import nn
from transformers import LlamaConfig, LlamaModel, LlamaPreTrainedModel

class {name}(LlamaPreTrainedModel):
    config_class = LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        self.model, self.v_head = LlamaModel(config), nn.Linear(config.hidden_size, 32, bias=False)
        self.post_init()

    def forward(self, input_ids):
        return (self.v_head(self.model(input_ids).last_hidden_state),)
"""
OWN_TYPE = """
from transformers import LlamaConfig, LlamaForCausalLM

class KilnConfig(LlamaConfig):
    model_type = "kiln"

class KilnForCausalLM(LlamaForCausalLM):
    config_class = KilnConfig
"""


def distance(out, source, loader=tf.AutoModelForCausalLM, **options):
    models = (
        loader.from_pretrained(folder, device_map="cpu", **options) for folder in (out, source)
    )
    return tiny.distance(*map(tiny.outputs, models))


@pytest.mark.parametrize("name", ["Critic", "LlamaForSequenceClassification"])
def test_a_head_in_the_repos_own_code_is_kept(name, source, own_code, make, refusal):
    edit_json(source, architectures=[name], auto_map={"AutoModel": f"critic.{name}"})
    put(source, {"critic.py": OWN_HEAD.format(name=name)})
    with adapters.editing_tensors(source, WEIGHTS) as tensors:
        tensors["v_head.weight"] = tensors.pop("lm_head.weight")[:32]
    assert "--trust-remote-code" in refusal(source)
    out = make(source, type="int8", trust_remote_code=True)
    assert stock.config_of(out)["architectures"] == [name]
    assert distance(out, source, tf.AutoModel, trust_remote_code=True) < 0.05


def test_an_own_class_that_a_stock_one_fits_needs_no_trust_and_keeps_its_name(source, make):
    name = "FasterLlamaForCausalLM"
    edit_json(source, architectures=[name], auto_map={"AutoModelForCausalLM": f"fast.{name}"})
    out = make(put(source, {"fast.py": "raise SystemExit"}), type="int8")
    assert stock.config_of(out)["architectures"] == [name]
    assert "was not run" in " ".join(make.report.notes)


def test_an_adapter_merges_into_a_model_with_its_own_code(tuned, own_code, make):
    offered = {"AutoConfig": "kiln.KilnConfig", "AutoModelForCausalLM": "kiln.KilnForCausalLM"}
    edit_json(tuned.base, model_type="kiln", architectures=["KilnForCausalLM"], auto_map=offered)
    put(tuned.base, {"kiln.py": OWN_TYPE})
    out = make(tuned.base, adapter=tuned.folder, type="none", dtype="fp32", trust_remote_code=True)
    model = tf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert tiny.distance(tiny.outputs(model), tiny.outputs(tuned.model)) < 1e-4


@pytest.mark.parametrize(
    "named",
    [["FSDPLlamaForSequenceClassification"], ["LLaMAForSequenceClassification"], ["Judge"], None],
)
def test_a_classifier_under_any_name_stays_a_classifier(named, make, tmp_path):
    source = tiny.save(tmp_path / "source", "llama_classifier", tie_word_embeddings=True)
    out = make(edit_json(source, architectures=named), type="int8")
    assert type(stock.load(out)) is tf.LlamaForSequenceClassification
    assert distance(out, source, tf.AutoModelForSequenceClassification) < 0.1


@pytest.mark.parametrize(("prefix", "kind"), [("bert.", "int8"), ("", "w8a16")])
def test_a_bare_encoder_with_a_name_and_a_layer_of_its_own_keeps_both(prefix, kind, make, tmp_path):
    source = edit_json(tiny.save(tmp_path / "source", "bert"), architectures=["HF_ColBERT"])
    with adapters.editing_tensors(source, WEIGHTS) as tensors:
        tensors |= {prefix + key: tensors.pop(key) for key in list(tensors)}
        tensors["linear.weight"] = projection = torch.randn(32, 64)
    out = make(source, type=kind)
    assert stock.config_of(out)["architectures"] == ["HF_ColBERT"]
    assert stock.tensors_of(out)["linear.weight"].equal(projection)
    assert distance(out, source, tf.AutoModel) < 0.05
    assert distance(make(out, type="none"), source, tf.AutoModel) < 0.05


@pytest.mark.parametrize(
    "stale",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"load_in_8bit": True},
        {"quant_method": "awq", "bits": 4, "version": "gemv"},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"quant_method": "mxfp4"},
    ],
)
def test_a_stale_quantization_config_gives_the_dense_models_output(
    stale, source, tiny_folder, make
):
    out = make(edit_json(source, quantization_config=stale))
    assert "every weight is dense" in make.report.notes[0]
    clean = make(tiny_folder())
    assert all((out / n).read_bytes() == (clean / n).read_bytes() for n in (WEIGHTS, "config.json"))


@pytest.mark.parametrize(
    ("method", "shape"), [("fp8", ()), ("fp8", (1,)), ("fbgemm_fp8", (-1, 1)), ("modelopt", ())]
)
def test_fp8_with_a_scale_for_each_tensor_or_row_is_restored(method, shape, source, make):
    expected = {}
    with adapters.editing_tensors(source, WEIGHTS) as tensors:
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            peaks = tensors[key].float().abs().amax(1)
            scale = (peaks if len(shape) == 2 else peaks.max()).reshape(shape) / 448
            tensors[key] = (tensors[key].float() / scale).to(torch.float8_e4m3fn)
            tensors |= {f"{key}_scale": scale, key.replace("weight", "input_scale"): torch.ones(())}
            expected[key] = (tensors[key].float() * scale).bfloat16()
    out = make(edit_json(source, quantization_config={"quant_method": method}), type="none")
    restored = stock.load(out).state_dict()
    assert all(torch.equal(restored[key], values) for key, values in expected.items())


@pytest.mark.parametrize("kind", ["nf4", "w8a16"])
def test_a_multimodal_output_loads_as_its_text_half(kind, make, tmp_path):
    text = tiny.DECODER | {"layer_types": ["full_attention"] * 2}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = tf.Qwen3_5Config(text_config=text, vision_config=tower | {"out_hidden_size": 64})
    torch.manual_seed(0)
    tf.Qwen3_5ForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path / "source")
    out = make(tmp_path / "source", type=kind, keep="layers.1.mlp.down_proj")
    for loader in (tf.AutoModelForCausalLM, tf.AutoModel):
        assert distance(out, tmp_path / "source", loader) < 0.35


def test_an_output_loads_without_its_head_as_embedding_libraries_load_it(make, tmp_path):
    torch.manual_seed(0)
    tf.BertForMaskedLM(tf.BertConfig(**tiny.BERT)).save_pretrained(tmp_path / "source")
    out = make(tmp_path / "source", keep="layer.1.output.dense")
    assert distance(out, tmp_path / "source", tf.AutoModel) < 0.2


def test_the_snippet_runs_whatever_the_tokenizer_returns(source, make, monkeypatch, capsys):
    edit_json(source, "tokenizer_config.json", model_input_names=["input_ids", "token_type_ids"])
    out = make(source)
    monkeypatch.chdir(out.parent)
    card = (out / "README.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert "The capital of France is" in capsys.readouterr().out
