"""The functions that `bitkiln` exports. Each imports the engine only when it is called."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, TypeVar

from bitkiln.options import OPTIONS, parse
from bitkiln.parsing.values import clean_text, required_text
from bitkiln.records.access import Access
from bitkiln.records.advice import PYTHON
from bitkiln.records.events import Emit, ignore
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.records.results.comparison import Comparison
from bitkiln.records.results.inspection import Inspection
from bitkiln.records.results.report import Report

Location = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])


def _taking_options(function: Function) -> Function:
    """Show the table's rows as keywords, for `help` and for editors."""
    *own, rest = (whole := signature(function)).parameters.values()
    rows = [Parameter(n, Parameter.KEYWORD_ONLY, default=row.default) for n, row in OPTIONS.items()]
    function.__signature__ = whole.replace(parameters=[*own, *rows, rest])  # type: ignore[attr-defined]
    return function


@_taking_options
def plan(source: Location, *, token: str | None = None, **options: Any) -> Plan:
    """What `quantize` would do, from the config and the file headers alone."""
    request = own_request(source, options, token)
    from bitkiln.commands.quantize import preview

    return PYTHON.record(preview(request))


@_taking_options
def quantize(
    source: Location, *, token: str | None = None, on_event: Emit = ignore, **options: Any
) -> Report:
    """Quantize `source` into the folder `out`, the Hub repo `push`, or both.

    `on_event` gets progress, possibly from other threads.
    Calling it again after an interruption resumes from the last finished part.
    With a list of types, the result is the first one's report, and holds the rest as `others`.
    """
    request = own_request(source, options, token)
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
    context: int | None = None,
    tasks: str | Sequence[str] = (),
    token: str | None = None,
    device: str = "auto",
    on_event: Emit = ignore,
) -> Comparison:
    """Measure quants against their original on one text. `others` may also be one list."""
    groups = (item if isinstance(item, list | tuple) else [item] for item in others)
    names = [_text("others", name) for group in groups for name in group]
    device = parse("device", device)
    from bitkiln.commands.compare import compare_models

    return compare_models(
        _text("original", original),
        names,
        own_access(token),
        text=clean_text("text", text),
        plot=Path(_text("plot", plot)).expanduser() if plot else None,
        context=context,
        task_names=tasks,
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
    device = parse("device", device)
    recipe = Recipe.of(
        type=quantize or "none",
        dtype=dtype,
        adapter=adapter,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    from bitkiln.commands.load import load_model

    return load_model(_text("source", source), recipe, own_access(token), device)


def own_request(source: Location, options: Mapping[str, Any], token: str | None = None) -> Request:
    return Request.of(_text("source", source), options, access=own_access(token))


def own_access(token: str | None) -> Access:
    """On the user's own machine, the saved login is used when no token is given."""
    from bitkiln.storage.locate import saved_token

    given = Access(token)
    return given if given.token else Access(saved_token())


_text = partial(required_text, advice="Give a Hub id, a URL or a path.")
