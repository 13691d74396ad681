"""What earlier releases wrote still opens, and what they offered is still there."""

import json
import re
import shutil
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import bitkiln
from support import released, stock, tiny

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
NEVER_DOCUMENTED = {"parts"}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(request.param / "source", "source")
    return request.param


def named(items):
    """Defaults are left out where a later release changed them on purpose."""
    return [
        re.sub(r"^(quant_type|--type|fit|size|method|--method)=.*", r"\1=", item) for item in items
    ]


def test_the_interface_is_only_extended(release):
    today = released.interface()
    for name, items in json.loads((release / "interface.json").read_text()).items():
        old, new = named(items), named(today[name])
        if name.startswith("record"):
            # Programs read records, and never make them.
            old, new = ({re.sub(r"\*|=.*", "", item) for item in side} for side in (old, new))
            members = {*today[name.replace("record", "members of")]}
            assert old - NEVER_DOCUMENTED <= new | members, name
        elif name.startswith("route"):
            assert new[: len(old)] == old, name
        else:
            # Keywords have no order.
            old = [item for item in old if item not in NEVER_DOCUMENTED]
            assert set(old) <= set(new), name
            assert [i for i in new if i in old and i[0] != "*"] == [i for i in old if i[0] != "*"]
        if name.startswith(("route", "function")):
            assert all("=" in item for item in new if item not in old), name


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
