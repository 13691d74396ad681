"""What every tab is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from bitkiln.inputs.media.files import ARCHIVES, AUDIO, PICTURES
from bitkiln_ui.jobs.queue import JobQueue
from bitkiln_ui.web.forms import Visitor
from bitkiln_ui.web.page.visits import Visits
from bitkiln_ui.web.site import Site

Values = dict[Any, Any]
"""Values or updates by component."""

# Gradio's own spinner would cover the progress that the page shows.
EVENT: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}


@dataclass
class Page:
    blocks: gr.Blocks
    site: Site
    queue: JobQueue
    tokens: list[gr.Textbox] = field(default_factory=list)
    visits: Visits = field(default_factory=Visits)
    panels: dict[str, Any] = field(default_factory=dict)
    """Each tab's `JobPanel`, under the tab's label."""

    def visitor(self, signed_in: gr.OAuthToken | None) -> Visitor:
        return Visitor(self.site, signed_in.token if signed_in else None)

    def token_box(self, *, writes: bool = False) -> gr.Textbox:
        box = gr.Textbox(
            label="Hugging Face token",
            info=_token_advice(self.site, writes),
            type="password",
            placeholder="hf_\u2026",
            html_attributes=gr.InputHTMLAttributes(autocomplete="off"),
        )
        if self.site.sign_in:
            # Its icon would come through a file route, and those are closed.
            gr.LoginButton(size="md", icon=None)
        self.tokens.append(box)
        return box

    def join_token_boxes(self) -> None:
        """A token typed on one tab serves on all. The browser copies it, not the server."""
        for box in self.tokens:
            others = [other for other in self.tokens if other is not box]
            copy = f"token => Array({len(others)}).fill(token)"
            box.blur(None, box, others, js=copy, **EVENT)


def _token_advice(site: Site, writes: bool) -> str:
    if not writes:
        return "Only for private or gated models."
    if not site.hosted:
        where = "the repo in HF_OUTPUT_REPO" if site.output_repo else "a folder on this machine"
        return f"Optional. With a write token the result goes to your account; without, to {where}."
    if site.shares_token:
        return "Optional. Without one, this copy uses its owner's."
    advice = "A [write token](https://huggingface.co/settings/tokens), to create the new repo."
    return f"{advice} It is never stored." + " Or sign in." * site.sign_in


def model_box(label: str, site: Site) -> gr.Textbox:
    kinds = "Hub id or URL" if site.hosted else "Hub id, URL or folder"
    return line_box(label, placeholder=f"{kinds}, such as owner/name")


def line_box(label: str, **more: Any) -> gr.Textbox:
    """Phones would capitalise and correct an id."""
    as_typed = gr.InputHTMLAttributes(autocapitalize="off", autocorrect="off", spellcheck=False)
    return gr.Textbox(label=label, max_lines=1, html_attributes=as_typed, **more)


def text_upload(label: str) -> gr.File:
    kinds = [".txt", ".md", ".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".gz"]
    return upload(label, [*kinds, *ARCHIVES, *PICTURES, *AUDIO])


def upload(label: str, kinds: list[str]) -> gr.File:
    return gr.File(label=label, file_types=kinds, height=140, elem_classes="upload")


def markdown(text: str = "", **more: Any) -> gr.Markdown:
    return gr.Markdown(text, latex_delimiters=[], **more)


def html(**more: Any) -> gr.HTML:
    return gr.HTML("", js_on_load=None, apply_default_css=False, elem_classes="bare", **more)


def holder(block: Any, kind: type) -> Any:
    """The nearest tab or accordion around a control, or None."""
    while block and not isinstance(block, kind):
        block = block.parent
    return block


def uploads_in(controls: Mapping[str, Any], values: Values) -> frozenset[str]:
    return frozenset(n for n, own in controls.items() if isinstance(own, gr.File) and values[own])


def by_name(controls: dict[str, Any], values: Values) -> dict[str, Any]:
    """A form's fields. An upload gets the shape that it has in the API."""
    fields = {name: values[control] for name, control in controls.items()}
    files = uploads_in(controls, values)
    return fields | {name: {"path": str(fields[name])} for name in files}
