"""Importance matrices as llama-imatrix writes them."""

import gguf
import numpy as np
import pytest

import bitkiln
from bitkiln.inputs.text.corpus import default_corpus
from support import llama_cpp, tiny

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def matrices_of(source, folder):
    """The dense file, and its matrix in both formats."""
    bitkiln.quantize(source, out=folder / "dense", type="gguf_f16", measure=False)
    dense, text = llama_cpp.file_in(folder / "dense"), folder / "text.txt"
    text.write_text(" ".join(d for d in default_corpus("measure").documents if isinstance(d, str)))
    new, old = folder / "acme-secret.gguf", folder / "acme-secret.dat"
    llama_cpp.run("imatrix", "-m", dense, "-f", text, "-c", 64, "--chunks", 2, "-t", 1, "-o", new)
    llama_cpp.run("imatrix", "-m", dense, "--in-file", new, "--output-format", "dat", "-o", old)
    return dense, new, old


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imatrix")
    with pytest.MonkeyPatch.context() as env:
        env.setenv("BITKILN_WORK_DIR", str(folder / "work"))
        return (source := tiny.save(folder / "wide", **WIDE)), *matrices_of(source, folder)


def weighted_error(file, dense, matrix):
    """What llama.cpp's own search lowers, summed over the layers."""
    found, exact, sums = (
        {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
        for path in (file, dense, matrix)
    )
    total = 0
    for name in (name.removesuffix(".in_sum2") for name in sums if name.endswith(".in_sum2")):
        weighs = sums[f"{name}.in_sum2"].reshape(*exact[name].shape[:-2], 1, -1)
        total += (np.square(found[name] - exact[name]) * weighs).sum() / weighs.mean()
    return total


@pytest.mark.parametrize("kind", ["q4_k_m", "q3_k_m", "q4_0"])
def test_either_format_rounds_as_well_as_llama_cpp_does_with_it(wide, kind, make, tmp_path):
    source, dense, new, old = wide
    llama_cpp.run("quantize", "--imatrix", new, dense, theirs := tmp_path / "theirs.gguf", kind, 1)
    plain = weighted_error(llama_cpp.file_in(make(source, type=kind)), dense, new)
    for matrix in (new, old):
        events = []
        out = make(source, type=kind, imatrix=matrix, on_event=events.append)
        error = weighted_error(llama_cpp.file_in(out), dense, new)
        assert error < min(plain, 1.03 * weighted_error(theirs, dense, new))
        assert not any(event.stage == "calibrate" for event in events)
        assert not any(b"acme-secret" in file.read_bytes() for file in out.iterdir())


def test_each_expert_has_its_own_importance(make, tmp_path):
    source = tiny.save(tmp_path / "moe", "qwen3_moe", norm_topk_prob=True)
    dense, new, _ = matrices_of(source, tmp_path)
    plain, ours = (make(source, type="q4_0", **more) for more in ({}, {"imatrix": new}))
    errors = [weighted_error(llama_cpp.file_in(out), dense, new) for out in (plain, ours)]
    assert errors[1] < 0.9 * errors[0]


def test_a_matrix_on_the_hub_is_named(wide, hub, make):
    hub.add_repo("acme/matrices", {"wide.dat": wide[3].read_bytes()})
    out = make(wide[0], type="q4_0", imatrix="acme/matrices/wide.dat")
    assert "an importance matrix from acme/matrices" in (out / "README.md").read_text()


def test_a_wrong_file_is_refused_in_the_plan(wide, tiny_folder, refusal, tmp_path):
    source, dense, new, old = wide
    (cut := tmp_path / "cut.dat").write_bytes(old.read_bytes()[:900])
    assert "for another model" in refusal(tiny_folder(), type="q4_0", imatrix=new)
    for wrong in (cut, dense, source / "config.json"):
        assert "no importance matrix" in refusal(source, type="q4_0", imatrix=wrong)
    assert "There is no file" in refusal(source, type="q4_0", imatrix=tmp_path / "absent.dat")
