"""Every family's file, judged by llama.cpp and read back."""

import pytest
import torch
import transformers as tf

import bitkiln
from support import families, llama_cpp, tiny

PROMPT = "Forty tokens, or about so many, of text."


@pytest.fixture(scope="module", params=families.MODELS)
def saved(request, tmp_path_factory):
    """The folder is named for the family: llama.cpp treats a model called phi3 specially."""
    folder = tmp_path_factory.mktemp("family") / request.param
    return folder, families.save(folder, request.param)


def distance_in_llama_cpp(folder, model):
    tokens, logits = llama_cpp.last_logits(llama_cpp.file_in(folder), PROMPT)
    assert tokens == tiny.tokenizer()(PROMPT).input_ids
    return tiny.distance(logits, model(torch.tensor([tokens])).logits[0, -1])


def restored(make, folder):
    out = make(folder, type="none", dtype="fp32")
    model, report = tf.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    return model.requires_grad_(False)


def test_fp16_gives_the_originals_logits_in_llama_cpp_and_when_restored(saved, make):
    folder, model = saved
    out = make(folder, type="gguf_f16")
    assert distance_in_llama_cpp(out, model) < 4e-3
    assert tiny.distance(tiny.outputs(restored(make, out)), tiny.outputs(model)) < 1e-4


def test_a_quant_is_measured_as_llama_cpp_runs_it(saved, make, few_windows):
    folder, model = saved
    out = make(folder, type="q8_0", measure=True)
    report = make.report
    assert 0 < report.quality.kl < 0.01
    assert distance_in_llama_cpp(out, model) < 0.15
    planned = bitkiln.plan(folder, type="q8_0").output_bytes
    assert planned == report.output_bytes == bitkiln.inspect(out).weight_bytes
