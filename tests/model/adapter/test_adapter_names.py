"""Keys as different versions and trainers spell them, and what is read when."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from bitkiln.model.adapter.adapter import Adapter, read_settings
from bitkiln.model.adapter.folder import is_adapter
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.find import open_weights
from bitkiln.storage.tensors.safetensors import Safetensors
from support import adapters, tiny

PREFIX = "base_model.model."
RICH = {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]}


def with_adapter_name(key):
    key = re.sub(r"(lora_(embedding_)?[AB])", r"\1.mine", key)
    key = key.replace("magnitude_vector", "magnitude_vector.mine.weight")
    return key.replace("norm.weight", "norm.modules_to_save.mine.weight")


SPELLINGS = {
    "adapter name": with_adapter_name,
    "no prefix": lambda key: key.removeprefix(PREFIX),
    "prefix twice": lambda key: PREFIX + key,
    "data parallel": lambda key: "module." + key,
    "data parallel inside": lambda key: key.replace(PREFIX, PREFIX + "module."),
    "compiled": lambda key: "_orig_mod." + key,
    "sharded": lambda key: key.replace("self_attn", "_fsdp_wrapped_module.self_attn"),
    "bare model": lambda key: key.replace(PREFIX + "model.", PREFIX),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_of_keys_merge_alike(spelling, tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(), **RICH)
    adapters.rename_keys(tuned.folder, SPELLINGS[spelling])
    adapters.check_merge(tuned)


@pytest.mark.parametrize("name", ["llama", "tied_llama"])
def test_whole_state_dict_of_a_peft_model_merges(name, tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name), **RICH)
    with adapters.editing_tensors(tuned.folder) as tensors:
        tensors.clear()
        tensors.update({key: value.clone() for key, value in tuned.model.state_dict().items()})
    adapters.check_merge(tuned)


def test_base_without_its_prefix_gets_an_untied_head(tiny_folder, tmp_path):
    base = shutil.copytree(tiny_folder("gpt2"), tmp_path / "base")
    adapters.rename_keys(base, lambda key: key.removeprefix("transformer."), "model.safetensors")
    tuned = adapters.save(tmp_path / "adapter", base, target_modules=["c_attn", "wte"])
    adapters.check_merge(tuned)
    keys = adapters.merge(base, tuned.folder)[1].infos.keys()
    assert keys == {*load_file(base / "model.safetensors"), "lm_head.weight"}


def as_in_old_files(key):
    key = key.replace("model.language_model", "language_model.model")
    key = key.replace("lm_head", "language_model.lm_head").replace("model.multi", "multi")
    return key.replace("model.vision_tower", "vision_tower.vision_model")


@pytest.mark.parametrize(
    "rename",
    [None, as_in_old_files, lambda key: key.replace("vision_tower", "vision_tower.vision_model")],
    ids=["module paths", "file keys", "older tower"],
)
@pytest.mark.parametrize("name", ["llava", "gemma3_vision"])
def test_vision_language_adapter_under_old_and_new_names(name, rename, tiny_folder, tmp_path):
    options = {
        "target_modules": ["q_proj"],
        "modules_to_save": ["multi_modal_projector", "lm_head"],
    }
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name), **options)
    if rename:
        adapters.rename_keys(tuned.folder, rename)
    torch.testing.assert_close(
        adapters.check_merge(tuned).state_dict(), tuned.merged().state_dict()
    )


def test_text_only_adapter_fits_the_text_model_of_a_multimodal_base(tiny_folder, tmp_path):
    pattern = r".*layers\.\d\.mlp\.up_proj"
    tuned = adapters.save(tmp_path / "a", tiny_folder("gemma3_vision"), target_modules=pattern)
    adapters.rename_keys(tuned.folder, lambda key: key.replace("language_model.", ""))
    adapters.check_merge(tuned)


def test_pickled_adapter_merges_only_where_pickles_are_allowed(tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder("tied_llama"), vocabulary=300)
    (tuned.folder / adapters.WEIGHTS).unlink()
    tuned.model.save_pretrained(tuned.folder, safe_serialization=False, save_embedding_layers=True)
    assert adapters.check_merge(tuned).config.tie_word_embeddings
    assert len(Adapter(FolderRepo(tuned.folder), pickles=True).spans()) == 1
    with pytest.raises(BitkilnError, match="only pickled weights"):
        Adapter(FolderRepo(tuned.folder), pickles=False)


def test_adapter_is_known_by_its_config_and_names_its_base(tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder())
    adapters.edit_config(tuned.folder, base_model_name_or_path=" owner/base ", revision="v2")
    adapter = Adapter(FolderRepo(tuned.folder), pickles=False)
    settings = read_settings(adapter.repo)
    assert (settings.base_model_name_or_path, settings.revision) == (" owner/base ", "v2")
    weights = load_file(tuned.folder / adapters.WEIGHTS).values()
    assert sum(span.size for span in adapter.spans()) == sum(w.nbytes for w in weights)
    assert is_adapter(adapter.repo)
    assert not is_adapter(FolderRepo(tuned.base))
    shutil.copy(tuned.base / "model.safetensors", tuned.folder)
    assert not is_adapter(FolderRepo(tuned.folder))


def test_no_tensor_is_read_before_it_is_asked_for(tiny_folder, tmp_path, monkeypatch):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder("tied_llama"), **RICH)
    asked, read = [], Safetensors.read
    monkeypatch.setattr(Safetensors, "read", lambda self, key: asked.append(key) or read(self, key))
    _, merged = adapters.merge(tuned.base, tuned.folder)
    assert asked == []
    merged.read("model.layers.1.self_attn.q_proj.weight")
    assert len(asked) == 4
    assert all("layers.1.self_attn.q_proj" in key for key in asked)


def test_untouched_tensors_pass_through_and_spans_stay_in_the_base(tmp_path):
    base = tiny.save(tmp_path / "base", "tied_llama", shard_size="60kB")
    tuned = adapters.save(tmp_path / "adapter", base, embeddings=False, **RICH)
    stored = open_weights(FolderRepo(base), pickles=False)
    _, merged = adapters.merge(base, tuned.folder)
    plain, changed = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "kq")
    assert merged.read(plain).dtype == next(merged.chunks(plain)).dtype == torch.bfloat16
    assert (merged.sample(plain), merged.sample(changed)) == (stored.sample(plain), None)
    assert merged.read(changed).dtype == torch.float32
    assert torch.equal(torch.cat(list(merged.chunks(changed))), merged.read(changed).flatten())
    assert merged.spans(changed) == stored.spans(changed)
    assert merged.spans("lm_head.weight") == stored.spans("model.embed_tokens.weight")
    assert merged.spans("model.norm.weight") == []
