import pytest
import torch
import transformers as tf

import bitkiln
from bitkiln.formats import encoder
from support import stock, tiny


def saved_by_stock(source, folder, kind, skip, dtype="auto", **options):
    config = stock.bitsandbytes_config(kind, skip, **options)
    stock.load(source, quantization_config=config, dtype=dtype).save_pretrained(folder)
    return folder


def assert_same_tensors(found, expected):
    found, expected = stock.tensors_of(found), stock.tensors_of(expected)
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert found[key].dtype == tensor.dtype, key
        assert found[key].shape == tensor.shape, key
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (found[key], tensor))), key


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("double_quant", [True, False])
@pytest.mark.parametrize(
    ("dtype", "storage"), [("bfloat16", "uint8"), ("float16", "float16"), ("float32", "bfloat16")]
)
def test_four_bit_files_equal_stocks(
    kind, double_quant, dtype, storage, tiny_folder, make, tmp_path
):
    out = make(
        tiny_folder(), type=kind, double_quant=double_quant, dtype=dtype, quant_storage=storage
    )
    options = {
        "bnb_4bit_use_double_quant": double_quant,
        "bnb_4bit_quant_storage": storage,
        "bnb_4bit_compute_dtype": "float16" if dtype == "float16" else "bfloat16",
    }
    theirs = saved_by_stock(tiny_folder(), tmp_path / "stock", kind, ["lm_head"], dtype, **options)
    assert_same_tensors(out, theirs)
    configs = [stock.config_of(folder)["quantization_config"] for folder in (out, theirs)]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("name", "kind"), [("llama", "int8"), ("gpt2", "int8"), ("gpt2", "nf4")])
def test_int8_and_conv1d_files_equal_stocks(name, kind, dtype, make, tmp_path):
    source = tiny.save(tmp_path / "source", name, dtype=dtype)
    theirs = saved_by_stock(source, tmp_path / "stock", kind, None)
    assert_same_tensors(make(source, type=kind), theirs)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_matrix_of_many_chunks_equals_stocks(name, tiny_folder, make, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "CHUNK", 64 * 7)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    theirs = saved_by_stock(tiny_folder(name), tmp_path / "stock", "nf4", None)
    assert_same_tensors(make(tiny_folder(name), type="nf4"), theirs)


def dense_linears(model):
    return {name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear}


def skip_list(out):
    return stock.config_of(out)["quantization_config"]["llm_int8_skip_modules"]


def skipped_by_vllm(module, entries):
    """The plugin's rule: a whole component, or a dotted prefix."""
    parts = module.split(".")
    prefixes = {".".join(parts[: end + 1]) for end in range(len(parts))}
    return bool((prefixes | set(parts)) & set(entries))


def test_keep_list_still_leaves_tied_head_dense(tiny_folder, make):
    model = stock.load(make(tiny_folder("tied_llama"), keep=["layers.0.mlp.down_proj"]))
    assert dense_linears(model) == {"lm_head", "model.layers.0.mlp.down_proj"}
    assert tiny.outputs(model).isfinite().all()


def test_keeping_one_part_of_a_fused_layer_keeps_it_whole_for_vllm(tiny_folder, make):
    out = make(tiny_folder(), keep="layers.1.*.q_proj")
    attention = {f"model.layers.1.self_attn.{name}_proj" for name in "qkv"}
    assert dense_linears(stock.load(out)) == {"lm_head", *attention}
    assert skipped_by_vllm("model.layers.1.self_attn.qkv_proj", skip_list(out))
    for module in ("model.layers.0.self_attn.qkv_proj", "model.layers.1.self_attn.o_proj"):
        assert not skipped_by_vllm(module, skip_list(out))


def test_tower_and_projector_stay_dense_under_both_loaders_names(tiny_folder, make):
    out = make(tiny_folder("llava"), keep="language_model.layers.0.mlp")
    model = stock.load(out)
    dense = dense_linears(model)
    assert {
        n for n in dense_linears(stock.load(tiny_folder("llava"))) if "language" not in n
    } < dense
    for module in (
        "vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj",
        "multi_modal_projector.linear_1",
        "language_model.lm_head",
        "language_model.model.layers.0.mlp.gate_up_proj",
    ):
        assert skipped_by_vllm(module, skip_list(out)), module
    assert not skipped_by_vllm("language_model.model.layers.1.mlp.gate_up_proj", skip_list(out))
    ids = torch.tensor([[1, 3, 3, 3, 3, 9]])
    with torch.no_grad():
        found, expected = (
            m(input_ids=ids, pixel_values=torch.ones(1, 3, 16, 16).bfloat16()).logits
            for m in (model, stock.load(tiny_folder("llava")))
        )
    assert tiny.distance(found, expected) < 0.3


def test_a_dense_layer_whose_name_ends_another_does_not_skip_that_one(make, tmp_path):
    config = tf.EsmConfig(**tiny.BERT, position_embedding_type="rotary")
    tf.EsmModel(config).save_pretrained(tmp_path / "source")
    model = stock.load(make(tmp_path / "source"))
    assert not any(name.startswith("encoder.") for name in dense_linears(model))


def test_widths_that_bitsandbytes_mishandles_get_a_smaller_block_or_stay_dense(make, tmp_path):
    for width, dense in ((96, set()), (200, {"gate_proj", "up_proj", "down_proj"})):
        source = tiny.save(tmp_path / str(width), intermediate_size=width)
        model = stock.load(make(source))
        assert {name.rpartition(".")[2] for name in dense_linears(model)} == {"lm_head", *dense}
        assert tiny.distance(tiny.outputs(model), tiny.outputs(stock.load(source))) < 0.3


def test_t5_output_projections_stay_in_fp32_under_fp16(make, tmp_path):
    source = tiny.save(tmp_path / "source", "t5", dtype=torch.float32)
    tensors = stock.tensors_of(make(source, type="int8", dtype="fp16"))
    assert {t.dtype for key, t in tensors.items() if ".wo." in key} == {torch.float32}
    assert tensors["shared.weight"].dtype == torch.float16


def test_layers_whose_weights_the_model_reads_directly_stay_dense(make, tmp_path):
    config = tf.MambaConfig(vocab_size=288, hidden_size=64, num_hidden_layers=2, time_step_rank=32)
    torch.manual_seed(0)
    original = tf.MambaForCausalLM(config).eval()
    original.save_pretrained(tmp_path / "source")
    model = stock.load(make(tmp_path / "source"))
    assert "backbone.layers.0.mixer.dt_proj" in dense_linears(model)
    assert tiny.distance(tiny.outputs(model), tiny.outputs(original)) < 0.3


def test_the_plan_says_what_other_storage_costs(tiny_folder):
    plan = bitkiln.plan(tiny_folder(), quant_storage="bf16")
    assert "not vLLM" in plan.loads_in
    assert any("FSDP" in note for note in plan.notes)


def test_experts_are_refused_with_a_type_that_works(tiny_folder, refusal):
    assert "--type w4a16 or fp8" in refusal(tiny_folder("mixtral"))
