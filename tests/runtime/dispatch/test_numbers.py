"""A 0-dim tensor in the place of a number: on the CPU, on the op's device, in lists and in graphs."""

import math
from contextlib import nullcontext

import pytest
import torch
from conftest import DEVICE, assert_identical, randn
from support.ahead_of_time import compiled, launches_of
from support.numbers import in_tensor, never_read
from torch.testing import assert_close

from gemsgen.ir.scalars import MATH
from gemsgen.runtime.shapes import scalars, unknown

SPECS = '''
[scaled]
signature = "x: Tensor, lr: float, step: int = 1"
formula = "x * (lr * min(1, step / 4) / math.sqrt(1 - 0.9 ** step))"
foreach = true
requires = [{ condition = "step >= 1", exception = "ValueError", message = "steps are counted from 1" }]

[branching]
signature = "x: Tensor, k: float, flip: bool = False"
formula = """
y = x.exp() if k > 1 else x * k if k > 0 else x.sin()
-y if flip else y
"""
foreach = true

[rows]
signature = "x: Tensor, t: float"
formula = "torch.cat([(x / t).softmax(-1), x * t], -1)"

[sized]
signature = "x: Tensor, n: int, wide: bool = False"
formula = "x[:n].double() if wide else x[:n] * 2"
'''


@pytest.fixture(scope="module")
def mine(package_of):
    return package_of(SPECS).ops


@pytest.fixture(params=["cpu", "device"])
def holding(request, mine):
    """Puts a number in a tensor that the host can read, or in one that it must not."""
    on_device = request.param == "device"
    with never_read(mine) if on_device else nullcontext():
        yield lambda number: in_tensor(number) if on_device else in_tensor(number).cpu()


def test_every_call_form(mine, holding):
    x, lr, step = randn(50), holding(0.5), holding(3.0)
    for value in (0.5, 0.125):
        expected = mine.scaled(x, lr.fill_(value).item(), 3)
        assert_close(mine.scaled(x, lr, step), expected)
        assert_close(mine.scaled_(x.clone(), lr=lr, step=step), expected)
        assert_close(mine.scaled_out(x, lr, step, torch.empty(0, device=DEVICE)), expected)
        assert_close(mine.scaled_foreach([x, x[:7]], lr, step), [expected, expected[:7]])


@pytest.mark.parametrize("k", [2.0, 0.5, -1.0, math.nan])
@pytest.mark.parametrize("flip", [False, True])
def test_a_condition_on_the_number(mine, holding, k, flip):
    x = randn(4, 5).T.requires_grad_()
    got, expected = mine.branching(x, holding(k), holding(flip)), mine.branching(x, k, flip)
    assert_identical(got, expected)
    assert got.stride() == expected.stride()
    assert_identical(*(torch.autograd.grad(y, x, y)[0] for y in (got, expected)))
    assert_identical(mine.branching_(x.detach().clone(), holding(k), flip), expected)
    assert_identical(mine.branching_foreach([x.detach()] * 2, [holding(k), holding(3.0)], flip)[0], expected)


def test_reductions_and_second_derivatives(mine, holding):
    x = randn(3, 300, dtype=torch.float64).requires_grad_()
    got, expected = mine.rows(x, holding(0.7)), mine.rows(x, 0.7)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y, x, y) for y in (got, expected)))
    t = holding(0.7)
    assert torch.autograd.gradgradcheck(lambda x: mine.rows(x, t), x[:, :4], fast_mode=True)


def test_a_number_for_each_item_takes_one_launch(mine):
    xs, steps = [randn(n) for n in (3, 5000, 70)], [1.0, 7.0, 2.0]
    expected = [mine.scaled(x, 0.5, int(step)) for x, step in zip(xs, steps, strict=True)]
    with never_read(mine):
        assert_close(mine.scaled_foreach(xs, in_tensor(0.5), list(map(in_tensor, steps))), expected)
    assert_close(mine.scaled_foreach(xs, 0.5, list(map(torch.tensor, steps))), expected)
    on_cpu = [x.cpu() for x in xs * 2]
    twice = launches_of(mine, lambda: mine.scaled_foreach(on_cpu, 0.5, [torch.tensor(1.0), 2, 1] * 2))
    assert [launch.name for launch in twice] == ["scaled_listed"] * 2


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there these kernels are run")
def test_kernels_that_load_their_numbers_compile(mine):
    x, t = randn(8, 512).requires_grad_(), in_tensor(2.0)

    def calls():
        mine.rows(x, t).sum().backward()
        mine.scaled_foreach([x.detach(), randn(9)], t, [t, t.clone()])

    with never_read(mine):
        assert "scaled_listed" in [kernel.name for kernel in compiled(mine, calls)]


def test_a_number_that_decides_a_shape_or_a_dtype_is_read(mine):
    x = randn(6)
    with never_read(mine, enforced=False):
        assert_identical(mine.sized(x, in_tensor(4)), x[:4] * 2)
        assert_identical(mine.sized(x, 2, in_tensor(True)), x[:2].double())
    with pytest.raises(Exception, match="cannot be a tensor while a call is traced"):
        torch.compile(mine.sized, backend="aot_eager", fullgraph=True)(x, in_tensor(4))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (torch.tensor(1.5), "no whole number"),
        (torch.tensor(0), "counted from 1"),
        (torch.ones(1), "'step' must be int, not a Tensor that has dimensions"),
        (torch.ones((), requires_grad=True), "requires grad"),
    ],
)
def test_a_bad_number_changes_nothing(ops, step, message):
    params, grads, means, squares = ([torch.ones(n, device=DEVICE) for n in (3, 4, 5)] for _ in range(4))
    with pytest.raises((TypeError, ValueError), match=message):
        ops.adamw_foreach(params, grads, means, squares, [1, 1, step])
    assert all((each == 1).all() for each in params + means)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there a failed assertion ends the process")
@pytest.mark.parametrize(("step", "message"), [(1.5, "no whole number"), (0, "counted from 1")])
def test_the_device_checks_a_number_that_the_host_cannot_read(mine, step, message):
    with never_read(mine), pytest.raises(RuntimeError, match=message):
        mine.scaled(randn(3), 1.0, in_tensor(step))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(mine, holding, backend):
    torch.compiler.reset()
    model, x = torch.compile(mine.branching, backend=backend, fullgraph=True), randn(5).requires_grad_()
    for k in (2.0, 0.5):
        got, expected = model(x, holding(k)), mine.branching(x, k)
        assert_close(
            (got, *torch.autograd.grad(got, x, got)), (expected, *torch.autograd.grad(expected, x, got))
        )


def test_under_vmap_the_samples_share_the_number(mine, holding):
    x, t = randn(3, 4, 6), holding(0.7)
    assert_close(torch.vmap(lambda x: mine.rows(x, t))(x), mine.rows(x, 0.7))
    with pytest.raises(TypeError, match="vmap cannot give each sample its own"):
        torch.vmap(mine.rows)(x, torch.ones(3, device=DEVICE))


@pytest.mark.parametrize("name", [*MATH, "int", "float", "round", "min", "max"])
def test_each_function_of_a_number_is_pythons(name):
    function, python = getattr(scalars, name), getattr(math, name, None) or __builtins__[name]
    more = (0.75,) if name in ("atan2", "copysign", "fmod", "hypot", "pow", "min", "max") else ()
    checked = 0
    for number in (0.3, 2.5, -1.7, 3):
        try:
            expected = python(number, *more)
        except ValueError:
            continue
        got = function(unknown.of(in_tensor(number)), *more).read()
        assert got == pytest.approx(expected, rel=1e-13) and (more or type(got) is type(expected))
        assert function(number, *more) == expected
        checked += 1
    assert checked


@pytest.mark.parametrize("symbol", "+ - * / // % ** == < >=".split())
@pytest.mark.parametrize(("a", "b"), [(7, 2), (-7, 2), (2, -3), (0.1, 3), (3, 0.7), (True, 2), (True, True)])
def test_each_operator_on_a_number_is_pythons(symbol, a, b):
    expected, (x, y) = eval(f"a {symbol} b"), (unknown.of(in_tensor(each)) for each in (a, b))
    for got in eval(f"x {symbol} b, a {symbol} y, x {symbol} y", {"a": a, "b": b, "x": x, "y": y}):
        assert got.read() == pytest.approx(expected, rel=1e-14) and got.kind is type(expected)


@pytest.mark.gpu
def test_a_graph_sees_new_values_and_nothing_waits(mine, ops):
    x, k, step, p = randn(3, 300), in_tensor(0.5), in_tensor(2.0), in_tensor(0.5)

    def calls(k, step, p):
        listed = mine.scaled_foreach([x, x[0], x[1, :9]], k, [step, step + 1, step])
        return [mine.branching(x, k), mine.rows(x, k), *listed, ops.dropout(x, p).count_nonzero() // 900]

    torch.cuda.set_sync_debug_mode("error")
    try:
        calls(k, step, p)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = calls(k, step, p)
    for values in ((2.0, 5, 0.0), (0.25, 1, 1.0)):
        for tensor, value in zip((k, step, p), values, strict=True):
            tensor.fill_(value)
        expected = calls(*values)
        graph.replay()
        assert_close(results, expected)
