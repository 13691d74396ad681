"""Damaged work, a source that changes and bad downloads never give a wrong model."""

import hashlib
import os
import random
import shutil
from pathlib import Path

import pytest

import bitkiln
from bitkiln.calibration import run as calibration
from bitkiln.records.errors import Interrupted
from bitkiln.storage import marks
from support import adapters
from support.hub_jobs import SOURCE, weight_files
from support.matrix import diagonal

KINDS = ("truncate", "empty", "zero", "flip", "delete")
STOPS = {
    "fetch": ("fetch", ""),
    "calibrate": ("calibrate", "block 3"),
    "quantize": ("quantize", "layers.1"),
    "card": ("card", ""),
    "commit": ("publish", "committing"),
}


def damage(path, kind, chance):
    data = bytearray(path.read_bytes())
    if kind == "delete":
        path.unlink()
        return
    if kind == "flip":
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    elif kind == "zero":
        data[-8192:] = bytes(len(data[-8192:]))
    else:
        del data[chance.randrange(len(data)) if kind == "truncate" else 0 :]
    path.write_bytes(data)


def files_in(work_root):
    return sorted(p for p in work_root.glob("*/**/*") if p.is_file() and p.suffix != ".partial")


def published(jobs, repo):
    """The hash of every file but those that name the repo or quote speeds."""
    files = jobs.hub.files(repo).items()
    return {n: path.name for n, path in files if n not in ("README.md", "bitkiln-report.json")}


@pytest.mark.parametrize(("stop", "live"), diagonal(STOPS, [True, False]))
def test_damage_to_any_one_file_gives_the_same_bytes(
    jobs, model, work_root, monkeypatch, stop, live
):
    """BITKILN_TEST_ROUNDS tries more files."""
    monkeypatch.setattr(calibration, "_SAVE_EVERY_SECONDS", -1)
    monkeypatch.setattr("bitkiln.job.work_folder._cache_has_room", lambda plan: False)
    (stage, message), chance = STOPS[stop], random.Random(f"{stop} {live}")
    method = "calibrated" if stop in ("calibrate", "quantize") else "nearest"
    jobs.run(push="alice/sound", **model.recipes[method])
    assert jobs.weight_files("alice/sound") == model.files[method]
    for number in range(int(os.environ.get("BITKILN_TEST_ROUNDS", 2))):
        options, hit = {"push": f"alice/try{number}", **model.recipes[method]}, []

        def strike(hit=hit):
            # A folder first, so that the many small records do not take every turn.
            folder = chance.choice(sorted({path.parent for path in files_in(work_root)}))
            path = chance.choice([p for p in files_in(work_root) if p.parent == folder])
            hit += [path, chance.choice(KINDS)]
            damage(*hit, chance)

        def on_event(event, hit=hit):
            if event.stage == stage and message in event.message and not hit:
                strike()

        if live:
            try:
                jobs.run(on_event=on_event, **options)
            except Interrupted as error:
                assert "damaged" in str(error), hit
                assert not jobs.published(options["push"]), hit
                jobs.run(**options)
        else:
            jobs.interrupt(stage, message=message, **options)
            strike()
            jobs.run(**options)
        assert hit
        assert published(jobs, options["push"]) == published(jobs, "alice/sound"), hit


@pytest.mark.parametrize("large", [False, True])
def test_a_shard_whose_end_was_lost_is_written_again(
    jobs, model, work_root, written, tmp_path, monkeypatch, large
):
    monkeypatch.setattr(marks, "_LARGE", 0 if large else 1 << 30)
    options = {"push": None, "out": str(tmp_path / "out")}
    jobs.interrupt("card", **options)
    shard = max(work_root.glob("*/output/*.safetensors"))
    times = shard.stat()
    damage(shard, "zero", None)
    os.utime(shard, ns=(times.st_atime_ns, times.st_mtime_ns))
    written.clear()
    jobs.run(**options)
    assert written == [shard.name]
    assert f"damaged and is redone: {shard.name}" in jobs.notices
    assert weight_files(tmp_path / "out") == model.files["nearest"]


@pytest.mark.parametrize("name", ["solved/0.safetensors", "streams.pt", "tokens.safetensors"])
def test_damaged_calibration_is_not_built_on(jobs, model, work_root, monkeypatch, name):
    monkeypatch.setattr(calibration, "_SAVE_EVERY_SECONDS", -1)
    jobs.interrupt("calibrate", message="block 3", **model.recipes["calibrated"])
    damage(next(work_root.glob(f"*/{name}")), "zero", None)
    jobs.run(**model.recipes["calibrated"])
    assert jobs.weight_files() == model.files["calibrated"]


def test_emptied_records_cost_only_their_steps(jobs, model, work_root):
    jobs.interrupt("card", **model.recipes["calibrated"])
    for path in [*work_root.glob("*/job.json"), *work_root.glob("*/done/*model*.json")]:
        path.write_bytes(b"")
    jobs.run(**model.recipes["calibrated"])
    assert jobs.weight_files() == model.files["calibrated"]
    assert not [event for event in jobs.events if event.stage == "calibrate"]


def test_a_piece_is_on_the_disk_before_its_mark(tmp_path, monkeypatch):
    (piece := tmp_path / "piece").write_bytes(b"work")
    done, flushed = marks.Marks(tmp_path, lambda: None), {}
    monkeypatch.setattr(
        os, "fsync", lambda fd: flushed.setdefault(os.fstat(fd).st_ino, done.has("a"))
    )
    done.add("a", {}, [piece])
    assert flushed[piece.stat().st_ino] is False
    assert done.is_sound("a")


def test_a_mark_holds_the_sha256_of_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(marks, "_LARGE", 0)
    (piece := tmp_path / "piece").write_bytes(b"work")
    done = marks.Marks(tmp_path, lambda: None)
    done.add("a", {}, [piece], synced=True)
    assert done.sha256_of("a", piece) == hashlib.sha256(b"work").hexdigest()


@pytest.mark.parametrize("which", ["source", "adapter"])
def test_saving_over_an_input_stops_the_job(model, tmp_path, which):
    folders = {"source": shutil.copytree(model.folder, tmp_path / "source")}
    folders["adapter"] = adapters.save(tmp_path / "lora", folders["source"]).folder
    path, saved = min(folders[which].glob("*.safetensors")), []

    def save_over(event):
        if event.stage == "quantize" and not saved:
            saved.append(damage(path, "zero" if which == "source" else "flip", LastByte()))

    options = {"adapter": folders["adapter"], "measure": False}
    with pytest.raises(Interrupted, match=f"{path.name} of .* was changed"):
        bitkiln.quantize(folders["source"], out=tmp_path / "out", on_event=save_over, **options)
    assert not (tmp_path / "out").exists()
    for name in ("out", "fresh"):
        bitkiln.quantize(folders["source"], out=tmp_path / name, **options)
    assert weight_files(tmp_path / "out") == weight_files(tmp_path / "fresh")


class LastByte:
    """Stands in for chance, and picks a bit that keeps a weight finite."""

    def randrange(self, stop):
        return stop - 2 if stop > 8 else 0


def test_an_unrelated_file_in_the_source_may_change(model, tmp_path):
    source = shutil.copytree(model.folder, tmp_path / "source")
    (log := source / "train.log").write_text("")
    options = {"measure": False, "on_event": lambda event: log.write_text(event.message)}
    assert bitkiln.quantize(source, out=tmp_path / "out", **options).output_bytes


def spoil(hub, name):
    """The Hub sends other bytes of the same length, until the function given back is called."""
    blob = hub.files(SOURCE)[name]
    good = blob.read_bytes()
    blob.unlink()
    blob.write_bytes(good[:-9] + bytes([good[-9] ^ 1]) + good[-8:])
    return lambda: blob.write_bytes(good)


@pytest.mark.parametrize("hosted", [False, True])
@pytest.mark.parametrize("name", ["weights", "tokenizer.json"])
def test_two_bad_downloads_stop_the_job_and_no_copy_stays(
    jobs, hub, model, work_root, hosted, name
):
    name = max(model.folder.glob("*.safetensors")).name if name == "weights" else name
    mend = spoil(hub, name)
    bad_end = hub.files(SOURCE)[name].read_bytes()[-64:]
    with pytest.raises(Interrupted, match=f"{name} .* downloaded twice"):
        jobs.run(hosted=hosted)
    kept = [p for root in (work_root, hub.cache) for p in root.rglob("*") if p.is_file()]
    assert not [path for path in kept if path.read_bytes().endswith(bad_end)]
    mend()
    jobs.run(hosted=hosted)
    assert jobs.weight_files() == model.files["nearest"]


@pytest.mark.parametrize("hosted", [False, True])
def test_one_bad_download_is_fetched_again(jobs, hub, model, monkeypatch, hosted):
    from bitkiln.storage.hub import hashes

    mend = spoil(hub, max(model.folder.glob("*.safetensors")).name)
    real, verdicts = hashes.matches, []

    def mend_after_a_mismatch(*arguments):
        verdicts.append(real(*arguments))
        return verdicts[-1] or mend() is None

    monkeypatch.setattr(hashes, "matches", mend_after_a_mismatch)
    jobs.run(hosted=hosted)
    assert verdicts.count(False) == 1
    assert jobs.weight_files() == model.files["nearest"]


def test_a_file_damaged_in_the_cache_is_fetched_again(jobs, hub, model):
    jobs.run(push="alice/first")
    cached = max(Path(hub.cache).glob("*/snapshots/*/*.safetensors"))
    good = cached.read_bytes()
    cached.resolve().chmod(0o600)
    damage(cached, "zero", None)
    jobs.run()
    assert jobs.weight_files() == model.files["nearest"]
    assert cached.read_bytes() == good
