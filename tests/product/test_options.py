"""Each option means the same in every interface, and one that would do nothing is refused."""

import pytest
from pydantic import TypeAdapter

import bitkiln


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
