"""Each tensor gets the type that llama-quantize gives it."""

import functools

import gguf
import pytest
import torch

import bitkiln
from bitkiln.formats.gguf import TYPES
from bitkiln.formats.gguf.write import kind_of
from bitkiln.formats.registry import format_for
from bitkiln.planning.assign.weights import decide
from bitkiln.records.recipe import Recipe
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos
from bitkiln.storage.repo import FolderRepo
from support import families, llama_cpp, tiny

MIXES = [kind.name for kind in TYPES if kind.calibrates]
WEIGHED = [kind.name for kind in TYPES if kind.needs_importance]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
FEW = ["q2_k", "q3_k_m", "q4_k_m", "iq4_xs"]
HYBRID = {"num_hidden_layers": 8, "layer_types": ["conv", "full_attention"] * 4}
CASES = {
    "shared keys": ("llama", WIDE | {"num_hidden_layers": 16}, MIXES),
    "tied, own keys": (
        "llama3",
        WIDE | {"num_key_value_heads": 8},
        [*FEW, "q8_0", "iq4_nl", "iq2_m", "iq3_xxs"],
    ),
    "fall-backs": ("llama3", {"num_hidden_layers": 8}, [*FEW, "q5_k_s", "iq2_xs"]),
    "no block fits": ("llama", {"intermediate_size": 72}, FEW[:2]),
    "eight experts": ("granitemoe", WIDE | {"num_hidden_layers": 1}, MIXES),
    "like 70B": ("qwen2", {"num_hidden_layers": 80, "intermediate_size": 32}, FEW),
    "fused": ("gpt2", {"n_embd": 256, "n_inner": 256}, [*FEW, "iq2_m", "iq3_m"]),
    "attention in some blocks": ("lfm2", WIDE | HYBRID, FEW),
    **{n: (n, {}, FEW[1:3]) for n in ("qwen3_5_moe", "gemma4", "gemma4_moe", "gpt_oss", "phi3")},
}


def our_types(source, **options):
    format = format_for(Recipe(**options), source)
    weights = [weight for weight in decide(format) if weight.output_bytes]
    types = {name: kind_of(weight) for weight in weights for name in format.layout(weight)}
    return types | dict.fromkeys(format.family.tables(), "F32")


@functools.cache
def matrix_of(dense):
    text, matrix = (dense.parents[1] / name for name in ("text.txt", "matrix.gguf"))
    text.write_text("Some words to weigh the weights by. " * 20)
    llama_cpp.run(
        "imatrix", "-m", dense, "-f", text, "-o", matrix, "-c", 64, "--chunks", 1, "-t", 1
    )
    return matrix


def opened(folder):
    return open_source(Repos(FolderRepo(folder)), Recipe(), pickles=False)


@pytest.mark.parametrize("case", CASES)
def test_the_types_are_those_of_llama_quantize(case, tmp_path, make):
    name, changes, mixes = CASES[case]
    families.save(folder := tmp_path / name, name, **changes)
    dense, source = llama_cpp.file_in(make(folder, type="gguf_f16")), opened(folder)
    for mix in mixes:
        weighed = mix in WEIGHED
        found = our_types(source, type=mix, method="quick" if weighed else "nearest")
        options = ("--imatrix", matrix_of(dense)) if weighed else ()
        assert found == llama_cpp.planned_types(dense, mix.upper(), *options), mix


def test_calibrated_types_are_those_with_an_importance_matrix(tmp_path, make):
    families.save(folder := tmp_path / "llama", "llama", num_hidden_layers=8)
    dense, source = llama_cpp.file_in(make(folder, type="gguf_f16")), opened(folder)
    for mix in ("q4_0", "q5_0", "q4_1", "iq4_nl", "iq4_xs", "q4_k_m"):
        expected = llama_cpp.planned_types(dense, mix.upper(), "--imatrix", matrix_of(dense))
        assert our_types(source, type=mix, method="calibrated") == expected, mix
    assert our_types(source, type="q4_0") != our_types(source, type="q4_0", method="calibrated")


@pytest.mark.parametrize(("mix", "error"), [("q2_k", 0.7), ("iq4_xs", 0.25), ("q4_k_m", 0.25)])
def test_llama_cpp_computes_with_the_blocks_that_we_measure(mix, error, tmp_path, make):
    model = families.save(folder := tmp_path / "llama", "llama", **WIDE, initializer_range=0.03)
    out = make(folder, type=mix)
    expected = llama_cpp.planned_types(
        llama_cpp.file_in(make(folder, type="gguf_f16")), mix.upper()
    )
    assert {name: kind for name, (kind, _) in llama_cpp.tensors(out).items()} == expected
    restored = type(model).from_pretrained(make(out, type="none", dtype="fp32"))
    assert llama_cpp.distance(out, restored) < 0.04 < llama_cpp.distance(out, model) < error


def test_llama_cpp_runs_every_codebook_type_at_its_own_size(tmp_path, make, few_windows):
    sizes = WIDE | {"num_hidden_layers": 1, "initializer_range": 0.03}
    model = families.save(folder := tmp_path / "llama", "llama", **sizes)
    dense = llama_cpp.file_in(make(folder, type="gguf_f16"))
    mixes = [*WEIGHED, "iq3_s", "iq3_m"]
    out = make(folder, type=mixes, method="quick")
    for mix in mixes:
        (ours,) = out.glob(f"*-{mix.upper()}.gguf")
        kinds = {t.name: t.tensor_type.name for t in gguf.GGUFReader(ours).tensors}
        assert kinds == llama_cpp.planned_types(dense, mix.upper(), "--imatrix", matrix_of(dense))
        restored = bitkiln.load(ours, dtype="fp32", device="cpu")[0].requires_grad_(False)
        tokens, logits = llama_cpp.last_logits(ours, "Forty tokens, or about so many, of text.")
        assert tiny.distance(logits, restored(torch.tensor([tokens])).logits[0, -1]) < 0.04, mix
        assert tiny.distance(logits, model(torch.tensor([tokens])).logits[0, -1]) < 0.9, mix


def test_codebooks_need_statistics_and_join_a_solved_mix(tmp_path, refusal):
    families.save(folder := tmp_path / "llama", "llama", **WIDE)
    assert "--method quick" in refusal(folder, type="iq2_m", method="nearest")
    size = bitkiln.plan(folder, type="iq2_m", method="quick").output_bytes
    mix = bitkiln.plan(folder, type="gguf", size=size, method="quick")
    assert any(weight.codec.startswith(("IQ1", "IQ2", "IQ3")) for weight in mix.quantized)
    plain = bitkiln.plan(folder, type="gguf", size=size, method="nearest")
    assert not any(weight.codec.startswith(("IQ1", "IQ2", "IQ3")) for weight in plain.quantized)


def test_a_calibrated_mix_in_codebooks_is_made_and_runs(tmp_path, make, few_windows):
    sizes = WIDE | {"num_hidden_layers": 1, "num_experts": 4, "moe_intermediate_size": 256}
    families.save(folder := tmp_path / "moe", "qwen3_moe", **sizes, initializer_range=0.03)
    size = llama_cpp.file_in(make(folder, type="iq2_m", method="calibrated")).stat().st_size
    out = make(folder, type="gguf", size=size, method="calibrated")
    assert make.report.calibration.fallback_layers == ()
    assert any(kind.startswith("IQ2") for kind, _ in llama_cpp.tensors(out).values())
    assert llama_cpp.distance(out, bitkiln.load(out, dtype="fp32", device="cpu")[0]) < 0.05


def test_the_plan_says_when_many_tensors_fall_back(tiny_folder, tmp_path):
    families.save(wide := tmp_path / "wide", "llama", **WIDE)
    notes = " ".join(bitkiln.plan(tiny_folder(), type="gguf").notes)
    assert "100% of the quantized weights" in notes
    assert "fall back to Q5_0 and Q8_0" in notes
    assert "fall back" not in " ".join(bitkiln.plan(wide, type="gguf").notes)
