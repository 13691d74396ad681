import random

import pytest
import torch

from support import adapters, tiny

GPT2 = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
KINDS = {
    "plain": ("llama", {}),
    "all linear": ("qwen3", {"target_modules": "all-linear"}),
    "by pattern": ("llama", {"target_modules": r".*\.1\..*\.(k|up)_proj"}),
    "some layers": ("llama", {"layers_to_transform": [1], "exclude_modules": ["v_proj"]}),
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("qwen2", {"use_dora": True}),
    "conv1d": ("gpt2", GPT2),
    "conv1d with the flag unset": ("gpt2", GPT2 | {"fan_in_fan_out": False}),
    "dora on conv1d": ("gpt2", GPT2 | {"use_dora": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "dora on embedding": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "patterns": (
        "llama",
        {
            "rank_pattern": {"layers.1.self_attn.q_proj": 2, "q_proj": 8, "proj": 1},
            "alpha_pattern": {r"^model\.layers\.0\..*_proj": 20, "v_proj|down_proj": 1.5},
        },
    ),
    "modules to save": ("llama", {"modules_to_save": ["norm", "lm_head", "layers.0.mlp"]}),
    "all biases": ("phi", {"bias": "all", "modules_to_save": ["lm_head"]}),
    "adapted layers' biases": ("qwen2", {"bias": "lora_only"}),
    "lora bias": ("phi", {"lora_bias": True, "use_rslora": True, "bias": "lora_only"}),
    "tokens": ("llama", {"trainable_token_indices": list(range(200, 4, -3))}),
    "fused projections": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "renamed head": ("gpt_neox", {"target_modules": "all-linear", "embeddings": True}),
    "encoder-decoder": ("t5", {"target_modules": ["q", "v", "wo"]}),
    "matrix as a parameter": (
        "gpt2",
        {"target_modules": [], "target_parameters": ["attn.c_proj.weight", "c_fc.weight"]},
    ),
    **{
        f"{init} start": ("llama", {"init_lora_weights": init})
        for init in ("gaussian", "orthogonal", "mica", "nora")
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_merge_gives_pefts_outputs_and_weights(kind, tiny_folder, tmp_path):
    name, options = KINDS[kind]
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name), **options)
    found = adapters.check_merge(tuned).state_dict()
    torch.testing.assert_close(found, tuned.merged().state_dict(), atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_options_gives_pefts_outputs(seed, tiny_folder, tmp_path):
    draw = random.Random(seed)
    layers = ["q_proj", "k_proj", "o_proj", "up_proj", "embed_tokens", "lm_head"]
    patterns = [*layers, r"0\.self_attn\..*", r"^model.layers.1.mlp.up_proj", "_proj", "[qk]_proj"]
    targets = draw.sample(layers, 3)
    tuned = adapters.save(
        tmp_path / "adapter",
        tiny_folder(draw.choice(["qwen2", "tied_llama", "gemma"])),
        seed=seed,
        vocabulary=draw.choice([None, 300]),
        target_modules=[*targets, "v_proj"] if seed % 2 else ["v_proj", *layers],
        r=draw.randint(1, 9),
        use_rslora=draw.random() < 0.5,
        use_dora=draw.random() < 0.5,
        rank_pattern={name: draw.randint(1, 9) for name in draw.sample(patterns, 3)},
        alpha_pattern={name: draw.uniform(1, 9) for name in draw.sample(patterns, 3)},
        modules_to_save=draw.choice([None, ["norm"]]),
    )
    adapters.check_merge(tuned)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(("name", "layer"), [("whisper", "conv2"), ("llava", "patch_embedding")])
def test_convolutions_get_pefts_weights(name, layer, dora, tiny_folder, tmp_path):
    base = tiny_folder(name)
    tuned = adapters.save(tmp_path / "adapter", base, target_modules=[layer], use_dora=dora)
    found = adapters.load_merged(tuned).state_dict()
    torch.testing.assert_close(found, tuned.merged().state_dict(), atol=2e-6, rtol=1e-5)
    before = adapters.load(base).state_dict()
    assert any(not torch.equal(found[path], before[path]) for path in found if layer in path)


def test_half_precision_factors_are_multiplied_in_fp32(tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder())
    with adapters.editing_tensors(tuned.folder) as tensors:
        tensors.update({key: value.bfloat16() for key, value in tensors.items()})
    for parameter in tuned.model.parameters():
        parameter.copy_(parameter.bfloat16())
    adapters.check_merge(tuned)


@pytest.mark.parametrize("name", ["llama", "tied_llama"])
def test_tiny_models_change_far_more_than_rounding_does(name, tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name))
    assert tiny.distance(tiny.outputs(adapters.load(tuned.base)), tiny.outputs(tuned.model)) > 0.4
