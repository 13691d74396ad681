"""Work that is lent to a GPU, with the CPU standing in for it."""

import pytest

from bitkiln.job.stages import advance
from bitkiln.records.events import Event
from support import adapters


class Slices:
    """Gives `advance` no time at all, so that each call does the least it may."""

    def __init__(self, hub, grants=None):
        self.hub, self.grants, self.calls, self.requests = hub, grants, 0, 0

    def __call__(self, folder, seconds, emit):
        assert seconds > 0
        if self.calls == self.grants:
            return "The quota is used up."
        self.calls += 1
        before = len(self.hub.requests)
        for event in advance(folder, "cpu", 0):
            emit(event)
        self.requests += len(self.hub.requests) - before
        return None


@pytest.mark.parametrize(
    ("method", "hosted"), [("nearest", True), ("nearest", False), ("calibrated", False)]
)
def test_tiny_slices_without_network_give_the_bytes_of_one_run(jobs, hub, model, method, hosted):
    gpu = Slices(hub)
    report = jobs.run(gpu=gpu, hosted=hosted, measure=hosted, **model.recipes[method])
    assert jobs.weight_files() == model.files[method]
    assert gpu.calls == len(model.files[method]) + hosted + 3 * (method == "calibrated")
    assert not gpu.requests
    assert not jobs.notices
    assert not hosted or report.quality.kl > 0


def test_a_slice_finds_the_adapter_in_the_folder(jobs, hub, model, tmp_path):
    hub.add_repo("bob/lora", adapters.save(tmp_path / "lora", model.folder).folder)
    jobs.run(adapter="bob/lora", hosted=True, push="alice/whole")
    jobs.run(adapter="bob/lora", hosted=True, gpu=Slices(hub))
    assert jobs.weight_files() == jobs.weight_files("alice/whole") != model.files["nearest"]


@pytest.mark.parametrize(("method", "grants"), [("nearest", 2), ("calibrated", 2)])
def test_after_a_refusal_the_cpu_goes_on_from_there(jobs, hub, model, written, method, grants):
    jobs.run(gpu=Slices(hub, grants), **model.recipes[method])
    assert "The quota is used up. The job goes on from the same point" in jobs.notices
    assert jobs.weight_files() == model.files[method]
    assert written == sorted(model.files[method])
    after = jobs.events[next(n for n, event in enumerate(jobs.events) if event.notice) :]
    assert {event.message for event in after if event.stage == "calibrate"} <= {"block 3 of 3"}


def test_a_gpu_that_finishes_nothing_is_not_asked_again(jobs, model):
    calls = []

    def idle(folder, seconds, emit):
        calls.append(folder)
        next(events := advance(folder, "cpu", 0))
        events.close()
        emit(Event("quantize", "begun"))

    jobs.run(gpu=idle)
    assert len(calls) == 1
    assert "before it finished anything" in jobs.notices
    assert jobs.weight_files() == model.files["nearest"]
