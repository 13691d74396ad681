"""What a job asks of a GPU: in its plan, and of a scheduler that counts a day's quota."""

import threading
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
from spaces.config import Config
from spaces.zero import client, config

from bitkiln.commands import quantize
from bitkiln.job import planning
from bitkiln.job.stages import estimate
from bitkiln.model.walk.replay import Replay
from bitkiln.planning.cost.speed import speed_of
from bitkiln.records.errors import Interrupted
from bitkiln.storage import work_folder
from bitkiln_ui.jobs import zerogpu
from bitkiln_ui.jobs.messages import GpuWanted
from bitkiln_ui.views import plan_view
from support import tiny
from support.hub_jobs import TARGET
from support.scheduler import Scheduler

DAY, BLOCKS, BLOCK_SECONDS, START_SECONDS = 300, 32, 10, 5
HOSTED = {"hosted": True, "calibration_uploaded": True}


@pytest.fixture
def takes(monkeypatch):
    """Sets a stage's estimates, as a large model would have them."""

    def set_times(stage, cpu, cuda):
        def slower(work):
            seconds = cuda if work.speed is speed_of("cuda") else cpu
            return replace(estimate(work), **{stage: seconds})

        monkeypatch.setattr(planning, "estimate", slower)

    return set_times


@pytest.fixture
def metered(monkeypatch):
    """A free account's quota, through the client of `spaces`. Only work moves the clock."""
    state, loaded, work = SimpleNamespace(now=0, lent=False), Replay.loaded, zerogpu.gpu_slice
    visitor = SimpleNamespace(headers=SimpleNamespace(**{"x-ip-token": "e30.e30.visitor"}))

    def spend(seconds):
        state.now += seconds
        scheduler.spend(seconds)

    def load(replay, index):
        if state.lent:
            spend(BLOCK_SECONDS)
        return loaded(replay, index)

    def scheduled(*arguments):
        grant = client.schedule(0, visitor, timedelta(seconds=zerogpu._duration(*arguments)))
        steps, state.lent = work(*arguments), True
        yield next(steps)
        spend(START_SECONDS)
        yield from steps
        state.lent = False
        client.release(grant.allowToken)

    def lend(folder, need, emit):
        return zerogpu.run_on_gpu(GpuWanted(folder, need), emit, threading.Event()).refusal

    for module in ("part", "calibration.run", "evaluation.bookmark"):
        monkeypatch.setattr(f"bitkiln.{module}.time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(Replay, "loaded", load)
    monkeypatch.setattr(zerogpu, "gpu_slice", scheduled)
    monkeypatch.setattr(config, "get_config", lambda: {"duration_factor": 1.5})
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with Scheduler(DAY) as scheduler:
        url = scheduler.env["SPACES_ZERO_DEVICE_API_URL"]
        monkeypatch.setattr(Config, "zero_device_api_url", url)
        scheduler.lend = lend
        yield scheduler


def test_a_long_job_uses_a_days_quota_pauses_and_ends_on_the_next_with_the_same_bytes(
    jobs, hub, model, metered, takes, tmp_path, work_root, monkeypatch
):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    hub.add_repo("acme/deep", tiny.save(tmp_path / "deep", num_hidden_layers=BLOCKS, **sizes))
    options = {"source": "acme/deep", **HOSTED, **model.recipes["calibrated"]}
    jobs.run(push="alice/whole", **options)
    takes("calibrate", cpu=BLOCKS * 3600, cuda=BLOCKS * BLOCK_SECONDS)

    for _ in ("the first try", "one more on the same day"):
        with pytest.raises(Interrupted, match=r"paused.*Try again in 22:13:20.*kept for 72 hours"):
            jobs.run(gpu=metered.lend, **options)
    assert 0 <= metered.left <= 0.1 * DAY
    assert not jobs.published()
    solved = len(list(work_root.glob("*/solved/*")))

    two_days_on = work_folder.time.time() + 48 * 3600
    monkeypatch.setattr(work_folder, "time", SimpleNamespace(time=lambda: two_days_on))
    work_folder.sweep(3600 * work_folder.limits().keep_work_hours)
    metered.next_day()
    jobs.run(gpu=metered.lend, **options)
    assert jobs.weight_files() == jobs.weight_files("alice/whole")
    assert "CPU" not in jobs.notices and not metered.overruns
    blocks = {event.message for event in jobs.events if event.stage == "calibrate"}
    assert len(blocks) == BLOCKS - solved < BLOCKS / 3


def test_a_job_pauses_only_while_its_rest_is_too_long_for_the_cpu(jobs, model, metered, takes):
    takes("calibrate", cpu=6 * 3600, cuda=3 * BLOCK_SECONDS)
    options = {"gpu": metered.lend, **HOSTED, **model.recipes["calibrated"]}
    metered.left = 21
    with pytest.raises(Interrupted, match=r"about 4\.\d h, too long for the limit here of 3 hours"):
        jobs.run(**options)
    takes("calibrate", cpu=2.5 * 3600, cuda=3 * BLOCK_SECONDS)
    jobs.run(**options)
    assert "on the CPU, with the same method: about 1.9 h more" in jobs.notices
    assert jobs.weight_files() == model.files["calibrated"]


def test_a_small_job_asks_for_no_gpu(jobs, model, metered):
    options = {**HOSTED, "measure": True, **model.recipes["calibrated"]}
    plan = quantize.preview(jobs.request(**options), "cuda")
    assert (plan.device, plan.gpu_seconds) == ("cpu", 0)
    assert jobs.run(gpu=metered.lend, **options).quality.kl > 0
    assert not metered.calls


def test_rounding_spends_no_quota_however_slow_it_is(jobs, takes):
    takes("quantize", cpu=1000, cuda=10)
    plan = quantize.preview(jobs.request(hosted=True), "cuda")
    assert (plan.device, plan.gpu_seconds, plan.stages()["quantize"]) == ("cpu", 0, 1000)


def test_the_plan_gives_gpu_seconds_and_checks_the_gpus_memory(jobs, model, takes, monkeypatch):
    takes("calibrate", cpu=5000, cuda=95)
    request = jobs.request(**HOSTED, **model.recipes["calibrated"])
    plan = quantize.preview(request, "cuda")
    assert (plan.device, plan.to_dict()["gpu_seconds"]) == ("cuda", 95)
    assert plan.stages() == plan.stages("cpu") | {"calibrate": 95}
    shown = plan_view(plan)
    assert "95 s of your day's (120 s signed out, 300 s on a free" in shown and "estimates" in shown
    monkeypatch.setenv("BITKILN_MAX_GPU_MEMORY_GB", "0.1")
    plan = quantize.preview(request, "cuda")
    assert (plan.device, plan.gpu_seconds, plan.stages()["calibrate"]) == ("cpu", 0, 5000)
    assert any("of GPU memory, and there is 100 MB" in note for note in plan.notes)


def test_a_streamed_job_beside_a_gpu_runs_where_its_plan_says(jobs, hub, large, monkeypatch):
    """Any use of this GPU would fail, unless the machine really has one."""
    monkeypatch.setattr(quantize, "choose_device", lambda asked: "cuda")
    monkeypatch.setenv("BITKILN_MAX_GPU_MEMORY_GB", "24")
    hub.add_repo("acme/large", large.folder)
    assert quantize.preview(jobs.request("acme/large")).device == "cuda"
    monkeypatch.setenv("BITKILN_MAX_DISK_GB", "0.008")
    plan = quantize.preview(jobs.request("acme/large"))
    assert plan.streamed and plan.device == "cpu"
    jobs.run("acme/large")
    assert jobs.tensors(TARGET) == large.tensors
