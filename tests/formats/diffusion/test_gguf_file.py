"""What goes into the file in which type, and the check that reads it back."""

import struct

import diffusers
import gguf
import numpy as np
import pytest
import torch

import bitkiln
from bitkiln import BitkilnError
from bitkiln.commands import quantize
from bitkiln.formats import encoder
from bitkiln.formats.diffusion.gguf import DiffusersGguf
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from support import pipelines

QUERY = "transformer_blocks.1.attn.to_q.weight"


def convert(model, tmp_path, type="q4_0", **options):
    model.save_pretrained(tmp_path / "source")
    options |= {"out": tmp_path / "out", "type": type, "measure": False}
    report = bitkiln.quantize(tmp_path / "source", **options)
    (file,) = (tmp_path / "out").glob("*.gguf")
    return report, {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def test_only_linear_weights_that_fit_are_quantized_and_nothing_is_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "CHUNK", 1024)
    model = pipelines.small_unet().to(torch.bfloat16)
    _, stored = convert(model, tmp_path, keep="attn2")
    assert stored.keys() == model.state_dict().keys()
    for key, values in model.state_dict().items():
        linear = isinstance(model.get_submodule(key.rpartition(".")[0]), torch.nn.Linear)
        kind = "F32" if values.ndim == 1 else "Q4_0" if linear and "attn2" not in key else "F16"
        assert stored[key].tensor_type.name == kind, key
        expected = gguf.quantize(values.float().numpy(), stored[key].tensor_type)
        assert np.array_equal(stored[key].data, expected), key


def test_the_classs_fp32_modules_stay_fp32(tmp_path):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 32, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(num_layers=1, **sizes).half()
    report, stored = convert(model, tmp_path)
    assert stored["condition_embedder.time_embedder.linear_1.weight"].tensor_type.name == "F32"
    assert stored["blocks.0.attn1.to_q.weight"].tensor_type.name == "Q4_0"
    names = {}
    exec(report.snippet, names)
    weight = names["transformer"].patch_embedding.weight
    assert torch.equal(weight, model.patch_embedding.weight)


def test_a_weight_whose_dtype_the_model_casts_to_stays_dense(tmp_path):
    model = diffusers.ZImageTransformer2DModel(
        dim=64, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=32,
        axes_dims=[8, 12, 12],
    )  # fmt: skip
    _, stored = convert(model, tmp_path)
    kinds = [stored[f"t_embedder.mlp.{number}.weight"].tensor_type.name for number in (0, 2)]
    assert kinds == ["F32", "Q4_0"]


@pytest.mark.parametrize("factor", [1e7, 1e-9])
@pytest.mark.parametrize("key", [QUERY, "x_embedder.weight"])
def test_values_beyond_fp16_go_to_fp32_and_the_card_says_so(key, factor, tmp_path):
    model = pipelines.small_flux().to(torch.bfloat16)
    values = model.state_dict()[key].mul_(factor)
    report, stored = convert(model, tmp_path)
    assert np.array_equal(stored[key].data, values.float().numpy())
    assert any(key in note for note in report.notes)
    assert report.output_bytes == sum(tensor.n_bytes for tensor in stored.values())


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_damaged_weight_is_refused_by_name(value, tmp_path):
    model = pipelines.small_flux()
    model.state_dict()[QUERY][3, 5] = value
    with pytest.raises(BitkilnError, match=f"{QUERY} holds"):
        convert(model, tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("type_name", ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0"])
def test_the_zeros_of_a_pruned_model_survive_or_a_note_says_otherwise(type_name, tmp_path):
    model = pipelines.small_flux()
    model.state_dict()[QUERY][:, ::2] = 0
    report, stored = convert(model, tmp_path, type_name)
    values = gguf.dequantize(stored[QUERY].data, stored[QUERY].tensor_type)
    assert values[:, ::2].any() == any("no exact zero" in note for note in report.notes)


def test_a_tensor_that_the_class_lacks_is_left_out(tmp_path):
    model = pipelines.small_flux()
    model.register_buffer("leftover", torch.ones(3))
    assert "leftover" not in convert(model, tmp_path)[1]


def truncate(content):
    return content[:-100]


def reshape(rows, columns):
    def damage(content):
        at = content.index(QUERY.encode()) + len(QUERY) + 4
        return content[:at] + struct.pack("<QQ", columns, rows) + content[at + 16 :]

    return damage


DAMAGE = [
    pytest.param(truncate, "x_embedder.weight", id="truncated"),
    pytest.param(reshape(32, 64), QUERY, id="fewer rows"),
    pytest.param(reshape(64, 60), QUERY, id="broken blocks"),
    pytest.param(reshape(32, 128), QUERY, id="other shape of the same size"),
]


@pytest.mark.parametrize(("damage", "key"), DAMAGE)
def test_a_damaged_file_is_not_restored(damage, key, tmp_path):
    convert(pipelines.small_flux(), tmp_path)
    file = tmp_path / "out/transformer-Q4_0.gguf"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(BitkilnError, match=key):
        bitkiln.quantize(file, out=tmp_path / "dense", type="none")


@pytest.mark.parametrize(("damage", "key"), DAMAGE)
def test_a_file_that_is_written_wrongly_is_not_published(damage, key, tmp_path, monkeypatch):
    read_back = DiffusersGguf.read_back

    def damaged(self, path):
        path.write_bytes(damage(path.read_bytes()))
        return read_back(self, path)

    monkeypatch.setattr(DiffusersGguf, "read_back", damaged)
    with pytest.raises(BitkilnError, match=key):
        convert(pipelines.small_flux(), tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_job_that_runs_no_model_asks_for_no_gpu(pipeline_folder, hub, tmp_path, gpu_pays):
    hub.add_repo("acme/flux", pipeline_folder())
    request = Request(
        source="acme/flux", recipes=(Recipe(type="q5_1"),), out=str(tmp_path / "lent")
    )
    assert quantize.run(request, gpu=lambda *asked: pytest.fail("asked")).quality.layers
    bitkiln.quantize(pipeline_folder(), out=tmp_path / "own", type="q5_1", measure=False)
    lent, own = (tmp_path / name / "transformer/transformer-Q5_1.gguf" for name in ("lent", "own"))
    assert lent.read_bytes() == own.read_bytes()


def test_an_interrupted_job_does_not_write_its_finished_file_again(pipeline_folder, tmp_path):
    def interrupt(event):
        if event.stage == "verify":
            raise KeyboardInterrupt

    options, events = {"out": tmp_path / "out", "type": "q4_0", "measure": False}, []
    with pytest.raises(KeyboardInterrupt):
        bitkiln.quantize(pipeline_folder(), on_event=interrupt, **options)
    bitkiln.quantize(pipeline_folder(), on_event=events.append, **options)
    assert "quantize" not in {event.stage for event in events}
    assert bitkiln.inspect(tmp_path / "out").format == "gguf"


def test_a_matrix_of_many_chunks_is_written_and_measured_whole(tmp_path):
    config = pipelines.small_flux().config
    model = diffusers.FluxTransformer2DModel.from_config(config, joint_attention_dim=70_016)
    model.save_pretrained(tmp_path / "source")
    report = bitkiln.quantize(tmp_path / "source", out=tmp_path / "out", type="q5_0")
    values, kind = model.context_embedder.weight.detach().numpy(), gguf.GGMLQuantizationType.Q5_0
    difference = gguf.dequantize(gguf.quantize(values, kind), kind) - values
    layers = {layer.name: layer.error for layer in report.quality.layers}
    expected = np.linalg.norm(difference.astype(float)) / np.linalg.norm(values.astype(float))
    assert layers["context_embedder"] == pytest.approx(expected, rel=1e-3)


def test_requantizing_rounds_the_files_values(tmp_path):
    _, first = convert(pipelines.small_flux(), tmp_path, "q8_0")
    options = {"type": "q4_0", "requantize": True, "measure": False}
    bitkiln.quantize(tmp_path / "out", out=tmp_path / "again", **options)
    tensors = gguf.GGUFReader(tmp_path / "again/transformer-Q4_0.gguf").tensors
    second = next(tensor for tensor in tensors if tensor.name == QUERY)
    values = gguf.dequantize(first[QUERY].data, first[QUERY].tensor_type)
    assert np.array_equal(second.data, gguf.quantize(values, second.tensor_type))
