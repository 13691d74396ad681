"""GGUF rounding beside the gguf package's, and the memory that a Flux-shaped model takes.

python benchmarks/diffusion.py [--blocks 4] [--skip-model]
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch

from bitkiln.formats.gguf.codecs import CODECS
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.safetensors import write_shard
from processes import BITKILN, machine, run
from synthetic import noise_chunks


def best_seconds(function, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def encode(values, name):
    codec = CODECS[name]
    return codec.pack(codec.grid(values, None).nearest(values))["weight"]


def compare_rounding():
    """Both get the same fp32 matrix. The gguf package has one thread, so that is shown too."""
    values = 0.02 * torch.randn(3072, 3072, generator=torch.Generator().manual_seed(0))
    threads, millions = torch.get_num_threads(), values.numel() / 1e6
    print(f"| Type | gguf, M weights/s | bitkiln, 1 thread | bitkiln, {threads} | Same bytes |")
    print("|---|---|---|---|---|")
    for name in CODECS:
        theirs = partial(gguf.quantize, values.numpy(), gguf.GGMLQuantizationType[name])
        ours = partial(encode, values, name)
        same = np.array_equal(ours().numpy().ravel(), theirs().ravel())
        baseline, cells = best_seconds(theirs), []
        for count in (1, threads):
            torch.set_num_threads(count)
            seconds = best_seconds(ours)
            cells.append(f"{millions / seconds:.0f} ({baseline / seconds:.1f}x)")
        print(f"| {name.lower()} | {millions / baseline:.0f} | {' | '.join(cells)} | {same} |")


def write_flux(folder, blocks):
    """FLUX.1's width, with `blocks` double blocks and a quarter more single ones."""
    from diffusers import FluxTransformer2DModel

    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=blocks, num_single_layers=blocks * 5 // 4)
    model.save_config(folder)
    infos = {key: TensorInfo(tuple(t.shape), "BF16") for key, t in model.state_dict().items()}
    seeded = torch.Generator().manual_seed(0)
    noise = (0.02 * torch.randn(1 << 24, generator=seeded)).bfloat16()
    with write_shard(folder / "diffusion_pytorch_model.safetensors", infos.items()) as shard:
        for key, info in infos.items():
            shard.add_chunks(key, info, noise_chunks(noise, info.numel, seeded))


def convert_flux(blocks):
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "flux"), Path(scratch, "out")
        write_flux(source, blocks)
        command = [*BITKILN, "quantize", source, "--out", out, "--overwrite", "--json"]
        for type_name, flag in (("q4_0", "--no-measure"), ("q8_0", "--measure")):
            result = run([*command, "--type", type_name, flag])
            report = json.loads(result.stdout)
            assert bool(report["quality"]) == (flag == "--measure"), report["notes"]
            print(f"{report['parameters'] / 1e9:.2f} B parameters, {type_name} {flag}: {result}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--skip-model", action="store_true")
    arguments = parser.parse_args()
    print(machine())
    compare_rounding()
    if not arguments.skip_model:
        convert_flux(arguments.blocks)
