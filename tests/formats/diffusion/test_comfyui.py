"""Denoisers under their makers' keys."""

import diffusers
import gguf
import pytest
import torch
from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

import bitkiln
from support import pipelines, tiny

# What ComfyUI-GGUF's converter knows each family by.
SIGNS = {
    "flux": "double_blocks.0.img_attn.proj.weight",
    "sd3": "joint_blocks.0.x_block.attn.qkv.weight",
    "qwen_image": "transformer_blocks.0.img_mod.1.weight",
    "wan": "head.modulation",
}


def assert_loads_as(expected, file):
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    found = type(expected).from_single_file(
        str(file), config=str(file.parent), quantization_config=settings
    )
    tensors = dict(found.named_parameters()) | dict(found.named_buffers())
    for key, tensor in expected.state_dict().items():
        assert tiny.distance(dequantize_gguf_tensor(tensors[key]).float(), tensor.float()) < 0.02, (
            key
        )


@pytest.mark.parametrize("name", SIGNS)
def test_the_file_has_the_original_keys_and_reads_back(name, pipeline_folder, make):
    source = pipeline_folder(name)
    out, report = make(source, runtime="comfyui"), make.report
    file, expected = gguf.GGUFReader(out / report.file), pipelines.load(source).transformer
    assert file.fields["general.architecture"].contents() == name
    assert SIGNS[name] in {tensor.name for tensor in file.tensors}
    for tensor in file.tensors:
        plain = tensor.n_elements <= 1024 or "modulation" in tensor.name.rpartition(".")[2]
        assert len(tensor.name) <= 127 and not (plain and tensor.tensor_type.name != "F32")
    assert f"{report.file}  ->  ComfyUI/models/unet/" in (out / "README.md").read_text()
    assert {path.name.partition("_")[0] for path in out.iterdir() if path.is_dir()} == {
        "transformer"
    }
    restored = type(expected).from_pretrained(make(out / report.file, type="none")).state_dict()
    for key, tensor in expected.state_dict().items():
        assert tiny.distance(restored[key].float(), tensor) < 0.02, key
    # diffusers' converter takes Flux only at its real width.
    if name != "flux":
        assert_loads_as(expected, out / report.file)


@pytest.mark.slow
def test_diffusers_reads_flux_back_at_its_real_width(tmp_path, make):
    expected = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1).bfloat16()
    expected.save_pretrained(tmp_path / "flux")
    assert_loads_as(expected, *make(tmp_path / "flux", runtime="comfyui").glob("*.gguf"))


def test_layers_that_share_a_tensor_share_their_type(pipeline_folder, make):
    out = make(
        pipeline_folder("sd3"), runtime="comfyui", type="q4_k_m", keep="0.attn.to_k", measure=True
    )
    kinds = {t.name: t.tensor_type.name for t in gguf.GGUFReader(out / make.report.file).tensors}
    assert [kinds[f"joint_blocks.{n}.x_block.attn.qkv.weight"] for n in (0, 1)] == ["F32", "Q4_K"]
    assert 0 < make.report.quality.prediction_error < 0.1


def test_another_family_or_type_is_refused(pipeline_folder, refusal):
    assert "Flux, SD3" in refusal(pipeline_folder("sdxl"), runtime="comfyui")
    with pytest.raises(bitkiln.BitkilnError, match="ComfyUI"):
        bitkiln.plan(pipeline_folder(), runtime="comfyui", type="nf4")
