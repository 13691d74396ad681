"""What is refused for its size, and the Jobs command that is offered in its place."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import JobHardware

import bitkiln
from bitkiln import BitkilnError
from bitkiln.commands.quantize import preview
from bitkiln.model.config import check_counts
from bitkiln.planning.cost import speed
from bitkiln.planning.cost.hf_jobs import FLAVOURS
from bitkiln.storage.hub.repo import HubRepo
from support import hub_hostile
from support.hub_jobs import SOURCE, TARGET


@pytest.mark.parametrize("case", hub_hostile.CASES)
def test_an_impossible_claim_is_refused_in_the_plan(tmp_path, tiny_folder, case):
    words = hub_hostile.write(tmp_path / "model", case, tiny_folder)
    with pytest.raises(BitkilnError, match=words):
        bitkiln.plan(tmp_path / "model")


@pytest.mark.parametrize("name", ["llama4", "deepseek_v3", "gemma3n", "swin", "whisper", "sam"])
def test_the_default_config_of_a_real_model_is_within_the_limits(name):
    config = transformers.AutoConfig.for_model(name).to_dict()
    assert check_counts(config) is None


def test_every_flavour_is_one_that_the_client_knows():
    assert {flavour.name for flavour in FLAVOURS} <= {known.value for known in JobHardware}


@pytest.fixture
def refused(jobs, monkeypatch):
    """The command in the refusal that a visitor of a Space gets."""
    monkeypatch.setenv("SPACE_ID", "owner/bitkiln")

    def command(source=SOURCE, **options):
        with pytest.raises(BitkilnError, match="Hugging Face Jobs") as refusal:
            preview(jobs.request(source, hosted=True, **options))
        assert jobs.token not in str(refusal.value)
        return str(refusal.value).partition("\n")[2]

    return command


def test_the_command_starts_a_job_that_does_the_work(jobs, hub, model, refused, tmp_path):
    odd = "it's $(echo x) `echo y`; z"
    files = {f"{odd}/{path.name}": path for path in model.folder.iterdir()}
    commit = hub.add_repo("acme/nested", files)
    with pytest.MonkeyPatch.context() as small:
        small.setenv("BITKILN_MAX_MEMORY_GB", "0.1")
        command = refused(f"acme/nested/{odd}", keep=["lm_h?ad"])
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    env = hub.env(HF_TOKEN=jobs.token, PATH=path)
    subprocess.run(command, shell=True, env=env, cwd=tmp_path, check=True, timeout=60)
    (job,) = hub.jobs
    assert job.pop("secrets") == {"HF_TOKEN": jobs.token}
    assert jobs.token not in json.dumps(job)
    assert (job["flavor"], job["timeoutSeconds"]) == ("cpu-upgrade", 3600)
    package = "bitkiln[audio,diffusers,parquet,plots,tasks] @ git+https://huggingface.co/spaces/owner/bitkiln"
    assert job["command"][:5] == ["uvx", "--from", package, "bitkiln", "quantize"]
    assert {f"acme/nested/{odd}", commit} <= set(job["command"])

    from bitkiln_ui.cli.commands import app

    with pytest.MonkeyPatch.context() as container:
        for name, value in (job["environment"] | {"HF_TOKEN": jobs.token}).items():
            container.setenv(name, value)
        app(job["command"][4:], standalone_mode=False)
    assert jobs.weight_files() == model.files["nearest"]
    assert hub.repo(TARGET).private


@pytest.fixture
def seventy_billion(hub, model, monkeypatch):
    """Llama 3 70B's config and header. The listing gives the size that its file would have."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128_256, **sizes, **heads)
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).state_dict()
    header, end = {}, 0
    for key, tensor in tensors.items():
        offsets = [end, end := end + 2 * tensor.numel()]
        header[key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    start = len(text).to_bytes(8, "little") + text
    files = {"config.json": config.to_json_string(), "model.safetensors": start}
    hub.add_repo("acme/70b", files | {"tokenizer.json": model.folder / "tokenizer.json"})
    listed = HubRepo.__init__

    def listing(repo, *arguments, **options):
        listed(repo, *arguments, **options)
        repo.files["model.safetensors"] += end

    monkeypatch.setattr(HubRepo, "__init__", listing)
    monkeypatch.setattr(HubRepo, "_extent", staticmethod(_extent_as_sent))
    monkeypatch.setattr(speed, "_cpu", lambda: speed.Speed(1e11, 1e11, 5e8, 8e7, 5e6, 1))
    monkeypatch.setenv("BITKILN_MAX_MEMORY_GB", "16")
    return "acme/70b"


def _extent_as_sent(response, size):
    first, last = re.findall(r"\d+", response.headers["Content-Range"])[:2]
    return int(first), int(last) + 1


def test_a_70b_model_streams_on_a_space_and_calibrates_on_a_gpu_job(
    jobs, refused, seventy_billion, monkeypatch
):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 10**12}))
    plan = preview(jobs.request(seventy_billion, hosted=True))
    assert plan.streamed
    assert plan.disk_bytes < 50e9 < plan.source_bytes
    assert len(plan.shards) < 100
    words = shlex.split(refused(seventy_billion, method="calibrated"))
    options = dict(zip(words[3:11:2], words[4:11:2], strict=True))
    assert options["--flavor"] == "l40sx1"
    assert float(options["--env"].partition("=")[2]) * 1e9 > plan.source_bytes + plan.output_bytes
    assert 3600 * int(options["--timeout"][:-1]) > 2 * plan.seconds("cuda", "calibrated")
