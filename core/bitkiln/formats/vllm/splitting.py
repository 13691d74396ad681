"""Sharing each layer among several GPUs, as vLLM and SGLang do."""

from collections.abc import Sequence

from bitkiln.formats.vllm import fused_name
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.plan import Weight

# Narrower models fit one GPU, so a smaller group is worth its bytes only if all counts then work.
_WIDE = 2048


def heads_split(skeleton: Skeleton, gpus: int) -> bool:
    config = skeleton.config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", None) or gpus
    shared = getattr(config, "num_key_value_heads", None) or heads
    return not (heads % gpus or (shared % gpus and gpus % shared))


def cut_by_group(
    skeleton: Skeleton, weights: Sequence[Weight], group: int, gpus: int
) -> Weight | None:
    """A layer whose inputs the GPUs would divide in the middle of a group."""
    width = _width(skeleton)
    # The layers that write to the residual stream are divided by their inputs.
    divided = (w for w in weights if w.action == "quantize" and w.matrix[0] == width)
    return next(
        (w for w in divided if w.matrix[1] % (group * gpus) and fused_name(w.module) == w.module),
        None,
    )


def usual_groups(skeleton: Skeleton, weights: Sequence[Weight], groups: Sequence[int]) -> list[int]:
    """Those of the `groups` that split over the most of 2, 4 and 8 GPUs."""
    layers = list({(w.matrix, w.module.rpartition(".")[2]): w for w in weights}.values())
    for gpus in (8, 4, 2) if _width(skeleton) >= _WIDE else (8,):
        whole = [group for group in groups if not cut_by_group(skeleton, layers, group, gpus)]
        if whole and heads_split(skeleton, gpus):
            return whole
    return list(groups)


def _width(skeleton: Skeleton) -> int:
    return int(getattr(skeleton.config.get_text_config(decoder=True), "hidden_size", 0) or 0)
