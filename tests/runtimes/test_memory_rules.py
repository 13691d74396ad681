"""Plans for models of real shapes, and the settings that their run lines carry."""

import json
import struct

import pytest
import transformers as tf

import bitkiln
from bitkiln.model.skeleton import Skeleton
from support import tiny

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8, "num_hidden_layers": 2, "vocab_size": 1024}
QWEN_72B = LLAMA | {"hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64}
QWEN_7B = LLAMA | {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
QWEN_7B |= {"num_key_value_heads": 4}
EXPERTS = LLAMA | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 4}


@pytest.fixture
def weightless(tmp_path):
    """A checkpoint whose weights are a hole in the file."""

    def saved(stem, **sizes):
        config = getattr(tf, f"{stem}Config")(architectures=[f"{stem}ForCausalLM"], **sizes)
        config.save_pretrained(folder := tmp_path / stem)
        tiny.tokenizer().save_pretrained(folder)
        header, end = {}, 0
        for key, tensor in Skeleton(json.loads(config.to_json_string())).tensors.items():
            span = [end, end := end + 2 * tensor.numel()]
            header[key] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": span}
        text = json.dumps(header).encode()
        with (folder / "model.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(8 + len(text) + end)
        return folder

    return saved


@pytest.mark.parametrize(
    ("stem", "sizes", "gpus", "group"),
    [
        ("Llama", LLAMA, None, 128),
        # Its heads allow four GPUs at most.
        ("Qwen2", QWEN_7B, None, 128),
        *[("Qwen2", QWEN_72B, gpus, size) for gpus, size in ((None, 32), (1, 128), (2, 64))],
        *[("Qwen3Moe", EXPERTS, gpus, size) for gpus, size in ((None, 32), (2, 128), (4, 64))],
    ],
)
def test_the_group_size_splits_over_the_gpus(stem, sizes, gpus, group, weightless):
    plan = bitkiln.plan(weightless(stem, **sizes), runtime="vllm", gpus=gpus)
    assert (plan.recipe.type, plan.groups) == ("w4a16", [group])


def test_what_no_group_splits_is_refused_or_gets_another_type(weightless):
    source = weightless("Qwen2", **QWEN_72B)
    assert bitkiln.plan(source, runtime="vllm", gpus=8).recipe.type == "fp8"
    with pytest.raises(bitkiln.BitkilnError, match="29,568 inputs, which 8 GPUs cannot share"):
        bitkiln.plan(source, runtime="vllm", type="w4a16", gpus=8)
    with pytest.raises(bitkiln.BitkilnError, match="heads cannot be shared evenly by 3"):
        bitkiln.plan(source, runtime="sglang", fit="3x24GB")


@pytest.mark.parametrize("typed", ["2x48GB", "2 X 48 gb", "48GB*2", "2\u00d748"])
def test_several_gpus_as_people_type_them(typed, tiny_folder):
    plan = bitkiln.plan(tiny_folder(), runtime="ollama", fit=typed)
    assert (plan.choice.memory.device, plan.serving.gpus) == (96 * 10**9, 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"runtime": "vllm", "fit": "2x48GB", "gpus": 4}, "names 2 GPUs"),
        ({"runtime": "vllm", "fit": "48GB", "mac": True}, "no Mac's GPU"),
        ({"runtime": "mlx", "fit": "2x48GB"}, "A Mac has one GPU"),
        ({"runtime": "vllm", "gpus": 0}, "from 1 to"),
        ({"runtime": "ollama", "mac": True}, "counts only towards"),
        ({"runtime": "transformers", "context": 512}, "counts only towards"),
    ],
)
def test_devices_that_make_no_sense_are_refused(options, cause, tiny_folder, refusal):
    assert cause in refusal(tiny_folder(), **options)


@pytest.mark.parametrize(
    ("runtime", "more", "words"),
    [
        ("vllm", {"gpus": 2}, "--max-model-len 700 --tensor-parallel-size 2"),
        ("sglang", {"gpus": 2}, "--context-length 700 --tp 2 --mem-fraction-static 0.69"),
        ("llama.cpp", {}, "-c 700"),
        ("lmstudio", {}, "lms load -c 700"),
        ("lmstudio", {"type": "mlx4"}, "lms load -c 700"),
        ("mlx", {}, "--max-kv-size 700"),
    ],
)
def test_a_line_carries_what_its_rule_assumed(runtime, more, words, tiny_folder, make):
    make(tiny_folder(), runtime=runtime, fit="24GB", context=700, **more)
    assert words in make.report.run_line


@pytest.mark.parametrize("runtime", ["ollama", "lmstudio", "llama.cpp"])
def test_a_mac_keeps_a_third_from_every_runtime(runtime, tiny_folder):
    pc, mac = (
        bitkiln.plan(tiny_folder(), runtime=runtime, fit="18GB", mac=on).choice.memory
        for on in (False, True)
    )
    assert (mac.reserve, mac.needed - mac.reserve) == (6 * 10**9, pc.needed - pc.reserve)


@pytest.mark.parametrize(
    ("name", "sliding"),
    [
        ("mistral", {"vllm"}),
        ("gemma2", {"vllm", "llama.cpp"}),
        ("gemma3", {"vllm", "llama.cpp", "ollama", "mlx"}),
    ],
)
def test_only_a_window_that_the_runtime_applies_is_counted(name, sliding, tmp_path):
    source = tiny.save(tmp_path, name, tie_word_embeddings=True)

    def cache(runtime):
        options = {"runtime": runtime, "fit": "80GB", "context": 65536}
        return bitkiln.plan(source, **options).choice.memory.kv_cache

    runtimes = ("vllm", "llama.cpp", "ollama", "mlx")
    assert {own for own in runtimes if cache(own) < cache("sglang")} == sliding


def test_gpt_oss_is_not_offered_to_loaders_and_kernels_that_fail_on_it(weightless):
    source = weightless("GptOss", num_hidden_layers=2, num_local_experts=4, vocab_size=1024)
    with pytest.raises(bitkiln.BitkilnError, match="would skip the experts"):
        bitkiln.plan(source, runtime="sglang")
    choice = bitkiln.plan(source, runtime="vllm").choice
    assert "2,880" in choice.why.partition(". ")[0]
    assert not any("SGLang" in row.loads_in for row in choice.candidates)
