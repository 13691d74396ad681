"""The endpoints for `gradio_client` and plain HTTP."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass
from typing import Any

import gradio as gr
from gradio.context import LocalContext
from gradio.events import api

from bitkiln.records.errors import BitkilnError
from bitkiln_ui.jobs.messages import Order
from bitkiln_ui.jobs.queue import JobQueue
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


@dataclass(frozen=True)
class Endpoint:
    name: str
    description: str
    form: type
    order: Callable[[Any, Visitor], Order]
    result: Callable[[Any], Json]
    streams: bool = True


def _record(plotted: Any) -> Json:
    return dict(plotted.record.to_dict())


ENDPOINTS = (
    Endpoint(
        "plan",
        "What /quantize would do, from the config and the file headers alone.",
        QuantizeForm,
        QuantizeForm.plan,
        lambda plan: plan.to_dict(),
        streams=False,
    ),
    Endpoint(
        "quantize",
        "Quantize a model. Streams progress, and ends with the report.",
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
        "Measure quants against their original on the same text.",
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


def _handler(endpoint: Endpoint, site: Site, queue: JobQueue) -> Any:
    async def stream(signed_in: gr.OAuthToken | None, *values: Any) -> AsyncIterator[Json]:
        visitor = Visitor(site, signed_in.token if signed_in else None)
        try:
            order = await asyncio.to_thread(endpoint.order, endpoint.form(*values), visitor)
            job = queue.submit(order)
        except BitkilnError as error:
            raise _refusal(str(error)) from None
        call = LocalContext.event_id.get(None) or job.id
        queue.by_event[call] = job
        try:
            async for progress in job.watch():
                yield asdict(progress)
        finally:
            queue.by_event.pop(call, None)
            queue.leave(job)
        assert job.outcome
        if job.outcome.error:
            raise _refusal(job.outcome.error)
        yield await asyncio.to_thread(endpoint.result, job.outcome.value)

    async def answer(signed_in: gr.OAuthToken | None, *values: Any) -> Json:
        return [reply async for reply in stream(signed_in, *values)][-1]

    return _taking(endpoint.form, stream if endpoint.streams else answer)


def _taking(form: type, handler: Any) -> Any:
    """Gradio reads an endpoint's arguments from its signature, so give it the form's."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    first = inspect.Parameter("signed_in", kind, annotation=gr.OAuthToken | None)
    parameters = [first, *inspect.signature(form).parameters.values()]
    handler.__signature__ = inspect.Signature(parameters, return_annotation=Json)
    handler.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return handler


def _refusal(message: str) -> gr.Error:
    return gr.Error(message, print_exception=False)
