"""What an output has to meet, and which choices the caller leaves to the plan."""

from dataclasses import dataclass, replace
from typing import Any

from bitkiln.options import AUTO, CONTEXT, GoalOptions, parse, rows_of
from bitkiln.parsing.sizes import size_list
from bitkiln.parsing.values import clean_text, count_and_size
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe, type_names
from bitkiln.records.serving import Serving
from bitkiln.records.types import GGUF, MLX, TYPES
from bitkiln.runtimes import RUNTIMES


@dataclass(frozen=True, kw_only=True)
class Goal(GoalOptions):
    open_type: bool = False
    """Whether the plan chooses the type. The recipe's is then only a placeholder."""
    format: str | None = None
    """The one format that the plan chooses within."""
    open_method: bool = False
    """Whether the plan chooses the method. The recipe's is then the least that it may choose."""

    @property
    def serving(self) -> Serving:
        always = self.runtime and RUNTIMES[self.runtime].states_context
        context = self.context if self.fit or always or self.context != CONTEXT else None
        return Serving(context=context, memory=self.fit, gpus=self.gpus or 1, mac=self.mac)


def read_options(**options: Any) -> tuple[tuple[Recipe, ...], Goal]:
    """The plan chooses a method that is left out, and with a runtime also a type."""
    goal = _goal({n: options.pop(n, row.default) for n, row in rows_of(Goal).items()})
    runtime, fit = goal.runtime, goal.fit
    kind = _word("type", options.get("type"))
    format = kind if fit and kind in (GGUF, MLX) else None
    open_type = kind == AUTO or bool(format) or (kind is None and bool(runtime or fit))
    if size_list(options.get("size")):
        # A size decides the types, so the memory is only checked.
        if open_type and not format:
            options["type"] = RUNTIMES[runtime].usual[0] if runtime else None
        open_type, format = False, None
    open_method = parse("method", options.get("method")) == AUTO
    if open_type and fit and not (runtime or format):
        raise BitkilnError(
            "What fits depends on where the model will run. Say that with ",
            Option("runtime"),
            ", or choose the format with ",
            Option("type"),
            ".",
        )
    if open_type:
        options["type"] = format or (RUNTIMES[runtime].usual[0] if runtime else None)
    if open_method:
        text, imatrix = (clean_text(name, options.get(name)) for name in ("calibration", "imatrix"))
        calibrates = any(TYPES[name].calibrates for name in type_names(options.get("type")))
        options["method"] = "quick" if calibrates and (text or imatrix) else "nearest"
        open_method = not imatrix
    if runtime:
        _check_loads(runtime, type_names(options["type"]))
    goal = replace(goal, open_type=open_type, format=format, open_method=open_method)
    return Recipe.each(**options), goal


def _goal(given: dict[str, Any]) -> Goal:
    count, given["fit"] = count_and_size("fit", given["fit"])
    goal = Goal(**{name: parse(name, value) for name, value in given.items()})
    if (gpus := parse("gpus", count) or goal.gpus) != (goal.gpus or gpus):
        raise BitkilnError(
            Option("fit"),
            f" names {gpus} GPUs, and ",
            Option("gpus", str(goal.gpus)),
            ". Give one.",
        )
    goal, runtime = replace(goal, gpus=gpus), RUNTIMES.get(goal.runtime or "")
    for name, said in {"context": goal.context != CONTEXT, "gpus": gpus, "mac": goal.mac}.items():
        if said and not (goal.fit or (runtime and name in runtime.settings)):
            raise BitkilnError(
                Option(name), " counts only towards ", Option("fit"), ". Give that too, or neither."
            )
    if goal.mac and runtime and not runtime.on_mac:
        raise BitkilnError(
            f"{runtime.label} uses no Mac's GPU. ", Use("runtime", ("mlx", "ollama")), "."
        )
    if (goal.mac or goal.runtime == MLX) and (gpus or 1) > 1:
        raise BitkilnError("A Mac has one GPU. Give its whole memory as ", Option("fit"), ".")
    return goal


def _check_loads(runtime: str, names: list[str]) -> None:
    found = RUNTIMES[runtime]
    for name in names:
        if TYPES[name].format not in found.formats:
            raise BitkilnError(
                f"{found.label} does not load {name}. ",
                Use("type", (AUTO, found.usual[0])),
                ", or ",
                Use("runtime"),
                ".",
            )


def _word(name: str, value: object) -> object:
    """In lower case. A list is left as it is."""
    if isinstance(value, list | tuple):
        return value
    return (clean_text(name, value) or "").lower() or None
