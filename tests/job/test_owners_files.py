"""Whatever jobs and edits a folder or a repo goes through, its owner's files stay."""

import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import bitkiln
from bitkiln import BitkilnError
from bitkiln.records.errors import Interrupted
from bitkiln_ui import views
from support.files import put
from support.hub_jobs import TARGET, die
from support.hub_outputs import paths_in

CARD, REPORT, STRAY = "README.md", "bitkiln-report.json", "for nobody's eyes"


@pytest.fixture
def sources(tiny_folder, tmp_path):
    """Two models whose files have equal names, sizes and times."""
    folders = [shutil.copytree(tiny_folder(), tmp_path / side / "tiny") for side in "ab"]
    tensors = load_file(weights := folders[1] / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][5, 5] += 1
    save_file(tensors, weights, {"format": "pt"})
    for folder in folders:
        put(folder, {"LICENSE": "Share alike."})
        for file in folder.iterdir():
            os.utime(file, (1e9, 1e9))
    return folders


class Place:
    """A folder or the loopback repo, with the same ways to look at it and to edit it."""

    def __init__(self, jobs, folder=None):
        self.jobs, self.folder = jobs, folder
        self.where = {"push": None, "out": str(folder)} if folder else {}

    def run(self, source, kind, **options):
        return self.jobs.run(source, type=kind, **self.where | options)

    def files(self):
        hub = self.jobs.hub
        paths = paths_in(self.folder) if self.folder else hub.repo(TARGET) and hub.files(TARGET)
        return {name: path.read_bytes() for name, path in (paths or {}).items()}

    def put(self, files):
        if self.folder:
            put(self.folder, files)
        else:
            self.jobs.hub.add_repo(TARGET, files, private=True)


@pytest.fixture(params=["folder", "repo"])
def place(request, jobs, tmp_path):
    return Place(jobs, tmp_path / "out" if request.param == "folder" else None)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_random_jobs_and_edits_lose_and_leak_nothing(place, sources, seed):
    chance, own, lines, done = random.Random(seed), {}, [], 0
    names = ["notes.txt", "LICENSE", "mmproj-F16.gguf", "bitkiln-error.png", "runs/log.txt"]
    # On the Hub, `overwrite` may replace weights.
    names += ["tiny-Q5_0.gguf", "model.safetensors"] * bool(place.folder)
    for step in range(24):
        before, text = place.files(), f"Written by the owner in step {step}.".encode()
        action = chance.choice(["job", "job", "job", "file", "card", "stray"])
        if action == "file":
            settings = [name for name in before if name.endswith("config.json") and step > 15]
            own[name := chance.choice(names + settings)] = text
            place.put({name: text})
        elif action == "card":
            card = before.get(CARD, b"").split(b"\n")
            card.insert(
                chance.randint(card.index(b"---", 1) + 1 if card[0] == b"---" else 0, len(card)),
                text,
            )
            place.put({CARD: b"\n".join(card)})
            lines.append(text)
        elif action == "stray":
            name = chance.choice(["train.py", "notes.md", "scores.json", "plot.png", "logs/a.txt"])
            put(chance.choice(sources), {name: json.dumps(STRAY)})
            torch.save({STRAY: torch.ones(2)}, chance.choice(sources) / "customers.pt")
        else:
            kind = chance.choice(["q4_0", "q5_0", "q8_0", "q4_0,q8_0", "none", "mlx4"])
            try:
                report = place.run(chance.choice(sources), kind, overwrite=chance.random() < 0.7)
            except BitkilnError:
                assert place.files() == before
                continue
            after, (said,), done = place.files(), report.destinations, done + 1
            assert set(said.deleted) == before.keys() - after.keys()
            assert {n for n in before if after.get(n, before[n]) != before[n]} <= {*said.replaced}
            digests = json.loads(after[REPORT])["manifest"]
            for name in after.keys() - own.keys() - {CARD, REPORT}:
                assert digests[name] == hashlib.sha256(after[name]).hexdigest()
        after = place.files()
        assert own.items() <= after.items()
        assert all(line in after[CARD] for line in lines)
        assert not any(STRAY.encode() in data or b"customers" in data for data in after.values())
    assert done


def test_a_source_is_known_by_its_content(place, sources, tmp_path):
    place.run(sources[0], "q8_0")
    with pytest.raises(BitkilnError, match="another source"):
        place.run(sources[1], "q4_0")
    copy = shutil.copytree(sources[0], tmp_path / "renamed")
    put(copy, {"eval_results.json": {}, "tokenizer_scores.json": {}})
    (copy / "model.safetensors").touch()
    place.run(copy, "q4_0", overwrite=True)
    place.jobs.hub.add_repo("acme/uploaded", copy)
    assert sum(name.endswith(".gguf") for name in place.run("acme/uploaded", "q5_0").manifest) == 3
    assert all(kind in place.files()[CARD].decode() for kind in ("Q8_0", "Q4_0", "Q5_0"))


def test_a_twin_of_the_source_does_not_resume_its_job(jobs, sources):
    jobs.interrupt("card", source=sources[0])
    jobs.run(sources[1])
    assert "Starting afresh" in jobs.notices


def test_the_plan_and_the_result_name_what_is_replaced_and_deleted(place, sources):
    place.run(sources[0], "q4_0,q8_0")
    where = {"out": place.folder} if place.folder else {"push": TARGET, "token": place.jobs.token}
    plan = bitkiln.plan(sources[1], type="q4_0", measure=False, overwrite=True, **where)
    report = place.run(sources[1], "q4_0", overwrite=True)
    assert plan.destinations == report.destinations
    (said,) = report.destinations
    assert said.place == str(place.folder or TARGET)
    assert said.replaced == ("LICENSE", "Modelfile", CARD, REPORT, "params", "tiny-Q4_0.gguf")
    assert said.deleted == ("Modelfile.Q8_0", "tiny-Q8_0.gguf")
    assert "will delete Modelfile" in views.plan_view(plan)
    assert "deleted Modelfile" in views.report_view(report)
    assert b"destinations" not in place.files()[REPORT]


def test_a_projects_readme_and_licence_stay_as_they_are(sources, tmp_path):
    project = put(tmp_path / "project", own := {CARD: "# My project", "LICENSE": "Mine."})
    for kind in ("q8_0", "q4_0"):
        report = bitkiln.quantize(sources[0], out=project, type=kind, measure=False, overwrite=True)
    assert {name: (project / name).read_text() for name in own} == own
    assert (project / "bitkiln-LICENSE").read_text() == "Share alike."
    assert "Q8_0" in (project / "bitkiln-README.md").read_text()
    assert any("bitkiln-README.md" in note for note in report.notes)


def test_a_type_whose_file_was_changed_leaves_the_card_and_stays(place, sources):
    place.run(sources[0], "q8_0,q5_0")
    place.put({"tiny-Q5_0.gguf": "mine"})
    place.run(sources[0], "q4_0")
    assert b"Q5_0" not in place.files()[CARD]
    place.run(sources[1], "q4_0", overwrite=True)
    assert place.files()["tiny-Q5_0.gguf"] == b"mine"


def test_a_mix_takes_no_name_that_a_file_has(place, sources, few_windows):
    size = 3 * bitkiln.plan(sources[0], type="q8_0").output_bytes
    first = place.run(sources[0], "gguf", size=size)
    with pytest.raises(BitkilnError, match="already has"):
        place.run(sources[0], "gguf", size=size)
    before = place.files()[first.file]
    second = place.run(sources[0], "gguf", size=size + 1000, overwrite=True)
    assert second.file != first.file and place.files()[first.file] == before


def test_the_card_has_the_sources_tags_true_sizes_and_lines_that_move(sources, tmp_path):
    tags = "tags:\n- not-for-all-audiences\n- safetensors\n- base_model:/home/potter/run\n"
    put(sources[0], {CARD: f"---\n{tags}---\nTrained in /home/potter/run.\n"})
    bitkiln.quantize(sources[0], out=tmp_path / "first", type="q8_0", measure=False)
    out = (tmp_path / "first").rename(tmp_path / "moved")
    report = bitkiln.quantize(sources[0], out=out, type="q4_0", measure=False)
    card = ModelCard.load(out / CARD)
    assert card.data.tags == ["bitkiln", "gguf", "q4_0", "not-for-all-audiences"]
    assert report.file_bytes == (out / report.file).stat().st_size > report.output_bytes
    assert f"| {report.file_bytes / 1000:.3g} kB |" in card.text
    assert "llama-completion -m ./tiny-Q4_0.gguf" in card.text
    assert not any(word in card.content for word in ("potter", "./first", "> Modelfile"))


def test_a_local_readme_that_is_no_card_is_not_published(sources, make):
    put(sources[0], {CARD: STRAY})
    assert STRAY not in (make(sources[0], type="none") / CARD).read_text()


def test_figures_against_a_quant_say_so(sources, make, refusal, few_windows):
    quant = make(sources[0], type="q4_0")
    for kind, options in (("none", {}), ("mlx8", {"requantize": True})):
        out = make(quant, type=kind, measure=True, **options)
        assert "hard to tell from the quantized source" in make.report.quality.summary
        figures = (out / CARD).read_text().partition("## Quality")[2].partition("## How")[0]
        assert "original" not in figures
    restored = make(quant, type="none")
    assert bitkiln.plan(restored).baseline == "the quantized source"
    assert bitkiln.plan(make(sources[0], type="gguf_f16"), type="none").baseline == "the original"
    assert bitkiln.compare(quant, restored).results[0].quality.baseline == "the quantized source"
    with pytest.raises(bitkiln.PastLimit, match="against the quantized source"):
        make(quant, type="mlx2", requantize=True, measure=True, max_kl=1e-9)


def test_a_job_that_fails_after_its_first_repo_names_that(jobs, hub):
    hub.fail("POST", "/commit/", 500, skip=1, times=None)
    options = {"type": "none,fp8", "private": False}
    with pytest.raises(Interrupted, match=rf"Already published: \S+{TARGET}-none \(public\)"):
        jobs.run(**options)
    hub.faults.clear()
    jobs.run(**options)
    assert next(event.published for event in jobs.events if event.published).endswith("(public)")
    assert [len(hub.commits(f"{TARGET}-{kind}")) for kind in ("none", "fp8")] == [1, 1]


def test_a_kill_at_any_move_of_a_later_type_resumes(jobs, sources, tmp_path):
    first = Place(jobs, tmp_path / "first")
    first.run(sources[0], "q8_0")
    first.put({CARD: first.files()[CARD] + b"\nThanks to all.\n"})
    for fatal in range(5):
        place = Place(jobs, shutil.copytree(first.folder, tmp_path / f"out-{fatal}"))

        def prepare(place=place, moves=iter(range(99)), fatal=fatal, replace=Path.replace):  # noqa: B008
            def move(path, to):
                if place.folder in (path.parent, Path(to).parent) and next(moves) == fatal:
                    die()
                return replace(path, to)

            Path.replace = move

        jobs.kill(prepare=prepare, source=sources[0], type="q4_0", **place.where)
        place.run(sources[0], "q4_0")
        card = place.files()[CARD].decode()
        assert [card.count(text) for text in ("Thanks to all.", "## Use", "Q8_0.gguf)")] == [1] * 3
        assert "Resuming" in jobs.notices


def test_a_kill_between_two_folders_inside_the_source_resumes(jobs, sources):
    options = {"type": "none,q8_0", "push": None, "out": str(sources[0] / "quants")}
    jobs.kill(stage="publish", message="q8_0: saving", source=sources[0], **options)
    assert (sources[0] / "quants/none/config.json").exists()
    assert len(jobs.run(sources[0], **options).others) == 1
    assert "Resuming" in jobs.notices
