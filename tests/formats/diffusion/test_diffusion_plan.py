import json
import shutil
import sys

import diffusers
import pytest

import bitkiln
from bitkiln import BitkilnError
from bitkiln.formats.gguf import FOR_IMAGES
from bitkiln.planning.cost import measuring
from support import pipelines

OFFERED = (*(kind.name for kind in FOR_IMAGES), "nf4", "fp4", "int8", "none")


@pytest.fixture
def component(pipeline_folder, tmp_path):
    return shutil.copytree(pipeline_folder() / "transformer", tmp_path / "component")


def test_planning_no_quantization_tells_the_types_that_fit(pipeline_folder):
    plan = bitkiln.plan(pipeline_folder(), type="none")
    assert (plan.kind, plan.types, plan.can_calibrate) == ("diffusion", OFFERED, False)


@pytest.mark.parametrize("kind", ["fp8", "iq2_m", "mlx4"])
def test_another_type_is_refused_with_those_that_fit(kind, pipeline_folder):
    with pytest.raises(BitkilnError, match=f"{kind} is not for diffusion.*q4_k_m"):
        bitkiln.plan(pipeline_folder(), type=kind)


def test_the_source_decides_whose_file_a_shared_type_means(tiny_folder, pipeline_folder):
    assert bitkiln.plan(tiny_folder(), type="q4_0").loads_in.startswith("llama.cpp")
    assert bitkiln.plan(pipeline_folder(), type="q4_0").loads_in.startswith("diffusers")


def test_a_diffusion_model_is_not_loaded_as_a_language_model(pipeline_folder):
    with pytest.raises(BitkilnError, match="is a diffusion model"):
        bitkiln.load(pipeline_folder())


def test_a_class_without_a_single_file_loader_is_offered_no_gguf(tmp_path):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "sample_size": 8}
    diffusers.DiTTransformer2DModel(num_layers=1, **sizes).save_pretrained(tmp_path)
    assert bitkiln.plan(tmp_path, type="none").types == ("nf4", "fp4", "int8", "none")
    with pytest.raises(BitkilnError, match="DiTTransformer2DModel from a single file"):
        bitkiln.plan(tmp_path, type="q8_0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_single_layers": 10**9}, "claims 1,000,000,000 layers"),
        ({"num_layers": 3}, r"transformer_blocks\.1\..* is missing"),
        ({"joint_attention_dim": 10**12}, "context_embedder.weight is"),
        ({"attention_head_dim": "wide"}, "cannot build a model"),
        ({"_class_name": "FluxPipeline"}, "no model class"),
        ({"_class_name": "__class__"}, "no model class"),
        ({"_class_name": ["own_code", "Model"]}, "no model class"),
    ],
)
def test_a_bad_config_is_refused(change, message, component):
    config = json.loads((component / "config.json").read_text())
    (component / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(BitkilnError, match=message):
        bitkiln.plan(component, type="q4_0", trust_remote_code=True)


def test_one_of_two_denoisers_is_picked_by_its_url(pipeline_folder, hub):
    hub.add_repo("acme/two", pipeline_folder("wan"))
    plan = bitkiln.plan("https://huggingface.co/acme/two/tree/main/transformer_2", type="q4_0")
    assert (plan.pipeline.name, plan.pipeline.component) == ("acme/two", "transformer_2")
    assert plan.pipeline.loader == "WanPipeline"


def test_plain_weights_win_over_a_variant(component):
    pipelines.build().transformer.half().save_pretrained(component, variant="fp16")
    assert bitkiln.plan(component, type="q4_0").dtype == "fp32"
    (component / "diffusion_pytorch_model.safetensors").unlink()
    assert bitkiln.plan(component, type="q4_0").dtype == "fp16"


def test_a_gguf_without_its_config_says_what_to_do(component, tmp_path):
    bitkiln.quantize(component, out=tmp_path / "out", type="q8_0", measure=False)
    with pytest.raises(BitkilnError, match="requantize=True"):
        bitkiln.plan(tmp_path / "out", type="q4_0")
    (tmp_path / "out/config.json").unlink()
    with pytest.raises(BitkilnError, match=r"Put the config\.json"):
        bitkiln.plan(tmp_path / "out", type="none")


def test_a_missing_diffusers_names_the_extra(component, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(BitkilnError, match=r"pip install .*\[diffusers\]"):
        bitkiln.plan(component, type="q4_0")


def test_weight_error_is_measured_unless_declined_even_if_that_is_slow(component, monkeypatch):
    monkeypatch.setattr(measuring, "AUTO_MEASURE_SECONDS", 0)
    assert bitkiln.plan(component, type="q4_0", method="nearest").measure
    assert not bitkiln.plan(component, type="q4_0", measure=False).measure
