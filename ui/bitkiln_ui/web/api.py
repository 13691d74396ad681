"""The endpoints for `gradio_client` and plain HTTP."""

import asyncio
import hashlib
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from dataclasses import asdict, dataclass
from typing import Any

import gradio as gr
from gradio.context import LocalContext
from gradio.events import api

from bitkiln.records.errors import BitkilnError
from bitkiln_ui.compat.gradio import hide_from_mcp
from bitkiln_ui.jobs.messages import Order
from bitkiln_ui.jobs.queue import JobQueue
from bitkiln_ui.web.arguments import Arguments
from bitkiln_ui.web.forms import (
    CompareForm,
    GenerateForm,
    InspectForm,
    QuantizeForm,
    RestoreForm,
    Visitor,
)
from bitkiln_ui.web.site import Site

Json = dict[str, Any]
_WORDS = Arguments()


@dataclass(frozen=True)
class Endpoint:
    name: str
    description: str
    form: type
    order: Callable[[Any, Visitor], Order]
    result: Callable[[Any], Json]
    streams: bool = True


def _record(plotted: Any) -> Json:
    return dict(_WORDS.record(plotted.record).to_dict())


ENDPOINTS = (
    Endpoint(
        "plan",
        "What quantize would do, from the config and the file headers alone.",
        QuantizeForm,
        QuantizeForm.plan,
        lambda plan: _WORDS.record(plan).to_dict(),
        streams=False,
    ),
    Endpoint(
        "quantize",
        "Quantize a model into a new repo or folder, and end with its report.",
        QuantizeForm,
        QuantizeForm.job,
        _record,
    ),
    Endpoint(
        "inspect",
        "A checkpoint's format, true bits per weight and memory needs.",
        InspectForm,
        InspectForm.job,
        asdict,
        streams=False,
    ),
    Endpoint(
        "compare",
        "Measure quants against their original on the same inputs.",
        CompareForm,
        CompareForm.job,
        _record,
    ),
    Endpoint(
        "restore",
        "Turn a quantized checkpoint into a dense one, or into another type.",
        RestoreForm,
        RestoreForm.job,
        _record,
    ),
    Endpoint(
        "generate",
        "Answer a prompt with a model, or with a quant and its original.",
        GenerateForm,
        GenerateForm.job,
        lambda answers: {"answers": [asdict(answer) for answer in answers]},
    ),
)


def add_api(site: Site, queue: JobQueue) -> None:
    for endpoint in ENDPOINTS:
        api(
            _handler(endpoint, site, queue),
            api_name=endpoint.name,
            api_description=endpoint.description,
            concurrency_limit=None,
        )


async def replies(
    endpoint: Endpoint, form: Any, visitor: Visitor, queue: JobQueue
) -> AsyncGenerator[Json, None]:
    """The progress, and then the result."""
    try:
        order = await asyncio.to_thread(endpoint.order, form, visitor)
        caller = hashlib.sha256((order.token or "").encode()).hexdigest()
        job = queue.submit(order, visitor=caller)
    except BitkilnError as error:
        raise _refusal(error.message) from None
    call = LocalContext.event_id.get(None) or ""
    queue.by_event[call] = job
    try:
        async for progress in queue.watch(job):
            yield asdict(progress)
    finally:
        queue.by_event.pop(call, None)
        if not order.checked:
            queue.cancel(job)
    outcome = job.real.outcome
    assert outcome
    if outcome.error:
        raise _refusal(outcome.error)
    yield await asyncio.to_thread(endpoint.result, outcome.value)


def taking(
    handler: Any, first: tuple[str, Any], rest: Iterable[inspect.Parameter], result: Any
) -> Any:
    """Gradio reads an endpoint's arguments from its signature, so give it the form's."""
    own = inspect.Parameter(first[0], inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=first[1])
    parameters = [own, *rest]
    handler.__signature__ = inspect.Signature(parameters, return_annotation=result)
    handler.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return handler


def _handler(endpoint: Endpoint, site: Site, queue: JobQueue) -> Any:
    async def stream(signed_in: gr.OAuthToken | None, *values: Any) -> AsyncIterator[Json]:
        visitor = Visitor(site, signed_in.token if signed_in else None)
        async with aclosing(replies(endpoint, endpoint.form(*values), visitor, queue)) as each:
            async for reply in each:
                yield reply

    async def answer(signed_in: gr.OAuthToken | None, *values: Any) -> Json:
        return [reply async for reply in stream(signed_in, *values)][-1]

    handler: Any = stream if endpoint.streams else answer
    # Agents get the tools of agents.py, which take no token as an argument.
    hide_from_mcp(handler)
    fields = inspect.signature(endpoint.form).parameters.values()
    return taking(handler, ("signed_in", gr.OAuthToken | None), fields, Json)


def _refusal(message: str) -> gr.Error:
    return gr.Error(_WORDS(message), print_exception=False)
