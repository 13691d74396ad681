"""Each fault at each stage: a recovery or a clear message, then an unbroken run's bytes."""

import errno
import shutil
import threading
from pathlib import Path

import pytest

from bitkiln import BitkilnError
from bitkiln.calibration import run as calibrate
from bitkiln.records.errors import Interrupted
from bitkiln.storage import work_folder
from support import tiny
from support.hub_jobs import SOURCE, TARGET, die, weight_files
from support.matrix import diagonal

# The first reads of the shards are the plan's, for their headers.
REQUESTS = {
    "plan": ("GET", "/resolve/.*config.json", 0),
    "fetch": ("GET", "/resolve/.*safetensors$", 2),
    "upload": ("POST", "/objects/batch", 2),
    "commit": ("POST", "/commit/", 0),
}
EVENTS = {
    "fetch": ("fetch", ""),
    "calibrate": ("calibrate", "block 2"),
    "quantize": ("quantize", "layers.1"),
    "upload": ("publish", "uploading model-00002"),
    "verify": ("verify", ""),
    "measure": ("measure", ""),
    "card": ("card", ""),
    "commit": ("publish", "committing"),
}


def ends_well(jobs, model, work_root, method="nearest", /, **options):
    jobs.run(**options)
    assert jobs.weight_files() == model.files[method]
    assert len(jobs.hub.commits(TARGET)) == 1
    assert not [name for name in jobs.hub.files(TARGET) if "partial" in name]
    assert not list(work_root.iterdir())


@pytest.mark.parametrize(
    "fault", [{"drop": "middle"}, {"drop": "after"}, {"status": 429}, {"status": 500}], ids=str
)
def test_a_passing_fault_at_every_request_is_ridden_out(jobs, hub, model, work_root, fault):
    others = [("GET", "whoami", 0), ("POST", "/create", 0), ("GET", "^/lfs/", 3), ("PUT", "", 1)]
    places = [*REQUESTS.values(), *others]
    # The client repeats a failed PUT by itself, after a second.
    faults = [hub.fail(method, pattern, skip=skip, **fault) for method, pattern, skip in places]
    ends_well(jobs, model, work_root, hosted=True)
    assert all(fault.hits for fault in faults)


LASTING = {
    "connection": {"drop": "before"},
    "rate limit": {"status": 429, "retry_after": 3600},
    "token has expired": {},
    "error 500": {"status": 500},
}


@pytest.mark.parametrize(("stage", "words"), diagonal(REQUESTS, LASTING))
def test_a_lasting_fault_is_named_and_the_rerun_ends_well(
    jobs, hub, model, work_root, stage, words
):
    method, pattern, skip = REQUESTS[stage]
    fault = LASTING[words] or {"call": lambda request: hub.expire(jobs.token)}
    hub.fail(method, pattern, skip=skip, times=None, **fault)
    with pytest.raises(Interrupted, match=words):
        jobs.run(hosted=True)
    assert not jobs.published()
    hub.faults.clear()
    jobs.token = hub.add_user("alice")
    ends_well(jobs, model, work_root, hosted=True)
    assert ("Resuming" in jobs.notices) == (stage != "plan")


@pytest.mark.parametrize(("stage", "how"), diagonal(EVENTS, ["interrupt", "kill"]))
def test_a_job_that_is_killed_or_cancelled_resumes(jobs, model, work_root, written, how, stage):
    method = "calibrated" if stage == "calibrate" else "nearest"
    options = {"measure": stage == "measure", **model.recipes[method]}
    getattr(jobs, how)(stage=EVENTS[stage][0], message=EVENTS[stage][1], **options)
    assert not jobs.published()
    written.clear()
    ends_well(jobs, model, work_root, method, **options)
    assert "Resuming" in jobs.notices
    if stage not in ("fetch", "calibrate"):
        assert min(model.files[method]) not in written
    if stage in ("verify", "measure", "card", "commit"):
        assert not written
        assert len(jobs.hub.seen("PUT")) == len(model.files[method])


@pytest.mark.parametrize("stage", REQUESTS)
def test_a_job_that_is_killed_during_a_request_resumes(jobs, model, work_root, stage):
    jobs.kill(request=REQUESTS[stage], hosted=True)
    assert not jobs.published()
    ends_well(jobs, model, work_root, hosted=True)


def test_a_resumed_calibration_skips_finished_blocks(jobs, model, work_root, monkeypatch):
    monkeypatch.setattr(calibrate, "_SAVE_EVERY_SECONDS", -1)
    jobs.kill(stage="calibrate", message="block 3", **model.recipes["calibrated"])
    ends_well(jobs, model, work_root, "calibrated", **model.recipes["calibrated"])
    assert {e.message for e in jobs.events if e.stage == "calibrate"} == {"block 3 of 3"}


@pytest.mark.parametrize(
    "place",
    [
        "claim.json",
        "job.json",
        "/fetched/",
        "tokenizer.json",
        "tokens.safetensors",
        "/solved/1",
        "output/model-00002",
        "uploaded-",
        "index.json",
        "README.md",
        "publishing",
    ],
)
def test_a_full_disk_is_named_and_the_rerun_ends_well(jobs, model, work_root, place):
    method = "calibrated" if "tokens" in place or "solved" in place else "nearest"
    # A hosted job fetches into its own folder, and reads no local text.
    options = model.recipes[method] or {"hosted": True}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "replace"):
            patch.setattr(Path, name, _failing(name, work_root, place))
        with pytest.raises(Interrupted, match="disk is full"):
            jobs.run(**options)
    assert not jobs.published()
    ends_well(jobs, model, work_root, method, **options)


def _failing(name, root, place):
    real = getattr(Path, name)

    def method(path, *arguments, **options):
        target = str(arguments[0] if name == "replace" else path)
        writes = name == "replace" or "w" in options.get("mode", (*arguments, "r")[0])
        if writes and target.startswith(str(root)) and place in target:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *arguments, **options)

    return method


def test_a_full_storage_quota_costs_no_work(jobs, hub, model, work_root, written):
    hub.fail("POST", "/commit/", 403, message="Private repository storage limit reached")
    with pytest.raises(Interrupted, match="storage limit"):
        jobs.run()
    written.clear()
    ends_well(jobs, model, work_root)
    assert not written


def test_cancelling_does_not_wait_for_a_stalled_upload(jobs, hub, monkeypatch):
    monkeypatch.setattr("bitkiln.job.transfers._STOPPING_SECONDS", 0.05)
    stalled, over = threading.Event(), threading.Event()
    hub.fail("PUT", "", call=lambda request: (stalled.set(), over.wait(60)))

    def cancel(event):
        if "layers.2" in event.message and stalled.wait(60):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jobs.run(on_event=cancel)
    assert not hub.seen("PUT")[0].status
    over.set()


def test_a_refusal_midway_takes_back_the_repo_and_the_folder(jobs, hub, work_root, tmp_path):
    broken = tiny.build()
    broken.model.layers[1].mlp.up_proj.weight[0, 0] = float("nan")
    broken.save_pretrained(tmp_path / "broken")
    with pytest.raises(BitkilnError, match=r"layers\.1\.mlp\.up_proj"):
        jobs.run(tmp_path / "broken")
    assert not hub.repo(TARGET)
    assert not list(work_root.iterdir())


@pytest.mark.parametrize("change", ["source commit", "double_quant"])
def test_a_changed_commit_or_recipe_starts_afresh_and_says_why(jobs, hub, written, change):
    jobs.interrupt("card")
    written.clear()
    if change == "source commit":
        hub.add_repo(SOURCE, {"LICENSE": "New terms"})
    jobs.run(double_quant=change != "double_quant")
    assert f"afresh, because the interrupted run differs: {change} was" in jobs.notices
    assert written == list(jobs.weight_files())


def _die_at_clean_up():
    remove = work_folder._remove
    work_folder._remove = lambda path: die() if path.exists() else remove(path)


@pytest.mark.parametrize("targets", ["push", "out", "push and out"])
def test_a_kill_between_publishing_and_clean_up_ends_well(
    jobs, hub, model, work_root, tmp_path, targets
):
    out = tmp_path / "out"
    options = {"push": TARGET if "push" in targets else None, "measure": targets == "push"}
    options["out"] = str(out) if "out" in targets else None
    jobs.kill(prepare=_die_at_clean_up, **options)
    assert jobs.published() == ("push" in targets)
    report = jobs.run(**options)
    assert not list(work_root.iterdir())
    if "push" in targets:
        assert [report.commit] == [commit.sha for commit in hub.commits(TARGET)]
    if "out" in targets:
        assert weight_files(out) == model.files["nearest"]
        assert sorted(path.name for path in out.iterdir()) == list(report.files)


@pytest.mark.parametrize("change", ["repo", "folder"])
def test_such_a_kill_is_no_leave_to_overwrite_with_something_else(jobs, hub, tmp_path, change):
    options = {"push": None, "out": str(tmp_path / "out")} if change == "folder" else {}
    jobs.kill(prepare=_die_at_clean_up, **options)
    with pytest.raises(BitkilnError, match="already exists"):
        jobs.run(double_quant=False, **options)


@pytest.mark.parametrize("first", ["push", "out"])
def test_a_second_destination_keeps_the_finished_work(jobs, model, written, tmp_path, first):
    out = tmp_path / "out"
    jobs.interrupt("card", **({} if first == "push" else {"push": None, "out": str(out)}))
    written.clear()
    jobs.run(out=str(out))
    assert not written
    assert jobs.weight_files() == weight_files(out) == model.files["nearest"]


def test_parts_that_vanished_from_the_work_folder_are_written_again(jobs, model, work_root):
    jobs.interrupt("card", push=None, out=str(out := work_root.parent / f"{work_root.name}-out"))
    shutil.rmtree(next(work_root.glob("*/output")))
    jobs.run(push=None, out=str(out))
    assert weight_files(out) == model.files["nearest"]
    assert (out / "model.safetensors.index.json").exists()
