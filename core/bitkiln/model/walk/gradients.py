"""How a block's attention responds to the outputs of the layers that feed it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bitkiln.model.skeleton import within
from bitkiln.model.walk.replay import BatchState, Replay, StopPass, first_tensor

_ATTENTION = re.compile("Attention|Attn|MHA")
_MOST_TOKENS = 2048


def attention_gradients(
    replay: Replay, state: BatchState, layers: Sequence[str]
) -> list[Tensor | None]:
    """For each layer, the gradient [tokens, outputs] of a random mix of the heads' outputs.

    It is None for a layer that does not feed an attention.
    """
    find = replay.skeleton.module.get_submodule
    parents = {layer: layer.rpartition(".")[0] for layer in layers}
    attention = next((p for p in parents.values() if _ATTENTION.search(type(find(p)).__name__)), "")
    probes: dict[str, Tensor] = {}
    found: dict[str, Tensor] = {}
    inputs: list[Tensor] = []

    def start(module: nn.Module, args: Any) -> None:
        torch.set_grad_enabled(True)

    def add_probe(path: str, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output + probes.setdefault(path, torch.zeros_like(output, requires_grad=True))

    def finish(module: nn.Module, args: Any, output: Any) -> None:
        # The heads' outputs go to the last layer, unless that lies outside, as in BERT.
        heads = inputs[-1] if inputs and inputs[-1].requires_grad else first_tensor(output)
        mix = torch.randn(heads.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        gradients = torch.autograd.grad(heads, [*probes.values()], mix.to(heads))
        for path, gradient in zip(probes, gradients, strict=True):
            found[path] = gradient.flatten(0, -2)[:_MOST_TOKENS]
        raise StopPass

    if attention:
        with ExitStack() as stack, _without_gradient_allowed():
            if replay.device.type == "cuda":
                # The fused kernels sum their gradients in no fixed order.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            hooks = [
                find(attention).register_forward_pre_hook(start),
                find(attention).register_forward_hook(finish),
            ]
            for path, layer in replay.skeleton.linears.items():
                if within(path, attention):
                    hooks.append(layer.register_forward_pre_hook(lambda _, a: inputs.extend(a)))
                if parents.get(path) == attention:
                    hooks.append(layer.register_forward_hook(partial(add_probe, path)))
            for hook in hooks:
                stack.enter_context(hook)
            replay.step(state)
    return [found.get(layer) for layer in layers]


@contextmanager
def _without_gradient_allowed() -> Iterator[None]:
    """An attention that works in place, or in a kernel of its own, may have no gradient.

    Any other error must surface: without gradients, Pythia's KL is three times as high.
    """
    try:
        yield
    except RuntimeError as error:
        if not re.search(r"(?i)grad|in-?place|derivative|backward|differentiat", str(error)):
            raise
