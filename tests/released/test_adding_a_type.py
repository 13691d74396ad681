"""A folder or repo of GGUF types from before manifests takes further types."""

import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import bitkiln

HERE = Path(__file__).parent


@pytest.mark.parametrize("target", ["folder", "repo"])
def test_an_output_of_0bd728f_takes_a_type_and_keeps_its_card(hub, tmp_path, target):
    source = shutil.copytree(HERE / "06a0ef7/source", tmp_path / "source")
    for file in source.iterdir():
        os.utime(file, (1e9, 1e9))
    out = shutil.copytree(HERE / "0bd728f/gguf", tmp_path / "out")
    old_card, old_file = (out / "README.md").read_text(), (out / "source-Q8_0.gguf").read_bytes()
    where = {"out": out}
    if target == "repo":
        where = {"push": "alice/out", "token": hub.add_user("alice")}
        hub.add_repo("alice/out", out, private=True)
    for kind in ("q4_0", "q5_0"):
        bitkiln.quantize(source, type=kind, measure=False, **where)
        # From now on the source is known by its content.
        (source / "config.json").touch()
    out = hub.export("alice/out", tmp_path / "exported") if target == "repo" else out
    card = (out / "README.md").read_text()
    assert ModelCard(card).data.tags == ["bitkiln", "gguf", "q4_0"]
    assert old_card.split("---\n")[2] in card and card.count("## Files") == 1
    assert all(f"`source-{kind}.gguf`" in card for kind in ("Q8_0", "Q4_0", "Q5_0"))
    assert (out / "source-Q8_0.gguf").read_bytes() == old_file
    assert len(json.loads((out / "bitkiln-report.json").read_text())["others"]) == 2
