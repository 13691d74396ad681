"""Calibrating one block of a large model: seconds by stage, device operations and peak memory.

PYTHONPATH=core python benchmarks/gpu_block.py [llama] [qwen] [--codec int4] [--narrow 1]

It makes its own weights, and needs no network and no bitsandbytes. `--narrow` divides the widths.
"""

import argparse
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bitkiln.calibration import matrices
from bitkiln.calibration.block import BlockSolver, Streams, windows_per_batch
from bitkiln.formats.compressed_tensors.codecs import Integer, Nvfp4
from bitkiln.formats.encoder import Encoder
from bitkiln.formats.gguf.codecs import CODECS as GGML
from bitkiln.formats.mlx.codecs import Affine
from bitkiln.inputs.text.windows import WINDOW, calibration_count
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.replay import BatchState, Replay
from bitkiln.numerics import gpu
from bitkiln.numerics.matmul import full_precision
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.records.plan import Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.source import TensorSource

CODECS = {
    "int4": Integer(4, 128, "BF16"),
    "mlx4": Affine(4, 64, "BF16"),
    "nvfp4": Nvfp4(),
    "Q4_K": GGML["Q4_K"],
}
# Blocks, settings, and the settings that are widths.
MODELS = {
    "llama": (
        32,
        {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_key_value_heads": 8},
        {"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128},
    ),
    "qwen": (
        48,
        {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
        | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
        {"hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128},
    ),
}
VOCABULARY = 1024
PARAMETERS = 8_000_000_000


class Noise(TensorSource):
    def __init__(self, shapes):
        self.infos = {key: TensorInfo(shape, "BF16") for key, shape in shapes.items()}

    def read(self, key):
        shape = self.infos[key].shape
        return (
            torch.randn(shape) / shape[-1] ** 0.5 if shape[1:] else torch.ones(shape)
        ).bfloat16()

    def spans(self, key):
        return []


class Operations(TorchDispatchMode):
    """Counts what a device would launch. A view, or memory left empty, launches nothing."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.counts[name] += 1
        return func(*args, **kwargs or {})

    def launch(self, name, *arguments, **constants):
        self.counts[name] += 1


@contextmanager
def loaded_block(name, codec, device, narrow=1, window=WINDOW, more_text=False):
    """Gives a function that calibrates the block once."""
    torch.manual_seed(0)
    _, settings, widths = MODELS[name]
    config = settings | {key: width // narrow for key, width in widths.items()}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 32, "vocab_size": VOCABULARY}
    skeleton = Skeleton(config)
    tensors = Noise({key: tuple(tensor.shape) for key, tensor in skeleton.tensors.items()})
    weights = [_weight(key, info.shape, codec) for key, info in tensors.infos.items()]
    weights = [weight for weight in weights if "_proj" in weight.key]
    source = SimpleNamespace(tensors=tensors)
    format = SimpleNamespace(source=source, codec=lambda _: codec, column_order=lambda _: None)
    replay = Replay(skeleton, tensors, device)
    count = calibration_count(PARAMETERS, more_text)
    ids = torch.randint(VOCABULARY, (count, window), device=device)
    size = windows_per_batch(weights, WINDOW, torch.device("cuda"))
    states = [BatchState({"input_ids": batch}) for batch in ids.split(size)]

    def calibrate():
        streams, encoder = Streams(list(states), list(states)), Encoder(format, weights, device)
        solver = BlockSolver(replay, 0, weights, encoder, streams)
        for _ in solver.run():
            pass
        return solver.solved

    with full_precision(), replay.loaded(0):
        yield calibrate


def takes_more_text(codec):
    return codec in GGML.values()


def _weight(key, shape, codec):
    role = "stack" if shape[2:] else "linear"
    fields = {"expert": role == "stack", "role": role, "codec": codec.name, "group": codec.group}
    module = key.rpartition(".")[0] if shape[2:] else key.removesuffix(".weight")
    return Weight(
        key=key,
        module=module,
        shape=shape,
        dtype="BF16",
        action="quantize",
        linear=True,
        bundle=key,
        **fields,
    )


def timed(calibrate, device):
    """Seconds by stage. What is in no other stage is the block's own passes, and packing."""
    seconds = Counter()

    def clocked(stage, function):
        def call(*arguments):
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            result = function(*arguments)
            torch.get_device_module(device).synchronize()
            seconds[stage] += time.perf_counter() - start
            return result

        return call

    stages = [(Statistics, "_add", "statistics")]
    stages += [(matrices, "solve", "solving"), (matrices, "solve_batch", "solving")]
    with ExitStack() as stack:
        for owner, name, stage in stages:
            stack.enter_context(
                mock.patch.object(owner, name, clocked(stage, getattr(owner, name)))
            )
        clocked("all", calibrate)()
    return seconds | Counter(passes=2 * seconds["all"] - seconds.total())


def counted(calibrate):
    operations, launch = Operations(), gpu.launch

    def counting(*arguments, **constants):
        operations.launch(*arguments)
        launch(*arguments, **constants)

    with operations, mock.patch.object(gpu, "launch", counting):
        calibrate()
    return operations.counts.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--codec", choices=CODECS, default="int4")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--narrow", type=int, default=1)
    options = parser.parse_args()
    device, on_gpu = options.device, options.device.type == "cuda"
    if on_gpu:
        kernels = "Triton" if gpu.takes(torch.ones(1, device=device)) else "plain torch"
        print(f"{torch.cuda.get_device_name(device)}, {kernels}")
    codec = CODECS[options.codec]
    for name in options.models:
        block = loaded_block(name, codec, device, options.narrow, more_text=takes_more_text(codec))
        with block as calibrate:
            # The first run also compiles the kernels.
            operations, seconds = counted(calibrate), timed(calibrate, device)
        blocks = MODELS[name][0]
        print(name, ", ".join(f"{stage} {spent:.2f} s" for stage, spent in seconds.items()))
        print(f"  {operations:,} operations; {blocks} blocks take {blocks * seconds['all']:.0f} s")
        if on_gpu:
            print(f"  peak GPU memory {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB")
            torch.cuda.reset_peak_memory_stats(device)


if __name__ == "__main__":
    main()
