"""The form that Quantize and Restore share."""

from collections.abc import Iterable
from typing import Any

import gradio as gr

from bitkiln.records.plan import Plan
from bitkiln.records.recipe import DTYPES, STORAGES
from bitkiln.records.types import TYPES
from bitkiln.records.wording import human_seconds
from bitkiln_ui.web.forms import QuantizeForm
from bitkiln_ui.web.page.parts import Page, Values, by_name, line_box, text_upload

MEASURE = {"auto": None, "yes": True, "no": False}
GROUP_SIZES = {str(size): size for kind in TYPES.values() for size in kind.group_sizes}
_METHODS = {"nearest": "Fast", "calibrated": "Best"}
_PACKED = ("nf4", "fp4")


class RecipeControls:
    """`named` holds the controls under the names of the form's fields."""

    def __init__(self, page: Page, form: type[QuantizeForm], model: gr.Textbox) -> None:
        self.form = form
        usual = form("").kinds[0]
        self.named: dict[str, Any] = {"repo_id": model}
        with gr.Group():
            with gr.Row():
                self.named["quant_type"] = gr.Dropdown(
                    type_choices(TYPES),
                    value=usual.name,
                    label="Quant type",
                    info=_loads_in(usual.name),
                    filterable=False,
                    scale=3,
                    min_width=290,
                )
                self.named["dtype"] = gr.Dropdown(
                    DTYPES,
                    value=form.dtype,
                    label="Dtype",
                    info="For what stays dense.",
                    filterable=False,
                    min_width=130,
                )
            self.named["more_types"] = gr.Dropdown(
                list(TYPES),
                value=[],
                multiselect=True,
                label="More types",
                info="Made in the same job. Types for llama.cpp share one repo, with a file each.",
            )
            self.named["method"] = gr.Radio(
                method_choices(None),
                value=form.method,
                label="Method",
                info="Best calibrates on text: the same size and loader, closer to the original.",
                visible=usual.calibrates,
            )
            self.named["token"] = page.token_box(writes=True)
        # Until the visitor picks a method, the plan does.
        self.method_chosen = gr.Checkbox(visible=False)

    def add_options(self) -> None:
        usual = self.form("").kinds[0]
        with gr.Accordion("More options", open=False) as self.options:
            self._add_output()
            self._add_source()
            self._add_calibration()
            self.named["group_size"] = gr.Radio(
                ["auto", *GROUP_SIZES],
                value="auto",
                label="Group size",
                info="Weights per scale. Fewer are closer to the original, and take more space.",
                visible=bool(usual.group_sizes),
            )
            with gr.Group(visible=usual.name in _PACKED) as self._packing:
                self.named["double_quant"] = gr.Checkbox(
                    True, label="Double quantization", info="Saves about 0.4 bits per weight."
                )
                self.named["quant_storage"] = gr.Radio(
                    STORAGES,
                    value=STORAGES[0],
                    label="Storage",
                    info="vLLM takes only uint8. The others are for FSDP training.",
                )

    def _add_output(self) -> None:
        with gr.Group():
            self.named["new_repo_id"] = line_box("New repo id", placeholder="<you>/<model>-<type>")
            self.named["private"] = gr.Checkbox(True, label="Private")
            self.named["overwrite"] = gr.Checkbox(
                label="Overwrite", info="Replace the weights in a repo or folder that exists."
            )
            self.named["measure"] = gr.Radio(
                list(MEASURE),
                value="auto",
                label="Measure quality",
                info="auto measures when that takes under a minute.",
            )

    def _add_source(self) -> None:
        with gr.Group():
            self.named["revision"] = line_box("Revision", placeholder="A branch, tag or commit")
            self.named["adapter"] = line_box("Adapter", placeholder="A LoRA repo to merge first")
            self.named["keep"] = line_box("Keep dense", placeholder="down_proj, layers.0.*")
            self.named["requantize"] = gr.Checkbox(
                self.form.requantize,
                label="Requantize",
                info="Accept a source that is already quantized. The losses add up.",
                visible=not self.form.requantize,
            )

    def _add_calibration(self) -> None:
        with gr.Group(visible=False) as self._calibration:
            self.named["calibration"] = line_box(
                "Calibration dataset",
                info="With no dataset and no file, bitkiln uses its own text.",
                placeholder="A Hub dataset's id",
            )
            self.named["calibration_file"] = text_upload(
                "Calibration file (txt, jsonl, csv or parquet)"
            )

    @property
    def inputs(self) -> set[Any]:
        return {*self.named.values(), self.method_chosen}

    @property
    def outputs(self) -> list[Any]:
        names = ("quant_type", "more_types", "method", "keep", "group_size")
        return [*(self.named[name] for name in names), self._calibration, self._packing]

    def read(self, values: Values, **changes: Any) -> QuantizeForm:
        """Controls that are hidden count for nothing."""
        fields = by_name(self.named, values) | changes
        chosen = [fields["quant_type"] or self.form.quant_type, *(fields.pop("more_types") or ())]
        names = list(dict.fromkeys(map(str, chosen)))
        kinds = [TYPES[name] for name in names]
        hidden = []
        if not any(kind.calibrates for kind in kinds) or fields["method"] != "calibrated":
            hidden += ["method", "calibration", "calibration_file"]
        if not any(name in _PACKED for name in names):
            hidden += ["double_quant", "quant_storage"]
        if not any(kind.group_sizes for kind in kinds):
            hidden += ["group_size"]
        if names == ["none"]:
            hidden += ["keep"]
        fields |= {"quant_type": ",".join(names), "measure": MEASURE.get(fields["measure"])}
        fields["group_size"] = GROUP_SIZES.get(fields["group_size"])
        return self.form(**{name: value for name, value in fields.items() if name not in hidden})

    def fitted(self, form: QuantizeForm, plan: Plan | None = None) -> Values:
        """Updates that show only what applies to the form's type and method."""
        kinds = form.kinds
        calibrates = any(
            [own.can_calibrate for own in plan.variants]
            if plan
            else [kind.calibrates for kind in kinds]
        )
        return {
            self.named["quant_type"]: gr.update(info=_loads_in(kinds[0].name)),
            self.named["method"]: gr.update(choices=method_choices(plan), visible=calibrates),
            self.named["keep"]: gr.update(visible=form.quant_type != "none"),
            self.named["group_size"]: gr.update(visible=any(k.group_sizes for k in kinds)),
            self._calibration: gr.update(visible=form.method == "calibrated"),
            self._packing: gr.update(visible=any(kind.name in _PACKED for kind in kinds)),
        }


def type_choices(names: Iterable[str]) -> list[tuple[str, str]]:
    return [(f"{name}: {TYPES[name].audience}", name) for name in names]


def method_choices(plan: Plan | None) -> list[tuple[str, str]]:
    return [
        (f"{label}, about {human_seconds(plan.seconds(method=method))}" if plan else label, method)
        for method, label in _METHODS.items()
    ]


def _loads_in(quant_type: str) -> str:
    return f"Loads in {TYPES[quant_type].loads_in}."
