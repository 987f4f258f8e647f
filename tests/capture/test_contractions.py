"""A large matmul that a model spells as a product and a sum goes to torch's matmul."""

import pytest
import torch
from conftest import DEVICE, randn
from support.compiled import calls_left, compiled, strict  # noqa: F401

from gemsgen.capture.before_autograd import contractions


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(contractions, "SHORTEST_SIDE", 3)
    monkeypatch.setattr(contractions, "FEWEST_PRODUCTS", 64)


def states(a, b):
    return (a[..., None, :] * b[..., None]).sum(dim=1).tanh()


@pytest.mark.parametrize(
    ("function", "shapes", "is_matmul"),
    [
        (states, [(2, 5, 2, 4), (2, 5, 2, 3)], True),
        (lambda a, b: torch.sum(a.mul(b), -1), [(4, 1, 5), (6, 5)], True),
        (lambda a, b: (a * b).sum(0), [(5, 4, 1), (5, 1, 6)], True),
        (lambda a, b: (a * b).sum(-1), [(4, 6, 5), (6, 5)], False),  # a matrix times a vector
        (lambda a, b: (a * b).sum(0), [(4, 5, 1), (1, 1, 6)], False),  # only one factor has that dimension
        (lambda a, b: (a * b).sum(-1, keepdim=True), [(4, 1, 5), (6, 5)], False),
        (lambda a, b: ((h := a * b).sum(-1), h), [(4, 1, 5), (6, 5)], False),
        (lambda a, b: (a * b).sum(-1, dtype=torch.float64).float(), [(4, 1, 5), (6, 5)], False),
    ],
)
def test_a_product_and_a_sum_are_like_eager(function, shapes, is_matmul):
    assert ("contracted" in calls_left(function, *(randn(*each) for each in shapes))) == is_matmul


def test_a_sum_under_no_grad_gets_no_gradient():
    def function(a, b):
        products = a * b
        with torch.no_grad():
            total = products.sum(-1)
        return total * a.sum(-1)

    assert "contracted" not in calls_left(function, randn(4, 1, 5), randn(6, 5))


def test_the_result_is_no_view():
    result = compiled(lambda a, b: (a * b).sum(-1))(randn(4, 1, 5), randn(6, 5))
    assert result._base is None


def test_autocast_does_not_make_it_a_matmul_of_halves():
    def function(a, b):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return states(a, b)

    assert "contracted" in calls_left(function, randn(2, 5, 2, 4), randn(2, 5, 2, 3))


def test_it_stays_a_sum_if_matmuls_may_round_their_operands():
    torch.set_float32_matmul_precision("high")
    try:
        assert "contracted" not in calls_left(states, randn(2, 5, 2, 4), randn(2, 5, 2, 3))
    finally:
        torch.set_float32_matmul_precision("highest")
