"""Calibrating the weights outside the blocks: the output head and the embeddings."""

from collections.abc import Iterator, Sequence

import torch

from bitkiln.calibration.block import Streams
from bitkiln.calibration.matrices import Solved, round_rows
from bitkiln.calibration.quick import solve_head
from bitkiln.formats.encoder import Encoder
from bitkiln.model.walk.capture import watch
from bitkiln.model.walk.replay import Replay
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.records.plan import Weight


def solve_outside(
    replay: Replay, weights: Sequence[Weight], encoder: Encoder, streams: Streams, solved: Solved
) -> Iterator[None]:
    """The streams have passed every block. Only the head is solved; the rest get a scale search."""
    model = replay.skeleton.module
    head = model.get_output_embeddings()
    path = next((path for path, layer in replay.skeleton.linears.items() if layer is head), None)
    by_module = {weight.module: weight for weight in weights}
    tied = replay.skeleton.ties.get(f"{path}.weight", "").removesuffix(".weight")
    for weight in weights:
        statistics = None
        is_head = weight is by_module.get(path or "", by_module.get(tied))
        if path and is_head and not streams.quantized:
            passes = (watch(replay, state, [path], before=path) for state in streams.original)
            yield from solve_head(
                encoder, weight, torch.cat([p.input(path) for p in passes]), solved
            )
            continue
        if path and is_head:
            for pair in zip(streams.quantized, streams.original, strict=True):
                # A tied head is also the embedding, so it is not refitted to cancel earlier error.
                states = pair if weight.module == path else pair[:1]
                inputs = [watch(replay, state, [path], before=path).input(path) for state in states]
                statistics = statistics or Statistics.empty(inputs[0], weight.matrix[1])
                statistics.add_inputs(inputs[0], inputs[-1])
                yield
        round_rows(encoder, weight, statistics, solved)
        yield
