"""The functions that `bitkiln` exports. Each imports the engine only when it is called."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from bitkiln.records.access import Access
from bitkiln.records.advice import PYTHON
from bitkiln.records.choosing.goal import JobOptions
from bitkiln.records.events import Emit, ignore
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe, clean_text, required_text
from bitkiln.records.request import Request, check_device
from bitkiln.records.results.comparison import Comparison
from bitkiln.records.results.inspection import Inspection
from bitkiln.records.results.report import Report

Location = str | os.PathLike[str]


def plan(
    source: Location,
    *,
    token: str | None = None,
    measure: bool | None = None,
    device: str = "auto",
    push: str | None = None,
    private: bool = True,
    out: Location | None = None,
    overwrite: bool = False,
    **options: Unpack[JobOptions],
) -> Plan:
    """What `quantize` would do, from the config and the file headers alone."""
    request = Request.of(
        _text("source", source),
        options,
        access=own_access(token),
        out=clean_text("out", out),
        push=push,
        private=private,
        overwrite=overwrite,
        measure=measure,
        device=device,
    )
    from bitkiln.commands.quantize import preview

    return PYTHON.record(preview(request))


def quantize(
    source: Location,
    *,
    out: Location | None = None,
    push: str | None = None,
    token: str | None = None,
    private: bool = True,
    overwrite: bool = False,
    measure: bool | None = None,
    device: str = "auto",
    on_event: Emit = ignore,
    **options: Unpack[JobOptions],
) -> Report:
    """Quantize `source` into the folder `out`, the Hub repo `push`, or both.

    `options` are the fields of `Recipe`, and `runtime`, `fit`, `context` and `max_kl`.
    `on_event` gets progress, possibly from other threads.
    Calling it again after an interruption goes on from the last finished part.
    With a list of types, the result is the first one's report, and holds the rest as `others`.
    """
    request = Request.of(
        _text("source", source),
        options,
        access=own_access(token),
        out=clean_text("out", out),
        push=push,
        private=private,
        overwrite=overwrite,
        measure=measure,
        device=device,
    )
    from bitkiln.commands.quantize import run

    return PYTHON.record(run(request, on_event))


def inspect(
    source: Location,
    *,
    token: str | None = None,
    revision: str | None = None,
    context: int = 4096,
    weights: bool = False,
    on_event: Emit = ignore,
) -> Inspection:
    """A checkpoint's format, true size and memory needs. Only `weights=True` reads its weights."""
    from bitkiln.commands.inspect.summary import inspect_source

    return inspect_source(
        _text("source", source),
        own_access(token),
        revision=revision,
        context=context,
        weights=weights,
        emit=on_event,
    )


def compare(
    original: Location,
    *others: Location | Sequence[Location],
    text: Location | None = None,
    plot: Location | None = None,
    token: str | None = None,
    device: str = "auto",
    on_event: Emit = ignore,
) -> Comparison:
    """Measure quants against their original on one text. `others` may also be one list."""
    groups = (item if isinstance(item, list | tuple) else [item] for item in others)
    names = [_text("others", name) for group in groups for name in group]
    check_device(device)
    from bitkiln.commands.compare import compare_models

    return compare_models(
        _text("original", original),
        names,
        own_access(token),
        text=clean_text("text", text),
        plot=Path(_text("plot", plot)).expanduser() if plot else None,
        device=device,
        emit=on_event,
    )


def load(
    source: Location,
    *,
    dtype: str = "auto",
    adapter: Location | None = None,
    quantize: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    token: str | None = None,
    device: str = "auto",
) -> tuple[Any, Any]:
    """The model and its tokenizer, through the stock loader. `quantize` is nf4, fp4 or int8."""
    check_device(device)
    recipe = Recipe.of(
        type=quantize or "none",
        dtype=dtype,
        adapter=adapter,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    from bitkiln.commands.load import load_model

    return load_model(_text("source", source), recipe, own_access(token), device)


def own_access(token: str | None) -> Access:
    """On one's own machine, the saved login serves when no token is given."""
    from bitkiln.storage.locate import saved_token

    given = Access(token)
    return given if given.token else Access(saved_token())


_text = partial(required_text, advice="Give a Hub id, a URL or a path.")
