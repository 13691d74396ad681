"""The quick method resumes, and runs in GPU slices."""

from bitkiln.job.stages import advance
from support.hub_jobs import TARGET


def test_a_resumed_job_and_one_in_slices_give_the_same_bytes(
    jobs, monkeypatch, gpu_pays, few_windows
):
    monkeypatch.setattr("bitkiln.calibration.run._SAVE_EVERY_SECONDS", -1)
    jobs.run(method="quick", push="alice/whole")
    jobs.interrupt("calibrate", message="block 3", method="quick")
    jobs.run(method="quick")
    assert {e.message for e in jobs.events if e.stage == "calibrate"} == {"block 3 of 3"}
    slices = []

    def gpu(folder, need, emit):
        slices.append(list(advance(folder, "cpu", 0)))

    jobs.run(method="quick", push="alice/sliced", gpu=gpu)
    assert len(slices) == 3
    whole = jobs.weight_files("alice/whole")
    assert whole == jobs.weight_files(TARGET) == jobs.weight_files("alice/sliced")
