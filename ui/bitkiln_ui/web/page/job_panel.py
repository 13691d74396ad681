"""A tab's button, and the job behind it: progress, Cancel, and then an error or a result."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any

import gradio as gr

from bitkiln.records.errors import BitkilnError
from bitkiln_ui.jobs.job import Job, Progress
from bitkiln_ui.jobs.messages import Order
from bitkiln_ui.jobs.process import CANCELLED
from bitkiln_ui.web.forms import Visitor
from bitkiln_ui.web.page.parts import EVENT, Page, Values, html
from bitkiln_ui.web.page.wording import error_html, note_html, progress_html

# Each chained event brings a fresh ZeroGPU token. Slices beyond these share the last.
_RENEWALS = 6

MakeOrder = Callable[[Values, Visitor], Awaitable[Order]]
Show = Callable[[Any, Values], Values]


class JobPanel:
    def __init__(self, page: Page, action: str) -> None:
        self._page = page
        with gr.Row():
            self._button = gr.Button(action, variant="primary", scale=3)
            self._cancel = gr.Button("Cancel", visible=False, scale=1, min_width=100)
        self._error = html()
        self._status = html()
        # The id is unguessable, and only this browser is told it.
        self._job_id = gr.Textbox(visible=False)

    def connect(
        self,
        inputs: Iterable[Any],
        make_order: MakeOrder,
        show: Show,
        results: Sequence[Any],
        *,
        also_on: Sequence[Any] = (),
        lists: Sequence[Any] = (),
        uses_gpu: bool = False,
    ) -> None:
        """`show` fills `results`, which each start empties, and adds to `lists`, which it keeps."""
        self._make_order, self._show, self._results = make_order, show, results
        self._renews = uses_gpu and self._page.site.zero_gpu
        outputs = [self._button, self._cancel, self._error, self._status, self._job_id]
        outputs += [*results, *lists]
        triggers = [self._button.click, *also_on]
        event = gr.on(triggers, self._start, {*inputs, *lists}, outputs, **EVENT)
        for left in reversed(range(_RENEWALS * self._renews)):
            event = event.success(self._renewal(left > 0), {self._job_id, *lists}, outputs, **EVENT)
        self._cancel.click(self._stop, self._job_id, **EVENT)

    async def _start(
        self, values: Values, signed_in: gr.OAuthToken | None
    ) -> AsyncIterator[Values]:
        yield {
            self._button: gr.update(interactive=False),
            self._error: "",
            self._status: progress_html(Progress(), running=True),
            self._job_id: "",
        } | dict.fromkeys(self._results, "")
        try:
            order = await self._make_order(values, self._page.visitor(signed_in))
            job = self._page.queue.submit(order, renews=self._renews)
        except BitkilnError as error:
            yield self._idle(error_html(str(error)), "")
            return
        async for update in self._follow(job, values, until_gpu=self._renews):
            yield update

    def _renewal(self, more_follow: bool) -> Callable[[Values], AsyncIterator[Values]]:
        async def renew(values: Values) -> AsyncIterator[Values]:
            if not (job := self._page.queue.find(values[self._job_id])):
                yield {self._job_id: gr.skip()}
                return
            job.pay_with_this_request(renews=more_follow)
            async for update in self._follow(job, values, until_gpu=more_follow):
                yield update

        return renew

    async def _follow(self, job: Job, values: Values, *, until_gpu: bool) -> AsyncIterator[Values]:
        running = {self._job_id: job.id, self._cancel: gr.update(visible=True)}
        try:
            async for progress in job.watch(until_gpu=until_gpu):
                yield {self._status: progress_html(progress, running=True)} | running
        finally:
            outcome = self._page.queue.leave(job)
        notices = progress_html(job.progress, running=False)
        if outcome is CANCELLED:
            yield self._idle("", note_html("Cancelled."))
        elif outcome and outcome.error:
            yield self._idle(error_html(outcome.error), notices)
        elif outcome:
            yield self._idle("", notices) | self._show(outcome.value, values)

    def _idle(self, error: str, status: str) -> Values:
        return {
            self._button: gr.update(interactive=True),
            self._cancel: gr.update(visible=False),
            self._job_id: "",
            self._error: error,
            self._status: status,
        }

    async def _stop(self, job_id: str) -> None:
        if job := self._page.queue.find(job_id):
            self._page.queue.cancel(job)


async def result_of(page: Page, order: Order) -> Any:
    job = page.queue.submit(order)
    try:
        async for _ in job.watch():
            pass
    finally:
        page.queue.leave(job)
    assert job.outcome
    if job.outcome.error:
        raise BitkilnError(job.outcome.error)
    return job.outcome.value


def ordering(form: Any, fields: Callable[[Values], dict[str, Any]]) -> MakeOrder:
    async def make_order(values: Values, visitor: Visitor) -> Order:
        # In a thread, because reading a saved login may refresh it over the network.
        order: Order = await asyncio.to_thread(form(**fields(values)).job, visitor)
        return order

    return make_order
