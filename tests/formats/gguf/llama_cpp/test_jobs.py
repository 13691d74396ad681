"""Whole jobs that end in a file for llama.cpp."""

import json
import random
import re
import shlex

import gguf
import pytest
import torch

import bitkiln
from bitkiln.formats.gguf.llama_cpp import naming, parts
from bitkiln.formats.gguf.llama_cpp.families.llama import Llama
from bitkiln.job import progress
from bitkiln.job.stages import advance
from support import adapters, families, llama_cpp, stock, tiny
from support.hub_jobs import SOURCE, TARGET, Jobs


@pytest.fixture
def jobs(hub, tmp_path, monkeypatch, few_windows):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    folder = tiny.save(tmp_path / "tiny", "tied_llama")
    (folder / "README.md").write_text("---\nlicense: mit\n---\nA tiny model.")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    (folder / "LICENSE").write_text("Do as you like.")
    hub.add_repo(SOURCE, folder)
    return Jobs(hub, hub.add_user("alice"))


def test_a_repo_holds_one_file_and_the_lines_that_run_it(jobs, tmp_path):
    report = jobs.run(type="gguf", method="calibrated", out=tmp_path / "out")
    files = jobs.hub.files(TARGET)
    names = {"tiny-Q4_K_M.gguf", "LICENSE", "README.md", "bitkiln-report.json"}
    names |= {"Modelfile", "template", "params"}
    assert files.keys() - {".gitattributes"} == names == set(report.files)
    card = files["README.md"].read_text()
    assert f"```sh\nllama-cli -hf {TARGET}:Q4_K_M\n" in card
    assert f"\nollama run hf.co/{TARGET}:Q4_K_M\n" in card
    assert "library_name: gguf" in card
    assert "settings/keys" in card
    found = llama_cpp.metadata(tmp_path / "out")
    assert (found["general.file_type"], found["general.license"]) == (15, "mit")
    assert found["general.base_model.0.repo_url"] == f"https://huggingface.co/{SOURCE}"
    assert found["bitkiln.method"] == "calibrated"
    assert found["bitkiln.calibration.tokens"] == report.calibration.tokens
    assert found["bitkiln.calibration.text"] == report.calibration.text


@pytest.mark.parametrize(
    ("method", "stage", "message"),
    [("nearest", "quantize", "layers.1"), ("calibrated", "calibrate", "block 2")],
)
def test_a_killed_job_resumes_to_the_same_bytes(method, stage, message, jobs):
    options = {"type": "q4_k_m", "method": method}
    jobs.run(push="alice/whole", **options)
    jobs.kill(stage=stage, message=message, **options)
    assert not jobs.published()
    jobs.run(**options)
    whole, resumed = (jobs.hub.files(r)["tiny-Q4_K_M.gguf"] for r in ("alice/whole", TARGET))
    assert whole.read_bytes() == resumed.read_bytes()


def test_a_worker_without_the_network_measures_the_file(jobs, gpu_pays):
    def worker(folder, need, emit):
        before = len(jobs.hub.seen("GET", ""))
        stages.update(event.stage for event in advance(folder, "cpu", 1000))
        assert len(jobs.hub.seen("GET", "")) == before

    stages = set()
    assert jobs.run(type="q8_0", gpu=worker, measure=True).quality.kl < 1e-3
    assert stages == {"measure"}


def test_a_lora_with_new_tokens_goes_to_gguf_in_one_step(tmp_path, make):
    families.save(base := tmp_path / "base", "llama3")
    tuned = adapters.save(tmp_path / "lora", base, vocabulary=300, embeddings=True)
    out = make(base, adapter=tuned.folder, type="gguf_f16")
    assert llama_cpp.file_in(out).name == "base-lora-F16.gguf"
    assert llama_cpp.tokenize(llama_cpp.file_in(out), "<new39>") == [299]
    assert llama_cpp.distance(out, tuned.model, "A <new39> and a <new0> token.") < 4e-3


def test_a_gguf_is_a_source_for_another_type(tmp_path, make):
    families.save(folder := tmp_path / "qwen", "qwen3_5_moe")
    again = make(make(folder, type="gguf_f16"), type="q5_0", requantize=True)
    quantized = [
        {name: data for name, (kind, data) in llama_cpp.tensors(out).items() if kind != "F32"}
        for out in (again, make(folder, type="q5_0"))
    ]
    assert quantized[0] == quantized[1]


def test_a_kept_layer_stays_dense_with_all_that_shares_its_tensor(tmp_path, make):
    model = families.save(folder := tmp_path / "moe", "qwen3_moe", tie_word_embeddings=True)
    keep = ["lm_head", "layers.0.mlp.experts.3.down_proj", "layers.1.self_attn.q_proj"]
    out = make(folder, type="q8_0", dtype="bf16", keep=keep)
    dense = {name for name, (kind, _) in llama_cpp.tensors(out).items() if kind == "BF16"}
    assert dense == {"token_embd.weight", "blk.0.ffn_down_exps.weight", "blk.1.attn_q.weight"}
    assert llama_cpp.distance(out, model) < 0.05


@pytest.mark.parametrize("stored", ["head only", "both", "both, and unlike"])
def test_a_tied_pair_is_taken_as_transformers_loads_it(stored, tmp_path, make):
    model = families.save(folder := tmp_path / "tied", "llama3")
    with adapters.editing_tensors(folder, "model.safetensors") as tensors:
        head = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"] = head.flip(0) if "unlike" in stored else head
        if stored == "head only":
            del tensors["model.embed_tokens.weight"]
    out = make(folder, type="gguf_f16")
    assert ("output.weight" in llama_cpp.tensors(out)) == ("unlike" in stored)
    assert llama_cpp.distance(out, type(model).from_pretrained(folder)) < 4e-3


def test_values_past_fp16_are_refused_with_advice_that_works(tmp_path, make):
    families.save(folder := tmp_path / "large", "llama")
    with adapters.editing_tensors(folder, "model.safetensors") as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = 1e6
    for kind in ("gguf_f16", "q4_0"):
        with pytest.raises(bitkiln.BitkilnError, match=r'up_proj.*type="gguf_bf16"'):
            make(folder, type=kind)
    assert llama_cpp.tensors(make(folder, type="gguf_bf16"))["blk.0.ffn_up.weight"][0] == "BF16"


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"type": "q8_0"}, torch.float16),
        ({"type": "gguf_f16"}, torch.float32),
        ({"type": "q5_0", "method": "calibrated"}, torch.float32),
        ({"type": "gguf", "size": "220KB"}, torch.float32),
    ],
)
def test_a_tensor_too_small_for_fp16_is_stored_in_a_type_that_holds_it(
    options, dtype, tmp_path, make, few_windows
):
    model = families.build("qwen3_moe", num_experts=4, tie_word_embeddings=True).to(dtype)
    first, second = model.model.layers
    first.mlp.experts.gate_up_proj[:, 32:] *= 1e-5
    first.self_attn.v_proj.weight *= 1e-5
    first.self_attn.o_proj.weight *= 1e4
    # One dead expert does not make the others dense.
    second.mlp.experts.down_proj[0] *= 1e-5
    model.save_pretrained(folder := tmp_path / "small")
    tiny.tokenizer().save_pretrained(folder)
    out = make(folder, **options)
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(llama_cpp.file_in(out)).tensors}
    for name, weight in (
        ("blk.0.ffn_up_exps.weight", first.mlp.experts.gate_up_proj[:, 32:]),
        ("blk.0.attn_v.weight", first.self_attn.v_proj.weight),
    ):
        values = torch.tensor(gguf.dequantize(found[name].data, found[name].tensor_type))
        assert tiny.distance(values, weight) < 0.004
    assert found["blk.1.ffn_down_exps.weight"].tensor_type.name != "BF16"
    assert llama_cpp.distance(out, model.float()) < 0.3


@pytest.mark.parametrize(
    ("name", "counted", "words"),
    [("llama", "num_hidden_layers", "layers"), ("granitemoe", "num_local_experts", "experts")],
)
def test_more_layers_or_experts_than_llama_cpp_loads_are_refused(
    name, counted, words, tmp_path, refusal
):
    families.save(folder := tmp_path / name, name)
    config = stock.config_of(folder) | {counted: 513}
    (folder / "config.json").write_text(json.dumps(config))
    assert f"llama.cpp loads at most 512 {words}" in refusal(folder, type="q8_0")


def test_an_unquantized_file_keeps_a_layer_in_the_chosen_dtype(tiny_folder, make):
    out = make(tiny_folder(), type="gguf_f16", dtype="fp32", keep="layers.0.mlp.up_proj")
    kinds = {name: kind for name, (kind, _) in llama_cpp.tensors(out).items()}
    assert (kinds["blk.0.ffn_up.weight"], kinds["blk.1.ffn_up.weight"]) == ("F32", "F16")


@pytest.mark.parametrize("kind", ["gguf_f16", "q4_0"])
def test_a_dtype_that_no_tensor_would_take_is_refused(kind, tiny_folder, refusal):
    assert "--dtype applies only to" in refusal(tiny_folder(), type=kind, dtype="fp32")


def test_a_file_whose_settings_do_not_fit_its_tensors_fails_the_check(
    tiny_folder, make, monkeypatch
):
    monkeypatch.setattr(Llama, "kv_heads", lambda family: 1)
    with pytest.raises(bitkiln.BitkilnError, match=r"failed its check.*attn_k"):
        make(tiny_folder(), type="q8_0")


def test_the_local_lines_quote_their_path(tiny_folder, tmp_path):
    out = tmp_path / "it's $(here)"
    report = bitkiln.quantize(tiny_folder(), out=out, type="q4_0", measure=False)
    # Without a chat template, llama-cli is of no use.
    (line,) = (line for line in report.snippet.splitlines() if line.startswith("llama-"))
    assert shlex.split(line)[:3] == ["llama-completion", "-m", str(llama_cpp.file_in(out))]


def test_no_name_hides_the_file_or_gives_it_another_type():
    assert naming.model_name("acme/Qwen3-8B-bf16") == "Qwen3-8B"
    assert naming.model_name("acme/Base-1B", "bob/base-1b-chat") == "base-1b-chat"
    words = ["Llama", "imatrix", "mmproj", "mtp", "BF16", "Q4_K_M", "iq4_xs", "00001-of-00002"]
    seeded = random.Random(0)
    for _ in range(500):
        parts = seeded.choices([*words, "-", "-", ".", " ", "é", "$(", "ima", "trix"], k=6)
        file = f"{naming.model_name(''.join(parts))}-Q8_0.gguf"
        assert re.fullmatch(r"[A-Za-z0-9][\w.-]*", file, re.ASCII)
        assert not re.search(r"(?i)imatrix|mmproj|mtp-|(^|[-.])(bf16|q4_k_m|iq4_xs)[-.]", file)


@pytest.mark.slow
def test_smollm2_answers_a_chat_in_llama_cli_and_stops(make):
    file = llama_cpp.file_in(make("HuggingFaceTB/SmolLM2-135M-Instruct", type="gguf"))
    options = ("--single-turn", "--temp", 0, "-c", 512, "-n", 200, "-t", 1)
    said = llama_cpp.run("cli", "-m", file, "-p", "What is the capital of France?", *options).stdout
    answer = said.partition("capital of France?")[2].partition("[ Prompt")[0]
    assert "Paris" in answer
    assert len(answer.split()) < 40


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe"])
def test_a_file_past_the_hubs_limit_is_split_into_parts(name, tmp_path, make, monkeypatch):
    families.save(source := tmp_path / "big", name)
    whole, out = make(source, type="q8_0") / "big-Q8_0.gguf", tmp_path / "split"
    monkeypatch.setattr(parts, "LARGEST_FILE", whole.stat().st_size // 2)
    monkeypatch.setattr(parts, "LARGEST_PART", whole.stat().st_size // 3)
    report = bitkiln.quantize(source, out=out, type="q8_0", measure=False)
    assert len(report.own_files) > 2 and parts.NOTE in report.notes
    assert "ollama" not in report.snippet and report.file in report.snippet
    found, expected = (llama_cpp.last_logits(f, "Some text")[1] for f in (out / report.file, whole))
    assert torch.equal(found, expected)
    assert bitkiln.inspect(out).parameters == report.parameters

    bitkiln.quantize(source, out=out, type="gguf_f16", measure=False)
    monkeypatch.setattr(parts, "LARGEST_FILE", whole.stat().st_size)
    bitkiln.quantize(source, out=out, type="q8_0", measure=False, overwrite=True)
    assert [path.name for path in out.glob("*Q8_0*.gguf")] == [whole.name]
    assert "big-F16-00001-of-" in (out / "README.md").read_text()
