import dataclasses
import json
import random
import shutil

import peft
import pytest
import torch

from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.adapter.settings import Settings
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.repo import FolderRepo
from support import adapters, tiny

Q = "base_model.model.model.layers.0.self_attn.q_proj"
EMBEDDING = "base_model.model.model.embed_tokens"


@pytest.fixture(scope="module")
def original(tiny_folder, tmp_path_factory):
    return adapters.save(tmp_path_factory.mktemp("adapter"), tiny_folder())


@pytest.fixture
def tuned(original, tmp_path):
    return dataclasses.replace(original, folder=shutil.copytree(original.folder, tmp_path / "a"))


def refusal(tuned):
    with pytest.raises(BitkilnError) as caught:
        adapters.merge(tuned.base, tuned.folder)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("peft_type", "IA3", 'peft_type is "IA3"'),
        ("peft_type", "ADALORA", "merges only LORA"),
        ("peft_type", None, "no peft_type"),
        ("alora_invocation_tokens", [5], "aLoRA"),
        ("use_qalora", True, "QALoRA"),
        ("layer_replication", [[0, 2], [1, 2]], "adds layers"),
        ("arrow_config", {"top_k": 2}, "Arrow"),
        ("use_bdlora", {"nblocks": 2}, "BD-LoRA"),
        ("kasa_config", {}, "KaSA"),
        ("use_future_lora", True, '"use_future_lora", which bitkiln does not know'),
        *(
            ("init_lora_weights", init, "change the base before training")
            for init in ("pissa", "pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga", "astra")
        ),
        ("r", "4", 'r in adapter_config.json must be a whole number above zero, not "4"'),
        ("r", 0, "above zero"),
        ("r", True, "above zero"),
        ("r", 8, "has the rank 4, and adapter_config.json gives 8"),
        ("rank_pattern", {"v_proj": 2}, "has the rank 4, and adapter_config.json gives 2"),
        ("lora_alpha", None, "must be a number"),
        ("lora_alpha", float("nan"), "must be a number"),
        ("use_rslora", "false", "must be true or false"),
        ("alpha_pattern", {"q_proj": "8"}, "an object of numbers"),
        ("alpha_pattern", {"*.q_proj": 8}, "is not valid"),
        ("alpha_pattern", {"(a{9999}){9999}": 8}, "takes too long"),
        ("modules_to_save", "lm_head", "a list of names"),
        ("use_dora", True, "no lora_magnitude_vector"),
        ("lora_bias", True, "no lora_B.bias"),
        ("target_modules", ["q_proj", "v_proj"], "down_proj, a layer that its"),
        ("exclude_modules", ".*v_proj", "v_proj, a layer that its"),
        ("layers_to_transform", 0, "does not target"),
    ],
)
def test_config_that_cannot_be_followed_is_refused(name, value, cause, tuned):
    adapters.edit_config(tuned.folder, **{name: value})
    assert cause in refusal(tuned)


def test_pattern_that_backtracks_without_end_is_refused(tuned, monkeypatch):
    monkeypatch.setattr("bitkiln.model.adapter.patterns._PATTERN_SECONDS", 0.05)
    adapters.edit_config(tuned.folder, alpha_pattern={r"(?P<x>.|..|.)+(?P=x)[#@]": 8})
    assert "takes too long" in refusal(tuned)


def test_every_variant_of_the_installed_peft_is_merged_or_refused():
    fields = dataclasses.fields(peft.LoraConfig)
    variants = {field.name for field in fields if field.metadata.get("is_lora_variant")}
    assert len(variants) > 3
    for name in variants - {"use_dora", "init_lora_weights"}:
        with pytest.raises(BitkilnError, match=f"cannot merge an adapter with {name}"):
            Settings.of({"peft_type": "LORA", name: {"on": True}})


def test_pissa_adapter_merges_once_peft_has_converted_it(tiny_folder, tmp_path):
    config = peft.LoraConfig(init_lora_weights="pissa", **adapters.DEFAULTS)
    model = peft.get_peft_model(adapters.load(tiny_folder()), config)
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    for parameter in model.parameters():
        parameter.data += 0.05 * parameter.requires_grad
    expected = tiny.outputs(model)
    model.save_pretrained(
        tmp_path / "a", path_initial_model_for_weight_conversion=tmp_path / "start"
    )
    merged = adapters.load_merged(adapters.Tuned(tiny_folder(), tmp_path / "a", model))
    assert tiny.distance(tiny.outputs(merged), expected) < 2e-5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q}.lora_B.weight": None}, "no lora_B for model.layers.0.self_attn.q_proj"),
        ({f"{Q}.lora_A.weight": None}, "no lora_A for"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 32)}, "shape [4, 32], and the base needs [4, 64]"),
        ({f"{Q}.lora_B.weight": torch.ones(64, 2)}, "shape [64, 2], and the base needs [64, 4]"),
        ({f"{Q}.lora_A.weight": torch.ones(0)}, "shape [0]"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 64, dtype=torch.int8)}, "stored as I8"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, "use_dora is off"),
        ({f"{Q}.lora_E": torch.ones(4, 1)}, "lora_E matches nothing"),
        ({f"{Q}.lora_A.default.weight": torch.ones(4, 64)}, "holds both"),
        ({f"{Q}.lora_A.{name}.weight": torch.ones(4, 64) for name in "ab"}, "several adapters"),
        ({"base_model.model.v_head.weight": torch.ones(1, 64)}, "v_head.weight matches nothing"),
        ({"base_model.model.model.norm.weight": torch.ones(65)}, "the base needs [64]"),
        ({f"{EMBEDDING}.weight": torch.ones(300, 32)}, "the base needs [300, 64]"),
        ({f"{EMBEDDING}.token_adapter.trainable_tokens_delta": torch.ones(2, 64)}, "each row"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(changes, cause, tuned):
    with adapters.editing_tensors(tuned.folder) as tensors:
        for key, tensor in changes.items():
            tensors.pop(key, None)
            tensors.update({} if tensor is None else {key: tensor})
    assert cause in refusal(tuned)


def test_adapter_for_another_model_is_refused(tuned, tiny_folder, tmp_path):
    tuned.base = tiny_folder("gpt2")
    assert "matches nothing in GPT2LMHeadModel (12 of its 12" in refusal(tuned)
    tuned.base = tiny.save(tmp_path / "shallow", num_hidden_layers=1)
    assert "(6 of its 12" in refusal(tuned)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_bias": True}, "has no bias to add it to"),
        ({"target_modules": ["embed_tokens"], "vocabulary": 300}, "save_embedding_layers=True"),
        ({"trainable_token_indices": [299], "vocabulary": 300}, "trains token 299"),
    ],
)
def test_adapter_that_lacks_a_place_in_the_base_is_refused(options, cause, tiny_folder, tmp_path):
    assert cause in refusal(adapters.save(tmp_path, tiny_folder(), embeddings=False, **options))


def test_nan_in_the_adapter_is_named(tuned):
    with adapters.editing_tensors(tuned.folder) as tensors:
        tensors[f"{Q}.lora_B.weight"][3, 1] = torch.nan
    _, merged = adapters.merge(tuned.base, tuned.folder)
    with pytest.raises(BitkilnError, match=r"adapter's .*lora_B\.weight holds NaN"):
        merged.read("model.layers.0.self_attn.q_proj.weight")


def test_folder_above_the_adapter_points_to_it(tuned):
    with pytest.raises(BitkilnError, match=r"no adapter_config\.json.*its subfolder a\."):
        Adapter(FolderRepo(tuned.folder.parent), pickles=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_config_as_windows_saves_it(encoding, tuned):
    path = tuned.folder / "adapter_config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    adapters.check_merge(tuned)


def test_no_value_in_the_config_gives_anything_but_a_merge_or_a_refusal(tuned):
    path = tuned.folder / "adapter_config.json"
    config = json.loads(path.read_text())
    values = [
        None,
        True,
        -1,
        2.5,
        10**400,
        "",
        "(",
        [],
        [None],
        [[1]],
        ["x"],
        {},
        {"(": 1},
        {"a": []},
    ]
    cases = [(name, value) for name in config for value in values]
    refused = 0
    for name, value in random.Random(0).sample(cases, 200):
        path.write_text(json.dumps(config | {name: value}))
        try:
            adapters.merge(tuned.base, tuned.folder)
        except BitkilnError:
            refused += 1
    assert 50 < refused < 200
