"""Finding a model in a repo, and refusing what cannot be decoded."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from bitkiln.records.errors import BitkilnError
from formats.reading import folders, samples
from support import tiny

DOWN = "model.layers.0.mlp.down_proj"


def assert_unknown(folder, method, reason):
    checkpoint = folders.opened(folder)
    assert checkpoint.format == f"unknown ({method})"
    assert checkpoint.unknown and checkpoint.quantized
    with pytest.raises(BitkilnError, match=reason):
        checkpoint.tensors.read("model.norm.weight")


def test_a_dense_model_is_left_as_it_is(tiny_folder):
    checkpoint = folders.opened(tiny_folder())
    assert (checkpoint.format, checkpoint.quantized, checkpoint.side_files()) == (
        "dense",
        False,
        {},
    )
    assert checkpoint.config == json.loads((tiny_folder() / "config.json").read_text())
    assert set(checkpoint.tensors.infos) == set(load_file(tiny_folder() / "model.safetensors"))


def test_masks_and_positions_do_not_make_a_model_quantized(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("gpt2"), tmp_path / "model")
    buffers = {
        "h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8),
        "embeddings.position_ids": torch.arange(8)[None],
    }
    folders.edit_tensors(folder, lambda tensors: tensors.update(buffers))
    (folder / "quantize_config.json").write_text('{"bits": 4}')
    assert folders.opened(folder).format == "dense"


@pytest.mark.parametrize("place", ["compression_config", "text_config"])
def test_the_quantization_config_is_found_and_removed_wherever_it_lies(tmp_path, place):
    def move(config):
        settings = config.pop("quantization_config")
        config[place] = {"quantization_config": settings} if place == "text_config" else settings

    folder = samples.copy("ct-nvfp4", tmp_path)
    folders.edit_config(folder, move)
    checkpoint = folders.opened(folder)
    assert checkpoint.format == "compressed-tensors"
    assert "quant" not in json.dumps(checkpoint.config)


@pytest.mark.parametrize(
    ("name", "file", "content", "weights"),
    [
        ("gptq-4bit", "quantize_config.json", {"bits": 4}, "gptq_model-4bit-16g.safetensors"),
        ("awq", "quant_config.json", {"w_bit": 4, "version": "GEMM"}, "model.safetensors"),
        ("bnb-nf4", "other.json", {}, "model.safetensors"),
    ],
)
def test_old_checkpoints_are_known_without_config_jsons_word(
    tmp_path, name, file, content, weights
):
    folder = samples.copy(name, tmp_path)
    folders.edit_config(folder, lambda config: config.pop("quantization_config"))
    (folder / file).write_text(json.dumps(content))
    (folder / "model.safetensors").rename(folder / weights)
    found = folders.opened(folder).tensors.read(f"{DOWN}.weight")
    assert samples.digest(found) == samples.expected(name)["weights"][f"{DOWN}.weight"]


@pytest.mark.parametrize(
    "name", ["awq", "gptq-4bit", "aqlm", "vptq", "ct-24", "ct-mixed", "fp8-block"]
)
def test_packed_tensors_without_a_config_are_never_dense(tmp_path, name):
    folder = samples.copy(name, tmp_path)
    folders.edit_config(folder, lambda config: config.pop("quantization_config"))
    assert_unknown(folder, "undeclared", "no config names the method")


def test_an_unknown_method_may_act_on_plain_weights_so_is_never_dense(tiny_folder, tmp_path):
    method, reason = "bitnet", "unknown method"
    folder = shutil.copytree(tiny_folder(), tmp_path / "model")
    folders.edit_config(folder, lambda c: c.update(quantization_config={"quant_method": method}))
    assert_unknown(folder, method, reason)


def test_modelopts_side_config_names_its_format(tmp_path):
    folder = samples.copy("ct-fp8-static", tmp_path)
    folders.edit_config(folder, lambda config: config.pop("quantization_config"))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert folders.opened(folder).format == "fp8"


ONLINE = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("awq", {"version": "gemv"}, "gemv layout"),
        ("awq", {"quant_method": "gptq"}, "has a scales of"),
        ("gptq-4bit", {"quant_method": "awq"}, "not laid out as AWQ"),
        ("gptq-3bit", {"checkpoint_format": "gptq_p"}, "made for one kernel"),
        ("gptq-4bit", {"rotation": "hadamard"}, "needs GPTQModel's rotation"),
        ("ct-24", {"format": "marlin-24"}, "marlin-24"),
        ("ct-nvfp4", {"transform_config": ONLINE}, "rotates its activations"),
        ("ct-mixed", {"config_groups": {}}, "fit none of the config's groups"),
        ("fp8-block", {"weight_block_size": [32, 16]}, "has a weight_scale_inv of"),
        ("vptq", {"config_for_layers": {}}, "has no vector_lens"),
    ],
)
def test_variants_that_cannot_be_decoded_are_unknown(tmp_path, name, change, reason):
    folder = samples.copy(name, tmp_path)
    folders.edit_config(folder, lambda config: config["quantization_config"].update(change))
    assert_unknown(folder, change.get("quant_method", samples.expected(name)["format"]), reason)


def test_a_pruned_model_in_plain_tensors_keeps_its_weights(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "model")
    settings = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}
    folders.edit_config(folder, lambda config: config.update(compression_config=settings))
    found = folders.opened(folder).tensors.read(f"{DOWN}.weight")
    assert torch.equal(found, tiny.build().get_parameter(f"{DOWN}.weight"))


@pytest.mark.parametrize("name", [name for name in samples.CHECKPOINTS if "gguf" not in name])
@pytest.mark.parametrize("damage", ["lost", "cut"])
def test_a_damaged_part_is_refused_or_makes_no_difference(tmp_path, name, damage):
    stored = load_file(samples.FIXTURES / name / "model.safetensors")
    whole = folders.opened(samples.FIXTURES / name).tensors.infos[f"{DOWN}.weight"]
    for index, key in enumerate(key for key in stored if key.startswith(DOWN)):
        # Nothing tells of a lost column order.
        if stored[key].ndim == 0 or (damage == "lost" and key.endswith("weight_g_idx")):
            continue
        folder = samples.copy(name, tmp_path / str(index))
        cut = {key: stored[key][:-1].clone()} if damage == "cut" else {}
        folders.edit_tensors(folder, lambda t, key=key, cut=cut: (t.pop(key), t.update(cut)))
        try:
            found = folders.opened(folder).tensors.read(f"{DOWN}.weight")
        except BitkilnError:
            continue
        # A wrong shape is for the plan to refuse, which knows the model.
        if found.numel() == whole.numel:
            assert samples.digest(found) == samples.expected(name)["weights"][f"{DOWN}.weight"], key


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model", "pytorch_model"])
def test_a_model_in_a_subfolder_is_read_there(tiny_folder, tmp_path, stem):
    inner = shutil.copytree(tiny_folder(), tmp_path / "part")
    file = f"{stem}.bin" if stem == "pytorch_model" else f"{stem}.safetensors"
    (inner / "model.safetensors").rename(inner / file)
    if stem == "pytorch_model":
        torch.save(tiny.build().state_dict(), inner / file)
    checkpoint = folders.opened(tmp_path, "part")
    assert checkpoint.prefix == "part/"
    assert checkpoint.tensors.spans("model.norm.weight")[0].file == f"part/{file}"
    with pytest.raises(BitkilnError, match=r"no config.json. Give one of its folders.*: part"):
        folders.opened(tmp_path)


def test_a_repo_without_weights_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(BitkilnError, match="has no weights"):
        folders.opened(tmp_path)


def test_inspecting_and_decoding_import_no_formats_library():
    script = f"""
import sys
from pathlib import Path
from bitkiln.commands.inspect.summary import inspect_repo
from bitkiln.storage.repo import FolderRepo
for name in {samples.CHECKPOINTS}:
    inspect_repo(FolderRepo(Path({str(samples.FIXTURES)!r}, name)), pickles=False, weights=True)
print(sorted({{"transformers", "bitsandbytes", "compressed_tensors"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
