import pytest
import torch

from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.backward import Backward
from bitkiln.model.walk.replay import BatchState
from bitkiln.numerics import matmul
from bitkiln.records.access import Access
from bitkiln.records.recipe import Recipe
from bitkiln.source.locate import open_repos
from bitkiln.source.open import open_source
from support import stock, tiny


def walked_gradients(folder, inputs, start):
    source = open_source(
        open_repos(str(folder), Access(), None, None), Recipe(type="none"), pickles=False
    )
    replay = Backward(Skeleton(source.config), source.tensors, torch.device("cpu"))
    states, found = [BatchState(inputs)], {}
    for index in range(len(replay.blocks)):
        with replay.loaded(index):
            states.append(replay.step(states[-1]))

    def step(back, *given):
        named = replay.skeleton.module.named_parameters()
        held = {path: own for path, own in named if own.numel() and not own.is_meta}
        below = back(states.pop(), *given, list(held.values()))
        for path, own in held.items():
            if own.grad is not None:
                found[path], own.grad = found.get(path, 0) + own.grad, None
        return below

    above = step(replay.through_head, lambda output: (output.logits, start))
    for index in reversed(range(len(replay.blocks))):
        with replay.loaded(index):
            above = step(replay.through_block, above)
    return found


def check_against_autograd(folder, length=24):
    model = stock.load_fp32(folder).requires_grad_(True)
    inputs = tiny.inputs(model, length)
    logits = model(**inputs).logits
    logits.backward(start := torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)))
    expected = {p: own.grad for p, own in model.named_parameters() if own.ndim > 1}
    found = walked_gradients(folder, inputs, start)
    for path, gradient in expected.items():
        if gradient is not None:
            assert tiny.distance(found[path], gradient) < 1e-3, path


@pytest.mark.parametrize(
    "name", ["tied_llama", "gpt2", "gemma3n", "mixtral", "deepseek_v3", "t5", "bart", "llava"]
)
def test_gradients_equal_those_of_the_whole_model(name, tiny_folder):
    check_against_autograd(tiny_folder(name))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_products_large_enough_for_the_fast_path_keep_their_gradients(name, tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "_ONEDNN", hasattr(torch.ops.mkldnn, "_linear_pointwise"))
    folder = tiny.save(tmp_path, name, intermediate_size=2048)
    assert matmul._SMALL < 256 * 64 * 2048
    check_against_autograd(folder, length=256)
