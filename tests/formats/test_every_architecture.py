"""Types by tiny architectures, each judged by the stock loader."""

import pytest
import torch

from bitkiln.formats.reading.checkpoint import open_checkpoint
from bitkiln.storage.repo import FolderRepo
from support import stock, tiny

BITSANDBYTES = ("nf4", "fp4", "int8")
COMPRESSED = ("w4a16", "w8a16", "fp8", "nvfp4")
# The weight error of rounding Gaussian weights, with a margin.
WEIGHT_ERROR = {"nf4": 0.1, "fp4": 0.13, "w4a16": 0.12, "nvfp4": 0.105, "fp8": 0.03}
UNLIKE = (
    "tied_llama",
    "gemma3n",
    "gpt2",
    "mixtral",
    "deepseek_v3",
    "t5",
    "llava",
    "bert",
    "whisper",
)


def supported(name, kind):
    if name in tiny.MIXTURES:
        return kind in COMPRESSED and kind != "nvfp4"
    if name == "t5":
        return kind in (*BITSANDBYTES, "fp8")
    return name != "gpt2" or kind in BITSANDBYTES


def pair(name, kind):
    """Which layers are quantized depends on the format, so one type of each stands for the rest."""
    usual = kind in ("nf4", "w4a16") or name in ("llama", "mixtral", "gpt2", "t5", "bert")
    return pytest.param(name, kind, marks=() if usual else pytest.mark.slow)


KINDS = BITSANDBYTES + COMPRESSED
PAIRS = [pair(name, kind) for name in tiny.ARCHITECTURES for kind in KINDS if supported(name, kind)]


def dense_twin(source, out, kind):
    """The source model holding the output's rounded weights, each checked against its original."""
    tensors = open_checkpoint(FolderRepo(out), pickles=False).tensors
    state = stock.tensors_of(source)
    assert set(tensors.infos) == set(state)
    assert len(tensors.packed) >= 6
    for key, original in state.items():
        if key in tensors.packed:
            tensors.reshape(key, tuple(original.shape), transposed=source.name == "gpt2")
            assert tiny.distance(tensors.read(key), original) < WEIGHT_ERROR.get(kind, 0.01), key
        else:
            assert torch.equal(tensors.read(key), original), key
        state[key] = tensors.read(key)
    model = stock.load(source)
    return type(model).from_pretrained(
        None, config=model.config, state_dict=state, dtype=model.dtype
    )


@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_output_has_the_logits_of_a_dense_model_with_the_rounded_weights(
    name, kind, tiny_folder, make
):
    source = tiny_folder(name)
    out = make(source, type=kind)
    twin, model = dense_twin(source, out, kind), stock.load(out)
    if kind == "fp8":
        for layer in model.modules():
            layer.quantization_enabled = False
    # bitsandbytes has arithmetic of its own: it rounds activations for int8, and on some
    # processors the scales for 4 bits. Rounding the weights moves these outputs by 0.1 to 0.3.
    tolerance = 0.06 if kind in BITSANDBYTES else 0
    assert tiny.distance(tiny.outputs(model), tiny.outputs(twin)) <= tolerance


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in UNLIKE)) for n in tiny.ARCHITECTURES],
)
def test_type_none_changes_only_the_dtype(name, tiny_folder, make):
    source = tiny_folder(name)
    model = stock.load(make(source, type="none", dtype="fp32"))
    assert model.dtype == torch.float32
    assert torch.equal(tiny.outputs(model), tiny.outputs(stock.load(source, dtype=torch.float32)))
