"""A loaded block's original weights, and those rounded so far."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from bitkiln.calibration.matrices import Matrices, Packed, Solved, round_batch, round_matrices
from bitkiln.formats.encoder import Encoder
from bitkiln.model import experts
from bitkiln.model.walk.replay import Replay
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.records.plan import Weight


class BlockWeights:
    def __init__(self, replay: Replay, encoder: Encoder) -> None:
        self.replay, self.encoder = replay, encoder
        self.solved = Solved()
        self._rounded: dict[nn.Parameter, Tensor] = {}

    def solve(
        self, weights: Sequence[Weight], statistics: Statistics, gradients: Sequence[Tensor | None]
    ) -> None:
        """Round weights that share an input, and put the result in place."""
        given = weights, list(map(self.matrix, weights)), statistics
        self._put(weights, 0, round_matrices(self.encoder, *given, self.solved, gradients))

    def solve_experts(
        self, experts: Mapping[int, tuple[Sequence[Weight], Statistics | None]]
    ) -> None:
        """`solve` for several experts, by number."""
        layers = [
            Matrices(weights, [self.matrix(weight, number) for weight in weights], statistics)
            for number, (weights, statistics) in experts.items()
        ]
        results = round_batch(self.encoder, layers, self.solved)
        for number, layer, packed in zip(experts, layers, results, strict=True):
            self._put(layer.weights, number, packed)

    def _put(self, weights: Sequence[Weight], expert: int, results: Sequence[Packed]) -> None:
        for weight, (packed, values) in zip(weights, results, strict=True):
            self.solved.add_rows(packed)
            for parameter in self.owner(weight).parameters():
                if parameter.ndim > 1 and parameter not in self._rounded:
                    self._rounded[parameter] = parameter.data.clone()
            with self.quantized():
                self.matrix(weight, expert).copy_(values)

    def owner(self, weight: Weight) -> nn.Module:
        owner: nn.Module = self.replay.skeleton.module.get_submodule(owner_of(weight))
        return owner

    def projection(self, weight: Weight) -> str:
        path = self.replay.path_of(weight.key) if weight.role == "stack" else weight.module
        return path.rpartition(".")[2]

    def matrix(self, weight: Weight, expert: int = 0) -> Tensor:
        """A view of the loaded weight as [outputs, inputs]."""
        if weight.expert:
            return experts.matrix_of(self.owner(weight), expert, self.projection(weight))
        matrix = self.owner(weight).get_parameter("weight").data
        return matrix.T if weight.transposed else matrix

    @contextmanager
    def quantized(self) -> Iterator[None]:
        """Swap the weights rounded so far for the originals."""
        originals = {parameter: parameter.data for parameter in self._rounded}
        for parameter, values in self._rounded.items():
            parameter.data = values
        try:
            yield
        finally:
            for parameter, values in originals.items():
                parameter.data = values


def owner_of(weight: Weight) -> str:
    """The module that is called: for an expert's matrix, the one that holds all experts."""
    return weight.module.rsplit(".", 2)[0] if weight.role == "expert" else weight.module
