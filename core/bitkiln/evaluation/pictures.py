"""Running a vision-language model with a picture in its prompt."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitkiln.evaluation.bookmark import Bookmark
from bitkiln.evaluation.summary import summarized
from bitkiln.formats.reading.source import Model
from bitkiln.inputs.samples.choose import Samples
from bitkiln.inputs.samples.encode import Inputs, stacked
from bitkiln.model.roles import Roles
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.replay import StopPass
from bitkiln.model.walk.stream import Stream
from bitkiln.numerics.metrics import Divergence
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Event
from bitkiln.records.results.quality import Quality

_EMBEDDED = "embedded_prompt"


def score_pictures(
    original: Model,
    others: Sequence[Model],
    qualities: Sequence[Quality],
    samples: Samples,
    device: torch.device,
    bookmark: Bookmark | None = None,
) -> Generator[Event, None, list[Quality]]:
    """Add picture metrics to each result, except for outputs without a vision tower."""
    features: dict[int, Any] = {}
    found, expected = [], None
    answer = partial(_answers, samples, device, bookmark or Bookmark())
    for side, (other, quality) in enumerate(zip(others, qualities, strict=True), 1):
        if other.skeleton.kind == original.skeleton.kind:
            expected = expected or (yield from answer(original, 0, features))
            shared = features if _same_towers(original, other) else {}
            answers = yield from answer(other, side, shared)
            divergence = Divergence()
            for pair in zip(expected, answers, strict=True):
                divergence.add(*pair)
            if not math.isfinite(divergence.mean):
                raise BitkilnError(f"{other.checkpoint.repo.name} gives NaN on a picture.")
            quality = replace(
                quality,
                picture_kl=divergence.mean,
                picture_top1=divergence.agreement,
                inputs=samples.description,
                credit=samples.credit,
            )
        found.append(summarized(quality))
    return found


def _answers(
    samples: Samples,
    device: torch.device,
    bookmark: Bookmark,
    source: Model,
    side: int,
    features: dict[int, Any],
) -> Generator[Event, None, list[Tensor]]:
    """The logits of each answer. `features` keeps what the tower made of each picture."""
    model = Stream(Skeleton(source.config, code=source.code), source.tensors, device).model
    tower = getattr(model.base_model, "get_image_features", None)

    def once(number: int, see: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if number not in features:
            features[number] = see(*args, **kwargs)
        return features[number]

    names = [f"picture {number} of side {side}" for number in range(len(samples.items))]
    for number, sample in enumerate(samples.items):
        if names[number] in bookmark.values:
            continue
        bookmark.begin()
        yield Event(
            stage="measure",
            message=f"picture {number + 1} of {len(samples.items)}",
            done=1,
            total=1,
        )
        if tower:
            model.base_model.get_image_features = partial(once, number, tower)
        with torch.no_grad():
            output = model(**stacked([sample], device), use_cache=False)
        bookmark.keep(names[number], output.logits[0].cpu()[sample.counted])
    return [bookmark.values[name].cpu() for name in names]


def _same_towers(original: Model, other: Model) -> bool:
    roles, theirs = Roles(original.skeleton), other.tensors
    return all(
        key in theirs.infos
        and torch.equal(original.tensors.read(key).float(), theirs.read(key).float())
        for key, path in original.names.paths.items()
        if roles.in_tower(path.rpartition(".")[0])
    )


def embed_prompts(
    source: Model, prompts: Sequence[Inputs], device: torch.device
) -> Generator[Event, None, list[Inputs]]:
    """Run the tower once, so that a replay can take each prompt as the text model receives it."""
    stream = Stream(Skeleton(source.config, code=source.code), source.tensors, device)
    embedded: list[Inputs] = []

    def stop(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        embedded[-1][_EMBEDDED] = kwargs["inputs_embeds"]
        raise StopPass

    text_model = stream.model.get_submodule(stream.skeleton.language_model)
    text_model.register_forward_pre_hook(stop, with_kwargs=True)
    for number, prompt in enumerate(prompts):
        yield Event(
            stage="calibrate", message=f"picture {number + 1} of {len(prompts)}", done=0, total=1
        )
        embedded.append({"input_ids": prompt["input_ids"]})
        with suppress(StopPass), torch.no_grad():
            stream.model(**{name: value.to(device) for name, value in prompt.items()})
    return embedded


def accept_embedded(skeleton: Skeleton) -> None:
    """Let the model take what `embed_prompts` gives, besides its usual inputs."""
    held: dict[str, Tensor | None] = {}

    def take(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        held["prompt"] = kwargs.pop(_EMBEDDED, None)

    def give(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if held["prompt"] is not None:
            kwargs["inputs_embeds"] = held["prompt"]

    skeleton.module.register_forward_pre_hook(take, with_kwargs=True)
    text_model = skeleton.module.get_submodule(skeleton.language_model)
    text_model.register_forward_pre_hook(give, with_kwargs=True)
