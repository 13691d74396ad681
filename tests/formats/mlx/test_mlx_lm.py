"""Types and families, each judged by mlx-lm."""

import json

import pytest
import torch
from safetensors import safe_open

import bitkiln
from bitkiln.formats.mlx import BITS
from bitkiln.formats.mlx.families import FAMILIES
from bitkiln.formats.mlx.towers import TOWERS
from support import families, mlx, stock, tiny, towers


def rope(**settings):
    return {"rope_parameters": {"rope_theta": 300.0, "rope_type": "default"} | settings}


SHORT = {"original_max_position_embeddings": 16, "factor": 64.0}
LLAMA3 = rope(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
GEMMA3 = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
FACTORS = {side: [1.0 + n for n in range(12)] for side in ("short_factor", "long_factor")}
# Settings that are not mlx-lm's defaults, so that one which does not reach it shows.
MODELS = {
    "llama": LLAMA3 | {"attention_bias": True, "mlp_bias": True, "head_dim": 64},
    "tied_llama": rope(rope_type="linear", factor=4.0),
    "mistral": rope() | {"sliding_window": None},
    "ministral3": {},
    "qwen2": rope(rope_type="yarn", **SHORT),
    "qwen3": rope() | {"tie_word_embeddings": True},
    "smollm3": rope() | {"no_rope_layers": [1, 0]},
    "granite": rope() | {"embedding_multiplier": 3.0, "attention_multiplier": 0.3},
    "gemma": rope() | {"tie_word_embeddings": True},
    "gemma2": rope() | {"tie_word_embeddings": True, "sliding_window": 64},
    "gemma3": {"rope_parameters": GEMMA3, "query_pre_attn_scalar": 16},
    "gemma3_vision": {},
    "mistral3": {},
    "phi": rope(partial_rotary_factor=0.25),
    "phi3": rope(rope_type="longrope", partial_rotary_factor=0.75, **FACTORS)
    | {"original_max_position_embeddings": 128, "tie_word_embeddings": True},
    "qwen3_moe": rope() | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "mixtral": rope(),
    "granitemoe": rope() | {"tie_word_embeddings": True},
    "qwen3_5_text": rope(partial_rotary_factor=0.5),
    "qwen3_5_moe_text": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
}
# mlx-lm rounds the ends of YaRN's ramp, and the plan says so.
GPT_OSS = rope(rope_type="yarn", factor=32.0, original_max_position_embeddings=4096)
AS_FOR_LLAMA_CPP = (
    *("olmo2", "olmo3", "cohere", "cohere2", "glm4", "glm4_moe", "glm4_moe_lite", "deepseek_v3"),
    *("minimax_m2", "qwen3_next", "lfm2", "granite_hybrid_moe", "gemma4", "gemma4_moe"),
    *("granite_hybrid", "gemma4_unified", "llama4", "nemotron_h", "nemotron_h_moe"),
)
WITH_TOWERS = towers.MODELS | towers.UNIFIED
SEEING = [f"{name} sees" for name in WITH_TOWERS if name not in ("gemma3", "mistral3", "qwen3_5")]
NAMES = [*MODELS, "gpt_oss", *AS_FOR_LLAMA_CPP, *SEEING]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    mlx.libraries()
    root = tmp_path_factory.mktemp("mlx")

    def folder(name):
        if (root / name).exists():
            return root / name
        if name in MODELS:
            return mlx.save(root / name, name, **MODELS[name])
        if name == "gpt_oss":
            families.save(root / name, name, **GPT_OSS)
            return root / name
        (towers if name in SEEING else families).save(root / name, name.removesuffix(" sees"))
        return root / name

    return folder


def decoded_logits(folder):
    return mlx.torch_logits(bitkiln.load(folder, dtype="fp32", device="cpu")[0])


def original_logits(folder):
    return mlx.torch_logits(stock.load(folder, dtype=torch.float32))


def assert_agrees(out):
    """Gemma's and Phi's GELUs are approximated differently; all else agrees to 1e-5."""
    found = mlx.logits(out)
    assert tiny.distance(found, decoded_logits(out)) < 5e-4
    return found


def typical_distance(found, expected):
    """That of the median token, since rounding may send one that is near a tie to other experts."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_every_family_is_judged(model):
    configs = [config_of(model(name)) for name in NAMES]
    assert {config["model_type"] for config in configs} == {*FAMILIES, *TOWERS}


@pytest.mark.parametrize("name", NAMES)
def test_mlx_lm_computes_the_original_and_what_bitkiln_decodes(name, model, make):
    only_in_mlx_vlm = name.startswith(("idefics3", "smolvlm", "lfm2_vl"))
    out = make(model(name), type="mlx8", group_size=32, text_only=only_in_mlx_vlm)
    assert typical_distance(assert_agrees(out), original_logits(model(name))) < 0.03


def test_gpt_oss_keeps_its_published_experts(tmp_path, make):
    mlx.libraries()
    original = families.save_in_mxfp4(tmp_path / "source", **GPT_OSS)
    out = make(tmp_path / "source", type="mlx8", group_size=32)
    assert not make.report.warnings
    assert typical_distance(assert_agrees(out), mlx.torch_logits(original)) < 0.03
    restored = bitkiln.load(out, dtype="fp32", device="cpu")[0].state_dict()
    stacks = {key: tensor for key, tensor in original.state_dict().items() if tensor.ndim == 3}
    assert stacks and all(torch.equal(restored[key], stacks[key]) for key in stacks)


@pytest.mark.parametrize(("name", "wrapper"), [("llama4", None), ("deepseek_v3", "Kimi_K25")])
def test_a_model_whose_tower_is_not_written_gives_its_text_side(name, wrapper, tmp_path, make):
    mlx.libraries()
    families.multimodal(name, wrapper).save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    out = make(tmp_path / "source", type="mlx8", group_size=32)
    assert any("text side" in note for note in make.report.notes)
    assert typical_distance(assert_agrees(out), mlx.torch_logits(families.build(name))) < 0.03


@pytest.mark.parametrize("kind", BITS)
def test_every_type_loads_as_users_load_it(kind, model, make):
    out = make(model("tied_llama"), type=kind)
    assert tiny.distance(mlx.logits(out, wide=False), assert_agrees(out)) < 0.03
    assert config_of(out)["quantization"] == {
        "group_size": 64,
        "bits": BITS[kind],
        "mode": "affine",
    }
    assert make.report.bits_per_weight == BITS[kind] + 0.5


@pytest.mark.parametrize("name", ["tied_llama", "qwen3_moe", "granitemoe", "qwen3_5_moe"])
def test_calibrating_comes_closer_than_nearest(name, model, make, few_windows):
    kl = {}
    for method in ("nearest", "calibrated"):
        out = make(model(name), type="mlx3", method=method, measure=True)
        kl[method] = make.report.quality.kl
    assert_agrees(out)
    assert kl["calibrated"] < 0.9 * kl["nearest"]


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3_5_text"])
def test_names_and_shapes_are_those_of_mlx_lms_own_output(name, model, make, tmp_path):
    from mlx.utils import tree_flatten

    out = make(model(name), type="mlx")
    loaded, _ = mlx.libraries()[1].load(str(out))
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "mlx"}
        written = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    assert written == {key: list(array.shape) for key, array in tree_flatten(loaded.parameters())}
    for path, layer in loaded.named_modules():
        if hasattr(layer, "bits"):
            assert layer.bits == (8 if path.endswith((".gate", "router.layer")) else 4)
        elif not path.endswith(("in_proj_a", "in_proj_b")):
            assert not hasattr(layer, "to_quantized"), path


@pytest.mark.parametrize(
    ("name", "keep", "dense"),
    [
        ("tied_llama", "lm_head", "model.embed_tokens"),
        (
            "mixtral",
            "layers.1.mlp.experts.2.w3",
            "model.layers.1.block_sparse_moe.switch_mlp.up_proj",
        ),
        (
            "granitemoe",
            "layers.0.*.input_linear*",
            "model.layers.0.block_sparse_moe.switch_mlp.up_proj",
        ),
    ],
)
def test_kept_layers_stay_dense(name, keep, dense, model, make, few_windows):
    out = make(model(name), type="mlx8", keep=keep, method="calibrated", group_size=32)
    tensors = stock.tensors_of(out)
    assert tensors[f"{dense}.weight"].dtype == torch.bfloat16 and f"{dense}.scales" not in tensors
    assert typical_distance(assert_agrees(out), original_logits(model(name))) < 0.03


def test_experts_that_the_source_fuses_give_the_same_file(model, make, tmp_path):
    fused = tmp_path / "fused"
    stock.load(model("qwen3_moe")).save_pretrained(fused, save_original_format=False)
    assert any(key.endswith("gate_up_proj") for key in stock.tensors_of(fused))
    found, expected = (stock.tensors_of(make(s, type="mlx5")) for s in (fused, model("qwen3_moe")))
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key], expected[key]) for key in expected)


def test_a_stack_stays_in_one_of_many_shards(model, make, monkeypatch):
    monkeypatch.setattr("bitkiln.planning.cost.shards.SHARD_BYTES", 10_000)
    out = make(model("mixtral"), type="mlx4", dtype="fp16")
    assert len(list(out.glob("model-*.safetensors"))) > 5
    assert_agrees(out)


def test_layers_that_the_group_size_does_not_divide_take_a_smaller_one(model, make):
    out = make(model("qwen3"), type="mlx6", group_size=128)
    assert make.report.groups == (64, 128)
    assert any("have smaller groups" in note for note in make.report.notes)
    assert_agrees(out)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_TOWERS)
def test_mlx_vlm_gives_the_originals_logits_for_a_picture(name, tmp_path, make):
    utils, (mx, _) = pytest.importorskip("mlx_vlm.utils"), mlx.libraries()
    original = towers.save(tmp_path / name, name, **towers.marks(name))
    inputs = towers.tower_inputs(original, name, [0.5] * 3, [0.5] * 3)
    count = len(towers.features(original, inputs))
    ids = torch.tensor([[7, 8, towers.START, *[towers.PICTURE] * count, 9, 10, 11]])
    stated = "mm_token_type_ids" if "qwen" in name else "token_type_ids" * (name == "gemma3")
    kinds = {stated: (ids == towers.PICTURE).int()} if stated else {}
    expected = original(input_ids=ids, **inputs, **kinds).logits[0, -1]
    loaded = utils.load_model(make(tmp_path / name, type="mlx8", group_size=32))
    given = {key: mx.array(value.numpy()) for key, value in inputs.items()}
    found = loaded(mx.array(ids.numpy()), given.pop("pixel_values"), mask=None, **given).logits
    assert tiny.distance(mlx.as_torch(found)[0, -1], expected) < 0.05


def test_text_only_leaves_the_tower_out(model):
    plan = bitkiln.plan(model("gemma3_vision"), type="mlx", text_only=True)
    assert any("text side" in note for note in plan.notes)
    dropped = {weight.key.partition(".")[0] for weight in plan.weights if weight.action == "drop"}
    assert dropped == {"vision_tower", "multi_modal_projector"}


def test_the_plan_says_where_mlx_lm_has_no_sliding_window(tiny_folder):
    assert "beyond 8 tokens" in " ".join(bitkiln.plan(tiny_folder("mistral"), type="mlx").notes)
    assert "sliding" not in " ".join(bitkiln.plan(tiny_folder("gemma3"), type="mlx").notes)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gpt2", {}, "has not seen mlx-lm load GPT2LMHeadModel"),
        ("llama_classifier", {}, "has not seen"),
        ("llava", {}, "has not seen"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = relu"),
        ("qwen3", {"attention_bias": True}, "attention_bias = True"),
        ("qwen2", {"head_dim": 64}, "head_dim = 64"),
        ("qwen3_moe", rope(rope_type="yarn", **SHORT), "rope_type = yarn"),
        ("gemma", {}, "tie_word_embeddings = False"),
        ("gemma3", {"layer_types": ["full_attention", *["sliding_attention"] * 2]}, "pattern"),
    ],
)
def test_what_mlx_lm_would_get_wrong_is_refused(name, changes, words, tmp_path, refusal):
    message = refusal(tiny.save(tmp_path / "source", name, **changes), type="mlx4")
    assert words in message and "--type nf4" in message
