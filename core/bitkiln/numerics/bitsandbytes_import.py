"""Importing bitsandbytes, which on some processors tries to fetch a kernel from the Hub."""

import logging
import sys
import threading
from functools import cache
from typing import Any

_IMPORTING = threading.Lock()


@cache
def bitsandbytes_functions() -> Any:
    """`bitsandbytes.functional`, without that attempt. Call it before a library imports its own."""
    complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
    with _IMPORTING:
        modules: dict[str, Any] = sys.modules
        hidden = modules.get("kernels")
        modules["kernels"], complaints.disabled = None, True
        try:
            import bitsandbytes.functional
        finally:
            complaints.disabled = False
            del modules["kernels"]
            if hidden:
                modules["kernels"] = hidden
    return bitsandbytes.functional
