"""Work that is lent to a GPU, with the CPU standing in for it."""

import pytest
import torch

import bitkiln
from bitkiln.commands import quantize
from bitkiln.evaluation import transcripts
from bitkiln.formats.reading.packed import Unpacked
from bitkiln.job import decoding
from bitkiln.job.stages import advance
from bitkiln.model.adapter.merge import Merged
from bitkiln.model.walk.replay import Replay
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from support import adapters, kinds

pytestmark = pytest.mark.usefixtures("gpu_pays")


class Slices:
    """Gives `advance` no time at all, so that each call does the least it may."""

    def __init__(self, hub, grants=None):
        self.hub, self.grants, self.calls, self.requests = hub, grants, 0, 0
        self.stages, self.running = set(), False

    def __call__(self, folder, need, emit):
        assert need.seconds > 0
        if self.calls == self.grants:
            return "The quota is used up."
        self.calls, self.running = self.calls + 1, True
        before = len(self.hub.requests)
        try:
            for event in advance(folder, "cpu", 0):
                self.stages.add(event.stage)
                emit(event)
        finally:
            self.running = False
        self.requests += len(self.hub.requests) - before
        return None


def cpu_work_in(gpu, monkeypatch):
    """The keys that are decoded or merged during a slice."""
    keys = []
    for kind in (Unpacked, Merged):

        def read(source, key, read=kind.read):
            if gpu.running and (source.is_edited(key) or key in getattr(source, "packed", ())):
                keys.append(key)
            return read(source, key)

        monkeypatch.setattr(kind, "read", read)
    return keys


def blocks_measured(jobs):
    messages = (event.message for event in jobs.events if event.stage == "measure")
    return [int(message.split()[1]) for message in messages if message.startswith("block")]


@pytest.mark.parametrize(("method", "hosted"), [("nearest", True), ("calibrated", False)])
def test_tiny_slices_without_network_give_the_bytes_of_one_run(jobs, hub, model, method, hosted):
    gpu = Slices(hub)
    report = jobs.run(gpu=gpu, hosted=hosted, measure=hosted, **model.recipes[method])
    assert jobs.weight_files() == model.files[method]
    assert gpu.stages == {"measure" if hosted else "calibrate"}
    assert gpu.calls == 3 + hosted
    assert not gpu.requests
    assert not jobs.notices
    assert not hosted or report.quality.kl > 0


@pytest.mark.parametrize("disk", ["room", pytest.param("no room", marks=pytest.mark.slow)])
def test_the_cpu_merges_and_decodes_before_a_slice(
    jobs, hub, model, tmp_path, monkeypatch, few_windows, disk
):
    hub.add_repo("bob/lora", adapters.save(tmp_path / "lora", model.folder).folder)
    options = {"adapter": "bob/lora", "hosted": True, "calibration_uploaded": True, "measure": True}
    options |= model.recipes["calibrated"] if disk == "room" else {}
    whole = jobs.run(push="alice/whole", **options)
    if disk == "no room":
        monkeypatch.setattr(decoding, "disk_budget", lambda folder, held: held)
    keys = cpu_work_in(gpu := Slices(hub), monkeypatch)
    assert jobs.run(gpu=gpu, **options).quality == whole.quality
    assert jobs.weight_files() == jobs.weight_files("alice/whole") not in model.files.values()
    assert bool(keys) == (disk == "no room")


def test_a_decoded_file_that_changes_is_not_used(jobs, hub, model, few_windows):
    whole, slices = jobs.run(push="alice/whole", measure=True), Slices(hub)

    def gpu(folder, need, emit):
        paths = list(folder.glob("decoded/nf4/*.safetensors"))
        assert paths
        for path in paths:
            path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))
        return slices(folder, need, emit)

    assert jobs.run(gpu=gpu, measure=True).quality == whole.quality
    assert not jobs.notices


def test_after_a_refusal_the_cpu_goes_on_from_there(jobs, hub, model, written):
    jobs.run(gpu=Slices(hub, 2), **model.recipes["calibrated"])
    assert "The quota is used up. The job goes on from the same point" in jobs.notices
    assert jobs.weight_files() == model.files["calibrated"]
    assert written == sorted(model.files["calibrated"])
    after = jobs.events[next(n for n, event in enumerate(jobs.events) if event.notice) :]
    assert {event.message for event in after if event.stage == "calibrate"} == {"block 3 of 3"}


def test_measuring_goes_on_on_the_cpu_when_the_gpus_memory_runs_out(
    jobs, hub, monkeypatch, few_windows
):
    types = {"type": "nf4,fp8", "measure": True}
    whole, gpu, step = jobs.run(push="alice/whole", **types), Slices(hub), Replay.step

    def short_of_memory(replay, state):
        if gpu.running and gpu.calls == 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return step(replay, state)

    monkeypatch.setattr(Replay, "step", short_of_memory)
    report = jobs.run(gpu=gpu, **types)
    assert "memory ran out. The job goes on" in jobs.notices
    assert blocks_measured(jobs) == [1, 2, 2, 3]
    assert (report.quality, report.others[0].quality) == (whole.quality, whole.others[0].quality)


@pytest.mark.parametrize("name", ["whisper", pytest.param("llava", marks=pytest.mark.slow)])
def test_a_task_is_measured_in_slices_as_in_one_run(name, hub, tmp_path, monkeypatch, few_windows):
    monkeypatch.setattr(transcripts, "_MOST_TOKENS", 6)
    source = kinds.save(tmp_path / "source", name)
    text = {}
    if name == "whisper":
        text = {"method": "calibrated", "calibration": str(kinds.recordings(tmp_path / "clips"))}
    whole = bitkiln.quantize(source, out=tmp_path / "whole", measure=True, **text)
    request = Request(
        source=str(source), recipes=Recipe.each(**text), out=str(tmp_path / "lent"), measure=True
    )
    events, gpu = [], Slices(hub)
    assert quantize.run(request, events.append, gpu).quality == whole.quality
    assert whole.quality.word_error is not None or whole.quality.picture_kl
    assert gpu.calls > len(whole.quality.layers) + 1
    assert not any(event.notice for event in events)


def test_a_gpu_that_finishes_nothing_is_not_asked_again(jobs, model):
    calls = []

    jobs.run(gpu=lambda *asked: calls.append(asked), **model.recipes["calibrated"])
    assert len(calls) == 1
    assert "before it finished anything" in jobs.notices
    assert jobs.weight_files() == model.files["calibrated"]
