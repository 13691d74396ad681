"""GGUF rounding beside the gguf package's, and the memory that a Flux-shaped pipeline takes.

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
    for name in ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"):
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
    """FLUX.1's widths: `blocks` double blocks, a quarter more single ones, and as many of T5."""
    from diffusers import AutoencoderKL, FluxTransformer2DModel
    from transformers import T5Config, T5EncoderModel

    sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    with torch.device("meta"):
        parts = {
            "transformer": FluxTransformer2DModel(
                num_layers=blocks, num_single_layers=blocks * 5 // 4
            ),
            "text_encoder_2": T5EncoderModel(T5Config(num_layers=blocks, **sizes)),
            "vae": AutoencoderKL(),
        }
    index = {"_class_name": "FluxPipeline"}
    for name, model in parts.items():
        index[name] = [type(model).__module__.partition(".")[0], type(model).__name__]
        if name.startswith("text"):
            model.config.architectures = index[name][1:]
            model.config.save_pretrained(folder / name)
        else:
            model.save_config(folder / name)
        stem = "model" if name.startswith("text") else "diffusion_pytorch_model"
        write_noise(folder / name / f"{stem}.safetensors", model)
    (folder / "model_index.json").write_text(json.dumps(index), encoding="utf-8")


def write_noise(file, model):
    infos = {key: TensorInfo(tuple(t.shape), "BF16") for key, t in model.named_parameters()}
    seeded = torch.Generator().manual_seed(0)
    noise = (0.02 * torch.randn(1 << 24, generator=seeded)).bfloat16()
    with write_shard(file, infos.items()) as shard:
        for key, info in infos.items():
            shard.add_chunks(key, info, noise_chunks(noise, info.numel, seeded))


def convert_flux(blocks):
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "flux"), Path(scratch, "out")
        write_flux(source, blocks)
        command = [*BITKILN, "quantize", source, "--out", out, "--overwrite", "--json"]
        for flags in (["--type", "nf4"], ["--type", "q4_k_m"], ["--for", "comfyui"]):
            result = run([*command, *flags])
            report = json.loads(result.stdout)
            assert report["quality"], report["notes"]
            print(f"{report['parameters'] / 1e9:.2f} B parameters, {' '.join(flags)}: {result}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--skip-model", action="store_true")
    arguments = parser.parse_args()
    print(machine())
    compare_rounding()
    if not arguments.skip_model:
        convert_flux(arguments.blocks)
