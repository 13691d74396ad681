"""The form that Quantize and Restore share. Only the visitor and a link ever set its values."""

from typing import Any

import gradio as gr

from bitkiln.records.choosing.goal import AUTO, CONTEXT
from bitkiln.records.choosing.runtimes import RUNTIMES
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import DTYPES, STORAGES
from bitkiln.records.types import TYPES
from bitkiln.records.wording import human_seconds
from bitkiln_ui.web.forms import QuantizeForm
from bitkiln_ui.web.page.parts import Page, Values, by_name, line_box, text_upload

MEASURE = {"auto": None, "yes": True, "no": False}
GROUP_SIZES = {str(size): size for kind in TYPES.values() for size in kind.group_sizes}
METHODS = {AUTO: "Auto", "nearest": "Fast", "calibrated": "Best"}
_PACKED = ("nf4", "fp4")
_PLACES = {"mlx": "A Mac (MLX)", "transformers": "transformers or QLoRA"}


class RecipeControls:
    """`named` holds the controls under the names of the form's fields."""

    def __init__(self, page: Page, form: type[QuantizeForm], model: gr.Textbox) -> None:
        self.form, self._chooses = form, form is QuantizeForm
        self.named: dict[str, Any] = {"repo_id": model}
        if self._chooses:
            self._add_runtime()
        self._add_type()
        with gr.Group():
            self.named["token"] = page.token_box(writes=True)

    def _add_runtime(self) -> None:
        places = [(_PLACES.get(name, runtime.label), name) for name, runtime in RUNTIMES.items()]
        with gr.Group():
            self.named["runtime"] = gr.Radio(
                [*places, ("Not decided", "")], value="", label="Where it will run"
            )
            self.named["fit"] = line_box(
                "Memory there",
                info="Optional. The GPU's, or the computer's if it has none.",
                placeholder="Such as 8 GB",
            )

    def _add_type(self) -> None:
        title = "Choose the type and method yourself" if self._chooses else "Make another type"
        with gr.Accordion(title, open=False), gr.Group():
            self.named["quant_type"] = gr.CheckboxGroup(
                [(f"{name}: {kind.audience}", name) for name, kind in TYPES.items()],
                value=[],
                label="Quant type",
                info=f"With none ticked, {'the plan chooses' if self._chooses else 'it is dense'}. "
                "Several are made in one job.",
                elem_classes="types",
            )
            self.named["method"] = gr.Radio(
                method_choices(None),
                value=AUTO,
                label="Method",
                info="Fast rounds to nearest. Best is calibrated: the same size, closer to the "
                "original. Auto is Best where that does not take long.",
            )
            self.named["size"] = line_box(
                "Size of the weights",
                info="Optional. Within it, each tensor gets the bits that it is measured to need.",
                placeholder="Such as 4.5 GB",
            )

    def add_options(self) -> None:
        with gr.Accordion("More options", open=False):
            self._add_output()
            self._add_source()
            self._add_calibration()
            self._add_layout()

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
            self.named["max_kl"] = line_box(
                "Highest KL", info="A result past it is not published.", placeholder="0.1"
            )
            if self._chooses:
                self.named["context"] = line_box(
                    "Context",
                    info="Tokens of KV cache to leave room for in that memory.",
                    placeholder=str(CONTEXT),
                )

    def _add_source(self) -> None:
        with gr.Group():
            self.named["revision"] = line_box("Revision", placeholder="A branch, tag or commit")
            self.named["adapter"] = line_box("Adapter", placeholder="A LoRA repo to merge first")
            self.named["keep"] = line_box("Keep dense", placeholder="down_proj, layers.0.*")
            self.named["include"] = line_box("Further files to copy", placeholder="voices/*.pt")
            if not self.form.requantize:
                self.named["requantize"] = gr.Checkbox(
                    label="Requantize",
                    info="Accept a source that is already quantized. The losses add up.",
                )

    def _add_calibration(self) -> None:
        with gr.Group():
            self.named["calibration"] = line_box(
                "Calibration dataset",
                info="With no dataset and no file, Best uses bitkiln's own text.",
                placeholder="A Hub dataset's id",
            )
            self.named["calibration_file"] = text_upload(
                "Calibration file (txt, jsonl, csv or parquet, or a zip of pictures or audio)"
            )

    def _add_layout(self) -> None:
        with gr.Group():
            self.named["dtype"] = gr.Radio(
                DTYPES, value=self.form.dtype, label="Dtype", info="For what stays dense."
            )
            self.named["group_size"] = gr.Radio(
                ["auto", *GROUP_SIZES],
                value="auto",
                label="Group size",
                info="Weights per scale. Fewer are closer to the original, and take more space.",
            )
            self.named["double_quant"] = gr.Checkbox(
                True, label="Double quantization", info="Saves about 0.4 bits per weight."
            )
            self.named["quant_storage"] = gr.Radio(
                STORAGES,
                value=STORAGES[0],
                label="Storage",
                info="vLLM takes only uint8. The others are for FSDP training.",
            )

    @property
    def outputs(self) -> list[Any]:
        return [self.named[n] for n in ("method", "group_size", "double_quant", "quant_storage")]

    def read(self, values: Values) -> QuantizeForm:
        fields = by_name(self.named, values)
        fields["quant_type"] = fields["quant_type"] or (AUTO if self._chooses else "")
        fields["measure"] = MEASURE.get(fields["measure"])
        fields["group_size"] = GROUP_SIZES.get(fields["group_size"])
        return self.form(**fields)

    def fitted(self, values: Values, plan: Plan | None) -> Values:
        """Updates that hide what does not apply to the plan, unless it was changed."""
        kinds = [TYPES[own.recipe.type] for own in plan.variants] if plan else TYPES.values()
        packed = any(kind.name in _PACKED for kind in kinds)
        applies = {
            self.named["group_size"]: any(kind.group_sizes for kind in kinds),
            self.named["double_quant"]: packed,
            self.named["quant_storage"]: packed,
        }
        return {
            control: gr.update(visible=shown or values[control] != control.value)
            for control, shown in applies.items()
        } | {self.named["method"]: gr.update(choices=method_choices(plan))}


def method_choices(plan: Plan | None) -> list[tuple[str, str]]:
    def label(method: str) -> str:
        calibrates = plan and any(own.can_calibrate for own in plan.variants)
        if not plan or method == AUTO or (method == "calibrated" and not calibrates):
            return METHODS[method]
        return f"{METHODS[method]}, about {human_seconds(plan.seconds(method=method))}"

    return [(label(method), method) for method in METHODS]
