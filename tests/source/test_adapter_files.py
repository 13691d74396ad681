"""What an adapter's folder carries besides its factors."""

import gguf
import pytest
import torch
import transformers as tf
import yaml
from safetensors.torch import save_file

import bitkiln
from support import adapters, stock, tiny
from support.files import edit_json, put

PLACES = ("chat_template.jinja", "tokenizer_config.json")


def put_template(folder, place, text):
    if place == "tokenizer_config.json":
        edit_json(folder, place, chat_template=text)
    elif place:
        put(folder, {place: text if place.endswith("jinja") else {"chat_template": text}})


@pytest.fixture
def merged(make):
    return lambda tuned: make(tuned.base, adapter=tuned.folder, type="none", dtype="fp32")


@pytest.mark.parametrize("theirs", [*PLACES, "chat_template.json", None])
@pytest.mark.parametrize("ours", PLACES)
def test_the_adapters_template_wins_wherever_either_keeps_it(ours, theirs, tuned, merged):
    tiny.tokenizer().save_pretrained(tuned.folder)
    put_template(tuned.base, ours, "base")
    put_template(tuned.folder, theirs, "tuned")
    found = tf.AutoTokenizer.from_pretrained(merged(tuned)).chat_template
    assert found == ("tuned" if theirs else "base")


@pytest.mark.parametrize("generation_config", [True, False])
@pytest.mark.parametrize("token", ["<image>", "<new1>"])
def test_generate_stops_at_the_adapters_end_token(
    token, generation_config, source, merged, tmp_path
):
    if not generation_config:
        (source / "generation_config.json").unlink()
    tuned = adapters.save(tmp_path / "adapter", source, vocabulary=300, embeddings=True)
    tokenizer = tf.AutoTokenizer.from_pretrained(tuned.folder, eos_token=token)
    tokenizer.save_pretrained(tuned.folder)
    stops = stock.load(merged(tuned)).generation_config.eos_token_id
    assert stops == [tokenizer.convert_tokens_to_ids(token), 2]


def test_a_gguf_file_takes_in_the_adapters_template_and_end_token(tuned, make):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = "<image>"
    tokenizer.save_pretrained(tuned.folder)
    put_template(put(tuned.base, {"head.pt": "weights"}), PLACES[0], "base")
    put_template(tuned.folder, PLACES[1], "tuned")
    (file,) = make(tuned.base, adapter=tuned.folder, type="q8_0").glob("*.gguf")
    fields = gguf.GGUFReader(file).fields
    assert fields["tokenizer.chat_template"].contents() == "tuned"
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 3
    assert "head.pt" in make.report.warnings[0]


def test_the_adapters_module_replaces_the_bases_in_another_format(tuned, merged):
    put(tuned.base, {"modules.json": [{"path": "2_Dense"}], "2_Dense/model.safetensors": "old"})
    put(tuned.folder, {"2_Dense/pytorch_model.bin": "new", "2_Dense/config.json": {}})
    put(tuned.base, {"sparse_linear.pt": "old"})
    put(tuned.folder, {"sparse_linear.pt": "new"})
    out = merged(tuned)
    assert not (out / "2_Dense/model.safetensors").exists()
    assert (out / "2_Dense/pytorch_model.bin").read_text() == "new"
    assert (out / "sparse_linear.pt").read_text() == "new"


ROPE = {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}
OLD_ROPE = {"rope_scaling": {"type": "linear", "factor": 8.0}, "rope_theta": 500.0}


@pytest.mark.parametrize("theirs", [{"rope_parameters": ROPE}, OLD_ROPE], ids=["new", "old"])
@pytest.mark.parametrize("old_base", [False, True])
def test_rotary_scaling_of_the_adapters_config_applies(old_base, theirs, source, merged, tmp_path):
    if old_base:
        config = stock.config_of(source)
        del config["rope_parameters"]
        put(source, {"config.json": config | {"rope_theta": 1e4, "rope_scaling": None}})
    model = adapters.load(source, rope_parameters=dict(ROPE))
    tuned = adapters.save(tmp_path / "adapter", source, model=model)
    training = {"use_cache": False, "quantization_config": {"load_in_4bit": True}}
    put(tuned.folder, {"config.json": {"model_type": "llama", **training, **theirs}})
    found = stock.load(merged(tuned))
    assert tiny.distance(tiny.outputs(found), tiny.outputs(tuned.model)) < 1e-4
    assert found.config.use_cache


def test_labels_and_an_added_pad_token_come_from_the_adapters_config(source, merged, tmp_path):
    labels = dict(enumerate(["wet", "dry", "fired"]))
    model = adapters.load(source, "LlamaForSequenceClassification", id2label=labels)
    options = {"task_type": "SEQ_CLS", "vocabulary": 290, "embeddings": True}
    tuned = adapters.save(tmp_path / "adapter", source, model=model, **options)
    model.config.pad_token_id = 289
    model.config.save_pretrained(tuned.folder)
    found = stock.load(merged(tuned))
    assert (found.config.id2label, found.config.pad_token_id) == (labels, 289)
    assert tiny.distance(tiny.outputs(found), tiny.outputs(tuned.model)) < 1e-4


@pytest.mark.parametrize("text_only", [False, True])
def test_a_multimodal_base_takes_the_config_of_either_half(
    text_only, tiny_folder, merged, tmp_path
):
    base = tiny_folder("llava")
    config = tf.AutoConfig.from_pretrained(base)
    config.text_config.rope_parameters = dict(ROPE)
    tuned = adapters.save(tmp_path / "adapter", base, model=adapters.load(base, config=config))
    (config.text_config if text_only else config).save_pretrained(tuned.folder)
    assert tiny.distance(tiny.outputs(stock.load(merged(tuned))), tiny.outputs(tuned.model)) < 1e-4


def test_load_applies_the_adapters_config_to_a_quantized_base(source, make, tmp_path):
    model = adapters.load(source, rope_parameters=dict(ROPE))
    tuned = adapters.save(tmp_path / "adapter", source, model=model)
    model.config.save_pretrained(tuned.folder)
    loaded, _ = bitkiln.load(make(source, type="int8"), adapter=tuned.folder)
    assert tiny.distance(tiny.outputs(loaded), tiny.outputs(tuned.model)) < 0.05


@pytest.mark.parametrize("config", [{"model_type": "gpt2"}, {"intermediate_size": 64}])
def test_the_config_of_another_model_is_refused(config, source, refusal, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", source, target_modules=["q_proj"])
    assert "adapter's config.json" in refusal(
        source, adapter=put(tuned.folder, {"config.json": config})
    )


@pytest.mark.parametrize("file", ["non_lora_trainables.bin", "norms.safetensors"])
def test_layers_trained_whole_merge_from_a_file_of_their_own(file, tuned, merged, refusal):
    def save(tensors):
        (save_file if file.endswith("safetensors") else torch.save)(tensors, tuned.folder / file)

    trained = {name: p for name, p in tuned.model.named_parameters() if "norm" in name}
    save({name: p.mul_(1.5).data for name, p in trained.items()})
    torch.save({"state": {}}, tuned.folder / "optimizer.pt")
    put(tuned.folder, {"label_encoder.pkl": "labels"})
    out = merged(tuned)
    assert tiny.distance(tiny.outputs(stock.load(out)), tiny.outputs(tuned.model)) < 1e-4
    assert not (out / "label_encoder.pkl").exists() and not (out / file).exists()
    save({"model.mm_projector.weight": torch.ones(4, 4)})
    assert file in refusal(tuned.base, adapter=tuned.folder)


@pytest.mark.parametrize(
    ("ours", "theirs", "shown"),
    [
        ("apache-2.0", "cc-by-nc-4.0", "cc-by-nc-4.0"),
        ("llama3", "mit", "llama3"),
        ("llama3", "cc-by-nc-sa-4.0", "cc-by-nc-sa-4.0"),
        ("mit", "gpl-3.0", "gpl-3.0"),
    ],
)
def test_the_card_has_the_stricter_licence_and_names_both(ours, theirs, shown, tuned, merged):
    for folder, licence in ((tuned.base, ours), (tuned.folder, theirs)):
        put(folder, {"README.md": f"---\nlicense: {licence}\n---\nText.\n"})
    _, header, text = (merged(tuned) / "README.md").read_text(encoding="utf-8").split("---\n", 2)
    assert yaml.safe_load(header)["license"] == shown
    assert ours in text and theirs in text
