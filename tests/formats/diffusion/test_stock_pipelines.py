"""Stock diffusers runs one quantized component in its original pipeline, by the card's snippet."""

import re

import diffusers
import gguf
import pytest
import torch

import bitkiln
from bitkiln.planning.cost import shards
from support import pipelines

TYPES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")


def run_card(card):
    names = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    return names


def rounded(weight, name):
    """By gguf's quantizer, and restored as diffusers does it, which is in fp16."""
    from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

    kind = gguf.GGMLQuantizationType[name.upper()]
    data = torch.from_numpy(gguf.quantize(weight.detach().float().numpy(), kind))
    return dequantize_gguf_tensor(GGUFParameter(data, quant_type=kind)).to(weight.dtype)


def with_rounded_weights(folder, name, dtype=torch.float32, **options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, **options)
    for layer in pipelines.denoiser(pipeline).modules():
        if isinstance(layer, torch.nn.Linear) and layer.in_features % 32 == 0:
            layer.weight.data = rounded(layer.weight, name)
    return pipeline


@pytest.mark.parametrize(
    ("name", "type_name"), zip(("flux", "sd3", "sdxl", "flux", "sd3"), TYPES, strict=True)
)
def test_the_cards_pipeline_gives_the_image_of_the_rounded_weights(
    name, type_name, pipeline_folder, tmp_path, monkeypatch
):
    source = pipeline_folder(name)
    bitkiln.quantize(
        source / ("unet" if name == "sdxl" else "transformer"),
        out=tmp_path / "out",
        type=type_name,
        measure=False,
    )
    (tmp_path / source.name).symlink_to(source)
    monkeypatch.chdir(tmp_path)
    card = (tmp_path / "out/README.md").read_text()
    found = pipelines.image(run_card(card)["pipe"])
    assert torch.equal(found, pipelines.image(with_rounded_weights(source, type_name)))
    assert not torch.equal(found, pipelines.image(pipelines.load(source)))
    for file in ("README.md", "bitkiln-report.json", "config.json"):
        assert str(tmp_path.parent) not in (tmp_path / "out" / file).read_text()


def test_a_pushed_output_loads_from_the_hub_and_only_the_denoiser_was_downloaded(hub, tmp_path):
    options = {"variant": "fp16", "max_shard_size": "2MB"}
    source = pipelines.save(tmp_path / "flux", dtype=torch.float16, **options)
    assert list(source.glob("transformer/*.index.fp16.json"))
    hub.add_repo("acme/flux", source)
    token = hub.add_user("alice")
    bitkiln.quantize(
        "acme/flux/transformer", push="alice/flux-q4", token=token, type="q4_0", private=False
    )
    asked = {request.path for request in hub.requests if "acme/flux/resolve" in request.path}
    assert not [path for path in asked if re.search("vae|text_encoder|tokenizer", path)]
    files = hub.files("alice/flux-q4")
    assert files.keys() == {
        *("transformer-Q4_0.gguf", "config.json", "LICENSE.md"),
        *("README.md", "bitkiln-report.json", "bitkiln-error.png"),
    }
    card = files["README.md"].read_text()
    assert "library_name: diffusers" in card
    expected = with_rounded_weights(source, "q4_0", torch.float16, variant="fp16")
    assert torch.equal(pipelines.image(run_card(card)["pipe"]), pipelines.image(expected))


def test_a_components_folder_still_finds_its_pipeline_and_licence(pipeline_folder, tmp_path):
    source = pipeline_folder("sd3", torch.bfloat16)
    report = bitkiln.quantize(source / "transformer", out=tmp_path / "out", type="q5_0")
    names = {}
    exec(report.snippet, names)
    expected = pipelines.image(with_rounded_weights(source, "q5_0", torch.bfloat16))
    torch.testing.assert_close(pipelines.image(names["pipe"]), expected, atol=0.02, rtol=0)
    assert (tmp_path / "out/LICENSE.md").read_bytes() == (source / "LICENSE.md").read_bytes()


def test_the_weight_error_is_that_of_the_file(pipeline_folder, tmp_path):
    report = bitkiln.quantize(pipeline_folder() / "transformer", out=tmp_path / "out", type="q4_0")
    block = pipelines.build().transformer.transformer_blocks[0]
    weights = [layer.weight for layer in block.modules() if isinstance(layer, torch.nn.Linear)]
    error = torch.cat([(rounded(weight, "q4_0") - weight).flatten() for weight in weights]).norm()
    size = torch.cat([weight.flatten() for weight in weights]).norm()
    layers = {layer.name: layer.error for layer in report.quality.layers}
    assert layers["transformer_blocks.0"] == pytest.approx((error / size).item(), rel=1e-3)
    assert "bitkiln-error.png" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("way", ["folder", "file", "repo", "shards"])
def test_type_none_restores_a_folder_that_stock_diffusers_loads(
    way, pipeline_folder, tmp_path, hub, monkeypatch
):
    source, out = pipeline_folder("sdxl"), tmp_path / "out"
    bitkiln.quantize(source / "unet", out=out, type="q8_0", measure=False)
    hub.add_repo("acme/unet", out)
    if way == "shards":
        monkeypatch.setattr(shards, "SHARD_BYTES", 500_000)
    given = {"file": out / "unet-Q8_0.gguf", "repo": "acme/unet"}.get(way, out)
    report = bitkiln.quantize(given, out=tmp_path / "dense", type="none", measure=False)
    assert any(file.endswith("index.json") for file in report.files) == (way == "shards")
    names = {}
    exec(report.snippet, names)
    found = names["unet"].state_dict()
    expected = with_rounded_weights(source, "q8_0").unet.state_dict()
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        assert torch.equal(tensor.half(), expected[key].half()), key


def test_inspect_agrees_with_the_plan_and_the_model(pipeline_folder, tmp_path):
    report = bitkiln.quantize(
        pipeline_folder() / "transformer", out=tmp_path / "out", type="q4_1", measure=False
    )
    found = bitkiln.inspect(tmp_path / "out")
    stored = gguf.GGUFReader(tmp_path / "out/transformer-Q4_1.gguf").tensors
    assert (found.format, found.architecture) == ("gguf", "FluxTransformer2DModel")
    assert found.parameters == pipelines.build().transformer.num_parameters() == report.parameters
    assert found.weight_bytes == sum(tensor.n_bytes for tensor in stored) == report.output_bytes
    assert found.bits_per_weight == pytest.approx(report.bits_per_weight)
    assert bitkiln.inspect(pipeline_folder()).parameters == found.parameters
