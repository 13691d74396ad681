"""A few denoising steps of a pipeline and of its quantized form, one layer in memory at a time."""

import inspect
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitkiln.formats.reading.source import Component, Model, Source, Whole
from bitkiln.model.diffusion import pipeline_class
from bitkiln.model.walk.on_demand import loading_on_demand
from bitkiln.numerics.metrics import RelativeError
from bitkiln.planning.cost.denoising import LATENT_SIDE, PROMPT_TOKENS, PROMPTS, STEPS
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Event

Step = tuple[Tensor, Tensor]
"""The latents that a denoiser was given, and its prediction."""


def score_denoising(
    source: Whole, written: Mapping[str, Source], side_files: Path
) -> Generator[Event, None, float]:
    """The relative error of the predictions. Both pipelines denoise the original's latents."""
    error, original = RelativeError(), list[Step]()
    rest = _other_components(source, side_files)
    for done, models in enumerate((source.models, {**source.models, **written})):
        modules = {name: _module(model) for name, model in models.items()}
        pipeline, steps = _pipeline(source, rest | modules), list[Step]()
        for name in source.denoisers:
            modules[name].forward = partial(_step, modules[name].forward, original, steps)
        for number, prompt in enumerate(PROMPTS):
            progress = done * len(PROMPTS) + number
            yield Event(stage="measure", message="denoising", done=progress, total=2 * len(PROMPTS))
            _run(pipeline, prompt)
        for (_, found), (_, expected) in zip(steps, original, strict=False):
            error.add(found, expected)
        original = steps
    return error.value


def _step(forward: Any, original: list[Step], steps: list[Step], *given: Any, **named: Any) -> Any:
    call = inspect.signature(forward).bind(*given, **named)
    first = next(iter(call.arguments))
    if original:
        call.arguments[first] = original[len(steps)][0]
    output = forward(*call.args, **call.kwargs)
    steps.append((call.arguments[first].clone(), output[0].clone()))
    return output


def _run(pipeline: Any, prompt: str) -> None:
    scale = getattr(pipeline, "vae_scale_factor_spatial", getattr(pipeline, "vae_scale_factor", 8))
    wanted = {
        "height": LATENT_SIDE * scale,
        "width": LATENT_SIDE * scale,
        "num_frames": 1,
        "num_inference_steps": STEPS,
        "max_sequence_length": PROMPT_TOKENS,
        "generator": torch.Generator().manual_seed(0),
    }
    taken = inspect.signature(pipeline.__call__).parameters
    pipeline(prompt=prompt, output_type="latent", **{n: v for n, v in wanted.items() if n in taken})


def _module(model: Source) -> Any:
    empty = model.skeleton.module
    kind: Any = type(empty)
    if isinstance(model, Component):
        keys, skeleton = {key: key for key in model.tensors.infos}, model.skeleton
        build = partial(kind.from_config, model.config)
        return loading_on_demand(
            build, model.tensors, keys, lambda p: not skeleton.reason_to_keep(p)
        )
    assert isinstance(model, Model)
    keys = {path: key for key, path in model.names.paths.items()}
    for pair in model.skeleton.ties.items():
        keys |= {path: keys[other] for path, other in (pair, pair[::-1]) if other in keys}
    layers = (nn.Linear, nn.Embedding)
    large = {f"{path}.weight" for path, own in empty.named_modules() if isinstance(own, layers)}
    streams = {path for path in large if "position" not in path}.__contains__
    return loading_on_demand(partial(kind, empty.config), model.tensors, keys, streams)


def _other_components(source: Whole, folder: Path) -> dict[str, Any]:
    """Tokenizers and schedulers, and a VAE that is never run. Only stock classes are loaded."""
    import diffusers
    import transformers

    found = {}
    for name, (library, class_name) in _listed(source):
        kind: Any = getattr(diffusers if library == "diffusers" else transformers, class_name, None)
        bases = getattr(kind, "__mro__", ())
        if name == "vae" and diffusers.ModelMixin in bases:
            with torch.device("meta"):
                found[name] = kind.from_config(source.parts[name].config).to_empty(device="cpu")
        elif diffusers.SchedulerMixin in bases:
            found[name] = kind.from_pretrained(folder / name)
        elif transformers.PreTrainedTokenizerBase in bases:
            found[name] = kind.from_pretrained(folder / name, local_files_only=True)
    return found


def _listed(source: Whole) -> Iterator[tuple[str, list[str]]]:
    return ((n, own) for n, own in source.index.items() if isinstance(own, list) and all(own))


def _pipeline(source: Whole, components: Mapping[str, Any]) -> Any:
    if not (kind := pipeline_class(source.index.get("_class_name"))):
        raise BitkilnError("diffusers does not have its class")
    settings = {name: own for name, own in source.index.items() if not isinstance(own, list)}
    given = {
        name: components.get(name, settings.get(name))
        for name, parameter in inspect.signature(kind).parameters.items()
        if name in components or name in settings or parameter.default is parameter.empty
    }
    pipeline = kind(**given)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
