import dataclasses
import json
import re

import gguf
import numpy as np
import pytest
import torch
from transformers.pytorch_utils import Conv1D

from bitkiln.commands.inspect.summary import inspect_repo
from bitkiln.planning.cost.kv_cache import cache_of_config, cache_of_gguf
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.locate import open_repo
from formats.reading import folders, samples
from support import tiny


def role_total(inspection, role):
    return sum(row.parameters for row in inspection.layers if row.role == role)


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_roles_told_from_keys_are_the_models_own(tiny_folder, name):
    model, found = tiny.build(name), folders.inspected(tiny_folder(name))
    tables = [m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    linears = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    bare = [
        p for key, p in model.named_parameters() if re.search(r"experts|\.gate\.|_weight$", key)
    ]
    assert found.parameters == pytest.approx(model.num_parameters(), rel=2e-3)
    assert role_total(found, "embedding") == sum(table.numel() for table in set(tables))
    expected = sum(weight.numel() for weight in set(linears + bare) - set(tables))
    assert role_total(found, "linear") + role_total(found, "head") == expected
    assert found.bits_per_weight == 16
    assert found.head_bits_per_weight == (None if name == "bert" else 16)


@pytest.mark.parametrize("name", [*tiny.CAUSAL, *tiny.MIXTURES, *tiny.OTHER_TEXT, "whisper"])
def test_the_cache_is_as_large_as_the_one_that_the_model_fills(tiny_folder, name):
    model = tiny.build(name, torch.float32)
    with torch.no_grad():
        cache = model(**tiny.inputs(model, 24), use_cache=True).past_key_values
    values = 0
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        if layer.keys is not None:
            # transformers keeps a window without its newest token.
            tokens = min(24, getattr(layer, "sliding_window", 24))
            values += tokens * (layer.keys[0, :, 0].numel() + layer.values[0, :, 0].numel())
    assert folders.inspected(tiny_folder(name), context=24).kv_cache_bytes == 2 * values


@pytest.mark.parametrize("name", samples.GGUF_FAMILIES)
def test_gguf_metadata_gives_the_cache_of_the_restored_config(name):
    path = samples.FIXTURES / "families" / f"{name}.gguf"
    expected = cache_of_config(folders.opened(path).config).bytes_for(50)
    assert folders.inspected(path, context=50).kv_cache_bytes == expected > 0


PLAIN = {"num_hidden_layers": 8, "num_attention_heads": 4, "hidden_size": 64}
EACH = 2 * 64


@pytest.mark.parametrize(
    ("config", "values"),
    [
        (PLAIN | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 8 * 576 * 100),
        (PLAIN | {"multi_query": True}, 8 * 2 * 16 * 100),
        (PLAIN | {"sliding_window": 10, "use_sliding_window": False}, 8 * EACH * 100),
        (PLAIN | {"sliding_window": 10, "model_type": "gemma2"}, 4 * EACH * 110),
        (PLAIN | {"layer_types": ["linear_attention", "full_attention"] * 4}, 4 * EACH * 100),
        (PLAIN | {"attn_layer_period": 8, "attn_layer_offset": 4}, EACH * 100),
        (PLAIN | {"hybrid_override_pattern": "M-M*M-M*"}, 2 * EACH * 100),
        (PLAIN | {"model_type": "mamba2"}, 0),
        # Llava 1.5 leaves out all that Llama 7B has by default.
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, 32 * 2 * 4096 * 100),
    ],
)
def test_the_cache_of_other_kinds_of_attention(config, values):
    assert cache_of_config(config).bytes_for(100) == 2 * values


def test_gguf_latent_attention_caches_its_latent():
    settings = {"block_count": 3, "attention.head_count": 16, "attention.kv_lora_rank": 512}
    cache = cache_of_gguf("deepseek2", settings | {"rope.dimension_count": 64})
    assert cache.bytes_for(10) == 2 * 3 * 576 * 10


def test_an_encoder_has_no_cache(tiny_folder):
    assert folders.inspected(tiny_folder("bert_classifier")).kv_cache_bytes is None


def test_a_long_context_rules_out_small_gpus(tiny_folder):
    # 512 bytes a token, so 20.5 GB.
    found = folders.inspected(tiny_folder(), context=40_000_000)
    assert found.fits_gpus_gb[0] == 24
    assert "only 1,024 tokens" in found.notes[-1]
    assert folders.inspected(tiny_folder()).fits_gpus_gb[0] == 8


def test_the_head_is_counted_apart(tmp_path):
    folder = samples.copy("awq", tmp_path)
    tied = folders.inspected(folder)
    folders.edit_tensors(folder, lambda t: t.update({"lm_head.weight": torch.zeros(288, 32)}))
    untied = folders.inspected(folder)
    assert (tied.head_bits_per_weight, untied.head_bits_per_weight) == (16, 32)
    assert tied.bits_per_weight == untied.bits_per_weight == 4 + (16 + 4) / 16


def test_the_table_has_a_row_for_each_layer_type_and_scheme():
    rows = {row.name: row for row in folders.inspected(samples.FIXTURES / "ct-mixed").layers}
    assert rows["q_proj"].scheme == "int3, per channel"
    assert rows["up_proj"].scheme == "int4, groups of 32, asymmetric"
    down = rows["down_proj"]
    assert (down.count, down.parameters, down.bytes) == (1, 2048, 2048 + 2 * 128 + 16)


def test_an_unknown_format_has_sizes_and_no_other_figures(tmp_path):
    folder = samples.copy("awq", tmp_path)
    folders.edit_config(folder, lambda c: c["quantization_config"].update(quant_method="new"))
    found = folders.inspected(folder, weights=True)
    assert found.format == "unknown (new)"
    assert (found.parameters, found.bits_per_weight, found.sparsity) == (None, None, None)
    known = folders.inspected(samples.FIXTURES / "awq")
    assert found.weight_bytes == sum(row.bytes for row in found.layers) == known.weight_bytes
    assert "down_proj.qweight" in [row.name for row in found.layers]
    assert json.loads(json.dumps(dataclasses.asdict(found)))["format"] == found.format


@pytest.mark.parametrize("kind", ["awq", "gguf"])
def test_a_hub_model_is_inspected_from_a_hundredth_of_its_bytes(hub, tmp_path, kind):
    folder, large = tmp_path, np.zeros((8192, 1024), np.float16)
    if kind == "awq":
        folder = samples.copy(kind, tmp_path)
        folders.edit_tensors(folder, lambda t: t.update({"lm_head.weight": torch.tensor(large)}))
    else:
        tensors = {"output.weight": (large, gguf.GGMLQuantizationType.F16)}
        folders.write_gguf(folder / "model.gguf", tensors)
    hub.add_repo("acme/quant", folder)
    found = inspect_repo(open_repo("acme/quant", Access()), pickles=False)
    assert found == dataclasses.replace(folders.inspected(folder), source="acme/quant")
    assert 0 < hub.down.bytes < found.weight_bytes / 100


def test_reading_weights_reports_progress():
    events = []
    repo = folders.repo(samples.FIXTURES / "ct-24")
    found = inspect_repo(repo, pickles=False, weights=True, emit=events.append)
    assert "50.0% of its linear weights are zero, in a 2:4 pattern" in found.sparsity.summary
    assert len(events) == 7
    assert events[0].done == 0 < events[-1].done < events[-1].total


@pytest.mark.parametrize("context", [0, -1, 1.5, "8k", True, 10**30])
def test_a_context_must_be_a_count(tiny_folder, context):
    with pytest.raises(BitkilnError, match="Give a number of tokens"):
        folders.inspected(tiny_folder(), context=context)
