"""Starting one command without importing what it never runs.

Half of start-up would go to compilers, to listing transformers' models and to scanning for cycles,
and rounding needs none of that. Whatever does use a module that is left out still imports it.
This changes torch, transformers and numba for the whole process, so only the command line does it.
"""

import gc
import sys

from bitkiln_ui.cli.start_up import of_numba, of_python, of_torch, of_transformers


def keep_imports_light() -> None:
    """Takes effect once the engine is imported, so that help and typos stay instant."""
    hooks = _Hooks()
    sys.meta_path.insert(0, hooks)
    gc.callbacks.append(hooks.before_collecting)
    gc.set_threshold(200_000, 20, 20)
    of_python.find_modules_by_name()
    of_python.compile_methods_when_called()


class _Hooks:
    def __init__(self) -> None:
        listing, self._modules = of_transformers.Listing(), 0
        self._before_importing = {
            "bitkiln.commands": [listing.start, of_torch.leave_out_shape_rules],
            "bitkiln.model": [of_torch.leave_out_compiler, of_transformers.leave_out_extras],
            # The last of the utilities, which transformers imports just before it lists its models.
            "transformers.utils.peft_utils": [listing.hand_over],
            "bitkiln.numerics.jit": [of_numba.leave_out_typing_rules],
        }

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        for step in self._before_importing.pop(name, ()):
            step()

    def before_collecting(self, phase: str, details: object) -> None:
        """Imports make a million objects that never go, and are not worth scanning."""
        if len(sys.modules) > self._modules + 20:
            self._modules = len(sys.modules)
            gc.freeze()
