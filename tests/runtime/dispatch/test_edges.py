"""A result is linked to just the inputs that reach it through differentiable steps, in that call."""

import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from conftest import randn
from torch.utils.flop_counter import FlopCounterMode

import gemsgen


def detached(x, y, p):
    return (x[:2] - y[:2].detach()).square().mean()


def compared(x, y, p):
    return x * (y > 0)


def shape_only(x, y, p):
    return x + torch.ones_like(y), y.argmax(-1)


def chosen(x, y, p):
    return x * y if p > 0 else x + 1


def either(x, y, p):
    return x.exp() if p > 0 else y.exp()


def by_rank(x, y, p):
    return x * y if x.ndim > 2 else x.sin()


def crossed(x, y, p):
    return (x * y, y.sin()) if p > 0 else (x.cos(), x * y.detach())


def apart(x, y, p):
    return F.softplus(x.detach()).mean() + F.softplus(-y).mean(), F.softplus(-x).mean()


def apart_pointwise(x, y, p):
    return x.exp(), y * y


def flat(x, y, p):
    return x.floor() + y.sign()


def constant_power(x, y, p):
    return x**0 + y**p


FUNCTIONS = [detached, compared, shape_only, chosen, either, by_rank, crossed, apart, apart_pointwise, flat]
FUNCTIONS += [constant_power]


def tupled(results):
    return results if isinstance(results, tuple) else (results,)


def gradients(function, x, y, p):
    """For each result: None if it has no graph, or else its gradients."""
    leaves = [each for each in (x, y) if each.requires_grad]
    return [
        torch.autograd.grad(each.sum(), leaves, retain_graph=True, allow_unused=True)
        if each.requires_grad
        else None
        for each in tupled(function(x, y, p))
    ]


@pytest.mark.share(2)
@pytest.mark.parametrize("mode", [nullcontext, lambda: FlopCounterMode(display=False)], ids=["plain", "mode"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_same_inputs_get_gradients_as_in_eager(function, mode):
    op = gemsgen.op(function)
    needs = [(True, True), (True, False), (False, True)]
    for (x_needs, y_needs), (rows, p) in itertools.product(needs, [(4, 2.0), (5, 0.0), (6, 3.0), (7, 0.0)]):
        x, y = randn(rows, 8).requires_grad_(x_needs), randn(rows, 8).requires_grad_(y_needs)
        with mode():
            got = gradients(op, x, y, p)
        torch.testing.assert_close(got, gradients(function, x, y, p))


@pytest.mark.parametrize("function", [detached, compared, shape_only, chosen, by_rank, apart_pointwise])
def test_no_backward_pass_enters_the_graph_of_an_input_that_is_cut_off(function):
    op = gemsgen.op(function)
    for _ in range(2):  # the second call takes a shortcut
        x, teacher = randn(4, 8).requires_grad_(), randn(4, 8).requires_grad_().exp()
        teacher.sum().backward()
        tupled(op(x, teacher, 0.0))[0].sum().backward()
        torch.testing.assert_close(x.grad, gradients(function, x, teacher, 0.0)[0][0])


@pytest.mark.parametrize("function", [apart, apart_pointwise])
def test_results_that_share_no_input_have_backward_passes_of_their_own(function):
    def run(function):
        torch.manual_seed(0)
        x, y = randn(4, 8).requires_grad_(), randn(4, 8).requires_grad_()
        for result in function(x.exp(), y.exp(), 0.0):
            result.sum().backward()
        return x.grad, y.grad

    torch.testing.assert_close(run(gemsgen.op(function)), run(function))


@pytest.mark.parametrize("function", [chosen, crossed, detached])
def test_a_compiled_call_gives_none_too(function):
    torch.compiler.reset()
    fast = torch.compile(gemsgen.op(function), backend="eager", fullgraph=True)
    for p in (2.0, 0.0):
        x, y = randn(4, 8).requires_grad_(), randn(4, 8).requires_grad_()
        torch.testing.assert_close(gradients(fast, x, y, p), gradients(function, x, y, p))


def test_a_running_mean_stays_out_of_the_graph():
    def centre(x, running):
        mean = x.mean(0)
        running.mul_(0.9).add_(mean.detach(), alpha=0.1)
        return x - mean

    op, running, expected = gemsgen.op(centre), randn(8).zero_(), randn(8).zero_()
    for _ in range(2):
        x = randn(4, 8).requires_grad_()
        op(x, running).square().sum().backward()
        centre(x, expected)
    assert not running.requires_grad
    torch.testing.assert_close(running, expected)
