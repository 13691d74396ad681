"""The page as a whole."""

from importlib.resources import files

import gradio as gr
from gradio.data_classes import BlocksConfigDict

from bitkiln_ui.jobs.queue import JobQueue
from bitkiln_ui.web.agents import add_tools
from bitkiln_ui.web.api import add_api
from bitkiln_ui.web.forms import QuantizeForm, RestoreForm
from bitkiln_ui.web.page.parts import Page, markdown
from bitkiln_ui.web.page.quantize_tab import QuantizeTab
from bitkiln_ui.web.page.tool_tabs import compare_tab, generate_tab, inspect_tab
from bitkiln_ui.web.site import Site

CSS = (files("bitkiln_ui.web.page") / "style.css").read_text(encoding="utf-8")
SCRIPT = (files("bitkiln_ui.web.page") / "page.js").read_text(encoding="utf-8")


class _Blocks(gr.Blocks):
    def get_config_file(self) -> BlocksConfigDict:
        # Under any other protocol, gradio_client takes a report for a file because it has a `path`,
        # and tries to download it. The messages are the same as under Gradio's default, sse_v3.
        return super().get_config_file() | {"protocol": "sse_v2.1"}


def build_page(site: Site, queue: JobQueue) -> Page:
    with _Blocks(title="bitkiln", analytics_enabled=False, fill_width=True) as blocks:
        page = Page(blocks, site, queue)
        markdown(
            "# bitkiln\n\nMake a Hugging Face model fit where you will run it. You get standard "
            "files, checked, and measured against the original.",
            elem_id="title",
        )
        with gr.Tab("Quantize"):
            quantize = QuantizeTab(page, QuantizeForm, "Quantize")
        with gr.Tab("Inspect"):
            markdown("Any checkpoint's format, true bits per weight and the GPUs that it fits.")
            inspect_tab(page)
        with gr.Tab("Compare"):
            markdown("Which quant is best? Measure anyone's against the original, on one text.")
            compare_tab(page)
        with gr.Tab("Restore"):
            markdown(
                "Turn GGUF, MLX, bitsandbytes, compressed-tensors, FP8, AWQ, GPTQ, AQLM or VPTQ "
                "back into a dense checkpoint, or into another type. What rounding lost stays lost."
            )
            restore = QuantizeTab(page, RestoreForm, "Restore")
        with gr.Tab("Try it"):
            markdown("One prompt, two models. Nothing is sampled, so differences are the weights'.")
            generate_tab(page)
        gr.HTML(
            '<div class="recent"></div>',
            js_on_load=None,
            apply_default_css=False,
            elem_classes="bare",
        )
        quantize.connect()
        restore.connect()
        page.join_token_boxes()
        add_api(site, queue)
        add_tools(site, queue)
    return page


def theme() -> gr.Theme:
    """The system's fonts, and a button that is dark enough for its white text."""
    base = gr.themes.Default(
        primary_hue="orange",
        neutral_hue="stone",
        font=["system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    )
    return base.set(
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_dark="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        button_primary_background_fill_hover_dark="*primary_800",
        button_primary_border_color="*primary_700",
        button_primary_border_color_dark="*primary_700",
        block_title_text_color="*body_text_color",
        block_title_text_weight="600",
        body_text_color_subdued="*neutral_600",
        body_text_color_subdued_dark="*neutral_400",
        color_accent="*primary_700",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
        link_text_color="*primary_700",
        link_text_color_dark="*primary_400",
        layout_gap="*spacing_xl",
    )
