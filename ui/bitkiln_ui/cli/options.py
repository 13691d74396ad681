"""The flags of the `bitkiln` command, made from the table of options."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any

import typer

from bitkiln.options import GROUPS, OPTIONS, rows_of
from bitkiln.records.advice import FLAGS, Option
from bitkiln.records.types import TYPES

Source = Annotated[str, typer.Argument(help="A Hub id or URL, a folder, or a .gguf file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def with_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these options, or all. Its `**options` get only those that were typed."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        def command(ctx: typer.Context, **given: Any) -> None:
            for name in names or OPTIONS:
                if (source := ctx.get_parameter_source(name)) and source.name == "DEFAULT":
                    del given[name]
                elif OPTIONS[name].repeats:
                    given[name] = ", ".join(given[name])
            function(**given)

        *own, _ = signature(function).parameters.values()
        parameters = [
            signature(command).parameters["ctx"],
            *own,
            *map(_parameter, names or OPTIONS),
        ]
        command.__signature__ = signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        return command

    return decorate


def _parameter(name: str) -> Parameter:
    row, flag = OPTIONS[name], FLAGS.noun(Option(name))
    kind: Any = list[str] | None if row.repeats else str | None
    default = None if row.repeats or row.kind == "number" else row.default
    if row.kind == "flag":
        kind = bool | None
        flag += f"/{FLAGS.noun(Option(name, False))}" * (row.default is not False)
    option = typer.Option(
        flag,
        help=row.described + f" The types: {', '.join(TYPES)}. Default: auto." * (name == "type"),
        show_default=str(row.default) if row.kind == "number" and row.default else True,
        rich_help_panel=next(title for title, group in GROUPS.items() if name in rows_of(group)),
    )
    annotation = Annotated[kind, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
