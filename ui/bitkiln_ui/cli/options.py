"""The options of the `bitkiln` command."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from bitkiln.records.choosing.goal import AUTO, CONTEXT
from bitkiln.records.choosing.runtimes import RUNTIMES
from bitkiln.records.recipe import DTYPES, METHODS, STORAGES
from bitkiln.records.request import DEVICES
from bitkiln.records.types import TYPES

INPUTS = (
    "A txt, jsonl, csv or parquet file, a Hub dataset, or a folder or zip of pictures or audio."
)


def _recipe(text: str, *flags: str) -> Any:
    return Option(*flags, help=text, rich_help_panel="Recipe")


def _goal(text: str, *flags: str) -> Any:
    return Option(*flags, help=text, rich_help_panel="Where it will run")


Source = Annotated[str, Argument(help="A Hub id or URL, a folder, or a .gguf file.")]
Dtype = Annotated[str, _recipe(", ".join(DTYPES))]
Adapter = Annotated[str | None, _recipe("A LoRA adapter to merge.")]
Revision = Annotated[str | None, _recipe("A branch, tag or commit of the source.")]
Trust = Annotated[bool, _recipe("Run the Python code in the source's repo.", "--trust-remote-code")]
Device = Annotated[str, Option(help=", ".join(DEVICES))]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


@dataclass
class JobFlags:
    """What `plan` and `quantize` both take, under the names that they have in Python."""

    source: Source
    runtime: Annotated[
        str | None, _goal(f"{', '.join(RUNTIMES)}. Chooses the type and method.", "--for")
    ] = None
    fit: Annotated[str | None, _goal("The memory that it has there, such as 8GB.")] = None
    size: Annotated[
        str | None, _goal("The most for the weights, such as 4.5GB. Several: 3GB,4GB.")
    ] = None
    context: Annotated[
        str | None, _goal(f"Tokens of KV cache to leave room for. Default: {CONTEXT}.")
    ] = None
    max_kl: Annotated[str | None, _goal("Publish nothing that measures a higher KL.")] = None
    out: Annotated[str | None, Option(help="The folder to save to.")] = None
    push: Annotated[str | None, Option(help="The Hub repo to create.")] = None
    type: Annotated[str, _recipe(f"{', '.join(TYPES)}. Several: a,b,c.", "--type")] = "nf4"
    dtype: Dtype = "auto"
    method: Annotated[str, _recipe(", ".join([*METHODS, AUTO]))] = "nearest"
    keep: Annotated[
        list[str] | None, _recipe("Layers to keep dense: a path, a part of one or a glob.")
    ] = None
    include: Annotated[
        list[str] | None, _recipe("A further file of the source to copy: a path or a glob.")
    ] = None
    adapter: Adapter = None
    revision: Revision = None
    calibration: Annotated[str | None, _recipe(INPUTS)] = None
    requantize: Annotated[
        bool, _recipe("Accept a source that is already quantized.", "--requantize")
    ] = False
    double_quant: Annotated[bool, _recipe("Quantize the scales of nf4 and fp4 too.")] = True
    quant_storage: Annotated[
        str, _recipe(f"{', '.join(STORAGES)}. All but the first are for FSDP.")
    ] = "uint8"
    trust_remote_code: Trust = False
    group_size: Annotated[
        int | None, _recipe("Weights per scale, for MLX, w4a16 and w8a16: 32, 64 or 128.")
    ] = None
    private: Annotated[bool, Option("--private/--public", help="For a new repo.")] = True
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output.")] = False
    measure: Annotated[
        bool | None, Option("--measure/--no-measure", help="Default: when it takes under a minute.")
    ] = None
    device: Device = "auto"
    as_json: Json = False


def job_command(app: typer.Typer) -> Callable[[Callable[..., None]], None]:
    """Add a command that takes `JobFlags`. It gets only those that were typed."""

    def add(function: Callable[..., None]) -> None:
        def command(ctx: typer.Context, **values: Any) -> None:
            sources = {name: ctx.get_parameter_source(name) for name in values}
            typed = (
                name for name, source in sources.items() if source and source.name != "DEFAULT"
            )
            function(**{name: values[name] for name in typed})

        context = next(iter(inspect.signature(command).parameters.values()))
        parameters = [context, *inspect.signature(JobFlags).parameters.values()]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {own.name: own.annotation for own in parameters}
        app.command(function.__name__, cls=_TakesTypes, help=function.__doc__)(command)

    return add


class _TakesTypes(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        if sum(option.name == "type" for option in given) > 1:
            print(
                f"--type was given more than once, so only the last counts: {values['type']!r}. "
                "For several types, give one list, as in --type q4_k_m,q8_0.",
                file=sys.stderr,
            )
        return super().parse_args(ctx, args)
