"""lm-eval's tasks for a job's cards. They never make the job fail."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bitkiln.evaluation.lm_eval import Tasks
from bitkiln.evaluation.measure import cause_of, open_written
from bitkiln.formats.reading.source import Model
from bitkiln.part import Part
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit
from bitkiln.records.results.accuracy import Accuracy

MARK = "tasks"


@dataclass(frozen=True)
class Tested:
    names: tuple[str, ...] = ()
    accuracies: tuple[Accuracy, ...] = ()
    unranked: tuple[str, ...] = ()
    problem: str | None = None


def run_tasks(
    parts: Sequence[Part], names: tuple[str, ...], device: torch.device, emit: Emit
) -> None:
    done = (part.load_mark(MARK, Tested) or Tested() for part in parts)
    if all(own.names == names and not own.problem for own in done):
        return
    results = [Tested()] * len(parts)
    try:
        if names:
            tasks = Tasks(names, parts[0].source, hosted=parts[0].hosted)
            written = [own for own in map(open_written, parts) if isinstance(own, Model)]
            found = tasks.compared(parts[0].model, written, device, emit)
            results = [Tested(names, own, tuple(tasks.unranked)) for own in found]
    except Exception as error:
        # A refusal can name the task's files.
        cause = (
            "they did not load" if isinstance(error, BitkilnError) else cause_of(error, parts[0])
        )
        results = [Tested(names, problem=f"lm-eval's tasks could not be run: {cause}.")] * len(
            parts
        )
    for part, result in zip(parts, results, strict=True):
        part.mark_done(MARK, result)
