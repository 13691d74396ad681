"""Every format against what its own library made of the same file."""

import json

import pytest
import torch
import transformers as tf

from bitkiln.commands.inspect.summary import inspect_repo
from formats.reading import folders, samples


def restore(checkpoint):
    """A stock model that holds the checkpoint's dense view, and nothing else."""
    config = tf.AutoConfig.for_model(**checkpoint.config)
    model_class = getattr(tf, config.architectures[0])
    shapes = model_class(config).state_dict()
    for key, weight in checkpoint.tensors.packed.items():
        if len(weight.shape) == 1 and key in shapes:
            checkpoint.tensors.reshape(key, tuple(shapes[key].shape), False)
    state = {key: checkpoint.tensors.read(key).float() for key in checkpoint.tensors.infos}
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    # Older transformers gives Gemma 2 an attention that ignores its soft cap.
    model.set_attn_implementation("eager")
    return model


@torch.no_grad()
def last_logits(model):
    return model(torch.tensor(samples.PROMPT)).logits[0, -1, :32].tolist()


@pytest.mark.parametrize("name", samples.CHECKPOINTS)
def test_weights_equal_the_librarys_bit_for_bit(name):
    checkpoint, expected = folders.opened(samples.FIXTURES / name), samples.expected(name)
    assert (checkpoint.format, checkpoint.problem) == (expected["format"], "")
    found = {key: samples.digest(checkpoint.tensors.read(key)) for key in expected["weights"]}
    assert found == expected["weights"]


@pytest.mark.parametrize("name", samples.CHECKPOINTS)
def test_dense_view_is_a_whole_stock_model(name):
    checkpoint = folders.opened(samples.FIXTURES / name)
    assert "quantization_config" not in checkpoint.config
    expected = samples.expected(name)["logits"]
    assert last_logits(restore(checkpoint)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", samples.CHECKPOINTS)
def test_bits_and_parameters_agree_with_the_library(name):
    found, expected = folders.inspected(samples.FIXTURES / name), samples.expected(name)
    assert (found.format, found.parameters) == (expected["format"], expected["parameters"])
    # The library's figure leaves out the two scales of a quantized cache, which lie in no layer.
    cache_bits = 8 * 2 * 2 / 10240 if name == "ct-fp8-static" else 0
    assert found.bits_per_weight == pytest.approx(expected["bits_per_weight"] + cache_bits)
    assert sum(row.bytes for row in found.layers) == found.weight_bytes


@pytest.mark.parametrize("name", samples.CHECKPOINTS)
def test_weights_are_found_without_reading_any(name):
    repo = folders.CountingRepo(samples.FIXTURES / name)
    inspect_repo(repo, pickles=False)
    assert len(repo.reads) == len(repo.files) - 1


@pytest.mark.parametrize("name", samples.CHECKPOINTS)
def test_pruning_is_found_only_in_pruned_models(name):
    found = folders.inspected(samples.FIXTURES / name, weights=True).sparsity
    expected = {"ct-24": "2:4", "ct-24-fp8": "2:4", "ct-bitmask": None}
    assert (found.pruned, found.pattern) == (name in expected, expected.get(name))


@pytest.mark.parametrize("name", samples.CHECKPOINTS)
def test_rounding_of_activations_is_known(name):
    expected = name in ("bnb-int8", "ct-fp8-static", "fp8-block")
    assert folders.opened(samples.FIXTURES / name).rounds_activations == expected


@pytest.mark.parametrize("name", samples.GGUF_FAMILIES)
def test_llama_cpps_conversion_is_undone(name):
    path = samples.FIXTURES / "families" / f"{name}.gguf"
    expected = json.loads(path.with_suffix(".json").read_text())
    model = restore(folders.opened(path))
    assert type(model).__name__ == expected["architecture"]
    assert last_logits(model) == pytest.approx(expected["logits"], abs=1e-4)
    assert folders.inspected(path).parameters == model.num_parameters()
