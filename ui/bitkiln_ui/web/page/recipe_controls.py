"""The form that Quantize and Restore share. Only the visitor and a link ever set its values."""

from typing import Any

import gradio as gr

from bitkiln.options import AUTO, CONTEXT
from bitkiln.records.plan import Plan
from bitkiln.records.types import TYPES
from bitkiln.runtimes import RUNTIMES
from bitkiln.wording.units import human_seconds
from bitkiln_ui.web.arguments import APP_ROWS
from bitkiln_ui.web.forms import QuantizeForm
from bitkiln_ui.web.page.parts import Page, Values, by_name, line_box, text_upload

# The radio buttons whose words are not the option's values.
RADIOS: dict[str, dict[str, Any]] = {
    "measure": {AUTO: None, "yes": True, "no": False},
    "group_size": {AUTO: None} | {str(n): n for kind in TYPES.values() for n in kind.group_sizes},
}
_PLACES = {"mlx": "A Mac (MLX)", "transformers": "transformers or QLoRA"}
# Under "More options". Any option that has no place yet joins the last group.
_GROUPS = (
    ("new_repo_id", "private", "overwrite", "measure", "max_kl", "tasks"),
    ("context", "gpus", "mac"),
    ("revision", "adapter", "keep", "include", "text_only", "requantize"),
    ("imatrix", "calibration"),
    ("dtype", "group_size", "double_quant", "quant_storage"),
)
_LABELS = {
    "fit": "Memory there",
    "gpus": "GPUs",
    "mac": "It is a Mac",
    "size": "Size of the weights",
    "measure": "Measure quality",
    "max_kl": "Highest KL",
    "keep": "Keep dense",
    "calibration": "Calibration dataset",
    "imatrix": "Importance matrix",
    "double_quant": "Double quantization",
    "quant_storage": "Storage",
}
_PLACEHOLDERS = {
    "new_repo_id": "<you>/<model>-<type>",
    "max_kl": "0.1",
    "context": str(CONTEXT),
    "keep": "down_proj, layers.0.*",
    "include": "voices/*.pt",
    "imatrix": "owner/name/imatrix.gguf",
    "calibration": "A Hub dataset's id",
}
_FOLDER = "On this machine. With none, and no repo or token, it is one in ./bitkiln-output."
_ONLY_FOR_SOME_TYPES = ("group_size", "double_quant", "quant_storage")


class RecipeControls:
    """`named` holds the controls under the names of the form's fields."""

    def __init__(self, page: Page, form: type[QuantizeForm], model: gr.Textbox) -> None:
        self.form, self._chooses, self._site = form, form is QuantizeForm, page.site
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
            self._add("fit")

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
                info=APP_ROWS["method"].help,
            )
            self._add("size")

    def add_options(self) -> None:
        placed = {*self.named, *(name for group in _GROUPS for name in group), "runtime", "fit"}
        rest = [name for name in APP_ROWS if name not in placed]
        absent = () if self._chooses else ("context", "gpus", "mac", "requantize")
        with gr.Accordion("More options", open=False):
            for group in (*_GROUPS[:-1], (*_GROUPS[-1], *rest)):
                if not (shown := [name for name in group if name not in absent]):
                    continue
                with gr.Group():
                    if "new_repo_id" in group and not self._site.hosted:
                        self.named["out"] = line_box("Folder", info=_FOLDER)
                    for name in shown:
                        self._add(name)
                    if "calibration" in group:
                        self.named["calibration_file"] = text_upload(
                            "Calibration file (txt, jsonl, csv or parquet, or a zip of pictures "
                            "or audio)"
                        )

    def _add(self, name: str) -> None:
        row, label = APP_ROWS[name], _LABELS.get(name, name.replace("_", " ").capitalize())
        if choices := list(RADIOS.get(name, row.choices)):
            value = row.default or AUTO
            self.named[name] = gr.Radio(choices, value=value, label=label, info=row.help)
        elif row.kind == "flag":
            self.named[name] = gr.Checkbox(row.default, label=label, info=row.help)
        else:
            self.named[name] = line_box(label, info=row.help, placeholder=_PLACEHOLDERS.get(name))

    @property
    def outputs(self) -> list[Any]:
        return [self.named[name] for name in ("method", *_ONLY_FOR_SOME_TYPES)]

    def read(self, values: Values) -> QuantizeForm:
        fields = by_name(self.named, values)
        fields |= {name: meanings.get(fields[name]) for name, meanings in RADIOS.items()}
        folder = fields.pop("out", None)
        form = self.form(**fields | {"quant_type": fields["quant_type"] or ""})
        form.folder = folder
        return form

    def fitted(self, values: Values, plan: Plan | None) -> Values:
        """Updates that hide the controls which do not apply to the plan, unless they were set."""
        kinds = [TYPES[own.recipe.type] for own in plan.variants] if plan else TYPES.values()
        updates = {self.named["method"]: gr.update(choices=method_choices(plan))}
        for name in _ONLY_FOR_SOME_TYPES:
            control, applies = self.named[name], any(map(APP_ROWS[name].taken_by, kinds))
            updates[control] = gr.update(visible=applies or values[control] != control.value)
        return updates


def method_choices(plan: Plan | None) -> list[tuple[str, str]]:
    def label(method: str) -> str:
        if plan and any(method in ("nearest", *own.methods) for own in plan.variants):
            return f"{method}, about {human_seconds(plan.seconds(method=method))}"
        return method

    return [(label(method), method) for method in APP_ROWS["method"].choices]
