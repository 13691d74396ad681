"""`--group-size`, for the types that have a choice and those that have none."""

import json

import pytest

import bitkiln
from bitkiln.records.recipe import Recipe
from bitkiln_ui.web.page.share import shared_fields
from support import stock, tiny


def test_a_chosen_group_size_is_what_the_loader_gets(tiny_folder, make):
    out = make(tiny_folder(), type="w8a16", group_size=32)
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert config["config_groups"]["group_0"]["weights"]["group_size"] == 32
    assert "--group-size 32" in make.report.command
    found, original = (tiny.outputs(stock.load(folder)) for folder in (out, tiny_folder()))
    assert 0 < tiny.distance(found, original) < 0.05


def test_a_layer_that_the_chosen_size_does_not_divide_stays_dense(tiny_folder):
    plan = bitkiln.plan(tiny_folder(), type="w4a16", group_size=128)
    assert {weight.module.rpartition(".")[2] for weight in plan.quantized} == {"down_proj"}
    assert "64 wide, which no group size (128) divides" in [kept.reason for kept in plan.kept]


@pytest.mark.parametrize(("given", "size"), [(" 64 ", 64), (64.0, 64), ("", None), ("Auto", None)])
def test_spellings(given, size):
    assert Recipe(type="w4a16", group_size=given).group_size == size


@pytest.mark.parametrize(
    ("kind", "size", "words"),
    [
        ("nf4", 64, "applies to w4a16, w8a16"),
        ("fp8", 128, "not to fp8. Leave it out"),
        ("w4a16", 48, "cannot be 48 for w4a16. Use 32, 64, 128"),
        ("w4a16", 0, "cannot be 0"),
        *(("w4a16", size, "whole number") for size in (-1, True, 64.5, "big", [64])),
    ],
)
def test_refusals(kind, size, words):
    with pytest.raises(bitkiln.BitkilnError, match=words):
        Recipe.of(type=kind, group_size=size)


def test_a_link_sets_only_a_size_that_the_page_offers():
    assert shared_fields({"group_size": "32"}) == {"group_size": "32"}
    assert shared_fields({"group_size": "33"}) == {}
