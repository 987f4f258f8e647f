"""A step draws the same numbers whenever checkpointing runs it again, through whichever graph."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from support.compiled import (
    compiled,
    strict,  # noqa: F401
)
from torch.utils.checkpoint import checkpoint


class Dropping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(mask := F.dropout(torch.ones_like(x)))
        return x * mask

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def beside_a_block_without_gradients(x):
    h = x * 2
    with torch.no_grad():
        scale = h.amax().sign().abs()
    return F.dropout(h) * scale


def whose_regions_end_in_another_order(x):
    first = F.dropout(x)
    second = F.dropout(x * 2, 0.2).flip(0).cumsum(0).diff(dim=0, prepend=x[:1] * 0).flip(0)
    return first * 3 + second


# Each is linear in each element, so its gradient times its input is its result.
BLOCKS = {
    "in a region": lambda x: F.dropout(x * 2) * 3,
    "alone": F.dropout,
    "twice": lambda x: F.dropout(F.dropout(x * 2), 0.2),
    "in eager": lambda x: x * torch.rand(x.shape, device=x.device),
    "in a Function": lambda x: F.dropout(Dropping.apply(x), 0.2),
    "after a view that only some graphs fuse": lambda x: F.dropout((x * 2).flatten().view(x.size())),
    "beside a block without gradients": beside_a_block_without_gradients,
    "whose regions end in another order": whose_regions_end_in_another_order,
}


@pytest.mark.share(4)
@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "reentrant and outside"])
def test_the_gradient_has_the_numbers_of_the_forward_pass(name, is_inside):
    block = BLOCKS[name]
    fast = compiled((lambda x: checkpoint(block, x, use_reentrant=False)) if is_inside else block)
    inputs = [randn(rows, 8).requires_grad_() for rows in (4, 6)]
    results = [fast(x) if is_inside else checkpoint(fast, x, use_reentrant=True) for x in inputs]
    torch.autograd.backward([each.sum() for each in results])
    torch.testing.assert_close([x.grad * x for x in inputs], results, rtol=1e-4, atol=1e-4)


def test_two_draws_are_not_one_draw_used_twice():
    def function(x, y):
        noise = torch.randn_like(x)
        return noise * noise + x, torch.randn_like(y) * torch.randn_like(y) + y, (x + 1).bernoulli_() * 2 + x

    squares, products, coins = compiled(function)(*(torch.zeros(256, device=DEVICE) for _ in "xy"))
    assert (squares >= 0).all() and (products < 0).any() and set(coins.tolist()) == {0, 2}


@torch.library.custom_op("tests::noise_like", mutates_args=())
def noise_like(x: torch.Tensor) -> torch.Tensor:
    return torch.randn_like(x)


noise_like.register_fake(lambda x: torch.empty_like(x))
DRAWS = {
    "exponential": lambda x: torch.empty_like(x).exponential_(),
    "uniform": lambda x: torch.zeros(x.shape, device=DEVICE).uniform_(),
    "cauchy": lambda x: x.clone().cauchy_(),
    "gumbel": lambda x: F.gumbel_softmax(x),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)[0, 0],
    "custom": noise_like,
}


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("name", DRAWS)
def test_two_equal_calls_of_torchs_draw_different_numbers(name, is_trained):
    weight = torch.eye(16, device=DEVICE, requires_grad=is_trained)
    difference = compiled(lambda x: (DRAWS[name](x) - DRAWS[name](x)) @ weight)(randn(16, 16))
    assert difference.count_nonzero() > 100
