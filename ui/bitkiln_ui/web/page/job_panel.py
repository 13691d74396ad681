"""A tab's button, and the job behind it: progress, Cancel, and then an error or a result."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from html import escape
from typing import Any

import gradio as gr

from bitkiln.records.errors import BitkilnError, redact
from bitkiln_ui.compat.gradio import event_data
from bitkiln_ui.jobs.job import Job
from bitkiln_ui.jobs.messages import Order, Outcome
from bitkiln_ui.jobs.process import CANCELLED
from bitkiln_ui.web.forms import Visitor
from bitkiln_ui.web.page.parts import EVENT, Page, Values, holder, uploads_in
from bitkiln_ui.web.page.visits import Visit, browser_of
from bitkiln_ui.web.page.wording import Labels, note_html, progress_parts

MakeOrder = Callable[[Values, Visitor], Awaitable[Order]]
Show = Callable[[Any, Values], Values]

_SKELETON = (
    '<div class="job" data-tab="{tab}" data-button="{button}" tabindex="-1" role="group" '
    'aria-label="The job"><div class="work" hidden><div class="heads"><b role="status"></b>'
    '<span></span></div><progress aria-label="Progress"></progress><div class="heads">'
    '<small></small><button type="button">Cancel</button></div></div>'
    '<div class="notes" aria-live="polite"></div><div class="errors"></div></div>'
)
_TO_RESULT = ' <button type="button" class="to-result">See the result</button>'
_MOUNT = "element.querySelector('.job').send = trigger; dispatchEvent(new Event('bitkiln-panel'));"
# Replacing a repo is decided afresh each time.
_NOT_RESTORED = ("token", "overwrite")


class JobPanel:
    """page.js draws `state` into it, and sends its events when there is more to show."""

    def __init__(self, page: Page, action: str) -> None:
        self._page = page
        self._button = gr.Button(action, variant="primary", elem_id=f"{action.lower()}-button")
        self.tab = str(holder(self._button, gr.Tab).label)
        self.view = gr.HTML(
            _SKELETON.format(tab=escape(self.tab), button=self._button.elem_id),
            js_on_load=_MOUNT,
            apply_default_css=False,
            elem_classes="bare",
        )
        self._shown = gr.Number(0, visible=False)
        page.panels[self.tab] = self

    def connect(
        self,
        named: Mapping[str, Any],
        make_order: MakeOrder,
        show: Show,
        results: Sequence[Any],
        *,
        also_on: Sequence[Any] = (),
        uses_gpu: bool = False,
        linked: Callable[[gr.Request], dict[str, Any]] | None = None,
    ) -> Any:
        """`show` fills `results`. `linked` gives the fields that the page's address sets.

        Returns the event that fills in the form when the page loads.
        """
        self._named, self._make_order, self._show = named, make_order, show
        self._results, self._linked = results, linked
        self._renews = uses_gpu and self._page.site.zero_gpu
        self.words = Labels(named)
        controls, view, tab = list(named.values()), self.view, repr(self.tab)
        started = gr.on(
            [self._button.click, *also_on],
            self._start,
            [gr.Textbox(visible=False), *controls],
            js=f"(_, ...values) => [bitkiln.press({tab}), ...values]",
            trigger_mode="multiple",
            **EVENT,
        )
        started.then(None, js=f"() => bitkiln.pressed({tab})", trigger_mode="multiple", **EVENT)
        if overwrite := named.get("overwrite"):
            # Left ticked, it would replace the files of whatever model comes next.
            started.then(None, None, overwrite, js="() => false", trigger_mode="multiple", **EVENT)
        at_once = {"queue": False, "trigger_mode": "multiple", **EVENT}
        view.select(self._result, None, [self._shown, *results], **at_once)
        self._shown.change(None, self._shown, js=f"n => bitkiln.shown({tab}, n)", **EVENT)
        if self._renews:
            # Only a queued event brings a fresh ZeroGPU token.
            view.submit(self._pay, trigger_mode="multiple", **EVENT)
        folds = {fold for control in controls if (fold := holder(control, gr.Accordion))}
        return view.input(self._fill, set(controls), [*controls, *folds], **at_once)

    def state(self, key: str) -> dict[str, Any]:
        visits = self._page.visits
        if not (visit := visits.latest(key, self.tab)):
            return {"number": 0, "result": 0}
        job, result = visit.job, visits.result(key, self.tab)
        outcome, progress = job.outcome, self._page.queue.progress(job)
        notes = "".join(note_html(self.words(note)) for note in progress.notices)
        if outcome and not outcome.error:
            earlier = outcome.existed or job.ended_at < visit.asked.began_at
            said = "Done: an earlier job made the same output." if earlier else "Done."
            notes += note_html(said, "good", _TO_RESULT)
        elif outcome is CANCELLED:
            notes = note_html(job.cancel_note)
        failed = outcome and outcome.error and outcome is not CANCELLED
        return {
            "number": visit.number,
            "result": result.number if result else 0,
            "model": result.title if result else "",
            "work": None if outcome else progress_parts(progress),
            "notes": notes,
            "error": self.words.error_html(outcome, visit.uploads) if outcome and failed else "",
            "pay": not outcome and job.wants_gpu and self._renews,
        }

    async def _start(self, signed_in: gr.OAuthToken | None, key: str, *given: Any) -> None:
        page, values = self._page, dict(zip(self._named.values(), given, strict=True))
        order: Order | Outcome
        try:
            order = await self._make_order(values, page.visitor(signed_in))
        except BitkilnError as error:
            order = Outcome.of(error)
        token = values[self._named["token"]] or ""
        kept = {
            control: _without(token, values[control])
            for name, control in self._named.items()
            if name not in _NOT_RESTORED and not isinstance(control, gr.File)
        }
        last = page.visits.latest(key, self.tab)
        if not page.visits.accepts(key) or (last and not last.job.outcome and last.values == kept):
            return
        try:
            job = (
                Job.refused(order)
                if isinstance(order, Outcome)
                else page.queue.submit(order, visitor=browser_of(key), renews=self._renews)
            )
        except BitkilnError as error:
            job = Job.refused(Outcome.of(error))
        visit = Visit(
            tab=self.tab,
            title=str(kept[self._named.get("repo_id") or self._named["original"]] or "").strip(),
            values=kept,
            asked=job,
            had_token=bool(token),
            uploads=uploads_in(self._named, values),
        )
        page.visits.add(key, visit)

    def fills(self, **texts: str) -> dict[str, str]:
        """For `opening_button`: these fields' texts, by their controls' ids."""
        return {self._named[name].elem_id: text for name, text in texts.items()}

    async def _result(self, event: gr.EventData) -> Values:
        visit = self._page.visits.result(event_data(event), self.tab)
        cleared = dict.fromkeys(self._results, "") | {self._shown: visit.number if visit else 0}
        if not (visit and visit.job.outcome):
            return cleared
        return cleared | self._show(visit.job.outcome.value, visit.values)

    async def _pay(self, event: gr.EventData) -> None:
        if (
            visit := self._page.visits.latest(event_data(event), self.tab)
        ) and not visit.job.outcome:
            visit.job.pay_with_this_request(renews=True)

    async def _fill(self, values: Values, event: gr.EventData, request: gr.Request) -> Values:
        """Fill the form from a running job, a link or the last job. Typed values stay."""
        visit = self._page.visits.latest(event_data(event), self.tab)
        linked = self._linked(request) if self._linked else {}
        wanted = {self._named[name]: value for name, value in linked.items()}
        if visit and not (wanted and visit.job.outcome):
            wanted = visit.values
        changes = {
            control: value
            for control, value in wanted.items()
            if (values[control] or None) == (control.value or None) != (value or None)
        }
        folds = {holder(control, gr.Accordion) for control in changes} - {None}
        return changes | {fold: gr.update(open=True) for fold in folds} or gr.skip()


def _without(token: str, value: Any) -> Any:
    """A token may have been pasted into the wrong box. A mistyped short one is no secret."""
    return redact(value, token if len(token) > 8 else None) if isinstance(value, str) else value


async def outcome_of(page: Page, order: Order, visitor: str) -> Outcome:
    job = page.queue.submit(order, visitor=visitor)
    try:
        async for _ in page.queue.watch(job):
            pass
    finally:
        page.queue.cancel(job)
    assert job.outcome
    return job.outcome


def ordering(form: Any, fields: Callable[[Values], dict[str, Any]]) -> MakeOrder:
    async def make_order(values: Values, visitor: Visitor) -> Order:
        # In a thread, because reading a saved login may refresh it over the network.
        order: Order = await asyncio.to_thread(form(**fields(values)).job, visitor)
        return order

    return make_order
