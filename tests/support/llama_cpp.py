"""Real llama.cpp, as the judge of GGUF files."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch

from support import tiny, tools


def run(tool, *arguments, **environment):
    """The finished process of `llama-<tool>`, which must succeed."""
    done = subprocess.run(
        [tools.program(f"llama-{tool}"), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr[-1500:]
    return done


def file_in(folder):
    (found,) = (path for path in Path(folder).glob("*.gguf") if "mmproj" not in path.name)
    return found


def last_logits(file, prompt):
    """The prompt's tokens, and the logits of the next one."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
        saving = ("--save-logits", "--logits-output-dir", folder)
        run("debug", "-m", file, "-p", prompt, "-t", 1, "-c", 256, "--no-warmup", *exact, *saving)
        tokens, logits = sorted(Path(folder).glob("*.bin"), key=lambda p: "-tokens" not in p.name)
        return np.fromfile(tokens, np.int32).tolist(), torch.tensor(np.fromfile(logits, np.float32))


def picture_features(folder, picture):
    """Of the projector's output: the ends of its first row, its shape, and its deviation."""
    (projector,) = Path(folder).glob("mmproj-*.gguf")
    with tempfile.TemporaryDirectory() as place:
        picture.save(path := Path(place, "picture.png"))
        given = ("-m", file_in(folder), "--mmproj", projector, "--image", path, "-p", "a", "-n", 1)
        plain = ("-t", 1, "-c", 1024, "-fa", "off", "--no-warmup", "--chat-template", "chatml")
        done = run("mtmd-cli", *given, *plain, "-v", MTMD_DEBUG_EMBEDDINGS="1")
    said = re.sub(r"\d+\.\d+\.\d+\.\d+ \w ", "", done.stderr).split("= MTMD_DEBUG_EMBEDDINGS")[-1]
    ends = " ".join(re.findall(r"16 values\):(.*)", said)).split()
    shape = re.search(r"Shape: \[(\d+), (\d+)", said).groups()[::-1]
    deviation = float(re.search(r"std=([^,]+)", said)[1])
    return torch.tensor(list(map(float, ends))), tuple(map(int, shape)), deviation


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
    fields = gguf.GGUFReader(folder if Path(folder).is_file() else file_in(folder)).fields
    return {key: field.contents() for key, field in fields.items()}
