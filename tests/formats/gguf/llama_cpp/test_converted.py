"""Sources that converters get wrong without a word, judged by llama.cpp and mlx-lm."""

import json

import gguf
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import bitkiln
from bitkiln.formats.gguf.llama_cpp.tokenizers import byte_level
from support import adapters, chats, families, llama_cpp, servers, templates, tiny


def edited(file, folder, changes):
    """Someone's GGUF file, with other metadata."""
    folder.mkdir()
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(folder / "theirs.gguf", "llama")
    for key, field in reader.fields.items():
        # The package writes no empty array.
        if key.endswith("merges"):
            writer.add_array(key, ["< s"])
        elif not key.startswith(("GGUF.", "bitkiln.", "general.arch")) and key not in changes:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in changes.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "theirs.gguf"


def test_a_chat_gets_no_token_that_training_added(tmp_path, make):
    tokenizer = chats.tokenizer(templates.PLAIN["turns"])
    tokenizer.add_eos_token = True
    out = make(chats.save(tmp_path / "tuned", tokenizer), type="q8_0")
    found = llama_cpp.tokenize(llama_cpp.file_in(out), "Hi")
    assert found == tokenizer("Hi", add_special_tokens=False).input_ids


def test_llama_cpp_prints_the_tokens_that_the_tokenizer_prints(tmp_path, make):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(shown := ["<|unit_3|>", *tokenizer.tokenize("\n")])
    tokenizer.add_tokens(["[hidden]"], special_tokens=True)
    out = make(chats.save(tmp_path / "speech", tokenizer), type="q8_0")
    with servers.llama_server(llama_cpp.file_in(out)) as server:
        for number in tokenizer.convert_tokens_to_ids([*shown, "[hidden]"]):
            said = server.ask("completion", prompt="a", n_predict=1, logit_bias=[[number, 999]])
            assert said["content"] == tokenizer.decode([number], skip_special_tokens=True)


def test_yarn_gives_its_context(tmp_path, make):
    families.save(tmp_path / "long", "qwen2", max_position_embeddings=256)
    assert llama_cpp.metadata(make(tmp_path / "long", type="q8_0"))["qwen2.context_length"] == 1024


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_tied_head_that_differs_in_one_late_row_is_kept(on_hub, tmp_path, make, request):
    families.save(source := tmp_path / "tied", "llama3")
    with adapters.editing_tensors(source, "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][200] += 1
    model = tf.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    if on_hub:
        request.getfixturevalue("hub").add_repo("acme/tied", source)
    assert (
        llama_cpp.distance(make("acme/tied" if on_hub else source, type="gguf_f16"), model) < 4e-3
    )


def test_a_gguf_source_keeps_what_no_other_format_could_hold(tiny_folder, tmp_path, make, refusal):
    first = llama_cpp.file_in(make(tiny_folder(), type="gguf_f16"))
    own = {"tokenizer.ggml.pre": "of-tomorrow", "general.author": "Ada", "acme.shift": -3}
    theirs = edited(first, tmp_path / "theirs", own | {"quantize.imatrix.file": "/home/ada/i.dat"})
    before, after = llama_cpp.metadata(theirs.parent), llama_cpp.metadata(make(theirs, type="q8_0"))
    kept = [key for key in before if key.startswith("tokenizer.") or key in own]
    assert {key: after[key] for key in kept} == {key: before[key] for key in kept}
    assert "quantize.imatrix.file" not in after and not make.report.warnings
    assert "rule for splitting text, of-tomorrow" in refusal(theirs, type="mlx8")


def test_a_restored_tokenizer_keeps_every_tokens_number_and_flag(tmp_path, make):
    tokenizer = chats.tokenizer(templates.JSON_CALLS, ["<\uff5cend\u2581turn\uff5c>"])
    tokenizer.add_tokens(["<think>"])
    out = make(make(chats.save(tmp_path / "wide", tokenizer), type="gguf_f16"), type="none")
    restored = tf.AutoTokenizer.from_pretrained(out)
    ids = tokenizer(text := "a<think>b<\uff5cend\u2581turn\uff5c>").input_ids[1:]
    assert restored(text).input_ids == ids
    assert restored.decode(ids, skip_special_tokens=True) == "a<think>b"
    assert chats.prompt(restored, chats.SEVERAL) == chats.prompt(tokenizer, chats.SEVERAL)


def test_a_wrongly_written_tokenizer_is_not_published(tmp_path, monkeypatch):
    source = chats.save(tmp_path / "source", tiny.tokenizer())
    entries = byte_level.ByteLevelBpe.entries

    def swapped(self, tokens):
        tokens[10], tokens[40] = tokens[40], tokens[10]
        return entries(self, tokens)

    monkeypatch.setattr(byte_level.ByteLevelBpe, "entries", swapped)
    with pytest.raises(bitkiln.BitkilnError, match=r"its tokenizer reads.*a fault in bitkiln"):
        bitkiln.quantize(source, type="q8_0", out=tmp_path / "out", measure=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_moe"])
def test_a_dense_folder_that_mlx_lm_saved_is_the_same_model(name, tmp_path, make):
    mlx_lm = pytest.importorskip("mlx_lm")
    model = families.multimodal(name) if name == "qwen3_5" else families.build(name)
    model.config.get_text_config().update({"full_attention_interval": 2, "rope_theta": 1e4})
    model.save_pretrained(tmp_path / name)
    tiny.tokenizer().save_pretrained(tmp_path / name)
    config = json.loads((tmp_path / name / "config.json").read_text())
    (tmp_path / name / "config.json").write_text(json.dumps(config | {"num_experts": 12}))
    mlx_lm.convert(str(tmp_path / name), str(tmp_path / "fused"))
    assert llama_cpp.distance(make(tmp_path / "fused", type="gguf_f16"), model) < 4e-3


def test_a_lora_that_mlx_lm_trained_is_merged(tmp_path, make):
    model = families.save(base := tmp_path / "base", "qwen2")
    (tuned := tmp_path / "adapters").mkdir()
    down, up = 0.02 * torch.randn(128, 4), 0.02 * torch.randn(4, 64)
    layer = "model.layers.1.mlp.down_proj"
    save_file({f"{layer}.lora_a": down, f"{layer}.lora_b": up}, tuned / "adapters.safetensors")
    settings = {"model": str(base), "lora_parameters": {"rank": 4, "scale": 20.0, "dropout": 0}}
    (tuned / "adapter_config.json").write_text(json.dumps(settings))
    model.get_submodule(layer).weight += 20 * (down @ up).T
    assert llama_cpp.distance(make(tuned, type="gguf_f16"), model) < 4e-3


def test_mlx_lm_finds_a_processors_template_and_no_stray_weights(tmp_path, make):
    mlx_lm = pytest.importorskip("mlx_lm")
    source = tiny.save(tmp_path / "source")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "Hi"}))
    save_file({"extra": torch.ones(2)}, source / "model-extra.safetensors")
    out = make(source, type="mlx8", include="model-extra.safetensors")
    assert mlx_lm.load(str(out))[1].apply_chat_template(chats.SEVERAL, tokenize=False) == "Hi"
