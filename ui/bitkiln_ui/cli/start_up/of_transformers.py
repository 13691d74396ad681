"""What transformers' start-up can do without, or leave to another core."""

import importlib
import marshal
import subprocess
import sys
from pathlib import Path
from types import ModuleType

_MASKS = "torch._dynamo._trace_wrapped_higher_order_op"
_LIST_MODELS = """
import gc, marshal, os, pathlib, sys
gc.disable()
import transformers
folder = pathlib.Path(transformers.__file__).parent / "models"
listed = transformers.utils.import_utils.create_import_structure_from_path(folder)
marshal.dump({str(folder): listed}, sys.stdout.buffer)
sys.stdout.flush()
os._exit(0)
"""


class Listing:
    """transformers reads all its models' files to list them, twice. A child does it once."""

    _child: "subprocess.Popen[bytes] | None" = None

    def start(self) -> None:
        command = [sys.executable, "-P", "-c", _LIST_MODELS]
        self._child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def hand_over(self) -> None:
        if not self._child:
            return
        output = self._child.communicate()[0]
        listed = {} if self._child.returncode else marshal.loads(output)
        utils = vars(sys.modules["transformers.utils.import_utils"])
        scan = utils["create_import_structure_from_path"]

        def structure(path: str) -> object:
            folder = Path(path).parent if Path(path).name == "__init__.py" else path
            return listed.get(str(folder)) or scan(path)

        utils[scan.__name__] = structure


def leave_out_extras() -> None:
    """Distributed tensors, SciPy, and the part of torch's compiler that masks import."""
    from transformers import utils

    for module in (utils, utils.import_utils):
        vars(module).update(is_torch_distributed_available=bool, is_scipy_available=bool)
    if _MASKS not in sys.modules:
        sys.modules[_MASKS] = stand_in = ModuleType(_MASKS)
        vars(stand_in)["TransformGetItemToIndex"] = lambda: importlib.import_module(
            _MASKS
        ).TransformGetItemToIndex()
        importlib.import_module("transformers.masking_utils")
        del sys.modules[_MASKS]
