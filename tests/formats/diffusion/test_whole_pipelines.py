"""A pipeline in, and a pipeline out."""

import re
import shutil

import diffusers
import gguf
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import bitkiln
from bitkiln.formats.gguf import FOR_IMAGES
from bitkiln.planning.cost import shards
from support import pipelines


def from_card(card):
    names = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    return names["pipe"]


def quantized_parts(plan):
    return {weight.key.partition(".")[0] for weight in plan.quantized}


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, kind) for name in pipelines.NAMES for kind in ("nf4", "q4_k_m")), ("flux", "int8")],
)
def test_the_card_builds_a_pipeline_close_to_the_original(
    name, kind, pipeline_folder, make, monkeypatch, any_device
):
    source = pipeline_folder(name)
    monkeypatch.chdir(out := make(source, type=kind))
    found = pipelines.image(from_card((out / "README.md").read_text()))
    assert 0 < pipelines.distance(found, pipelines.image(pipelines.load(source))) < 0.1
    for file in (path for path in out.rglob("*") if path.suffix in (".json", ".md")):
        assert str(source.parent) not in file.read_text()


@pytest.mark.parametrize("name", pipelines.NAMES)
def test_the_prediction_error_is_that_of_stock_pipelines(name, pipeline_folder, make, monkeypatch):
    monkeypatch.setattr("bitkiln.evaluation.denoising.LATENT_SIDE", 8)
    monkeypatch.setattr("bitkiln.evaluation.denoising.STEPS", 1)
    monkeypatch.setattr("bitkiln.evaluation.denoising.PROMPTS", ["A kiln"])
    source = pipeline_folder(name)
    out = make(source, type="fp4", measure=True)
    quality, predictions = make.report.quality, []
    for folder in (source, make(out, type="none")):
        pipeline, outputs = pipelines.load(folder), []
        pipelines.denoiser(pipeline).register_forward_hook(
            lambda *a, to=outputs: to.append(a[2][0])
        )
        bitkiln.evaluation.denoising._run(pipeline, "A kiln")
        predictions.append(torch.cat(outputs))
    expected = (predictions[1] - predictions[0]).norm() / predictions[0].norm()
    assert not quality.notes
    assert quality.prediction_error == pytest.approx(expected.item(), rel=0.01)


def test_large_parts_are_quantized_unless_they_are_kept(pipeline_folder):
    source = pipeline_folder("wan")
    whole = {"transformer", "transformer_2", "text_encoder"}
    assert quantized_parts(bitkiln.plan(source, type="nf4")) == whole
    kept = bitkiln.plan(source, type="nf4", keep="text_encoder")
    assert quantized_parts(kept) == whole - {"text_encoder"}
    flux = bitkiln.plan(pipeline_folder(), type="nf4")
    assert quantized_parts(flux) == {"transformer", "text_encoder_2"}
    assert any(
        w.module == "transformer.single_transformer_blocks.0.proj_out" for w in flux.quantized
    )


def test_every_gguf_type_goes_into_one_folder_and_loads(pipeline_folder, tmp_path, monkeypatch):
    source, out = pipeline_folder("qwen_image"), tmp_path / "out"
    first, *rest = (kind.name for kind in FOR_IMAGES)
    reports = [bitkiln.quantize(source, out=out, type=first, measure=False)]
    reports += [later := bitkiln.quantize(source, out=out, type=rest, measure=False), *later.others]
    card, expected = (out / "README.md").read_text(), pipelines.load(source).transformer
    assert all(report.file in card for report in reports)
    for report in reports:
        found = gguf.GGUFReader(out / report.file).tensors
        assert {own.tensor_type for own in found} <= {
            *diffusers.quantizers.gguf.utils.SUPPORTED_GGUF_QUANT_TYPES,
            gguf.GGMLQuantizationType.F32,
        }
        assert {own.name for own in found} == expected.state_dict().keys()
    kinds = {
        own.name: own.tensor_type.name for own in gguf.GGUFReader(out / reports[0].file).tensors
    }
    layers = ("attn.to_q", "attn.to_v", "img_mlp.net.2")
    assert [kinds[f"transformer_blocks.0.{n}.weight"] for n in layers] == ["Q4_K", "Q5_K", "Q5_K"]
    assert kinds["txt_in.weight"] == "F32"


@pytest.mark.parametrize("kind", ["nf4", "q4_0"])
def test_a_variant_in_shards_goes_from_the_hub_to_the_hub(
    kind, hub, tmp_path, monkeypatch, any_device
):
    options = {"variant": "bf16", "max_shard_size": "2MB"}
    source = pipelines.save(tmp_path / "flux", dtype=torch.bfloat16, **options)
    (source / "flux-single-file.safetensors").write_bytes(bytes(100))
    hub.add_repo("acme/flux", source)
    monkeypatch.setattr(shards, "SHARD_BYTES", 500_000)
    given = {"token": hub.add_user("alice"), "private": False, "measure": False}
    bitkiln.quantize("acme/flux", push="alice/flux", type=kind, **given)
    files = hub.files("alice/flux")
    assert "LICENSE.md" in files and "flux-single-file.safetensors" not in files
    assert any(name.endswith("safetensors.index.json") for name in files) == (kind == "nf4")
    found = pipelines.image(from_card(files["README.md"].read_text()))
    expected = pipelines.image(pipelines.load(source, torch.bfloat16, variant="bf16"))
    assert pipelines.distance(found, expected) < 0.15


def test_only_what_loaders_read_leaves_a_local_pipeline(pipeline_folder, tmp_path, make):
    source = shutil.copytree(pipeline_folder(), tmp_path / "mine")
    for name in ("diary.txt", "tokenizer/prompts.txt", "vae/sample.png", "photos/me.jpg"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("private")
    out = make(source, type="nf4")
    assert not [path for path in out.rglob("*.*") if path.read_bytes() == b"private"]


def test_fit_counts_the_whole_pipeline_and_then_its_largest_part(pipeline_folder):
    def plan(weights):
        return bitkiln.plan(
            pipeline_folder(), runtime="diffusers", fit=f"{(2**30 + 1.11 * weights) / 1e6}MB"
        )

    sizes = {k: bitkiln.plan(pipeline_folder(), type=k).output_bytes for k in ("q6_k", "iq4_xs")}
    roomy, tight = plan(sizes["q6_k"]), plan(0.9 * sizes["iq4_xs"])
    assert roomy.choice.memory.weights == roomy.output_bytes and "offload" not in roomy.choice.why
    assert tight.choice.memory.weights < tight.output_bytes and "offloading" in tight.choice.why


def _trained(model, targets, **settings):
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)
    return peft.get_peft_model_state_dict(peft.inject_adapter_in_model(config, model)), config


def _kohya(pipeline):
    """With the names that ComfyUI and sd-scripts save, and an alpha that is not the rank."""
    if "unet" in pipeline.components:
        layers = {
            "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q": (256, 256),
            **{
                f"lora_te1_text_model_encoder_layers_0_self_attn_{n}_proj": (32, 32)
                for n in ("q", "k", "v", "out")
            },
        }
    else:
        layers = {"lora_unet_double_blocks_0_img_attn_qkv": (768, 256)}
    tensors = {}
    for name, (rows, columns) in layers.items():
        tensors[f"{name}.lora_down.weight"] = 0.1 * torch.randn(4, columns)
        tensors[f"{name}.lora_up.weight"] = 0.1 * torch.randn(rows, 4)
        tensors[f"{name}.alpha"] = torch.tensor(1.0)
    return tensors


@pytest.mark.parametrize(
    ("name", "layout"), [("flux", "peft"), ("flux", "kohya"), ("sdxl", "kohya")]
)
def test_a_lora_merges_as_diffusers_fuses_it(name, layout, pipeline_folder, tmp_path, make):
    source, file = pipeline_folder(name), tmp_path / "loras/style.safetensors"
    file.parent.mkdir()
    (file.parent / "another.safetensors").write_bytes(bytes(100))
    pipeline = pipelines.load(source)
    if layout == "kohya":
        save_file(_kohya(pipeline), file)
    else:
        layers, config = _trained(pipelines.load(source).transformer, ["to_v"], lora_alpha=10)
        settings = {"transformer_lora_adapter_metadata": config.to_dict()}
        pipeline.save_lora_weights(file.parent, layers, weight_name=file.name, **settings)
    plain = pipelines.image(pipeline)
    pipeline.load_lora_weights(load_file(file) if layout == "kohya" else str(file))
    expected = pipelines.image(pipeline)
    found = pipelines.image(pipelines.load(make(source, type="none", adapter=file)))
    assert pipelines.distance(found, expected) < 0.01 * pipelines.distance(plain, expected)


def test_a_lora_of_another_model_is_refused(pipeline_folder, tmp_path, refusal):
    factors = {f"transformer.nowhere.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    save_file(factors, file := tmp_path / "other.safetensors")
    assert "nowhere" in refusal(pipeline_folder(), type="nf4", adapter=file)
    assert "whole pipeline" in refusal(pipeline_folder() / "transformer", type="nf4", adapter=file)
