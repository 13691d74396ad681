"""What earlier releases wrote still opens, and what they offered is still there."""

import json
import shutil
from pathlib import Path

import pytest
from pydantic import TypeAdapter
from safetensors.torch import load_file

import bitkiln
from bitkiln.storage.work_folder import place_of
from support import llama_cpp, mlx, released, stock, tiny
from support.hub_jobs import tensor_bytes

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released.lay_out_inputs(request.param / "source")
    return request.param


def resume(work, change=lambda folder: None, **options):
    change(shutil.copytree(work, place_of(str(Path("out").absolute()), None)))
    events = []
    options |= released.RECIPE
    bitkiln.quantize("source", out="out", measure=False, on_event=events.append, **options)
    assert any("Resuming" in event.message for event in events)
    return events


def test_the_interface_is_only_extended(release):
    today = released.interface()
    for name, items in json.loads((release / "interface.json").read_text()).items():
        if name.startswith(("record", "route")):
            assert today[name][: len(items)] == items, name
        else:
            assert [item for item in today[name] if item in items] == items, name
        if name.startswith(("record", "route", "function")):
            assert all("=" in item for item in today[name] if item not in items), name


def test_a_report_opens_whole(release):
    stored = json.loads((release / "output/bitkiln-report.json").read_text())
    report = TypeAdapter(bitkiln.Report).validate_python(stored)

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return new == old

    assert holds(report.to_dict(), stored)


def test_an_output_is_inspected_restored_and_measured_as_its_report_says(release, make):
    output = release / "output"
    report = json.loads((output / "bitkiln-report.json").read_text())
    assert bitkiln.inspect(output).weight_bytes == report["output_bytes"]
    (row,) = bitkiln.compare("source", output).results
    assert row.kl == pytest.approx(report["quality"]["kl"], rel=1e-3)
    restored, quant = (stock.load_fp32(folder) for folder in (make(output, type="none"), output))
    assert tiny.distance(tiny.outputs(restored), tiny.outputs(quant)) < 1e-6


def test_an_output_is_replaced_with_overwrite(release):
    shutil.copytree(release / "output", "out")
    report = bitkiln.quantize("source", out="out", type="fp8", overwrite=True, measure=False)
    assert sorted(path.name for path in Path("out").iterdir()) == list(report.files)


def test_a_calibration_that_was_cut_off_goes_on_from_its_block(release):
    events = resume(release / "calibrating")
    assert {event.message for event in events if event.stage == "calibrate"} == {"block 3 of 3"}
    written = stock.tensors_of(Path("out"))
    for block in range(2):
        for key, tensor in load_file(release / f"calibrating/solved/{block}.safetensors").items():
            assert written[key].equal(tensor), key
    # A later solver or another processor may round the last block otherwise.
    ours, theirs = (tiny.outputs(stock.load_fp32(out)) for out in (Path("out"), release / "output"))
    assert tiny.distance(ours, theirs) < 0.1


def test_a_job_that_was_cut_off_after_writing_is_not_calibrated_again(release):
    def lose_the_end(folder):
        shard = folder / "output/model.safetensors"
        shard.write_bytes(shard.read_bytes()[:-8192] + bytes(8192))

    events = resume(release / "written", lose_the_end)
    assert not any(event.stage == "calibrate" for event in events)
    assert tensor_bytes([Path("out/model.safetensors")]) == tensor_bytes(
        [release / "written/output/model.safetensors"]
    )


@pytest.mark.parametrize(
    ("release", "prefix", "moment"),
    [
        pytest.param(work.parent, f"{kind}-", moment, id=f"{work.parent.name}-{work.name}")
        for work in sorted(Path(__file__).parent.glob("*/*-*/"))
        for kind, moment in [work.name.split("-")]
    ],
    indirect=["release"],
)
def test_a_job_for_another_runtime_ends_as_its_release_would_have(release, prefix, moment):
    events = resume(release / (prefix + moment), **released.FORMATS[prefix])
    redone = {event.message for event in events if event.stage in ("calibrate", "quantize")}
    if moment == "written":
        assert not redone
    else:
        assert {message for message in redone if "block" in message} == {"block 3 of 3"}
    outs = Path("out"), release / f"{prefix}written/output"
    if prefix == "gguf-":
        ours, theirs = map(llama_cpp.tensors, outs)
        logits = [
            llama_cpp.last_logits(llama_cpp.file_in(out), released.TEXT[:60])[1] for out in outs
        ]
    else:
        ours, theirs = (dict(tensor_bytes(out.glob("*.safetensors"))) for out in outs)
        logits = [mlx.logits(out) for out in outs]
    assert ours.keys() == theirs.keys()
    assert all(ours[key] == theirs[key] for key in ours if ".0." in key or ".1." in key)
    assert tiny.distance(*logits) < 0.1
