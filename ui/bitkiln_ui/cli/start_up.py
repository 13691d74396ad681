"""Starting one command without importing what it never runs.

torch's compiler, its distributed tensors and SciPy take a third of start-up, and a model's skeleton
needs none of them. Whatever does use one still imports it. This changes torch and transformers for
the whole process, so only the command line does it.
"""

import gc
import importlib
import sys
from inspect import getclosurevars
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

_MASKS = "torch._dynamo._trace_wrapped_higher_order_op"


def keep_imports_light() -> None:
    """Takes effect once the engine needs transformers, so that help and typos stay instant."""
    sys.meta_path.insert(0, _Trigger())


class _Trigger:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "bitkiln.model":
            _leave_out_compiler()
            _import_transformers()


class _Compiler:
    """Stands for `torch._dynamo` until more than its decorators are wanted."""

    def __getattr__(self, name: str) -> Any:
        if name in ("allow_in_graph", "assume_constant_result"):
            return _unchanged
        return getattr(importlib.import_module("torch._dynamo"), name)


def _unchanged(function: Any = None, *_: object, **__: object) -> Any:
    return function or _unchanged


def _leave_out_compiler() -> None:
    import torch

    # These wrappers would import the compiler on their first call, only to switch it off.
    wrapper = vars(torch)["_disable_dynamo"](_unchanged).__code__
    for found in gc.get_objects():
        if type(found) is FunctionType and found.__code__ is wrapper:
            inner = getclosurevars(found).nonlocals["fn"]
            vars(inner)["__dynamo_disable"] = inner
    vars(torch).update(compile=_unchanged, _disable_dynamo=_unchanged)
    vars(torch).setdefault("_dynamo", _Compiler())
    vars(torch.compiler).update(allow_in_graph=_unchanged, disable=_unchanged)


def _import_transformers() -> None:
    from transformers import utils

    for module in (utils, utils.import_utils):
        vars(module).update(is_torch_distributed_available=bool, is_scipy_available=bool)
    # transformers reads all its models' files to list them, and would now do so a second time.
    scan = utils.import_utils.define_import_structure
    with patch.object(utils.import_utils, scan.__name__, lambda file: scan(Path(file).parent)):
        importlib.import_module("transformers.models")
    if _MASKS not in sys.modules:
        sys.modules[_MASKS] = stand_in = ModuleType(_MASKS)
        vars(stand_in)["TransformGetItemToIndex"] = lambda: importlib.import_module(
            _MASKS
        ).TransformGetItemToIndex()
        importlib.import_module("transformers.masking_utils")
        del sys.modules[_MASKS]
