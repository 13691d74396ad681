"""The Quantize tab, and Restore, which is the same job with other defaults."""

import asyncio
from html import escape

import gradio as gr

from bitkiln.records.errors import BitkilnError
from bitkiln.records.results.report import Report
from bitkiln.records.types import TYPES
from bitkiln.runtimes import RUNTIMES
from bitkiln_ui import views
from bitkiln_ui.compat.gradio import event_data
from bitkiln_ui.jobs.messages import Order, Outcome
from bitkiln_ui.jobs.tasks import Plotted, Preview
from bitkiln_ui.web.forms import QuantizeForm, Visitor
from bitkiln_ui.web.page.job_panel import JobPanel, outcome_of
from bitkiln_ui.web.page.parts import EVENT, Page, Values, html, markdown, model_box, uploads_in
from bitkiln_ui.web.page.recipe_controls import RecipeControls
from bitkiln_ui.web.page.share import share_link, shared_fields
from bitkiln_ui.web.page.wording import ahead_html, filling_button, plot_html

_EXAMPLES = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
    "openai/whisper-tiny",
)
_NO_PLAN = (
    "## Plan\n\nGive a model and press Enter to see its size before and after, what stays dense "
    "and how long the job takes. No weights are downloaded for that."
)
_STOP = "**The job would be refused as it is:** see the message in the form.\n\n"
_NEEDS_TOKEN = "## Plan\n\nYour token was not kept. Give it again for a new plan of this model."
_REFUSED = "## Plan\n\nThere is none yet: the message in the form says what to change."


class QuantizeTab:
    def __init__(self, page: Page, form: type[QuantizeForm], action: str) -> None:
        self._page, self._first = page, form is QuantizeForm
        with gr.Row():
            with gr.Column(min_width=300):
                self._model = model_box("Model" if self._first else "Quantized model", page.site)
                self._examples = _example_buttons() if self._first else {}
                self._controls = RecipeControls(page, form, self._model)
                self._ahead = html()
                self._panel = JobPanel(page, action)
                # Apart from the job's error, which a late plan must not wipe away.
                self._plan_state = html()
                self._controls.add_options()
            with gr.Column(min_width=300):
                with gr.Column(elem_classes="outcome"):
                    self._result = markdown(elem_classes="card result")
                    self._next, self._plot = html(), html()
                self._plan = markdown(_NO_PLAN, elem_classes="card plan")

    def connect(self) -> None:
        named = self._controls.named
        filled = self._panel.connect(
            named,
            self._order,
            self._show,
            [self._result, self._next, self._plot],
            uses_gpu=True,
            linked=(lambda request: shared_fields(request.query_params)) if self._first else None,
        )
        # page.js counts the changes, and asks for plans until it shows that of the last.
        controls, tab = list(named.values()), repr(self._panel.tab)
        boxes = [control for control in controls if isinstance(control, gr.Textbox)]
        picks = [
            button.click(None, None, self._model, js=f"() => {model!r}", **EVENT).then
            for button, model in self._examples.items()
        ]
        changes = [box.blur for box in boxes] + [c.change for c in controls if c not in boxes]
        each = {"trigger_mode": "multiple", **EVENT}
        changed = f"(...values) => bitkiln.changed({tab}, values)"
        gr.on(changes, None, controls, js=changed, **each)
        for then in (filled.then, *picks):
            then(None, controls, js=changed, **each)
        again = f"(...values) => bitkiln.changed({tab}, values, true)"
        gr.on([box.submit for box in boxes], None, controls, js=again, **each)
        outputs = [*self._controls.outputs, self._plan, self._ahead, self._plan_state]
        planned = self._panel.view.apply(self._preview, set(controls), outputs, **each)
        planned.then(None, js=f"() => bitkiln.planned({tab})", **each)

    async def _preview(
        self,
        values: Values,
        event: gr.EventData,
        request: gr.Request,
        signed_in: gr.OAuthToken | None,
    ) -> Values:
        controls, words = self._controls, self._panel.words
        form, found, text = controls.read(values), Preview(), _NO_PLAN
        if (form.fields["repo_id"] or "").strip():
            found, text = await self._look(form, self._page.visitor(signed_in), request), _REFUSED
        asked, _, key = str(event_data(event)).partition(" ")
        outlook, refusal = found.outlook, found.refusal
        if (
            outlook
            and outlook.problem
            and not (outlook.existing or self._page.queue.twin_of(outlook))
        ):
            refusal = Outcome.of(outlook.problem)
        if refusal and refusal.about == "source" and self._lost_its_token(key, form):
            refusal, text = None, _NEEDS_TOKEN
        if plan := outlook.plan if outlook else None:
            text = f"## Plan\n\n{_STOP * bool(refusal)}"
            text += views.plan_view(words.record(plan), on_page=True)
        uploads = uploads_in(controls.named, values)
        if outlook and outlook.existing:
            there = views.report_view(words.record(outlook.existing), with_snippet=True)
            text = f"## This output is there already\n\n{there}"
        if plan and self._first:
            link = share_link(controls.named, values, self._page.site, request)
            text += f"\n\n[A link to these settings]({link}), without your token, to share."
            text += " It cannot hold your uploaded file." * bool(uploads)
        runtime = RUNTIMES.get(form.fields["runtime"])
        offered = (
            name
            for name in found.types or TYPES
            if not runtime or TYPES[name].format in runtime.formats
        )
        state = (
            f'<div class="planned" data-asked="{escape(asked)}" '
            f'data-types="{" ".join(offered)}">'
            f"{words.error_html(refusal, uploads) if refusal else ''}</div>"
        )
        ahead = ahead_html(outlook, words) if outlook else ""
        shown = {self._plan: text, self._ahead: ahead, self._plan_state: state}
        return controls.fitted(values, plan) | shown

    def _lost_its_token(self, key: str, form: QuantizeForm) -> bool:
        """Whether the form was restored from a job that had one."""
        visit, fields = self._page.visits.latest(key, self._panel.tab), form.fields
        same = visit and visit.had_token and visit.title == fields["repo_id"].strip()
        return bool(same and visit and not visit.refused and not fields["token"])

    async def _look(self, form: QuantizeForm, visitor: Visitor, request: gr.Request) -> Preview:
        try:
            order = await asyncio.to_thread(form.preview, visitor)
            outcome = await outcome_of(self._page, order, request.session_hash or "")
        except BitkilnError as error:
            outcome = Outcome.of(error)
        return outcome.value if isinstance(outcome.value, Preview) else Preview(refusal=outcome)

    async def _order(self, values: Values, visitor: Visitor) -> Order:
        return await asyncio.to_thread(self._controls.read(values).job, visitor)

    def _show(self, done: Plotted[Report], values: Values) -> Values:
        report = self._panel.words.record(done.record)
        shows = "KL against size" if report.others else "The error of each block, as a bar chart"
        return {
            self._result: f"## Done\n\n{views.report_view(report, with_snippet=True)}",
            self._next: self._next_steps(report, str(values[self._model]).strip()),
            self._plot: plot_html(done.png, shows),
        }

    def _next_steps(self, report: Report, source: str) -> str:
        """Buttons that open the other tabs, filled in."""
        panels, best = self._page.panels, _address(views.one_for_each_place(report)[0])
        every = "\n".join(map(_address, (report, *report.others)))
        steps = {"Inspect it": ("Inspect", {"repo_id": best})}
        if report.kind != "diffusion":
            steps["Compare it"] = "Compare", {"original": source, "others": every}
            steps["Try it"] = "Try it", {"original": source, "repo_id": best}
        return "".join(
            filling_button(label, panels[tab].fills(**texts), tab)
            for label, (tab, texts) in steps.items()
        )


def _address(report: Report) -> str:
    place = report.path or "/".join((report.url or "").split("/")[-2:])
    return f"{place}/{report.file}" if report.file else place


def _example_buttons() -> dict[gr.Button, str]:
    with gr.Row(elem_classes="examples"):
        markdown("Try", container=False)
        return {gr.Button(model.partition("/")[2], size="sm"): model for model in _EXAMPLES}
