import pytest
import torch
import transformers as tf

from bitkiln import BitkilnError
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.capture import find_groups, watch_all
from bitkiln.model.walk.gradients import attention_gradients
from bitkiln.model.walk.replay import BatchState, Replay
from bitkiln.planning.rehearsal.verdicts import PROVEN
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.find import open_weights
from support import families, stock, tiny

TEXT = [*tiny.CAUSAL, *tiny.MIXTURES, *tiny.OTHER_TEXT, "bert_classifier"]
FOR_LLAMA_CPP = {
    **{name: name for name in ("gpt_oss", "granitemoe", "lfm2", "stablelm")},
    **{f"{name}_text": name for name in ("gemma4", "qwen3_5", "qwen3_5_moe")},
    **{"gemma4": None, "qwen3_5": None},
}
"""The tiny family of each model type. Those without one are multimodal."""


def replay_of(folder):
    tensors = open_weights(FolderRepo(folder), pickles=False)
    return Replay(Skeleton(stock.config_of(folder)), tensors, torch.device("cpu"))


def groups_of(replay, state, layers):
    return find_groups(replay, 0, watch_all(replay, 0, state, layers), layers)


def walk(replay, state):
    for index in range(len(replay.blocks)):
        with replay.loaded(index):
            # Calibration runs a block many times on one state, which must leave no trace.
            replay.step(state)
            state = replay.step(state)
    return replay.logits(state)


@pytest.mark.parametrize("name", TEXT)
def test_the_walk_equals_the_stock_forward_pass(name, tiny_folder):
    model = stock.load(tiny_folder(name), dtype=torch.float32)
    logits = walk(replay_of(tiny_folder(name)), BatchState(tiny.inputs(model)))
    assert tiny.distance(logits, tiny.outputs(model)) < 1e-5


@pytest.mark.parametrize("model_type", FOR_LLAMA_CPP)
def test_the_walk_is_right_for_the_other_families_of_llama_cpp(model_type, tmp_path):
    name = FOR_LLAMA_CPP[model_type]
    model = families.build(name) if name else families.multimodal(model_type)
    model.save_pretrained(tmp_path)
    assert stock.config_of(tmp_path)["model_type"] == model_type
    logits = walk(replay_of(tmp_path), BatchState(tiny.inputs(model)))
    assert tiny.distance(logits, tiny.outputs(model)) < 1e-5


def test_only_what_the_suite_proves_skips_the_rehearsal(tiny_folder):
    proven = {stock.config_of(tiny_folder(name))["model_type"] for name in tiny.ARCHITECTURES}
    assert proven == PROVEN


def test_only_one_block_is_in_memory_and_no_tower(tiny_folder):
    replay = replay_of(tiny_folder("llava"))

    def held():
        parameters = replay.skeleton.module.named_parameters()
        return {
            path
            for path, p in parameters
            if not p.is_meta and p.numel() and ("layers" in path or "vision" in path)
        }

    with replay.loaded(1):
        assert held()
        assert all(path.startswith("model.language_model.layers.1.") for path in held())
    assert not held()


def test_a_block_that_runs_twice_fails_loudly(tmp_path):
    config = tf.AlbertConfig(**tiny.BERT, embedding_size=64)
    tf.AlbertForMaskedLM(config).save_pretrained(tmp_path)
    with pytest.raises(BitkilnError, match="exactly once"):
        walk(replay_of(tmp_path), BatchState({"input_ids": torch.tensor([[4, 5, 6]])}))


@pytest.mark.parametrize(("name", "adds"), [("llama", [0, 1, 0, 2]), ("gemma2", [0, 0, 0, 0])])
def test_stages_group_layers_by_input_and_find_those_that_add_to_the_stream(
    name, adds, tiny_folder
):
    replay = replay_of(tiny_folder(name))
    layers = [path for path in replay.skeleton.linears if ".layers.0." in path]
    with replay.loaded(0):
        stages = groups_of(replay, BatchState({"input_ids": torch.tensor([[4, 5, 6]])}), layers)
    found = [[layer.rpartition(".")[2][:-5] for layer in stage.layers] for stage in stages]
    assert found == [["q", "k", "v"], ["o"], ["gate", "up"], ["down"]]
    assert [len(stage.stream) for stage in stages] == adds


@pytest.mark.parametrize("name", ["gpt_neox", "phi", "cohere"])
@pytest.mark.parametrize("bf16", [False, True])
def test_attention_and_mlp_side_by_side_add_to_the_stream_together(name, bf16, tiny_folder):
    replay = replay_of(tiny_folder(name))
    layers = [path for path in replay.skeleton.linears if ".layers.0." in path]
    with replay.loaded(0), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        groups = groups_of(replay, BatchState({"input_ids": torch.tensor([[4, 5, 6]])}), layers)
    (attention, mlp), *others = [group.stream for group in groups if group.stream]
    assert attention.endswith(("dense", "o_proj"))
    assert (mlp,) == groups[-1].layers
    assert not others


@pytest.mark.parametrize("name", sorted(PROVEN & set(TEXT)))
def test_what_feeds_an_attention_has_gradients(name, tiny_folder):
    replay = replay_of(tiny_folder(name))
    state = BatchState(tiny.inputs(replay.skeleton.module))
    layers = [path for path in replay.skeleton.linears if path.startswith(replay.blocks[0] + ".")]
    with replay.loaded(0):
        first = groups_of(replay, state, layers)[0].layers
        gradients = attention_gradients(replay, state, first)
    for layer, gradient in zip(first, gradients, strict=True):
        assert gradient is None if ".mlp." in layer else len(gradient) == 48 and gradient.any()
