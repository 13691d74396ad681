"""Each option means the same in every interface, and one that would do nothing is refused."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import bitkiln
import bitkiln_ui

TOY_ROW = '    glaze_coats: int = _row(1, "Coats.", kind="number", read=values.whole_number)\n'
EVERY_INTERFACE = """
import json, sys
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import bitkiln
from bitkiln_ui.cli import app
from bitkiln_ui.jobs.queue import JobQueue
from bitkiln_ui.web.forms import QuantizeForm, Visitor
from bitkiln_ui.web.page import layout, share
from bitkiln_ui.web.site import Site

source, site = sys.argv[1], Site(hosted=True)
app(["plan", source, "--glaze-coats", "3", "--json"], standalone_mode=False)
page = layout.build_page(site, JobQueue(hosted=True))
routes, named = page.blocks.get_api_info()["named_endpoints"], page.panels["Quantize"]._named
values = {control: control.value for control in named.values()} | {named["glaze_coats"]: "6"}
link = share.share_link(named, values, site, SimpleNamespace(headers={}))
found = {
    "command": bitkiln.plan(source, glaze_coats=4).recipe.arguments()[-2:],
    "routes": [name for name, route in routes.items() if "glaze_coats" in str(route)],
    "api": QuantizeForm("a/b", glaze_coats=5).request(Visitor(site)).recipe.glaze_coats,
    "link": share.shared_fields(dict(parse_qsl(urlsplit(link).query))),
}
print(json.dumps(found))
"""


def test_one_new_row_reaches_every_interface(tiny_folder, tmp_path):
    table = shutil.copytree(Path(bitkiln.__file__).parent, tmp_path / "bitkiln") / "options.py"
    last = "\n\n@dataclass(frozen=True, kw_only=True)\nclass GoalOptions"
    table.write_text(table.read_text().replace(last, TOY_ROW + last))
    paths = os.pathsep.join(map(str, [tmp_path, Path(bitkiln_ui.__file__).parents[1]]))
    words = [sys.executable, "-c", EVERY_INTERFACE, tiny_folder()]
    out = subprocess.check_output(words, env=os.environ | {"PYTHONPATH": paths}, text=True)
    plan, _, rest = out.strip().rpartition("\n")
    assert json.loads(plan)["recipe"]["glaze_coats"] == 3
    assert json.loads(rest) == {
        "command": ["--glaze-coats", "4"],
        "routes": ["/plan", "/quantize", "/restore", "/mcp_plan", "/mcp_quantize"],
        "api": 5,
        "link": {"glaze_coats": "6"},
    }


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("q4_0", {"double_quant": False}),
        ("int8,mlx4", {"double_quant": False}),
        ("none", {"keep": "down_proj"}),
        ("int8", {"quant_storage": "bf16"}),
        ("nf4", {"group_size": 64}),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(kind, options, refusal):
    assert next(iter(options)).replace("_", "-") in refusal("a/b", type=kind, **options)


def test_in_a_list_an_option_goes_to_the_types_that_take_it(tiny_folder):
    options = {"double_quant": False, "dtype": "fp16", "group_size": 32}
    plan = bitkiln.plan(tiny_folder(), type="nf4,mlx4,q8_0", **options)
    found = [(p.recipe.double_quant, p.recipe.dtype, p.recipe.group_size) for p in plan.variants]
    assert found == [(False, "fp16", None), (True, "fp16", 32), (True, "auto", None)]


def test_a_stored_recipe_with_an_idle_option_still_opens():
    stored = {"type": "q4_0", "double_quant": False}
    assert not TypeAdapter(bitkiln.Recipe).validate_python(stored).double_quant
