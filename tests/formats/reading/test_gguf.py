import json
import random
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers as tf

from bitkiln.commands.inspect.summary import inspect_repo
from bitkiln.records.errors import BitkilnError
from formats.reading import folders, samples
from support import tiny

TYPES = gguf.GGMLQuantizationType
LLAMA = samples.FIXTURES / "families" / "llama3.gguf"
QUANTIZED = samples.FIXTURES / "gguf-q4_k_m" / "model.gguf"
NAMES = ("blocks.0.to_q.weight", "blocks.0.to_k.weight", "blocks.0.to_v.weight")


def component(folder, kind=TYPES.Q4_0, shape=(16, 64)):
    """A diffusers file, as bitkiln writes them."""
    values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    tensors = {name: (gguf.quantize(values, kind), kind) for name in NAMES}
    (folder / "config.json").write_text('{"_class_name": "FluxTransformer2DModel"}')
    norm = {"norm.weight": (values[0], TYPES.F32)}
    return folders.write_gguf(folder / "model.gguf", norm | tensors), tensors


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "BF16", "F16"])
def test_a_diffusers_file_keeps_its_keys_and_takes_the_config_beside_it(tmp_path, kind):
    _, tensors = component(tmp_path, TYPES[kind], (600, 1024))
    checkpoint = folders.opened(tmp_path)
    assert (checkpoint.format, checkpoint.side_files()) == ("gguf", {})
    assert checkpoint.config == {"_class_name": "FluxTransformer2DModel"}
    assert set(checkpoint.tensors.infos) == {"norm.weight", *NAMES}
    expected = torch.from_numpy(gguf.dequantize(*tensors[NAMES[0]]))
    assert torch.equal(checkpoint.tensors.read(NAMES[0]).float(), expected)
    block, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    found = folders.inspected(tmp_path)
    assert (found.bits_per_weight, found.head_bits_per_weight) == (8 * size / block, None)


def test_a_diffusers_file_without_its_config_is_inspected_but_not_opened(tmp_path):
    component(tmp_path)
    (tmp_path / "config.json").unlink()
    assert folders.inspected(tmp_path).parameters == 3 * 16 * 64 + 64
    with pytest.raises(BitkilnError, match=r"Put the config\.json"):
        folders.opened(tmp_path)


def test_a_truncated_file_is_refused_with_the_tensors_name(tmp_path):
    path, _ = component(tmp_path)
    path.write_bytes(path.read_bytes()[:-700])
    with pytest.raises(BitkilnError, match=f"truncated.* {NAMES[1]}"):
        folders.inspected(path)


@pytest.mark.parametrize("name", NAMES[1:])
@pytest.mark.parametrize("sides", [(64, 8), (64, 32), (48, 16), (64, 0)])
def test_a_wrong_shape_is_refused_with_the_tensors_name(tmp_path, name, sides):
    path, _ = component(tmp_path)
    old, new = (name.encode() + struct.pack("<IQQ", 2, *shape) for shape in ((64, 16), sides))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(BitkilnError, match=name):
        folders.inspected(path)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_header_gives_a_refusal_or_a_result_and_no_other_error(tmp_path, seed):
    seeded, path, refused = random.Random(seed), tmp_path / "model.gguf", 0
    for _ in range(60):
        data = bytearray(LLAMA.read_bytes())
        data[seeded.randrange(1500)] = seeded.randrange(256)
        path.write_bytes(data)
        try:
            folders.inspected(path)
            folders.opened(path)
        except BitkilnError:
            refused += 1
    assert refused > 30


def test_a_long_header_is_read_in_few_requests_and_within_the_limit(tmp_path, monkeypatch):
    words = [f"token number {n}" for n in range(200_000)]
    tensors = {"token_embd.weight": (np.zeros((4096, 2048), np.float16), TYPES.F16)}
    folders.write_gguf(tmp_path / "model.gguf", tensors, "llama", {"tokenizer.ggml.tokens": words})
    repo = folders.CountingRepo(tmp_path)
    assert inspect_repo(repo, pickles=False).parameters == 4096 * 2048
    assert len(repo.reads) <= 4
    assert sum(repo.reads) < 8e6
    monkeypatch.setenv("BITKILN_MAX_HEADER_MB", "1")
    with pytest.raises(BitkilnError, match="BITKILN_MAX_HEADER_MB"):
        folders.inspected(tmp_path)


def test_a_split_model_is_read_whole_from_any_part(tmp_path):
    folders.rewrite_gguf(QUANTIZED, tmp_path / "model.gguf", split_max_tensors=4)
    parts = sorted(tmp_path.iterdir())
    expected = samples.expected("gguf-q4_k_m")["weights"]
    assert len(parts) == 3
    for source in (tmp_path, parts[1]):
        tensors = folders.opened(source).tensors
        assert {key: samples.digest(tensors.read(key)) for key in tensors.infos} == expected
    parts[2].unlink()
    with pytest.raises(BitkilnError, match=r"00003-of-00003\.gguf is missing"):
        folders.opened(tmp_path)
    with pytest.raises(BitkilnError, match="one part of a split model"):
        folders.opened(parts[0].rename(tmp_path / "renamed.gguf"))


def test_several_models_in_one_repo_are_listed(tmp_path):
    for name in ("a-Q4.gguf", "mmproj-f16.gguf", "imatrix.gguf"):
        (tmp_path / name).write_bytes(QUANTIZED.read_bytes())
    assert folders.opened(tmp_path).quantization["file"] == "a-Q4.gguf"
    (tmp_path / "a-Q8.gguf").write_bytes(b"")
    with pytest.raises(BitkilnError, match=r"several GGUF models: a-Q4.gguf, a-Q8.gguf\. Give"):
        folders.opened(tmp_path)


def test_safetensors_win_over_a_gguf_beside_them(tmp_path):
    folder = samples.copy("awq", tmp_path)
    (folder / "extra.gguf").write_bytes(QUANTIZED.read_bytes())
    assert folders.opened(folder).format == "awq"
    assert folders.opened(folder / "extra.gguf").format == "gguf"


def zeros(*shape):
    return np.zeros(shape, np.float32), TYPES.F32


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"architecture": "exaone"}, "architecture is exaone"),
        ({"metadata": {"llama.residual_scale": 0.2}}, "sets llama.residual_scale"),
        ({"metadata": {"llama.expert_count": 8}}, "no expert_used_count"),
        ({"metadata": {"llama.rope.freq_base": 1e4}}, "not those of Llama 3"),
        ({"metadata": {"llama.feed_forward_length": 24}}, r"blk.0.ffn_\w+.weight has the shape"),
        ({"change": lambda t: t.pop("blk.0.ffn_up.weight")}, "no tensor for .*up_proj"),
        ({"change": lambda t: t.update({"blk.0.new.weight": zeros(8)})}, "blk.0.new.weight has no"),
    ],
)
def test_what_cannot_be_restored_exactly_is_still_inspected(tmp_path, edit, reason):
    path = folders.rewrite_gguf(LLAMA, tmp_path / "model.gguf", **edit)
    with pytest.raises(BitkilnError, match=reason):
        folders.opened(path)
    found = folders.inspected(path, context=10, weights=True)
    assert (found.format, found.kv_cache_bytes) == ("gguf", 10 * 2 * 8 * 2)


def test_a_type_that_the_package_cannot_decode_is_refused(tmp_path):
    size = gguf.GGML_QUANT_SIZES[TYPES.Q8_K][1]
    tensors = {"a.weight": (np.zeros((2, size), np.uint8), TYPES.Q8_K)}
    path = folders.write_gguf(tmp_path / "model.gguf", tensors)
    assert folders.inspected(path).parameters == 512
    with pytest.raises(BitkilnError, match=r"a\.weight is of the type Q8_K"):
        folders.opened(path)


def test_side_files_give_the_original_tokenizer(tmp_path):
    template = {
        "tokenizer.chat_template": "{{ messages[0].content }}!",
        "tokenizer.ggml.eot_token_id": 3,
    }
    path = folders.rewrite_gguf(QUANTIZED, tmp_path / "model.gguf", metadata=template)
    checkpoint = folders.opened(path)
    for name, content in checkpoint.side_files().items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "config.json").write_text(json.dumps(checkpoint.config))
    found, text = tf.AutoTokenizer.from_pretrained(tmp_path), "<s>Grüße, 12 worlds</s>"
    assert found(text).input_ids == tiny.tokenizer()(text).input_ids
    assert found.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"
    assert tf.GenerationConfig.from_pretrained(tmp_path).eos_token_id == [2, 3]
