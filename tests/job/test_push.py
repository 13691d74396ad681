import io
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from bitkiln import BitkilnError
from support import adapters, tiny
from support.hub_jobs import SOURCE, TARGET, TEXT, weight_files


def test_a_push_is_one_private_commit_that_stock_transformers_loads(jobs, hub, model, work_root):
    report = jobs.run(measure=True)
    (commit,) = hub.commits(TARGET)
    assert (report.url, report.commit) == (f"{hub.url}/{TARGET}", commit.sha)
    assert hub.repo(TARGET).private
    assert sorted(hub.files(TARGET)) == list(report.files)
    assert jobs.weight_files() == model.files["nearest"]
    assert report.quality.kl > 0
    assert not list(work_root.iterdir())
    loaded = AutoModelForCausalLM.from_pretrained(TARGET, token=jobs.token, device_map="cpu")
    original = AutoModelForCausalLM.from_pretrained(model.folder)
    assert 0 < tiny.distance(tiny.outputs(loaded), tiny.outputs(original)) < 0.3


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("no token", "needs a token"),
        ("read token", "read-only"),
        ("filled", "already exists"),
        ("public", "is public"),
        ("another's", "cannot write"),
        ("source", "is the source"),
        ("not creatable", "may not write"),
    ],
)
def test_the_target_is_checked_before_any_weight_is_downloaded(jobs, hub, large, case, words):
    hub.add_repo("alice/large", large.folder)
    tokens = {"no token": None, "read token": hub.add_user("alice", "read")}
    jobs.token = tokens.get(case, jobs.token)
    if case in ("filled", "public"):
        hub.add_repo(TARGET, {"notes.txt": "mine"}, private=case == "filled")
    if case == "not creatable":
        hub.fail("POST", "/repos/create", 403)
    push = {"another's": "acme/out", "source": "alice/large"}.get(case, TARGET)
    with pytest.raises(BitkilnError, match=words):
        jobs.run("alice/large", push=push, overwrite=case in ("public", "source"))
    assert jobs.downloaded() < 200_000


@pytest.mark.parametrize("hosted", [False, True])
def test_other_copies_of_the_weights_are_neither_downloaded_nor_copied(jobs, hub, hosted):
    copies = ("onnx/model.onnx", "original/consolidated.00.pth", "consolidated.safetensors")
    hub.add_repo(SOURCE, {name: name * 99 for name in (*copies, "pytorch_model.bin")})
    report = jobs.run(hosted=hosted)
    assert not hub.seen("*", "onnx|consolidated|pytorch_model")
    assert not [name for name in report.files if "onnx" in name or "consolidated" in name]


def test_overwriting_removes_stale_weights_and_spares_other_files(jobs, hub, model):
    old = {"model.safetensors": "old", "pytorch_model.bin": "old", "notes.txt": "mine"}
    hub.add_repo(TARGET, old, private=True)
    report = jobs.run(overwrite=True)
    assert set(hub.files(TARGET)) == {*report.files, "notes.txt"}
    assert jobs.weight_files() == model.files["nearest"]
    assert len(hub.commits(TARGET)) == 2


def test_a_folder_and_a_repo_get_the_same_files(jobs, hub, tmp_path):
    report = jobs.run(out=str(tmp_path / "out"), push="", private=False)
    there = {name: path.read_bytes() for name, path in hub.files("alice/tiny-nf4").items()}
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == there
    assert report.path == str(tmp_path / "out")
    assert not hub.repo("alice/tiny-nf4").private


@pytest.mark.parametrize("hosted", [False, True])
def test_an_adapter_repo_is_merged_into_the_base_that_it_names(jobs, hub, model, tmp_path, hosted):
    tuned = adapters.save(tmp_path / "lora", model.folder)
    config = json.loads((tuned.folder / "adapter_config.json").read_text())
    hub.add_repo("bob/lora", tuned.folder)
    named = json.dumps(config | {"base_model_name_or_path": SOURCE})
    hub.add_repo("bob/lora", {"adapter_config.json": named})
    jobs.run("bob/lora", push="", type="none", dtype="fp32", hosted=hosted)
    merged = adapters.load(hub.export("alice/lora-dense", tmp_path / "merged"))
    assert tiny.distance(tiny.outputs(merged), tiny.outputs(tuned.model)) < 1e-4


@pytest.mark.parametrize("name", ["train.jsonl", "data/train-00000.parquet"])
def test_a_hub_dataset_calibrates_as_its_text_in_a_file_does(jobs, hub, model, name):
    content = json.dumps({"text": TEXT})
    if name.endswith(".parquet"):
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": [TEXT]}), stream := io.BytesIO())
        content = stream.getvalue()
    hub.add_repo("alice/text", {name: content}, dataset=True, private=True)
    report = jobs.run(method="calibrated", calibration="alice/text", hosted=True)
    assert report.calibration.text == "private data"
    assert jobs.weight_files() == model.files["calibrated"]


def test_no_file_or_event_holds_the_token(jobs, hub, model, work_root, tmp_path):
    hub.repo(SOURCE).gated, hub.repo(SOURCE).accepted = True, {"alice"}
    options = {"out": str(tmp_path / "out"), **model.recipes["calibrated"]}
    jobs.interrupt("publish", message="committing", **options)
    kept = [path.read_bytes() for path in work_root.rglob("*") if path.is_file()]
    jobs.run(**options)
    made = [path.read_bytes() for path in (tmp_path / "out").iterdir()]
    assert len(kept) > len(made) > 5
    assert not any(jobs.token.encode() in data for data in [*kept, *made])
    assert jobs.token not in repr(jobs.events)
    assert weight_files(tmp_path / "out") == model.files["calibrated"]


def test_a_hosted_job_neither_fills_nor_reads_the_shared_cache(jobs, hub):
    jobs.run(hosted=True, push="alice/first")
    assert not list(hub.cache.glob("models--*"))
    jobs.run()
    assert list(hub.cache.glob("models--*"))
    hub.repo(SOURCE).private = True
    with pytest.raises(BitkilnError, match=SOURCE):
        jobs.run(hosted=True, push="alice/second")


def test_a_hosted_job_takes_no_local_path(jobs, hub, model, tmp_path):
    lora = adapters.save(tmp_path / "lora", model.folder).folder
    hub.add_repo("bob/names-a-path", lora)
    for options in (
        {"source": model.folder},
        {"adapter": str(lora)},
        {"source": "bob/names-a-path"},
        model.recipes["calibrated"],
    ):
        with pytest.raises(BitkilnError, match="no local path"):
            jobs.run(hosted=True, **options)
    assert not hub.repo(TARGET)


def test_a_hosted_job_opens_no_pickle_but_ones_own_machine_does(jobs, hub, model):
    torch.save(adapters.load(model.folder, dtype="auto").state_dict(), stream := io.BytesIO())
    config = (model.folder / "config.json").read_text()
    hub.add_repo("acme/old", {"config.json": config, "pytorch_model.bin": stream.getvalue()})
    with pytest.raises(BitkilnError, match="pickled"):
        jobs.run("acme/old", hosted=True)
    assert not jobs.downloaded()
    jobs.run("acme/old")
    assert jobs.weight_files() == model.files["nearest"]


def _change_config(hub, model, **changes):
    config = json.loads((model.folder / "config.json").read_text())
    hub.add_repo(SOURCE, {"config.json": json.dumps(config | changes)})


def test_a_hosted_job_runs_no_code_of_the_repo(jobs, hub, model, tmp_path):
    hub.add_repo(SOURCE, {"custom.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    _change_config(hub, model, auto_map=auto_map, model_type="custom")
    with pytest.raises(BitkilnError, match="never runs"):
        jobs.run(hosted=True)
    _change_config(hub, model, auto_map=auto_map)
    assert jobs.run(hosted=True, measure=True).quality.kl > 0
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_name_a_kernel_or_another_repo(jobs, hub, model):
    _change_config(hub, model, attn_implementation="bob/kernel", _experts_implementation="bob/k")
    assert jobs.run(hosted=True, measure=True).quality.kl > 0
    assert "bob" not in hub.files(TARGET)["config.json"].read_text()
    for name in ("bob/tower", "bob-tower"):
        _change_config(hub, model, model_type="dpt", backbone=name)
        with pytest.raises(BitkilnError, match="another repo"):
            jobs.run(hosted=True, push="alice/second")
    assert not hub.seen("*", "bob")
