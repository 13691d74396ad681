"""The tabs that read models and make none: Inspect, Compare and Try it."""

from functools import partial
from typing import Any

import gradio as gr

from bitkiln.inputs.media.files import AUDIO, PICTURES
from bitkiln.options import OPTIONS
from bitkiln.records.results.comparison import Answer
from bitkiln_ui import views
from bitkiln_ui.web.forms import CompareForm, GenerateForm, InspectForm
from bitkiln_ui.web.page.job_panel import JobPanel, Show, ordering
from bitkiln_ui.web.page.parts import (
    Page,
    Values,
    by_name,
    html,
    line_box,
    markdown,
    model_box,
    text_upload,
    upload,
)
from bitkiln_ui.web.page.wording import plot_html


def inspect_tab(page: Page) -> None:
    with gr.Row():
        with gr.Column(scale=2, min_width=300):
            named: dict[str, Any] = {
                "repo_id": model_box("Model to inspect", page.site),
                "context": gr.Number(
                    InspectForm.context,
                    label="Context length",
                    info="In tokens, to size the KV cache.",
                    precision=0,
                ),
                "weights": gr.Checkbox(
                    label="Read the weights too", info="Finds sparsity, but downloads the model."
                ),
                "token": page.token_box(),
            }
            panel = JobPanel(page, "Inspect")
        with gr.Column(scale=3, min_width=300):
            result = markdown(elem_classes="card result")

    def show(seen: Any, values: Values) -> Values:
        return {result: views.inspection_view(seen)}

    _connect(panel, InspectForm, named, show, [result], also_on=[named["repo_id"].submit])


def compare_tab(page: Page) -> None:
    with gr.Row():
        with gr.Column(scale=2, min_width=300):
            named: dict[str, Any] = {
                "original": model_box("Original model", page.site),
                "others": gr.Textbox(
                    label="Its quants",
                    info="One a line, in any format. A GGUF repo stands for all its files.",
                    lines=3,
                ),
                "token": page.token_box(),
            }
            panel = JobPanel(page, "Compare")
            with gr.Accordion("Long inputs and tasks", open=False):
                named["context"] = line_box(
                    "Window length", info="In tokens. Over 512, KL is plotted by position."
                )
                named["tasks"] = line_box("Tasks", info=OPTIONS["tasks"].help)
            with gr.Accordion("Measure on your own text, pictures or audio", open=False):
                named["text"] = line_box("Dataset", placeholder="A Hub dataset's id")
                named["text_file"] = text_upload(
                    "File (txt, jsonl, csv or parquet, or a zip of pictures or audio)"
                )
        with gr.Column(scale=3, min_width=300):
            result, plot = markdown(elem_classes="card result"), html()

    def show(done: Any, values: Values) -> Values:
        loss = done.record.results[0].quality.loss[0]
        return {
            result: views.comparison_view(done.record),
            plot: plot_html(done.png, f"Each quant's {loss} against its size"),
        }

    _connect(panel, CompareForm, named, show, [result, plot])


def generate_tab(page: Page) -> None:
    with gr.Row():
        named: dict[str, Any] = {
            "original": model_box("Original (optional)", page.site),
            "repo_id": model_box("Quant", page.site),
        }
    named["prompt"] = gr.Textbox(
        "Explain in two sentences why the sky is blue.",
        label="Prompt",
        info="To embed or rerank: a query and its candidates, with | between.",
    )
    with gr.Accordion("A picture or a recording", open=False):
        named["file"] = upload("Picture or recording", [*PICTURES, *AUDIO])
    with gr.Row():
        named["max_new_tokens"] = gr.Number(
            GenerateForm.max_new_tokens, label="Longest answer", info="In tokens.", precision=0
        )
        named["token"] = page.token_box()
    panel = JobPanel(page, "Answer")
    with gr.Row():
        boxes = [
            gr.Textbox(label=f"The {side} answers", lines=6, interactive=False)
            for side in ("original", "quant")
        ]

    def show(answers: list[Answer], values: Values) -> Values:
        return {box: answer.text for box, answer in zip(boxes[::-1], answers[::-1], strict=False)}

    _connect(panel, GenerateForm, named, show, boxes, also_on=[named["prompt"].submit])


def _connect(
    panel: JobPanel, form: type, named: dict[str, Any], show: Show, results: list[Any], **more: Any
) -> None:
    panel.connect(named, ordering(form, partial(by_name, named)), show, results, **more)
