"""Models that are larger than the disk."""

import itertools
import json
import threading
import time
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

from bitkiln import BitkilnError
from bitkiln.commands.quantize import preview
from bitkiln.job import progress
from bitkiln.planning.cost import shards
from bitkiln.records.errors import Interrupted
from bitkiln.records.events import Event
from bitkiln.records.plan import Estimate
from support import tiny
from support.hub_jobs import TARGET, disk_use, tensor_bytes

LARGE = "acme/large"


@pytest.fixture
def budget(jobs, hub, large, monkeypatch):
    """Sets the disk's size in MB."""
    hub.add_repo(LARGE, large.folder)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1_000_000)
    monkeypatch.setattr("bitkiln.planning.cost.resources._STREAMED_SHARDS", 8)
    return lambda size: monkeypatch.setenv("BITKILN_MAX_DISK_GB", str(size / 1000))


def peak_of(jobs, work_root, source, **options):
    """The most that is on the disk while every upload is held back, so that the rest piles up."""
    sizes = [0]

    def hold(request):
        for _ in range(2):
            time.sleep(0.01)
            sizes.append(disk_use(work_root) + disk_use(jobs.hub.cache))

    jobs.hub.fail("PUT", "", call=hold, times=None)
    jobs.run(source, on_event=lambda event: sizes.append(disk_use(work_root)), **options)
    return max(sizes)


def test_a_model_larger_than_the_disk_goes_through_once(
    jobs, hub, large, budget, work_root, monkeypatch
):
    budget(3)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.02)
    assert 1e6 < peak_of(jobs, work_root, LARGE) < 3e6
    assert jobs.tensors() == large.tensors
    assert len(hub.commits(TARGET)) == 1
    assert jobs.downloaded() < 1.02 * disk_use(large.folder)
    loading = {"token": jobs.token, "device_map": "cpu", "output_loading_info": True}
    assert not any(AutoModelForCausalLM.from_pretrained(TARGET, **loading)[1].values())


def test_the_disk_need_only_hold_the_largest_tensor_twice(jobs, hub, budget, work_root, tmp_path):
    """The embedding and the head are 2 MB each, and come one after the other."""
    hub.add_repo("acme/wordy", tiny.save(tmp_path / "wordy", vocab_size=15_625))
    budget(3.9)
    with pytest.raises(BitkilnError, match=r"about 4\.\d+ MB of disk even file by file"):
        jobs.run("acme/wordy")
    budget(4.3)
    assert 4e6 < peak_of(jobs, work_root, "acme/wordy") < 4.3e6


@pytest.mark.parametrize("size", [3, 100], ids=["streamed", "ordinary"])
def test_fetching_quantizing_and_uploading_overlap(jobs, hub, budget, size):
    budget(size)
    uploading, working = threading.Event(), threading.Event()
    overlapped = []

    def hold_upload(request):
        uploading.set()
        overlapped.append(working.wait(20))

    def watch(event):
        if event.stage == "quantize" and event.message not in first:
            overlapped.append(uploading.wait(20))
            working.set()

    plan = preview(jobs.request(LARGE, hosted=True))
    first = {weight.module for weight in plan.weights if weight.key in plan.shards[0].keys}
    hub.fail("PUT", "", call=hold_upload)
    last = max(name for name in hub.files(LARGE) if name.endswith(".safetensors"))
    # The first request for the last shard reads its header.
    hub.fail("GET", last, skip=2, call=lambda request: overlapped.append(uploading.wait(20)))
    jobs.run(LARGE, hosted=True, on_event=watch)
    assert plan.streamed == (size == 3)
    assert len(overlapped) > 2
    assert all(overlapped)


def test_the_plan_says_what_the_disk_rules_out(jobs, budget, tmp_path):
    budget(3)
    plan = preview(jobs.request(LARGE, measure=True))
    assert (plan.streamed, plan.measure, plan.can_calibrate) == (True, False, False)
    assert "Calibrating and measuring would need more disk" in " ".join(plan.notes)
    with pytest.raises(BitkilnError, match=r'of disk.*method="nearest"'):
        preview(jobs.request(LARGE, method="calibrated"))
    with pytest.raises(BitkilnError, match="With push and no folder"):
        preview(jobs.request(LARGE, out=str(tmp_path / "out")))
    budget(20)
    plan = preview(jobs.request(LARGE))
    assert (plan.streamed, plan.can_calibrate) == (False, False)
    assert "Calibrating would need about" in " ".join(plan.notes)


def stop_uploads(jobs, after, **options):
    jobs.hub.fail("POST", "/objects/batch", 500, skip=after, times=None)
    with pytest.raises(Interrupted):
        jobs.run(LARGE, **options)
    jobs.hub.faults.clear()


def test_a_killed_stream_neither_fetches_nor_uploads_finished_parts_again(jobs, hub, large, budget):
    budget(3)
    jobs.kill(source=LARGE, request=("PUT", "", 14))
    hub.requests.clear()
    jobs.run(LARGE)
    assert jobs.tensors() == large.tensors
    assert len(hub.seen("PUT")) == len(jobs.weight_files()) - 14
    assert jobs.downloaded() < 0.5 * disk_use(large.folder)


@pytest.mark.parametrize("change", ["more disk", "less disk", "a folder too", "repo deleted"])
def test_a_stream_resumes_in_other_circumstances(jobs, hub, large, budget, tmp_path, change):
    budget(4)
    stop_uploads(jobs, 5)
    hub.requests.clear()
    budget({"less disk": 2, "repo deleted": 4}.get(change, 100))
    if change == "repo deleted":
        del hub.store.repos["model", TARGET]
    jobs.run(LARGE, out=str(tmp_path / "out") if change == "a folder too" else None)
    assert "Resuming" in jobs.notices
    assert jobs.tensors() == large.tensors
    assert len(hub.seen("PUT")) == len(jobs.weight_files()) - 5 * (change != "repo deleted")
    if change == "a folder too":
        assert tensor_bytes(tmp_path.glob("out/*.safetensors")) == large.tensors


def test_an_ordinary_job_resumes_as_a_stream_on_a_smaller_disk(
    jobs, hub, large, budget, work_root, written, monkeypatch, tmp_path
):
    # An ordinary job downloads whole files, so the first part must need only some of them.
    model = AutoModelForCausalLM.from_pretrained(large.folder)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    hub.add_repo(LARGE, dict.fromkeys(path.name for path in large.folder.glob("*.safetensors")))
    hub.add_repo(LARGE, tmp_path)
    budget(100)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    # The second part's source never comes, and the first is uploaded meanwhile.
    done = threading.Event()
    hub.fail("PUT", "", call=lambda request: done.set())
    fault = hub.fail("GET", "^/lfs/", 500, times=0, call=lambda request: done.wait(20))

    def watch(event):
        if event.stage == "fetch" and event.done > 3.2e6:
            fault.times = None

    with pytest.raises(Interrupted):
        jobs.run(LARGE, hosted=True, on_event=watch)
    hub.faults.clear()
    held, first = disk_use(work_root), next(work_root.glob("*/output/model-00001*")).read_bytes()
    budget(3)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.02)
    written.clear()
    assert peak_of(jobs, work_root, LARGE, hosted=True) < max(held, 3e6) + 1e5
    files = hub.files(TARGET)
    assert jobs.tensors() == large.tensors
    assert files[min(jobs.weight_files())].read_bytes() == first
    assert min(jobs.weight_files()) not in written
    index = json.loads(files["model.safetensors.index.json"].read_text())
    assert set(index["weight_map"].values()) == set(jobs.weight_files())


def test_time_left_follows_the_slowest_of_the_stages_that_overlap(jobs, monkeypatch):
    estimate = Estimate(fetch=100, calibrate=0, quantize=10, measure=0, publish=30)
    plan = replace(preview(jobs.request()), cpu=estimate)
    now, seen = [0], []
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    emit = progress.Progress([plan], seen.append)
    for now[0], stage in itertools.product(range(0, 101, 10), ("fetch", "quantize", "publish")):
        emit(Event(stage=stage, message="", done=now[0], total=200))
    assert seen[0].seconds_left == pytest.approx(100)
    assert seen[-1].seconds_left == pytest.approx(100, rel=0.1)


def test_time_left_leaves_out_what_an_earlier_run_finished(jobs, model):
    jobs.interrupt("card", **model.recipes["calibrated"])
    jobs.run(**model.recipes["calibrated"])
    assert {event.seconds_left for event in jobs.events if event.stage != "plan"} == {0}
