"""Claiming, keeping and sweeping job folders."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.storage import work_folder
from bitkiln.storage.work_folder import claim, discard, disk_budget, kept_bytes, make_room, sweep

SETTINGS = {"type": "nf4", "source commit": "abc"}


def run(error=None, identity="job", settings=SETTINGS):
    with claim(identity, settings) as held:
        (held.path / "part").write_text("done")
        if error:
            raise error


def interrupt(identity="job"):
    before = set(work_folder.work_root().iterdir())
    with pytest.raises(Interrupted):
        run(Interrupted("Stopped."), identity)
    [path] = set(work_folder.work_root().iterdir()) - before
    return path


def test_success_and_refusal_leave_nothing(work_root):
    run()
    assert not list(work_root.iterdir())
    with pytest.raises(BitkilnError):
        run(BitkilnError("No."))
    assert not list(work_root.iterdir())


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (Interrupted("Stopped."), Interrupted),
        (KeyboardInterrupt(), KeyboardInterrupt),
        (MemoryError(), MemoryError),
        (OSError(errno.EIO, "I/O"), OSError),
        (OSError(errno.ENOSPC, "Full"), Interrupted),
        (OSError(errno.EDQUOT, "Full"), Interrupted),
    ],
)
def test_other_endings_can_be_resumed(error, raised):
    with pytest.raises(raised):
        run(error)
    with claim("another job", SETTINGS) as other, claim("job", SETTINGS) as again:
        assert (other.resumed, other.notice) == (False, None)
        assert again.resumed and "Resuming" in again.notice
        assert (again.path / "part").read_text() == "done"


def test_other_settings_start_afresh_and_say_why():
    interrupt()
    with claim("job", SETTINGS | {"source commit": "def"}) as again:
        assert not again.resumed and not (again.path / "part").exists()
        assert "source commit was abc and is now def" in again.notice
        assert "type" not in again.notice


def test_another_version_or_a_damaged_record_starts_afresh(monkeypatch):
    (interrupt() / "claim.json").write_text("[")
    with claim("job", SETTINGS) as again:
        assert not again.resumed and not (again.path / "part").exists()
    interrupt()
    monkeypatch.setattr(work_folder, "WORK_VERSION", 99)
    with claim("job", SETTINGS) as again:
        assert not again.resumed and "another version" in again.notice


def test_a_running_job_cannot_be_claimed_discarded_or_swept():
    with claim("job", SETTINGS) as held:
        (held.path / "part").write_text("first")
        for _ in range(2):
            with pytest.raises(BitkilnError, match="already running"):
                run(settings={})
            assert not discard(held.path)
            sweep(0)
        assert (held.path / "part").read_text() == "first"


def test_a_killed_owners_lock_is_free_although_its_forked_child_lives():
    code = f"""if True:
        import os, sys
        from bitkiln.storage.work_folder import claim
        with claim("job", {SETTINGS}):
            if os.fork() == 0:
                sys.exit()
            os.wait()
            if os.fork() == 0:
                print("forked", flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as owner:
        assert owner.stdout.readline() == b"forked\n"
        with pytest.raises(BitkilnError, match="already running"):
            run()
        owner.kill()
        assert owner.wait() == -signal.SIGKILL
        with claim("job", SETTINGS) as again:
            assert again.resumed


def test_sweep_removes_only_our_old_folders(work_root):
    old, busy, recent = interrupt("old"), interrupt("busy"), interrupt("recent")
    (foreign := work_root / "holiday photos").mkdir()
    for path in (old, *old.iterdir(), busy, foreign):
        os.utime(path, (0, 0))
    sweep(3600)
    assert set(work_root.iterdir()) == {busy, recent, foreign}
    assert discard(recent) and not discard(foreign)
    assert set(work_root.iterdir()) == {busy, foreign}


def keep(identity, megabytes):
    with pytest.raises(Interrupted), claim(identity, SETTINGS) as held:
        (held.path / "part").write_bytes(bytes(round(megabytes * 10**6)))
        raise Interrupted("Paused.")
    # File times are coarser than these steps.
    time.sleep(0.02)
    return held.path


@pytest.mark.parametrize(("variable", "value"), [("KEPT_WORK", "0.0025"), ("DISK", "0.005")])
def test_kept_work_is_limited_oldest_first(variable, value, work_root, monkeypatch):
    monkeypatch.setenv(f"BITKILN_MAX_{variable}_GB", value)
    with claim("running", SETTINGS) as running:
        (running.path / "part").write_bytes(bytes(3 * 10**6))
        paths = [keep(name, 1) for name in "abacd"]
        assert [path.exists() for path in paths] == [False, False, False, True, True]
        keep("c", 1)
        keep("e", 1)
        assert [path.exists() for path in paths[3:]] == [True, False]
        large = keep("over the limit by itself", 3)
        assert (running.path / "part").exists()
    run(identity="finishes")
    sweep(3600)
    assert list(work_root.iterdir()) == [large]


def test_a_sweep_limits_the_work_of_killed_jobs(work_root, monkeypatch):
    paths = [keep(name, 1) for name in "abc"]
    monkeypatch.setenv("BITKILN_MAX_KEPT_WORK_GB", "0.0025")
    sweep(3600)
    assert set(work_root.iterdir()) == set(paths[1:])


@pytest.mark.parametrize("nested", [False, True])
def test_kept_work_gives_way_to_a_job_on_a_full_disk(nested, work_root, monkeypatch):
    old, recent = keep("old", 2), keep("recent", 2)
    usage = shutil.disk_usage(work_root)
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda path: usage._replace(free=10**7 - work_folder.bytes_in(work_root)),
    )
    with claim("another visitor's", SETTINGS) as running:
        (running.path / "part").write_bytes(bytes(10**6))
        if nested:
            monkeypatch.setenv("BITKILN_WORK_DIR", str(work_root / f"bitkiln-{'0' * 32}"))
        assert round(kept_bytes(), -5) == 4 * 10**6
        with claim("job", SETTINGS) as job:
            for megabytes, left in ((3, [old, recent]), (5, [recent]), (50, [])):
                make_room(megabytes * 10**6, job.path)
                assert [path for path in (old, recent) if path.exists()] == left
            assert job.path.exists() and (running.path / "part").exists()


def test_the_default_root_is_private_and_under_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("BITKILN_WORK_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with claim("../job", SETTINGS) as held:
        assert held.path.parent == tmp_path / "bitkiln" / "work"
        assert {path.stat().st_mode & 0o777 for path in (held.path, held.path.parent)} == {0o700}


def test_a_root_that_is_a_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BITKILN_WORK_DIR", str(tmp_path / "file" / "work"))
    with pytest.raises(BitkilnError, match="BITKILN_WORK_DIR"):
        run()


def test_work_goes_beside_an_output_on_another_filesystem(work_root, tmp_path):
    with claim("job", SETTINGS, near=tmp_path / "out") as held:
        assert held.path.parent == work_root
    if (
        not os.access("/dev/shm", os.W_OK)
        or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev
    ):
        pytest.skip("needs a second filesystem")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        with claim("job", SETTINGS, near=Path(other, "new", "out")) as held:
            assert held.path.parent == Path(other) and held.path.name.startswith(".")
        assert not list(Path(other).iterdir())


def test_the_budget_is_the_free_space_within_the_limits(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=900 * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.delenv("SPACE_ID", raising=False)
    assert disk_budget(tmp_path / "not" / "yet") == 898 * 10**9
    monkeypatch.setenv("SPACE_ID", "acme/bitkiln")
    assert disk_budget() == 50 * 10**9
    monkeypatch.setenv("BITKILN_MAX_DISK_GB", "120")
    assert disk_budget() == 120 * 10**9
    usage = usage._replace(free=10**9)
    assert disk_budget() == 9 * 10**8
