"""The `bitkiln` command."""

import io
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import bitkiln
from bitkiln.api import own_access, own_request
from bitkiln.options import AUTO, CONTEXT, OPTIONS, parse
from bitkiln.records.advice import FLAGS
from bitkiln.records.errors import BitkilnError, PastLimit
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln_ui import views
from bitkiln_ui.cli.options import Json, Source, with_flags
from bitkiln_ui.cli.terminal import progress, show_json, show_markdown
from bitkiln_ui.jobs.tasks import OUTPUT_FOLDER
from bitkiln_ui.process_settings import configure_process, time_out_hub_calls

app = typer.Typer(
    help=bitkiln.__doc__,
    no_args_is_help=True,
    add_completion=False,
    # Its tracebacks could show a token among the local variables.
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"bitkiln {bitkiln.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    # A file's name need not be UTF-8.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def _request(source: str, options: dict[str, Any]) -> Request:
    """With the page's defaults: a type that suits the model, and a folder named after it."""
    request = own_request(source, {"type": AUTO} | options)
    if request.out or request.push is not None:
        return request
    return replace(request, out_under=Path(OUTPUT_FOLDER).absolute())


@app.command()
def serve(
    host: Annotated[str | None, Option(help="Any but loopback makes the app hosted.")] = None,
    port: int | None = None,
    browser: Annotated[bool, Option("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Start the page and its API."""
    from bitkiln_ui.web.server import serve as start

    start(host, port, open_browser=browser)


@app.command()
@with_flags()
def plan(source: Source, as_json: Json = False, **options: Any) -> None:
    """Show what quantize would do, without downloading the weights."""
    request = _request(source, options)
    with progress():
        from bitkiln.commands.quantize import preview

        found = FLAGS.record(preview(request))
    show_json(found.to_dict()) if as_json else show_markdown(views.plan_view(found))


@app.command()
@with_flags()
def quantize(source: Source, as_json: Json = False, **options: Any) -> None:
    """Quantize a model into a folder, a Hub repo or both. Run it again to resume."""
    request = _request(source, options)
    with progress() as emit:
        from bitkiln.commands.quantize import run

        if request.push is not None:
            time_out_hub_calls()
        report = FLAGS.record(run(request, emit))
    if as_json:
        show_json(report.to_dict())
    else:
        show_markdown(views.report_view(report))
        for shown in views.one_for_each_place(report):
            print(f"\n{shown.run_line or shown.snippet}")


@app.command()
@with_flags("revision")
def inspect(
    source: Source,
    context: Annotated[int, Option(help="Tokens to size the KV cache for.")] = CONTEXT,
    weights: Annotated[bool, Option("--weights", help="Read the weights, for sparsity.")] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show a checkpoint's format, true bits per weight and memory needs."""
    with progress() as emit:
        seen = bitkiln.inspect(source, context=context, weights=weights, on_event=emit, **options)
    show_json(asdict(seen)) if as_json else show_markdown(views.inspection_view(seen))


@app.command()
@with_flags("device", "tasks")
def compare(
    original: Source,
    others: Annotated[list[str], Argument(help="Its quants, in any format.")],
    text: Annotated[
        str | None, Option("--text", "--inputs", help=OPTIONS["calibration"].help)
    ] = None,
    plot: Annotated[str | None, Option(help="A .png, .svg or .pdf file to draw.")] = None,
    context: Annotated[int | None, Option(help="Tokens in a window, for long inputs.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Measure quants against their original on the same inputs."""
    with progress() as emit:
        found = bitkiln.compare(
            original, others, text=text, plot=plot, context=context, on_event=emit, **options
        )
    show_json(found.to_dict()) if as_json else show_markdown(views.comparison_view(found))


@app.command()
@with_flags("dtype", "adapter", "revision", "trust_remote_code", "device")
def generate(
    source: Source,
    prompt: Annotated[str | None, Argument(help='To rank texts: "query | one | another".')] = None,
    original: Annotated[str | None, Option(help="A second model to answer first.")] = None,
    max_new_tokens: int = 64,
    quantize: Annotated[str, Option(help="nf4, fp4 or int8, while loading.")] = "none",
    as_json: Json = False,
    file: Annotated[Path | None, Option(help="A picture or a recording.")] = None,
    **options: Any,
) -> None:
    """Answer a prompt with a model, or with a quant and its original."""
    device = parse("device", options.pop("device", None))
    recipe = Recipe.of(type=quantize, **options)
    with progress() as emit:
        from bitkiln.commands.generate import answer_prompt

        answers = answer_prompt(
            [original, source] if original else [source],
            prompt or "",
            own_access(None),
            recipe=recipe,
            max_new_tokens=max_new_tokens,
            file=file,
            device=device,
            emit=emit,
        )
    if as_json:
        show_json({"answers": [asdict(answer) for answer in answers]})
    else:
        print("\n\n".join(f"{a.source}:\n{a.text}" if original else a.text for a in answers))


def main() -> None:
    configure_process()
    try:
        app()
    except BitkilnError as error:
        lines = FLAGS(error.message).split("\n")
        print(
            *("".join(filter(str.isprintable, line)) for line in lines), sep="\n", file=sys.stderr
        )
        sys.exit(3 if isinstance(error, PastLimit) else 2)
