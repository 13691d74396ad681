"""Several types in one job, and a type that is added later."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest

import bitkiln
from bitkiln import BitkilnError
from bitkiln.calibration import block
from bitkiln.inputs.text import windows
from bitkiln.job.stages import advance
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.quality import Quality
from bitkiln.wording.tables import recommended
from bitkiln_ui import views
from support.hub_jobs import TARGET, TEXT, weight_files


def ggufs(files):
    """The hash of each GGUF file, by its type."""
    found = files.items() if isinstance(files, dict) else ((p.name, p) for p in files.iterdir())
    return {
        name.removesuffix(".gguf").rpartition("-")[2]: hashlib.sha256(path.read_bytes()).hexdigest()
        for name, path in found
        if name.endswith(".gguf")
    }


@pytest.fixture(scope="module")
def talker(tiny_folder):
    return tiny_folder()


@pytest.mark.parametrize("typed", ["nf4,w4a16", " NF4 , w4a16,", "nf4 w4a16 nf4", ["nf4", "w4a16"]])
def test_a_list_is_read_as_people_type_it(typed):
    assert [recipe.type for recipe in Recipe.each(type=typed)] == ["nf4", "w4a16"]


def test_an_option_goes_to_the_types_that_take_it():
    first, second = Recipe.each(type="none,w4a16", method="calibrated", group_size=32)
    assert (first, second) == (
        Recipe(type="none"),
        Recipe(type="w4a16", method="calibrated", group_size=32),
    )
    with pytest.raises(BitkilnError, match="group_size applies to"):
        Recipe.each(type="nf4,fp4", group_size=32)
    with pytest.raises(BitkilnError, match="cannot be 'nf5'"):
        Recipe.each(type="nf4,nf5")


def test_each_type_is_what_it_is_alone_and_the_original_runs_once(
    model, make, monkeypatch, few_windows
):
    passes, watch = [], block.watch
    monkeypatch.setattr(block, "watch", lambda *a, **k: passes.append(1) or watch(*a, **k))
    options, alone = {"measure": True, **model.recipes["calibrated"]}, {}
    for kind in ("w4a16", "nf4"):
        alone[kind] = weight_files(make(model.folder, type=kind, **options)), make.report.quality
    apart = len(passes)
    out = make(model.folder, type=["w4a16", "nf4"], **options)
    # Each type alone runs its own model and the original: four passes become three.
    assert len(passes) - apart == apart * 3 / 4
    assert [report.recipe.type for report in (make.report, *make.report.others)] == list(alone)
    for report in (make.report, *make.report.others):
        kind = report.recipe.type
        assert (weight_files(out / kind), report.quality) == alone[kind]
        assert report.path == str(out / kind)
        assert report.path in views.report_view(make.report)
        assert "others" not in json.loads((out / kind / "bitkiln-report.json").read_text())


def test_gguf_reads_more_text_of_a_large_model_and_leaves_its_neighbour_alone(
    talker, make, monkeypatch, few_windows
):
    monkeypatch.setattr(windows, "_SMALL_MODEL", 0)
    # A whole batch, so that the two texts differ in nothing but their tokens and batches' count.
    monkeypatch.setattr(windows, "CALIBRATION_WINDOWS", 8)
    options = {"method": "calibrated", "measure": False}
    alone = ggufs(make(talker, type="q4_0", **options))
    plain = weight_files(make(talker, type="w4a16", **options))
    out = make(talker, type="q4_0,w4a16,q5_0", **options)
    tokens = {r.recipe.type: r.calibration.tokens for r in (make.report, *make.report.others)}
    assert tokens == {"q4_0": 16 * 128, "q5_0": 16 * 128, "w4a16": 8 * 128}
    assert ggufs(out / "GGUF")["Q4_0"] == alone["Q4_0"]
    assert weight_files(out / "w4a16") == plain


def test_the_plan_counts_the_text_that_gguf_reads(talker, tmp_path, monkeypatch, few_windows):
    (text := tmp_path / "text.txt").write_text(TEXT * 10)
    options = {"type": "q4_0,w4a16", "method": "calibrated", "calibration": str(text)}
    small = bitkiln.plan(talker, **options).variants
    monkeypatch.setattr(windows, "_SMALL_MODEL", 0)
    gguf, other = bitkiln.plan(talker, **options).variants
    assert gguf.memory_bytes == small[0].memory_bytes
    assert other.memory_bytes < small[1].memory_bytes
    assert "runs on 1,536" in " ".join(gguf.notes) and "runs on 768" in " ".join(other.notes)


def test_a_list_gives_a_repo_each_from_one_download(jobs, hub, model):
    jobs.run(hosted=True, push="alice/one")
    once = jobs.downloaded()
    report = jobs.run(hosted=True, type="nf4,fp8")
    assert jobs.downloaded() == 2 * once
    assert jobs.weight_files(f"{TARGET}-nf4") == model.files["nearest"]
    assert report.others[0].url.endswith(f"{TARGET}-fp8") and jobs.published(f"{TARGET}-fp8")


@pytest.mark.parametrize("stop", [("calibrate", "block 3"), ("publish", "nf4: committing")])
@pytest.mark.usefixtures("gpu_pays")
def test_a_list_resumes_and_runs_in_slices(jobs, hub, model, work_root, monkeypatch, stop):
    monkeypatch.setattr("bitkiln.calibration.run._SAVE_EVERY_SECONDS", -1)
    options = {"type": "none,fp4,nf4", **model.recipes["calibrated"]}
    jobs.interrupt(stop[0], message=stop[1], **options)
    if stop[0] == "calibrate":
        next(work_root.glob("*/variants/fp4/solved/0.safetensors")).write_bytes(b"")

    def gpu(folder, need, emit):
        for event in advance(folder, "cpu", 0):
            emit(event)

    jobs.run(gpu=gpu, **options)
    assert "Resuming" in jobs.notices and "CPU" not in jobs.notices
    assert jobs.weight_files(f"{TARGET}-nf4") == model.files["calibrated"]
    assert [len(hub.commits(f"{TARGET}-{kind}")) for kind in ("none", "fp4", "nf4")] == [1, 1, 1]
    assert not list(work_root.iterdir())


def test_types_that_fit_the_disk_only_one_at_a_time_are_refused(large, refusal, monkeypatch):
    needed = bitkiln.plan(large.folder, type="none").disk_bytes
    monkeypatch.setattr("bitkiln.job.work_folder.disk_budget", lambda *a, **k: needed + 10**5)
    assert "fewer types" in refusal(large.folder, type="none,fp8")


@pytest.mark.parametrize("target", ["folder", "repo"])
def test_gguf_types_share_a_place_and_a_later_job_adds_to_it(
    jobs, hub, talker, tmp_path, few_windows, target
):
    hub.add_repo("acme/talker", talker)
    out = tmp_path / "out"
    where = {"push": None, "out": str(out)} if target == "folder" else {"push": ""}

    def run(kinds, **options):
        report = jobs.run("acme/talker", type=kinds, **{"measure": None} | where | options)
        listed = {p.name: p for p in out.iterdir()} if report.path else None
        files = listed or hub.files("alice/talker-GGUF")
        assert sorted(files) == list(report.files)
        return report, files

    report, files = run("q8_0,q4_0")
    before = ggufs(files)
    assert before.keys() == {"Q8_0", "Q4_0"}
    assert report.quality.kl < report.others[0].quality.kl

    hub.add_repo("acme/talker", {"README.md": "A new card changes no weights."})
    added, files = run("q5_0")
    assert ggufs(files).items() > before.items()
    card = files["README.md"].read_text()
    for own in (report, *report.others, added):
        assert any(own.file in row and f"{own.quality.kl:.3g}" in row for row in card.splitlines())
    assert card.count("(recommended)") == 1
    assert "(bitkiln-sizes.png)" in card and "bitkiln-sizes.png" in files

    with pytest.raises(BitkilnError, match="already has q4_0"):
        run("q4_1,q4_0")
    after = ggufs(run("q4_0", overwrite=True, keep="down_proj", measure=False)[1])
    assert after.keys() == {"Q8_0", "Q4_0", "Q5_0"}
    assert after["Q8_0"] == before["Q8_0"] and after["Q4_0"] != before["Q4_0"]

    hub.add_repo("acme/talker", {"generation_config.json": "{}"})
    with pytest.raises(BitkilnError, match="another source"):
        run("q4_1")
    assert ggufs(run("q4_1", overwrite=True, measure=False)[1]).keys() == {"Q4_1"}


@pytest.mark.parametrize("place", ["source/gguf", "."])
def test_a_folder_that_was_trained_further_is_another_source(talker, tmp_path, place):
    source, out = shutil.copytree(talker, tmp_path / "source"), tmp_path / place
    for kind in ("q8_0", "q4_0", "q5_0"):
        report = bitkiln.quantize(source, type=kind, out=out, measure=False, overwrite=place == ".")
        if kind == "q4_0":
            (out / report.file).unlink()
    assert ggufs(out).keys() == {"Q8_0", "Q5_0"}
    assert "Q4_0" not in (out / "README.md").read_text()
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + bytes(2))
    with pytest.raises(BitkilnError, match="another source"):
        bitkiln.quantize(source, type="q4_0", out=out)


@pytest.mark.parametrize(
    ("kls", "best"),
    [
        ({"q3_k_m": 0.3, "q5_0": 0.05, "q8_0": 0.001}, "q5_0"),
        ({"q3_k_m": 0.9, "q5_0": 0.2, "q8_0": 0.3}, "q5_0"),
        ({"q3_k_m": None, "q5_0": 0.4, "q8_0": None}, "q8_0"),
        ({"q3_k_m": None, "q4_0": None, "q4_k_m": None, "q8_0": None}, "q4_k_m"),
        ({"q3_k_m": None, "q5_0": None, "q8_0": None}, "q5_0"),
        ({"q2_k": None, "q3_k_s": None, "q3_k_m": None}, "q3_k_m"),
    ],
)
def test_the_smallest_close_type_is_recommended(kls, best):
    reports = [
        SimpleNamespace(
            size=size,
            recipe=Recipe(type=kind),
            quality=kl and Quality(kind="text", layers=(), kl=kl),
        )
        for size, (kind, kl) in enumerate(kls.items())
    ]
    assert recommended(reports[::-1])[0].recipe.type == best
