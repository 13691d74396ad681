"""What the standard library can leave undone while the engine is imported."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any


def find_modules_by_name() -> None:
    """torch notes where each operator is defined, and `inspect` resolves every path for that."""
    search = inspect.getmodule

    def module_of(found: Any, file: str | None = None) -> Any:
        name = found.f_globals.get("__name__") if isinstance(found, FrameType) else None
        return sys.modules.get(name or "") or search(found, file)

    vars(inspect).update(getmodule=module_of)


def compile_methods_when_called() -> None:
    """Before 3.13, Python compiles up to six methods for each of hundreds of dataclasses."""
    if not (create := vars(dataclasses).get("_create_fn")):
        return

    def create_later(name: str, *parts: Any, **options: Any) -> Callable[..., Any]:
        compiled = cache(partial(create, name, *parts, **options))

        def method(*arguments: Any) -> Any:
            return compiled()(*arguments)

        method.__name__ = name
        # Libraries read this one's signature.
        return compiled() if name == "__init__" else method

    vars(dataclasses).update(_create_fn=create_later)
