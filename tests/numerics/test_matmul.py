import pytest
import torch

from bitkiln.numerics.matmul import linear

LAYOUTS = {
    "rows": lambda whole: whole[:400].contiguous(),
    "columns": lambda whole: whole.T.contiguous().T,
    "offset columns": lambda whole: torch.cat([whole.T, whole.T])[len(whole.T) :].T,
    "a run of columns": lambda whole: whole.T.contiguous()[:, 100:400].T,
    "every other row": lambda whole: whole[::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_product_is_right_however_the_weight_lies_in_memory(layout):
    torch.manual_seed(0)
    inputs, weight = torch.randn(300, 700)[:, :640], LAYOUTS[layout](torch.randn(500, 640))
    expected = inputs.double() @ weight.double().T
    assert torch.allclose(linear(inputs, weight).double(), expected, atol=1e-3)


def test_a_large_product_passes_gradients_back():
    torch.manual_seed(0)
    inputs, weight = (torch.randn(rows, 640, requires_grad=True) for rows in (300, 500))
    linear(inputs, weight).sum().backward()
    assert torch.allclose(inputs.grad, weight.sum(0).expand_as(inputs), atol=1e-3)
    assert torch.allclose(weight.grad, inputs.sum(0).expand_as(weight), atol=1e-3)
