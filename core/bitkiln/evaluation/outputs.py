"""A model's task outputs, and the metrics that compare them with the original's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bitkiln.formats.reading.source import Model
from bitkiln.inputs.samples.encode import Sample, SampleEncoder
from bitkiln.numerics import metrics
from bitkiln.records import tasks
from bitkiln.records.results.quality import Quality
from bitkiln.records.tasks import Task

NEIGHBOURS = 10


def drop_unsaved_pooler(model: Any, source: Model) -> None:
    """Remove a pooler that the checkpoint lacks, which would get random weights."""
    saved = any("pooler" in path.split(".") for path in source.names.keys)
    pooler = getattr(model, "pooler", None)
    if not saved and pooler is not None and [*pooler.parameters()]:
        model.pooler = None


def result(encoder: SampleEncoder, config: Any, output: Any, row: int, sample: Sample) -> Tensor:
    """One sample's share of a batch's output: vectors, a score, or logits [choices, labels]."""
    task = encoder.task
    if task is tasks.EMBEDDING:
        assert sample.counted is not None
        return encoder.pooling(output[0][row].float().cpu(), sample.counted)[None]
    if task is tasks.IMAGE_MATCHING:
        return torch.stack([output.image_embeds[row], output.text_embeds[row]]).float().cpu()
    if task is tasks.IMAGE_EMBEDDING:
        pooled = output.get("pooler_output")
        vector = output[0][row].mean(0) if pooled is None else pooled[row]
        return vector.float().cpu().reshape(1, -1)  # type: ignore[no-any-return]
    if task is tasks.ANSWERS:
        return torch.stack([output.start_logits[row], output.end_logits[row]]).float().cpu()
    logits: Tensor = output.logits[row].float().cpu()
    if logits.ndim > 1:
        return logits if sample.counted is None else logits[sample.counted]
    if task.gives == "labels" and config.problem_type == "multi_label_classification":
        # Each label is a choice of its own, between no and yes.
        return torch.stack([torch.zeros_like(logits), logits], 1)
    return logits[None]


class Tally:
    """One model's results beside the original's, sample by sample."""

    def __init__(self, task: Task) -> None:
        self.finite = True
        self._task = task
        self._divergence = metrics.Divergence()
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, number: int, expected: Tensor, found: Tensor) -> None:
        self.finite &= not (expected.isnan().any() or found.isnan().any())
        if self._task.gives in ("vectors", "scores"):
            self._kept[number] = expected, found
        elif len(expected):
            self._divergence.add(expected, found)
            self._kept[number] = expected.argmax(-1), found.argmax(-1)

    def sides(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The original's results and the quant's, in order. For logits, the chosen labels."""
        expected, found = zip(*(self._kept[number] for number in sorted(self._kept)), strict=True)
        return expected, found

    def quality(self, blank: Quality, candidates: int) -> Quality:
        if self._task.gives == "vectors":
            return _of_vectors(blank, *(torch.stack([*side]) for side in self.sides()))
        if self._task.gives == "scores":
            expected, found = (torch.cat([*side]).view(-1, candidates) for side in self.sides())
            return replace(
                blank,
                rank_correlation=metrics.rank_correlation(expected, found).mean().item(),
                top1=(expected.argmax(1) == found.argmax(1)).double().mean().item(),
            )
        return replace(
            blank,
            kl=self._divergence.mean,
            kl_error=self._divergence.standard_error,
            kl_p99=self._divergence.per_token.quantile(0.99).item(),
            top1=self._divergence.agreement,
        )


def _of_vectors(blank: Quality, expected: Tensor, found: Tensor) -> Quality:
    """Both are [samples, vectors, width]. Neighbours go by the first vector."""
    cosines = nn.functional.cosine_similarity(expected.double(), found.double(), dim=-1)
    count = min(NEIGHBOURS, len(expected) // 4)
    overlap = metrics.neighbour_overlap(expected[:, 0], found[:, 0], count) if count else None
    return replace(
        blank,
        cosine=cosines.mean().item(),
        worst_cosine=cosines.min().item(),
        neighbour_overlap=overlap,
        neighbours=count or None,
    )
