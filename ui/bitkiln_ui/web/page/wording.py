"""Progress, errors and plots as the page shows them. Whatever came from a repo is escaped here."""

import base64
import json
import re
from collections.abc import Collection, Mapping, Sequence
from html import escape
from typing import Any

import gradio as gr

from bitkiln.records.advice import Option, alternatives, either
from bitkiln.records.outlook import Outlook
from bitkiln.records.results.report import Report
from bitkiln.wording.units import human_bytes, human_seconds
from bitkiln_ui.compat.gradio import block_id
from bitkiln_ui.jobs.job import Progress
from bitkiln_ui.jobs.messages import Outcome
from bitkiln_ui.jobs.process import CANCELLED
from bitkiln_ui.views import kind_of
from bitkiln_ui.web.arguments import Arguments, field_of
from bitkiln_ui.web.page.parts import holder
from bitkiln_ui.web.page.visits import Visit

_STAGES = {
    "start": "Starting",
    "plan": "Planning",
    "fetch": "Downloading",
    "gpu": "Waiting for a GPU",
    "sensitivity": "Finding where bits matter",
    "calibrate": "Calibrating",
    "quantize": "Writing the weights",
    "verify": "Checking",
    "measure": "Measuring quality",
    "card": "Finishing",
    "publish": "Publishing",
    "generate": "Answering",
    "cancel": "Cancelling",
}
_MOST_CHOICES = 40
_ANSWERS = {True: "yes", False: "no"}
_HUB_LINK = re.compile(r"https://huggingface\.co/[\w/.-]*\w")


class Labels(Arguments):
    """Words an option as the label of its control."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named = named
        for control in named.values():
            for block in filter(None, (control, holder(control, gr.Accordion))):
                block.elem_id = block.elem_id or f"control-{block_id(block)}"

    def noun(self, option: Option) -> str:
        if not (control := self._named.get(field_of(option.name))):
            return super().noun(option)
        value = "" if option.value is None else f" {self._value(control, option)}"
        return f"\u201c{control.label}\u201d{value}"

    def command(self, option: Option) -> str:
        if not (control := self._named.get(field_of(option.name))):
            return super().command(option)
        label = self.noun(Option(option.name))
        if option.value is None:
            return f"change {label}"
        if isinstance(control, gr.Checkbox):
            return f"switch {self._value(control, option)} {label}"
        opens = not isinstance(option.value, bool) and "auto" in alternatives(option.value)
        if isinstance(control, gr.CheckboxGroup) and opens:
            return f"clear {label}"
        return f"set {label} to {self._value(control, option)}"

    def error_html(self, outcome: Outcome, uploads: Collection[str] = ()) -> str:
        """Lines after the first are a command to copy. page.js puts it beside its control."""
        advice, _, command = self(outcome.error or "").partition("\n")
        block = f'<pre tabindex="0">{escape(command)}</pre>' if command else ""
        place, field = "", field_of(outcome.about or "")
        field = f"{field}_file" if f"{field}_file" in uploads else field
        fallback = self._named.get("repo_id") if field == "revision" else None
        if control := self._named.get(field, fallback):
            block += "".join(
                filling_button(choice.rpartition("/")[2], {control.elem_id: choice})
                for choice in outcome.choices[:_MOST_CHOICES]
            )
            fold = holder(control, gr.Accordion)
            place = f' data-beside="{control.elem_id}" data-fold="{fold.elem_id if fold else ""}"'
        return f'<div class="note problem" role="alert"{place}>{_linked(advice)}{block}</div>'

    @staticmethod
    def _value(control: Any, option: Option) -> str:
        if isinstance(option.value, bool):
            on_off = "on" if option.value else "off"
            return on_off if isinstance(control, gr.Checkbox) else _ANSWERS[option.value]
        choices = control.choices if isinstance(control, gr.Radio) else []
        labels = {value: str(label) for label, value in choices}
        return either([labels.get(value, value) for value in alternatives(option.value or ())])


def note_html(text: str, kind: str = "", markup: str = "") -> str:
    return f'<div class="note {kind}">{_linked(text)}{markup}</div>'


def filling_button(label: str, texts: Mapping[str, str], tab: str = "") -> str:
    """page.js opens the tab, and puts each text into the control of that id."""
    data = f'data-fill="{escape(json.dumps(texts))}" data-open="{escape(tab)}"'
    return f'<button type="button" class="chip" {data}>{escape(label)}</button>'


def ahead_html(outlook: Outlook, words: Labels) -> str:
    """What stands before the button: the plan in a sentence, for a phone, and what can hurt."""
    plan = outlook.plan
    kinds = ", ".join(kind_of(own.recipe) for own in plan.variants)
    lead = (
        f"Plan: {kinds}, {human_bytes(sum(own.output_bytes for own in plan.variants))}, in about "
        f"{human_seconds(plan.seconds())}."
    )
    if outlook.existing:
        return note_html("This output is there already, so there is nothing to make.", "good")
    changes = filter(None, (place.changes(done=False) for place in plan.destinations))
    hazards = (note_html(words(text), "hazard") for text in (*changes, *outlook.warnings))
    return note_html(lead, "lead") + "".join(hazards)


def progress_parts(progress: Progress) -> dict[str, Any]:
    """Plain text, which page.js sets as such."""
    title = _STAGES.get(progress.stage, progress.stage.capitalize())
    time = f"about {human_seconds(progress.seconds_left)} left" if progress.seconds_left else ""
    if progress.stage == "queue":
        title = f"Waiting: number {progress.place} in the queue"
        wait, time = progress.wait_seconds, "the job ahead is taking longer than planned"
        time = time if wait is None else f"starts in about {human_seconds(wait)}"
    share = round(progress.done / progress.total, 3) if progress.total else None
    return {"title": title, "time": time, "share": share, "detail": progress.message}


def recent_html(visits: Sequence[Visit]) -> str:
    items = "".join(
        f"<li>{escape(visit.tab)} <code>{escape(visit.title[:200])}</code>: {_fate(visit)} "
        f'<button type="button" class="chip" data-reopen="{visit.number}" '
        f'data-open="{escape(visit.tab)}">Show</button></li>'
        for visit in visits
    )
    return items and (
        f"<h2>Your recent jobs</h2><ul>{items}</ul><small>Only this browser can see them.</small>"
    )


def plot_html(png: bytes | None, description: str) -> str:
    if not png:
        return ""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img class="plot" alt="{escape(description)}" src="{source}">'


def _fate(visit: Visit) -> str:
    if not (outcome := visit.job.outcome):
        return "under way"
    if outcome.error:
        return "cancelled" if outcome is CANCELLED else "failed"
    if not isinstance(report := getattr(outcome.value, "record", None), Report):
        return "done"
    return "; ".join(
        f"{kind_of(own.recipe)}, {human_bytes(own.output_bytes)}, "
        + (_link(own.url) if own.url else f"<code>{escape(own.path or '')}</code>")
        for own in (report, *report.others)
    )


def _link(url: str) -> str:
    name = escape(url.split("://")[-1])
    return f'<a href="{escape(url)}" target="_blank" rel="noopener">{name}</a>'


def _linked(text: str) -> str:
    link = r'<a href="\g<0>" target="_blank" rel="noopener">\g<0></a>'
    return _HUB_LINK.sub(link, escape(text))
