"""lm-eval's tasks, answered through the one-block walk."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

from bitkiln.compat import extras
from bitkiln.evaluation.likelihoods import Likelihood, likelihoods
from bitkiln.formats.reading.source import Model, Source
from bitkiln.model.skeleton import CAUSAL, VISION_LANGUAGE
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit, Event
from bitkiln.records.results.accuracy import Accuracy
from bitkiln.storage.local_paths import text_without_paths

_RANKED = ("multiple_choice", "loglikelihood")
_FOR_95_PERCENT = 1.96


@dataclass(frozen=True)
class Answer:
    choice: int
    right: float


class Tasks:
    """The constructor checks the names. Their data is downloaded when it is first needed."""

    def __init__(self, names: Sequence[str], source: Source, *, hosted: bool) -> None:
        extras.require("tasks", "Running lm-eval's tasks")
        from lm_eval.tasks import TaskManager

        if source.kind not in (CAUSAL, VISION_LANGUAGE):
            raise _refusal(f"lm-eval's tasks are for language models, not {source.kind} ones")
        # A task's file can name Python to run, so a hosted app takes only lm-eval's own.
        self._names = [
            str(Path(n).expanduser()) if _is_file(n) and not hosted else n for n in names
        ]
        own = [name for name in self._names if hosted or not _is_file(name)]
        self._manager = TaskManager(include_defaults=bool(own))
        for name in (name for name in own if name not in self._manager.all_tasks):
            file = "" if hosted else ", or the path of a task's .yaml file"
            raise _refusal(f"lm-eval has no task {name[:100]}", f"Give one such as arc_easy{file}")

    @cached_property
    def _loaded(self) -> Any:
        try:
            with redirect_stdout(sys.stderr):
                return self._manager.load(self._names)
        except Exception as error:
            cause = text_without_paths(" ".join(str(error).split()))[:200]
            raise _refusal(
                f"lm-eval could not load the tasks ({cause})", "Check their data"
            ) from None

    @property
    def unranked(self) -> list[str]:
        """Those that generate text or give a perplexity, which is left to a runtime."""
        tasks = self._loaded["tasks"].items()
        return [name for name, task in tasks if task.OUTPUT_TYPE not in _RANKED]

    def answers(
        self, source: Model, tokenizer: Any, device: torch.device, progress: Callable[[float], None]
    ) -> dict[str, list[Answer]]:
        """For each task that ranks choices and has an accuracy."""
        from lm_eval.evaluator import evaluate

        tasks = {n: task for n, task in self._loaded["tasks"].items() if n not in self.unranked}
        if not tasks:
            return {}
        model = _lm(tokenizer, lambda pairs: likelihoods(source, pairs, device, progress))
        with redirect_stdout(sys.stderr):
            results = evaluate(
                model, {"tasks": tasks, "groups": {}, "group_map": {}}, bootstrap_iters=0
            )
        samples = results["samples"].items()
        return {name: list(map(_answer, rows)) for name, rows in samples if "acc" in rows[0]}

    def compared(
        self, original: Model, others: Sequence[Model], device: torch.device, emit: Emit
    ) -> list[tuple[Accuracy, ...]]:
        """For each of the `others`. All read the original's tokens."""
        answers = []
        for number, source in enumerate((original, *others)):

            def progress(share: float, done: int = number) -> None:
                total = len(others) + 1
                emit(
                    Event(
                        stage="measure", message="lm-eval's tasks", done=done + share, total=total
                    )
                )

            answers.append(self.answers(source, original.beside.tokenizer, device, progress))
        return [
            tuple(_paired(name, answers[0][name], own[name]) for name in own) for own in answers[1:]
        ]


def _is_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) and Path(name).expanduser().is_file()


def _refusal(problem: str, advice: str = "Leave them out") -> BitkilnError:
    return BitkilnError(f"{problem}. {advice}.", about="tasks")


def _answer(sample: Mapping[str, Any]) -> Answer:
    """With one continuation, the answer is whether greedy decoding gives it."""
    scores = [score for score, _ in sample["filtered_resps"]]
    return Answer(
        scores.index(max(scores)) if scores[1:] else int(sample["acc"]), float(sample["acc"])
    )


def _paired(task: str, original: Sequence[Answer], other: Sequence[Answer]) -> Accuracy:
    pairs = list(zip(original, other, strict=True))
    spread = stdev(two.right - one.right for one, two in pairs) if pairs[1:] else 1
    return Accuracy(
        task=task,
        questions=len(pairs),
        original=fmean(one.right for one in original),
        accuracy=fmean(two.right for two in other),
        margin=_FOR_95_PERCENT * spread / math.sqrt(len(pairs)),
        flipped=sum(one.choice != two.choice for one, two in pairs),
    )


def _lm(tokenizer: Any, score: Callable[[list[Any]], list[Likelihood]]) -> Any:
    """What lm-eval asks. It tokenizes as its own transformers model does."""
    from lm_eval.api.model import TemplateLM

    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id

    class Walked(TemplateLM):  # type: ignore[misc]
        eot_token_id, prefix_token_id = tokenizer.eos_token_id, first

        def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> Any:
            if add_special_tokens is None:
                add_special_tokens = first is None or not string.startswith(tokenizer.decode(first))
            return tokenizer.encode(string, add_special_tokens=add_special_tokens)

        def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Likelihood]:
            return score([(context, continuation) for _, context, continuation in requests])

        def generate_until(self, *_: Any) -> None:
            raise NotImplementedError("such tasks are `unranked`, and never run")

        loglikelihood_rolling = generate_until

    return Walked()
