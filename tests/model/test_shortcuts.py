import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.capture import find_groups, watch, watch_all
from bitkiln.model.walk.replay import BatchState, Replay
from bitkiln.model.walk.shortcuts import Shortcuts, find_feeders
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.find import open_weights
from support import stock

STATE = BatchState({"input_ids": torch.arange(4, 20)[None]})


def replay_of(folder):
    tensors = open_weights(FolderRepo(folder), pickles=False)
    return Replay(Skeleton(stock.config_of(folder)), tensors, torch.device("cpu"))


def feeders_of(replay):
    layers = [path for path in replay.skeleton.linears if path.startswith(replay.blocks[0] + ".")]
    whole = watch_all(replay, 0, STATE, layers)
    return find_feeders(replay, STATE, whole, find_groups(replay, 0, whole, layers))


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2", "gpt_neox"])
def test_a_later_pass_runs_only_the_layer_that_changed(name, tiny_folder):
    replay = replay_of(tiny_folder(name))
    with replay.loaded(0):
        _, last = feeders = feeders_of(replay)
        shortcuts = Shortcuts(replay, feeders)
        with shortcuts.taken([last]):
            watch(replay, STATE, [last], before=last)
        weight = replay.skeleton.linears[last].weight.mul_(2)
        with shortcuts.taken(), FlopCounterMode(display=False) as counter:
            short = replay.step(STATE)
        assert torch.equal(replay.hidden(short, 0), replay.hidden(replay.step(STATE), 0))
    assert counter.get_total_flops() == pytest.approx(2 * 16 * weight.numel(), rel=0.01)


def test_layers_whose_outputs_go_elsewhere_too_are_not_left_out(tiny_folder):
    replay = replay_of(tiny_folder("llama"))
    with replay.loaded(0) as block:
        queries = []
        block.self_attn.q_proj.register_forward_hook(lambda _, __, output: queries.append(output))
        block.mlp.register_forward_hook(lambda _, __, output: output + queries[-1].sum())
        assert [layer.rpartition(".")[2] for layer in feeders_of(replay)] == ["down_proj"]
