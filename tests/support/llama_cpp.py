"""Real llama.cpp, as the judge of GGUF files."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch

from support import tiny, tools


def run(tool, *arguments):
    """The finished process of `llama-<tool>`, which must succeed."""
    done = subprocess.run(
        [tools.program(f"llama-{tool}"), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-1500:]
    return done


def file_in(folder):
    (found,) = Path(folder).glob("*.gguf")
    return found


def last_logits(file, prompt):
    """The prompt's tokens, and the logits of the next one."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
        saving = ("--save-logits", "--logits-output-dir", folder)
        run("debug", "-m", file, "-p", prompt, "-t", 1, "-c", 256, "--no-warmup", *exact, *saving)
        tokens, logits = sorted(Path(folder).glob("*.bin"), key=lambda p: "-tokens" not in p.name)
        return np.fromfile(tokens, np.int32).tolist(), torch.tensor(np.fromfile(logits, np.float32))


def tokenize(file, text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text")).write_bytes(text.encode())
        done = run("tokenize", "-m", file, "-f", path, "--ids", "--no-escape", "--log-disable")
    return json.loads(done.stdout)


def stop_tokens(file):
    """The tokens at which llama.cpp ends an answer."""
    said = run("tokenize", "-m", file, "-p", "a").stderr
    return {int(number) for number in re.findall(r"EOG token += (\d+)", said)}


def planned_types(file, label, *options):
    """The type that `llama-quantize` would give each tensor."""
    said = run("quantize", "--dry-run", *options, file, label, 1).stderr
    rows = re.findall(r"\] (\S+) +- \[[^\]]*\], type = +(\w+),(?:.*MiB \((\w+)\))?", said)
    return {name: (new or old).upper() for name, old, new in rows}


def distance(folder, model, prompt="Forty tokens, or about so many, of text."):
    """Between llama.cpp's logits for the folder's file and those of a transformers model."""
    tokens, logits = last_logits(file_in(folder), prompt)
    assert len(tokens) > 8
    return tiny.distance(logits, model(torch.tensor([tokens])).logits[0, -1])


def tensors(folder):
    """The type and bytes of each, as the gguf package reads them."""
    found = gguf.GGUFReader(file_in(folder)).tensors
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in found}


def metadata(folder):
    fields = gguf.GGUFReader(file_in(folder)).fields
    return {key: field.contents() for key, field in fields.items()}
