"""What every format gets from the engine, on MLX's stacked experts."""

import yaml

from bitkiln.commands.quantize import preview
from support import adapters, mlx, tiny
from support.hub_jobs import TARGET, tensor_bytes

MIXTURE = "acme/mixture"


def test_a_stream_that_was_cut_off_gives_the_tensors_of_a_local_run(
    jobs, hub, make, tmp_path, monkeypatch
):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 4}
    hub.add_repo(MIXTURE, source := tiny.save(tmp_path / "source", "mixtral", **sizes))
    expected = tensor_bytes(make(source, type="mlx3").glob("*.safetensors"))
    monkeypatch.setenv("BITKILN_MAX_DISK_GB", "0.002")
    assert preview(jobs.request(MIXTURE, type="mlx3")).streamed
    jobs.interrupt("quantize", message="layers.2.mlp.experts.1.w2", source=MIXTURE, type="mlx3")
    jobs.run(MIXTURE, type="mlx3")
    assert "Resuming" in jobs.notices
    assert jobs.tensors() == expected
    card = hub.files(TARGET)["README.md"].read_text(encoding="utf-8")
    assert f"```sh\nmlx_lm.generate --model {TARGET} --prompt" in card


def test_an_adapter_is_merged(tiny_folder, make, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder())
    expected = mlx.torch_logits(tuned.model)
    found = mlx.logits(make(tiny_folder(), type="mlx8", adapter=tuned.folder))
    base = mlx.torch_logits(adapters.load(tiny_folder()))
    assert tiny.distance(found, expected) < 0.03 < 0.1 < tiny.distance(base, expected)


def test_the_cards_snippet_runs(make, tmp_path, monkeypatch, capsys):
    mlx.libraries()
    source = tiny.save(tmp_path / "source", "gemma3_vision")
    (source / "README.md").write_text("---\npipeline_tag: image-text-to-text\n---\n")
    out = make(source, type="MLX", text_only=True)
    card = (out / "README.md").read_text(encoding="utf-8")
    header = yaml.safe_load(card.split("---")[1])
    assert (header["library_name"], header["pipeline_tag"]) == ("mlx", "text-generation")
    assert header["tags"] == ["bitkiln", "mlx", "mlx4"]
    monkeypatch.chdir(out.parent)
    exec(card.split("```python")[1].split("```")[0], names := {})
    assert capsys.readouterr().out.strip() and names["model"].model.embed_tokens.bits == 4


def test_a_head_that_only_starts_like_its_embedding_is_kept(tmp_path, make):
    source = tiny.save(tmp_path / "source", "tied_llama")
    with adapters.editing_tensors(source, "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    assert "lm_head.weight" not in dict(
        tensor_bytes(make(source, type="mlx").glob("*.safetensors"))
    )
    with adapters.editing_tensors(source, "model.safetensors") as tensors:
        tensors["lm_head.weight"][100] += 1
    assert "lm_head.weight" in dict(tensor_bytes(make(source, type="mlx").glob("*.safetensors")))
