"""The `bitkiln` command."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import bitkiln
from bitkiln.api import own_access
from bitkiln.records.advice import FLAGS
from bitkiln.records.errors import BitkilnError, PastLimit
from bitkiln.records.recipe import Recipe
from bitkiln_ui import views
from bitkiln_ui.cli.options import (
    INPUTS,
    Adapter,
    Device,
    Dtype,
    Json,
    Revision,
    Source,
    Trust,
    job_command,
)
from bitkiln_ui.cli.terminal import progress, show_json, show_markdown
from bitkiln_ui.process_settings import configure_process

app = typer.Typer(
    help=bitkiln.__doc__,
    no_args_is_help=True,
    add_completion=False,
    # Its tracebacks could show a token among the local variables.
    pretty_exceptions_enable=False,
)


@app.command()
def serve(
    host: Annotated[str | None, Option(help="Any but loopback makes the app hosted.")] = None,
    port: int | None = None,
    browser: Annotated[bool, Option("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Start the page and its API."""
    from bitkiln_ui.web.server import serve as start

    start(host, port, open_browser=browser)


@job_command(app)
def plan(source: str, as_json: bool = False, **options: Any) -> None:
    """Show what quantize would do, without downloading the weights."""
    with progress():
        found = FLAGS.record(bitkiln.plan(source, **options))
    show_json(found.to_dict()) if as_json else show_markdown(views.plan_view(found))


@job_command(app)
def quantize(source: str, as_json: bool = False, **options: Any) -> None:
    """Quantize a model into a folder, a Hub repo or both. Run it again to resume."""
    with progress() as emit:
        report = FLAGS.record(bitkiln.quantize(source, on_event=emit, **options))
    if as_json:
        show_json(report.to_dict())
    else:
        show_markdown(views.report_view(report))
        for shown in views.one_for_each_place(report):
            print(f"\n{shown.run_line or shown.snippet}")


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
    text: Annotated[str | None, Option("--text", "--inputs", help=INPUTS)] = None,
    plot: Annotated[str | None, Option(help="A .png, .svg or .pdf file to draw.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Measure quants against their original on the same inputs."""
    with progress() as emit:
        found = bitkiln.compare(
            original, others, text=text, plot=plot, device=device, on_event=emit
        )
    show_json(found.to_dict()) if as_json else show_markdown(views.comparison_view(found))


@app.command()
def generate(
    source: Source,
    prompt: Annotated[str | None, Argument(help='To rank texts: "query | one | another".')] = None,
    original: Annotated[str | None, Option(help="A second model to answer first.")] = None,
    max_new_tokens: int = 64,
    quantize: Annotated[str, Option(help="nf4, fp4 or int8, while loading.")] = "none",
    dtype: Dtype = "auto",
    adapter: Adapter = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
    device: Device = "auto",
    as_json: Json = False,
    file: Annotated[Path | None, Option(help="A picture or a recording.")] = None,
) -> None:
    """Answer a prompt with a model, or with a quant and its original."""
    recipe = Recipe(
        quantize, dtype, adapter=adapter, revision=revision, trust_remote_code=trust_remote_code
    )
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
