"""The Quantize tab, and Restore, which is the same job with other defaults."""

import asyncio
from dataclasses import replace
from typing import Any, TypeVar

import gradio as gr

from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan
from bitkiln.records.results.report import Report
from bitkiln.records.types import TYPES
from bitkiln_ui import views
from bitkiln_ui.jobs.messages import Order
from bitkiln_ui.jobs.tasks import Plotted, Preview
from bitkiln_ui.web.forms import QuantizeForm, Visitor
from bitkiln_ui.web.page.job_panel import JobPanel, result_of
from bitkiln_ui.web.page.parts import EVENT, Page, Values, html, markdown, model_box
from bitkiln_ui.web.page.recipe_controls import RecipeControls, type_choices
from bitkiln_ui.web.page.share import share_link, shared_fields
from bitkiln_ui.web.page.wording import error_html, for_page, plot_html

Noted = TypeVar("Noted", Plan, Report)

BEST_SECONDS = 60
_EXAMPLES = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
    "openai/whisper-tiny",
)
_NO_PLAN = (
    "### Plan\n\nGive a model and press Enter to see its size before and after, what stays dense "
    "and how long the job takes. No weights are downloaded for that."
)


class QuantizeTab:
    def __init__(self, page: Page, form: type[QuantizeForm], action: str, made: Any) -> None:
        """`made` is the page's list of what this visit has made."""
        self._page, self._made = page, made
        self._first = form is QuantizeForm
        with gr.Row():
            with gr.Column(min_width=300):
                self._model = model_box("Model" if self._first else "Quantized model", page.site)
                self._examples = _example_buttons() if self._first else {}
                self._controls = RecipeControls(page, form, self._model)
                self._panel = JobPanel(page, action)
                self._controls.add_options()
            with gr.Column(min_width=300):
                self._result = markdown(elem_classes="card result")
                self._plot = html()
                self._snippet = markdown(elem_classes="bare")
                # Apart from the job's error, which a late preview must not wipe away.
                self._plan_error = html()
                self._plan = markdown(_NO_PLAN, elem_classes="card plan")

    def connect(self) -> None:
        controls, named = self._controls, self._controls.named
        results = [self._result, self._plot, self._snippet]
        self._panel.connect(
            controls.inputs, self._order, self._show, results, lists=[self._made], uses_gpu=True
        )
        method = named["method"]
        chosen = method.input(lambda: True, None, controls.method_chosen, **EVENT)
        fitting = [named["quant_type"].input, named["more_types"].input, method.input]
        gr.on(fitting, *self._fit_arguments(), **EVENT)
        triggers = [chosen.then, named["calibration_file"].change]
        for name, control in named.items():
            if isinstance(control, gr.Textbox):
                triggers += [control.submit, control.blur]
            elif name not in ("method", "calibration_file", "overwrite"):
                triggers.append(control.input)
        for button, model in self._examples.items():
            triggers.append(button.click(lambda m=model: m, None, self._model, **EVENT).then)
        if self._first:
            filled = [*named.values(), controls.method_chosen, controls.options]
            triggers.append(self._page.blocks.load(self._fill, None, filled, **EVENT).then)
        # All of them step one counter, so that the last change's plan is the one that stays.
        changes = gr.Number(0, visible=False)
        for trigger in triggers:
            trigger(None, changes, changes, js="count => count + 1", **EVENT)
        outputs = [*controls.outputs, self._plan, self._plan_error]
        changes.change(self._preview, controls.inputs, outputs, trigger_mode="always_last", **EVENT)

    def _fit_arguments(self) -> tuple[Any, ...]:
        controls = self._controls

        def fit(values: Values) -> Values:
            updates = controls.fitted(controls.read(values))
            del updates[controls.named["method"]]["choices"]
            return updates

        return fit, controls.inputs, controls.outputs

    def _fill(self, request: gr.Request) -> Values:
        controls, fields = self._controls, shared_fields(request.query_params)
        folded = fields.keys() - {"repo_id", "quant_type", "more_types", "method", "dtype"}
        return {controls.named[name]: value for name, value in fields.items()} | {
            controls.method_chosen: "method" in fields,
            controls.options: gr.update(open=bool(folded)),
        }

    async def _preview(
        self, values: Values, request: gr.Request, signed_in: gr.OAuthToken | None
    ) -> Values:
        controls, visitor = self._controls, self._page.visitor(signed_in)
        form = controls.read(values)
        if not (form.repo_id or "").strip():
            return controls.fitted(form) | {self._plan: _NO_PLAN, self._plan_error: ""}
        form, found = await self._settle(values, visitor)
        changed, more = {}, dict[str, Any]()
        first, *rest = (kind.name for kind in form.kinds)
        if found.types and not {first, *rest} <= {*found.types}:
            if first not in found.types:
                changed = {"value": (first := found.types[0])}
            more = {"value": (rest := [name for name in rest if name in found.types])}
            form, found = await self._settle(values, visitor, quant_type=first, more_types=rest)
        updates = controls.fitted(form, found.plan)
        offered = type_choices(found.types or TYPES)
        updates[controls.named["quant_type"]] |= {"choices": offered, **changed}
        updates[controls.named["more_types"]] = gr.update(choices=[*(found.types or TYPES)], **more)
        if found.plan and form.method != values[controls.named["method"]]:
            updates[controls.named["method"]]["value"] = form.method
        text = _plan_text(found.plan) if found.plan else ""
        if text and self._first:
            link = share_link(form, self._page.site, request)
            text += f"\n\n[A link to these settings]({link}), without your token, to share."
        return updates | {self._plan: text, self._plan_error: error_html(found.error)}

    async def _settle(
        self, values: Values, visitor: Visitor, **changes: Any
    ) -> tuple[QuantizeForm, Preview]:
        """The form with its method decided, and its plan."""
        controls = self._controls
        chosen = values[controls.method_chosen]
        form = controls.read(values, **changes, **({} if chosen else {"method": "nearest"}))
        try:
            order = await asyncio.to_thread(form.preview, visitor)
            found: Preview = await result_of(self._page, order)
        except BitkilnError as error:
            return controls.read(values, **changes), Preview(None, error=str(error))
        best = controls.read(values, **changes, method="calibrated")
        if not chosen and found.plan and _prefers_best(found.plan, best):
            plans = [
                replace(own, recipe=replace(own.recipe, method=best.method))
                if own.can_calibrate
                else own
                for own in found.plan.variants
            ]
            return best, replace(found, plan=Plan.of_all(plans))
        return form, found

    async def _order(self, values: Values, visitor: Visitor) -> Order:
        form = self._controls.read(values)
        order = await asyncio.to_thread(form.job, visitor)
        if values[self._controls.method_chosen] or not any(k.calibrates for k in form.kinds):
            return order
        # The button may be pressed before the preview is in. The job must be what that will show.
        form, _ = await self._settle(values, visitor)
        return await asyncio.to_thread(form.job, visitor)

    def _show(self, done: Plotted[Report], values: Values) -> Values:
        report = _worded(done.record)
        shows = "KL against size" if report.others else "The error of each block, as a bar chart"
        earlier = values[self._made] or "### Made in this visit"
        return {
            self._result: f"### Done\n\n{views.report_view(report)}",
            self._plot: plot_html(done.png, shows),
            self._snippet: views.snippet_view(report),
            self._made: f"{earlier}\n{views.made_view(report)}",
        }


def _prefers_best(plan: Plan, best: QuantizeForm) -> bool:
    own_text = bool(best.calibration or best.calibration_file)
    able = any(own.can_calibrate for own in plan.variants)
    return able and (own_text or plan.seconds(method="calibrated") <= BEST_SECONDS)


def _worded(record: Noted) -> Noted:
    others = tuple(_worded(other) for other in record.others)
    return replace(record, notes=tuple(map(for_page, record.notes)), others=others)


def _plan_text(plan: Plan) -> str:
    return f"### Plan\n\n{views.plan_view(_worded(plan))}"


def _example_buttons() -> dict[gr.Button, str]:
    with gr.Row(elem_classes="examples"):
        markdown("Try", container=False)
        return {gr.Button(model.partition("/")[2], size="sm"): model for model in _EXAMPLES}
