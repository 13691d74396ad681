"""The `bitkiln` command."""

import gc
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import bitkiln
from bitkiln.api import own_access
from bitkiln.records.advice import FLAGS
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import DTYPES, METHODS, STORAGES, Recipe, RecipeOptions
from bitkiln.records.request import DEVICES
from bitkiln.records.types import TYPES
from bitkiln_ui import views
from bitkiln_ui.cli.terminal import progress, show_json, show_markdown
from bitkiln_ui.process_settings import configure_process

app = typer.Typer(
    help=bitkiln.__doc__,
    no_args_is_help=True,
    add_completion=False,
    # Its tracebacks could show a token among the local variables.
    pretty_exceptions_enable=False,
)


def _recipe(text: str, *flags: str, **more: Any) -> Any:
    return Option(*flags, help=text, rich_help_panel="Recipe", **more)


Source = Annotated[str, Argument(help="A Hub id or URL, a folder, or a .gguf file.")]
Type = Annotated[str, _recipe(f"{', '.join(TYPES)}. Several: a,b,c.", "--type")]
Dtype = Annotated[str, _recipe(", ".join(DTYPES))]
Method = Annotated[str, _recipe(" or ".join(METHODS))]
Keep = Annotated[
    list[str] | None, _recipe("Layers to keep dense: a path, a part of one or a glob.")
]
Adapter = Annotated[str | None, _recipe("A LoRA adapter to merge.")]
Revision = Annotated[str | None, _recipe("A branch, tag or commit of the source.")]
Calibration = Annotated[str | None, _recipe("A txt, jsonl, csv or parquet file, or a Hub dataset.")]
Requantize = Annotated[bool, _recipe("Accept a source that is already quantized.", "--requantize")]
DoubleQuant = Annotated[bool, _recipe("Quantize the scales of nf4 and fp4 too.")]
Storage = Annotated[str, _recipe(f"{', '.join(STORAGES)}. All but the first are for FSDP.")]
Trust = Annotated[bool, _recipe("Run the Python code in the source's repo.", "--trust-remote-code")]
GroupSize = Annotated[
    int | None, _recipe("Weights per scale, for MLX, w4a16 and w8a16: 32, 64 or 128.")
]
Measure = Annotated[
    bool | None, Option("--measure/--no-measure", help="Default: when it takes under a minute.")
]
Device = Annotated[str, Option(help=", ".join(DEVICES))]
Push = Annotated[str | None, Option(help="The Hub repo to create.")]
Private = Annotated[bool, Option("--private/--public", help="For a new repo.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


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


def _recipe_options(context: typer.Context) -> Any:
    return {name: context.params[name] for name in RecipeOptions.__annotations__}


@app.command()
def serve(
    host: Annotated[str | None, Option(help="Any but loopback makes the app hosted.")] = None,
    port: int | None = None,
    browser: Annotated[bool, Option("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Start the page and its API."""
    from bitkiln_ui.web.server import serve as start

    start(host, port, open_browser=browser)


@app.command(cls=_TakesTypes)
def plan(
    context: typer.Context,
    source: Source,
    type: Type = "nf4",
    dtype: Dtype = "auto",
    method: Method = "nearest",
    keep: Keep = None,
    adapter: Adapter = None,
    revision: Revision = None,
    calibration: Calibration = None,
    requantize: Requantize = False,
    double_quant: DoubleQuant = True,
    quant_storage: Storage = "uint8",
    trust_remote_code: Trust = False,
    group_size: GroupSize = None,
    measure: Measure = None,
    device: Device = "auto",
    push: Push = None,
    private: Private = True,
    as_json: Json = False,
) -> None:
    """Show what quantize would do, without downloading the weights."""
    with progress():
        options = _recipe_options(context)
        found = bitkiln.plan(
            source, measure=measure, device=device, push=push, private=private, **options
        )
    show_json(found.to_dict()) if as_json else show_markdown(views.plan_view(found))


@app.command(cls=_TakesTypes)
def quantize(
    context: typer.Context,
    source: Source,
    out: Annotated[str | None, Option(help="The folder to save to.")] = None,
    push: Push = None,
    type: Type = "nf4",
    dtype: Dtype = "auto",
    method: Method = "nearest",
    keep: Keep = None,
    adapter: Adapter = None,
    revision: Revision = None,
    calibration: Calibration = None,
    requantize: Requantize = False,
    double_quant: DoubleQuant = True,
    quant_storage: Storage = "uint8",
    trust_remote_code: Trust = False,
    group_size: GroupSize = None,
    private: Private = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output.")] = False,
    measure: Measure = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Quantize a model into a folder, a Hub repo or both. Run it again to resume."""
    with progress() as emit:
        report = bitkiln.quantize(
            source,
            out=out,
            push=push,
            private=private,
            overwrite=overwrite,
            measure=measure,
            device=device,
            on_event=emit,
            **_recipe_options(context),
        )
    if as_json:
        show_json(report.to_dict())
    else:
        show_markdown(views.report_view(report))
        for shown in views.one_for_each_place(report):
            print(f"\n{shown.snippet}")


@app.command()
def inspect(
    source: Source,
    revision: Revision = None,
    context: Annotated[int, Option(help="Tokens to size the KV cache for.")] = 4096,
    weights: Annotated[bool, Option("--weights", help="Read the weights, for sparsity.")] = False,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's format, true bits per weight and memory needs."""
    with progress() as emit:
        seen = bitkiln.inspect(
            source, revision=revision, context=context, weights=weights, on_event=emit
        )
    show_json(asdict(seen)) if as_json else show_markdown(views.inspection_view(seen))


@app.command()
def compare(
    original: Source,
    others: Annotated[list[str], Argument(help="Its quants, in any format.")],
    text: Annotated[
        str | None, Option(help="A txt, jsonl, csv or parquet file, or a Hub dataset.")
    ] = None,
    plot: Annotated[str | None, Option(help="A .png, .svg or .pdf file to draw.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Measure quants against their original on the same text."""
    with progress() as emit:
        found = bitkiln.compare(
            original, others, text=text, plot=plot, device=device, on_event=emit
        )
    show_json(found.to_dict()) if as_json else show_markdown(views.comparison_view(found))


@app.command()
def generate(
    source: Source,
    prompt: str,
    original: Annotated[str | None, Option(help="A second model to answer first.")] = None,
    max_new_tokens: int = 64,
    quantize: Annotated[str, Option(help="nf4, fp4 or int8, while loading.")] = "none",
    dtype: Dtype = "auto",
    adapter: Adapter = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Answer a prompt with a model, or with a quant and its original."""
    recipe = Recipe(
        quantize, dtype, adapter=adapter, revision=revision, trust_remote_code=trust_remote_code
    )
    with progress() as emit:
        from bitkiln.commands.generate import answer_prompt

        answers = answer_prompt(
            [original, source] if original else [source],
            prompt,
            own_access(None),
            recipe=recipe,
            max_new_tokens=max_new_tokens,
            device=device,
            emit=emit,
        )
    if as_json:
        show_json({"answers": [asdict(answer) for answer in answers]})
    else:
        print("\n\n".join(f"{a.source}:\n{a.text}" if original else a.text for a in answers))


def main() -> None:
    configure_process()
    # Importing torch and transformers makes a million objects, not worth scanning for cycles.
    gc.set_threshold(200_000, 20, 20)
    try:
        app()
    except BitkilnError as error:
        lines = FLAGS(error.message).split("\n")
        print(
            *("".join(filter(str.isprintable, line)) for line in lines), sep="\n", file=sys.stderr
        )
        sys.exit(2)
    finally:
        gc.freeze()
