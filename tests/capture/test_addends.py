"""An op's backward pass adds up the two gradients of a result that has two readers."""

import pytest
import torch
from conftest import randn
from support.ahead_of_time import compile_what_is_interpreted
from support.compiled import compiled, profiled, strict  # noqa: F401
from support.formulas import Formula, Index, specs, with_gradients

NORM = "F.batch_norm(x, None, None, training=True)"
FORMULAS = {
    "pointwise": Formula("x * y.sin()", x=(7, 16), y=(16,)),
    "norm": Formula("F.layer_norm(x, (16,), y)", x=(40, 16), y=(16,)),
    "block": Formula(f"F.relu({NORM} + y)", x=(2700, 4), y=(2700, 4)),
    "transposed": Formula("(x * y).exp().t() * 2", x=(7, 16), y=(7, 16)),
    "slices": Formula("x[1:] * x[:-1]", x=(7, 16)),
    "picked": Formula("x[i] * 2", x=(9, 16), i=Index((20,), 9)),
    "added": Formula("x.index_add(0, i, y * 2)", x=(9, 16), y=(20, 16), i=Index((20,), 9)),
    "scan": Formula("x.sin().cumsum(0)", x=(7, 16)),
    "two_results": Formula("x.sin(), x * y.cos()", x=(7, 16), y=(7, 16)),
}


@pytest.fixture(scope="module")
def mine(package_of):
    return package_of(specs(FORMULAS)).ops


def read_twice(op):
    def function(*tensors):
        results = op(*tensors)
        results = results if isinstance(results, tuple) else (results,)
        return tuple(each.sort(dim).values for each in results for dim in (0, -1))

    return function


@pytest.mark.parametrize("name", FORMULAS)
def test_the_sum_takes_no_launch(mine, name):
    tensors, fast = FORMULAS[name].tensors(), compiled(read_twice(getattr(mine, name)))
    with compile_what_is_interpreted(mine.__package__):
        got = with_gradients(fast, tensors)
    torch.testing.assert_close(got, with_gradients(read_twice(FORMULAS[name].eager), tensors))
    inputs = [each.requires_grad_(each.is_floating_point()) for each in tensors]
    ran = profiled(lambda: torch.autograd.grad(results := fast(*inputs), inputs[0], results))
    assert not {"add", "add_"} & set(ran)


def test_a_gradient_that_is_needed_later_is_not_freed(mine):
    def function(x, y):
        h = mine.pointwise(x, y)
        return h + x, h.sort(0).values + x

    tensors = FORMULAS["pointwise"].tensors()
    torch.testing.assert_close(with_gradients(compiled(function), tensors), with_gradients(function, tensors))


def test_the_callers_gradients_are_kept(mine):
    x, y = (each.requires_grad_() for each in FORMULAS["pointwise"].tensors(torch.float32))
    results = compiled(lambda x, y: (h := mine.pointwise(x, y), h.t(), h.sort().values))(x, y)
    grads = [randn(*each.shape) for each in results]
    copies = list(map(torch.clone, grads))
    torch.autograd.backward(results, grads)
    torch.testing.assert_close(grads, copies)


def test_the_op_frees_the_addend(mine):
    inputs = [each.requires_grad_() for each in FORMULAS["block"].tensors()]
    fast = compiled(read_twice(mine.block))
    torch.autograd.grad(results := fast(*inputs), inputs, results)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        torch.autograd.grad(results := fast(*inputs), inputs, results)
    (call,) = (event for event in profile.events() if event.name == "gemsgen::block_backward")
    assert call.cpu_memory_usage + call.device_memory_usage < 2 * inputs[0].nbytes
