"""What numba's start-up can do without."""

from functools import partial
from typing import Any


def leave_out_typing_rules() -> None:
    """A kernel from the cache needs only the runtime. Compiling one loads the rules by itself."""
    from numba.core import caching, runtime

    load = caching.Cache.load_overload

    def load_overload(cache: Any, signature: Any, context: Any) -> Any:
        context.refresh = partial(runtime.rtsys.initialize, context)
        try:
            return load(cache, signature, context)
        finally:
            del context.refresh

    caching.Cache.load_overload = load_overload
