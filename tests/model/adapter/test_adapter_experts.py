import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from bitkiln.records.errors import BitkilnError
from support import adapters, tiny

FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "gate_up_proj"]}
CASES = {
    "both parameters": FUSED,
    "one parameter": FUSED | {"target_parameters": ["mlp.experts.gate_up_proj"]},
    "patterns": FUSED
    | {"rank_pattern": {"gate_up_proj": 2}, "alpha_pattern": {r"1\..*down_proj": 9}},
    "router": FUSED | {"target_parameters": ["gate.weight"]},
    "all linear": {"target_modules": "all-linear"},
    "trained whole": {"target_modules": ["o_proj"], "modules_to_save": ["layers.1.mlp"]},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "deepseek_v3"])
def test_adapter_on_fused_experts_reaches_each_experts_file_key(name, case, tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name), **CASES[case])
    adapters.check_merge(tuned)


@pytest.mark.parametrize("width", [32, 64, 128], ids=["square gate_up", "square down", "neither"])
@pytest.mark.parametrize("per_expert", [True, False])
def test_experts_of_any_shape_stored_either_way(width, per_expert, tmp_path):
    model = tiny.build("qwen3_moe", moe_intermediate_size=width)
    model.save_pretrained(tmp_path / "base", save_original_format=per_expert)
    tuned = adapters.save(tmp_path / "adapter", tmp_path / "base", **FUSED)
    adapters.check_merge(tuned)


@pytest.mark.parametrize("version", [None, "0.18.1", "0.19.0"])
def test_older_peft_had_the_factors_the_other_way_round(version, tmp_path):
    base = tiny.save(tmp_path / "base", "qwen3_moe", moe_intermediate_size=32)
    tuned = adapters.save(tmp_path / "adapter", base, **FUSED)
    adapters.edit_config(tuned.folder, peft_version=version)
    with adapters.editing_tensors(tuned.folder) as tensors:
        for first in [key for key in tensors if "experts" in key and "lora_A" in key]:
            second = first.replace("lora_A", "lora_B")
            down, up = tensors[first].view(4, 4, -1), tensors[second].view(-1, 4, 4)
            tensors[first] = up.permute(2, 1, 0).flatten(0, 1)
            tensors[second] = down.permute(2, 1, 0).flatten(1)
    adapters.check_merge(tuned)


def per_expert_adapter(base, folder, projections):
    """As saved while transformers still had a module for each expert."""
    tuned = adapters.save(folder, base, target_modules=["q_proj"])
    adapters.edit_config(folder, target_modules=["q_proj", "gate", *projections])
    with adapters.editing_tensors(folder) as tensors:
        for key, weight in load_file(base / "model.safetensors").items():
            layer = "base_model.model." + key.removesuffix(".weight")
            if layer.endswith((".gate", *projections)):
                tensors[f"{layer}.lora_A.weight"] = 0.1 * torch.randn(4, weight.shape[1])
                tensors[f"{layer}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 4)
    return tuned


@pytest.mark.parametrize(
    ("name", "projections"),
    [("mixtral", ["w1", "w2", "w3"]), ("qwen3_moe", ["gate_proj", "up_proj", "down_proj"])],
)
def test_adapter_with_a_key_for_each_expert(name, projections, tiny_folder, tmp_path):
    tuned = per_expert_adapter(tiny_folder(name), tmp_path / "adapter", projections)
    tuned.model = peft.PeftModel.from_pretrained(adapters.load(tuned.base), tuned.folder)
    adapters.check_merge(tuned)


def test_expert_that_the_base_lacks_is_refused(tiny_folder, tmp_path):
    tuned = per_expert_adapter(tiny_folder("mixtral"), tmp_path / "adapter", ["w2"])
    adapters.rename_keys(tuned.folder, lambda key: key.replace("experts.3", "experts.4"))
    with pytest.raises(BitkilnError, match=r"experts\.4\.w2.* matches no expert"):
        adapters.merge(tuned.base, tuned.folder)


def test_fewer_target_parameters_than_factors_is_refused(tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder("mixtral"), **FUSED)
    adapters.edit_config(tuned.folder, target_parameters=["down_proj"])
    with pytest.raises(BitkilnError, match="matches none of the target_parameters"):
        adapters.merge(tuned.base, tuned.folder)


def test_experts_kept_as_inputs_by_outputs(tmp_path):
    sizes = {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    tf.GptOssForCausalLM(tf.GptOssConfig(**tiny.DECODER | sizes)).save_pretrained(tmp_path / "base")
    adapters.check_merge(adapters.save(tmp_path / "adapter", tmp_path / "base", **FUSED))
