"""Small checkpoints written for one test, and bitkiln's view of them."""

import json

import gguf
import torch
from safetensors.torch import load_file, save_file

from bitkiln.commands.inspect.summary import inspect_repo
from bitkiln.formats.reading.checkpoint import open_checkpoint
from bitkiln.storage.repo import FolderRepo


def repo(path, focus=""):
    return FolderRepo(path.parent, path.name) if path.suffix == ".gguf" else FolderRepo(path, focus)


def opened(path, focus=""):
    return open_checkpoint(repo(path, focus), pickles=True)


def inspected(path, **options):
    return inspect_repo(repo(path), pickles=True, **options)


def write_layer(folder, parts, quantization, dtype=torch.bfloat16):
    """One quantized module named `layer`, and a norm that gives the model its dtype."""
    tensors = {f"layer.{key}": value.contiguous() for key, value in parts.items()}
    save_file(tensors | {"norm.weight": torch.ones(4, dtype=dtype)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return folder


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def write_gguf(path, tensors, architecture="flux", metadata=(), **options):
    """`tensors` holds pairs of stored data and ggml type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, (data, kind) in tensors.items():
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewrite_gguf(source, target, architecture=None, metadata=(), change=None, **options):
    reader = gguf.GGUFReader(source)
    fields = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    old = fields.pop("general.architecture")
    fields = {key.replace(old, architecture or old): value for key, value in fields.items()}
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    if change:
        change(tensors)
    return write_gguf(target, tensors, architecture or old, fields | dict(metadata), **options)


class CountingRepo(FolderRepo):
    """Keeps the size of every read."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.reads = []

    def read_into(self, file, start, buffer):
        self.reads.append(len(buffer))
        super().read_into(file, start, buffer)
