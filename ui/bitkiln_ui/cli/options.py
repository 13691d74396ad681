"""The flags of the `bitkiln` command, made from the table of options."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any

import typer

from bitkiln.options import AUTO, GROUPS, OPTIONS, flags, rows_of
from bitkiln.records.advice import FLAGS, Option
from bitkiln.records.types import TYPES

Source = Annotated[str, typer.Argument(help="A Hub id or URL, a folder, or a .gguf file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def with_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these options, or all. Its `**options` get only those that were typed."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        def command(**given: Any) -> None:
            # A repeated flag is one list with commas.
            lists = {n: ", ".join(v) for n, v in given.items() if n in OPTIONS and type(v) is list}
            function(
                **{n: v for n, v in (given | lists).items() if v is not None or n not in OPTIONS}
            )

        *own, _ = signature(function).parameters.values()
        parameters = [*own, *map(_parameter, names or OPTIONS)]
        command.__signature__ = signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        return command

    return decorate


def _parameter(name: str) -> Parameter:
    row, flag = OPTIONS[name], FLAGS.noun(Option(name))
    default = AUTO if name == "type" else row.default
    if row.kind == "flag" and row.default is not False:
        flag += "/" + flags({name: False})[0]
    option = typer.Option(
        flag,
        help=row.described + f" The types: {', '.join(TYPES)}." * (name == "type"),
        show_default=bool(default) and flags({name: default})[-1].lstrip("-"),
        rich_help_panel=next(title for title, group in GROUPS.items() if name in rows_of(group)),
    )
    kind = bool | None if row.kind == "flag" else list[str] | None if row.repeats else str | None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])
