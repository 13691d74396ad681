"""Computing a batch's attention once, although calibration runs its block several times."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


class AttentionCache(TorchFunctionMode):
    """Within it, the n-th attention of a pass gives what it gave in the first pass to reach it.

    That is right as long as no weight ahead of it changes between the passes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._outputs: list[Tensor] = []
        self._calls = 0

    def __enter__(self) -> Self:
        self._calls = 0
        TorchFunctionMode.__enter__(self)
        return self

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is not scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        if self._calls == len(self._outputs):
            self._outputs.append(func(*args, **kwargs or {}))
        self._calls += 1
        return self._outputs[self._calls - 1].clone()
