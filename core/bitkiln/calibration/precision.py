"""Whether a block may be calibrated with its products in bf16."""

import torch

from bitkiln.model.walk.capture import watch
from bitkiln.model.walk.replay import BatchState, Replay
from bitkiln.numerics import matmul

# The error allowed, as shares of a token's hidden state and of what the block adds to it.
_OF_STATE = 0.01
_OF_UPDATE = 0.03


def bf16_suits(replay: Replay, index: int, state: BatchState) -> bool:
    """Whether bf16 is fast here, and barely changes the loaded block's output for `state`.

    It reads only the block and its saved input, so a resumed job decides the same.
    """
    if not matmul.fast_at_bf16(replay.device):
        return False
    block = replay.blocks[index]
    captured = watch(replay, state, [block])
    assert captured.state
    with matmul.bf16_autocast(replay.device, True):
        coarse = replay.hidden(replay.step(state), index).flatten(0, -2)
    exact, given = replay.hidden(captured.state, index).flatten(0, -2), captured.input(block)
    update = exact - given if exact.shape == given.shape else exact
    allowed = torch.minimum(_OF_STATE * exact.norm(dim=1), _OF_UPDATE * update.norm(dim=1))
    return bool(((coarse - exact).norm(dim=1) / allowed.clamp(min=1e-30)).mean() < 1)
