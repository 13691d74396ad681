"""What torch's start-up can do without."""

import gc
import importlib
import sys
from functools import partial
from importlib.metadata import version
from inspect import getclosurevars
from types import FunctionType, ModuleType
from typing import Any

_SHAPE_RULES = "torch._meta_registrations"
_HAVE_RULES = (
    "Meta",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)
# Operators stay registered only while their library lives.
_LIBRARIES: list[object] = []


def leave_out_shape_rules() -> None:
    """Those in Python, for tensors without values, which also bring SymPy.

    Most skeletons need only the rules in C++. An operator that has none there imports the rest.
    """
    # Earlier versions were not tried.
    if "torch" in sys.modules or not version("torch").startswith("2.13."):
        return
    sys.modules[_SHAPE_RULES] = ModuleType(_SHAPE_RULES)
    try:
        torch = vars(importlib.import_module("torch"))
    finally:
        del sys.modules[_SHAPE_RULES]
    del torch["_meta_registrations"]
    torch["_lazy_modules"] |= {"_meta_registrations", "_decomp", "_prims", "_refs"}
    _LIBRARIES.append(library := torch["_C"]._dispatch_library("IMPL", "aten", ""))
    registered = torch["_C"]._dispatch_get_registrations_for_dispatch_key
    for name in set(registered("CPU")).difference(*map(registered, _HAVE_RULES)):
        if name.startswith("aten::"):
            library.impl(name, "Meta", partial(_by_shape_rule, name))


def _by_shape_rule(name: str, *arguments: Any, **options: Any) -> Any:
    import torch

    importlib.import_module(_SHAPE_RULES)
    packet, _, overload = name.removeprefix("aten::").partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    if rule := operator.py_kernels.get(torch._C.DispatchKey.Meta):
        return rule(*arguments, **options)
    raise NotImplementedError(f"{name} cannot run on tensors without values")


class _Compiler:
    """Stands for `torch._dynamo` until more than its decorators are wanted."""

    def __getattr__(self, name: str) -> Any:
        if name in ("allow_in_graph", "assume_constant_result"):
            return _unchanged
        return getattr(importlib.import_module("torch._dynamo"), name)


def _unchanged(function: Any = None, *_: object, **__: object) -> Any:
    return function or _unchanged


def leave_out_compiler() -> None:
    import torch

    # These wrappers would import the compiler on their first call, only to switch it off.
    wrapper = vars(torch)["_disable_dynamo"](_unchanged).__code__
    gc.unfreeze()
    for found in gc.get_referrers(wrapper):
        if isinstance(found, FunctionType):
            inner = getclosurevars(found).nonlocals["fn"]
            vars(inner)["__dynamo_disable"] = inner
    gc.freeze()
    vars(torch).update(compile=_unchanged, _disable_dynamo=_unchanged)
    vars(torch).setdefault("_dynamo", _Compiler())
    vars(torch.compiler).update(allow_in_graph=_unchanged, disable=_unchanged)
