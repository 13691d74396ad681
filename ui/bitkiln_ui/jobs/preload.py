"""Imported once by the fork server, so that each job's process starts with the engine loaded."""

import gc
import importlib
import os

from bitkiln_ui.process_settings import time_out_hub_calls
from bitkiln_ui.web.site import switched_on

# Any other way of asking for a GPU starts CUDA, which a forked process could then not use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
if switched_on("SPACES_ZERO_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

_usual = gc.get_threshold()
gc.set_threshold(200_000)
for _module in (
    "bitkiln.commands.quantize",
    "bitkiln.commands.inspect.summary",
    "bitkiln.commands.compare",
    "bitkiln.commands.generate",
    "bitkiln.storage.hub.repo",
    "bitkiln_ui.jobs.tasks",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "compressed_tensors",
    "matplotlib.figure",
):
    importlib.import_module(_module)
time_out_hub_calls()
importlib.import_module("bitkiln.compat.numba").load_typing_rules()
if not importlib.import_module("torch").cuda.is_available():
    # This is most of bitsandbytes' import time. With a GPU, it might start CUDA.
    importlib.import_module("bitkiln.compat.torch").import_compiler()
# Timed once, so that a job decides by the same estimates as the plan that was shown for it.
importlib.import_module("bitkiln.planning.cost.speed").speed_of("cpu")
# A collection in a child would otherwise write to, and so copy, every page that it inherited.
gc.freeze()
gc.set_threshold(*_usual)
