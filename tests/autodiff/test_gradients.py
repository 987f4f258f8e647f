"""Derived and spelled-out gradients, and the kernel that computes and sums them."""

import math
import tomllib

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, assert_identical, randn, tensor
from hypothesis import given, settings, strategies as st
from support.ahead_of_time import compiled
from support.layouts import filled, shapes, views

from gemsgen.validate.compare import ulp

SPECS = '''
[straight_through]
signature = "x: Tensor"
formula = "round(x)"
grad.x = "grad"

[quantize]
signature = "x: Tensor, step: Tensor"
formula = "straight_through(x / step) * step"

[clipped_scale]
signature = "x: Tensor, scale: Tensor"
formula = "x * scale"
grad.x = "clamp(grad * scale, -1, 1)"

[half_detached]
signature = "x: Tensor"
formula = "x * x.detach()"

[optional]
signature = "x: Tensor, bias: Tensor | None = None, gate: Tensor | Scalar = 1, square: bool = False"
formula = """
h = x if bias is None else x + bias
(h * h if square else h.sin()) * (1 - gate)
"""

[two_shapes]
signature = "x: Tensor, row: Tensor"
formula = "row.exp(), x * row, x > 0"

[via_integers]
signature = "x: Tensor, like: Tensor"
formula = "x * x.to(like.dtype)"

[energy]
signature = "x: Tensor, w: Tensor"
formula = "(w * x * x).sum()"

[product]
signature = "a: Tensor, b: Tensor, c: Tensor"
formula = "a * b * c"

[interleaved]
signature = "x: Tensor, o: Tensor | None = None, flag: bool = True"
formula = """
r = -x if flag else x
r = r if o is None else r * o
-r if flag else r
"""

[dynamic_tanh]
signature = "x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor"
formula = "weight * torch.tanh(alpha * x) + bias"

[exp_and_sin]
signature = "x: Tensor, y: Tensor"
formula = "exp(x) + sin(y)"
'''


@pytest.fixture(scope="module")
def package(package_of):
    return package_of(SPECS)


def leaves(*values, dtype=None):
    return [tensor(each, dtype).requires_grad_() for each in values]


def gradients(function, *inputs, grad=None):
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, torch.ones_like(result) if grad is None else grad)


@pytest.mark.share(6)
@pytest.mark.parametrize("name", tomllib.loads(SPECS))
def test_matches_eager_forward_and_backward(package, name):
    report = package.validate(name)
    assert report.ok and report.gradients > 10, "\n".join(report.lines())


def test_kinks_ties_and_singular_points(ops):
    assert gradients(ops.hardswish, *leaves([-3.0, 3.0]))[0].tolist() == [0, 1]
    assert gradients(ops.relu, *leaves([0.0]))[0].item() == 0
    assert gradients(ops.sigmoid, *leaves([-200.0, 200.0]))[0].tolist() == [0, 0]
    assert gradients(ops.silu, *leaves([-200.0, 200.0]))[0].tolist() == [0, 1]
    a, b = gradients(ops.maximum, *leaves([1.0, 2.0, 5.0], [3.0, 2.0, 4.0]))
    assert (a.tolist(), b.tolist()) == ([0, 0.5, 1], [1, 0.5, 0])
    a, b = gradients(ops.pow, *leaves([0.0, 0.0, 3.0], [2.0, 0.0, 2.0]))
    assert a.tolist() == [0, 0, 6]
    assert b.tolist() == [0, 0, pytest.approx(9 * math.log(3))]


def test_a_float64_section_has_a_float64_gradient(package_of):
    f = package_of('[f]\nformula = "log(1 - sigmoid(x.double())).float()"').ops.f
    assert gradients(f, *leaves([20.0]))[0].item() == pytest.approx(-1, rel=1e-6)


def test_what_no_gradient_reaches_has_none(package_of):
    f = package_of('[f]\nformula = "x * y.detach(), floor(z), (x > 0).float()"').ops.f
    x, y, z = leaves([1.0], [2.0], [3.0])
    product, floor, step = f(x, y, z)
    assert not step.requires_grad
    product.backward(retain_graph=True)
    assert (x.grad.item(), y.grad, z.grad) == (2, None, None)
    floor.backward()
    assert z.grad.item() == 0


@pytest.mark.parametrize("formula", ["h = x * x\nh.detach(), h", "h = x * x\nh, h", "x = x * x\nx, x + 0"])
def test_one_result_has_its_gradient_when_another_of_the_same_name_has_none(package_of, formula):
    ops = package_of(f'[f]\nsignature = "x: Tensor"\nformula = """{formula}"""').ops
    x = randn(4).requires_grad_()
    assert_identical(torch.autograd.grad(ops.f(x)[1].sum(), x)[0], 2 * x.detach())


def test_sparse_and_flagged_zero_gradients(ops):
    x = randn(3, 2).requires_grad_()
    assert not gradients(lambda v: torch.sgn(ops.mul(v, 2)), x)[0].any()
    (got,) = gradients(lambda v: F.embedding(tensor([1]), ops.mul(v, 2), sparse=True), x)
    assert got.tolist() == [[0, 0], [2, 2], [0, 0]]


def test_hardsigmoid_is_torchs(ops):
    x = torch.arange(-16.0, 17, device=DEVICE).div(4).requires_grad_()
    torch.testing.assert_close(
        (ops.hardsigmoid(x), gradients(ops.hardsigmoid, x)), (F.hardsigmoid(x), gradients(F.hardsigmoid, x))
    )


def test_the_gradient_of_trace(ops):
    assert_identical(gradients(ops.trace, randn(7, 3).requires_grad_())[0], torch.eye(7, 3, device=DEVICE))


@pytest.mark.parametrize("backend", ["kernel", "fallback"])
def test_grad_is_honoured_and_also_where_the_op_is_inlined(package, monkeypatch, backend):
    x, step = leaves([0.75, 2.25], [0.5, 0.5])
    if backend == "fallback":
        monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
        x, step = (each.detach().cpu().requires_grad_() for each in (x, step))
    assert gradients(package.ops.straight_through, x)[0].tolist() == [1, 1]
    assert [g.tolist() for g in gradients(package.ops.quantize, x, step)] == [[1, 1], [0.5, -0.5]]
    assert [g.tolist() for g in gradients(package.ops.clipped_scale, step, x)] == [[0.75, 1], [0.5, 0.5]]
    assert gradients(package.ops.half_detached, x)[0].tolist() == [0.75, 2.25]


@settings(max_examples=40)
@given(st.data(), shapes(st.sampled_from([0, 1, 2, 2, 3, 3, 8, 17, 40, 136, 300])))
def test_broadcast_gradients_are_summed_for_any_layout(package, data, shape):
    # Small whole numbers, so that every order of summing gives the same.
    inputs = [filled(data.draw(views(shape)), torch.float32) for _ in range(3)]
    for _, storage in inputs:
        storage.remainder_(5).sub_(2)
    inputs = [view.requires_grad_() for view, _ in inputs]
    grad = torch.randint(-2, 3, torch.broadcast_shapes(*(x.shape for x in inputs)), device=DEVICE).float()
    expected = gradients(lambda a, b, c: a * b * c, *inputs, grad=grad)
    for got, wanted in zip(gradients(package.ops.product, *inputs, grad=grad), expected, strict=True):
        assert torch.equal(got, wanted)


def test_sine_and_cosine_in_a_backward_kernel(package_of):
    f = package_of('[f]\nformula = "sin(x) + cos(y)"').ops.f
    near_zeros = torch.arange(20_000, dtype=torch.float64) * (math.pi / 2)
    values = torch.cat([near_zeros.float(), torch.randn(20_000) * 3, 2 ** (torch.rand(9_000) * 40 - 20)])
    x, y = (values.to(DEVICE).clone().requires_grad_() for _ in range(2))
    for got, exact in zip(gradients(f, x, y), (x.double().cos(), -y.double().sin()), strict=True):
        assert ((got - exact).abs() <= 2 * ulp(exact.detach(), torch.float32)).all()


def test_a_half_gradient_is_summed_in_float32(ops):
    x, bias = randn(3001, 8, dtype=torch.bfloat16), randn(8, dtype=torch.bfloat16).requires_grad_()
    assert_identical(gradients(lambda b: ops.add(x, b), bias)[0], torch.full_like(bias, 3001))


def backward_of(op, *inputs):
    result = op(*inputs)
    needed = [each for each in inputs if each.requires_grad]
    return lambda: torch.autograd.grad(result, needed, torch.empty_like(result))


def test_only_the_needed_gradient_is_computed(package):
    x, y = torch.empty(64, requires_grad=True), torch.empty(64)
    _, kernel = compiled(package.ops, lambda: backward_of(package.ops.exp_and_sin, x, y)())
    assert "ex2" in kernel.asm["ptx"] and ".f64" not in kernel.asm["ptx"]  # which only a huge angle takes
    _, kernel = compiled(package.ops, lambda: backward_of(package.ops.exp_and_sin, y, x)())
    assert "ex2" not in kernel.asm["ptx"] and ".f64" in kernel.asm["ptx"]


def test_only_the_inputs_that_are_read_are_saved(ops):
    x, y, saved = randn(8).requires_grad_(), randn(8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        ops.add(x, y)
        assert saved == []
        ops.mul(x, y)
        assert saved == [y.data_ptr()]
        ops.swiglu(x, y)
        assert saved[1:] == [x.data_ptr(), y.data_ptr()]


def test_a_kink_that_differs_from_the_reference_is_a_warning(package_of):
    spec = '[f]\nformula = "maximum(x, 0)"\nreference = "F.relu"\ndtypes = ["floating"]\n'
    report = package_of(spec).validate("f")
    assert report.ok and "at a kink or an overflow; `grad` can set it" in "\n".join(report.lines())
    spelled = package_of(spec + 'grad.x = "where(x <= 0, 0, grad)"')
    assert not spelled.validate("f").warnings


@pytest.mark.share(2)
@pytest.mark.parametrize(
    "fault", ['formula = "sin(x)"\ngrad.x = "-grad * cos(x)"', 'formula = "sin(x.detach())"']
)
def test_the_validator_catches_a_wrong_gradient(package_of, fault):
    report = package_of(f'[f]\n{fault}\nreference = "torch.sin"').validate("f")
    assert "the gradient of x gives" in report.failures[0].detail


def test_complex_gradients(ops, monkeypatch):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    z, x = randn(4).cfloat().add(1j).requires_grad_(), randn(4).requires_grad_()
    torch.testing.assert_close(
        gradients(lambda *v: ops.silu(ops.mul(*v)), z, x),
        gradients(lambda a, b: a * b * F.sigmoid(a * b), z, x),
    )


@pytest.mark.gpu
def test_summed_gradients_give_the_same_bits_every_run(package):
    inputs = [randn(*size).requires_grad_() for size in [(4099, 1000), (1,), (1000,), (1000,)]]
    grad = randn(4099, 1000)
    first, *others = (gradients(package.ops.dynamic_tanh, *inputs, grad=grad) for _ in range(5))
    assert all(all(map(torch.equal, first, other)) for other in others)
    wide = [each.detach().double().requires_grad_() for each in inputs]
    exact = gradients(lambda x, a, w, b: w * torch.tanh(a * x) + b, *wide, grad=grad.double())
    torch.testing.assert_close([each.double() for each in first], list(exact), rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
def test_backward_over_more_than_2_to_the_31_elements(ops):
    x = torch.zeros(2**21 + 1, 1024, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    scale = torch.ones(1024, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    assert (gradients(lambda s: ops.mul(x, s), scale, grad=x)[0] == 9).all()


def test_a_0_dim_float64_result_has_a_float64_gradient(package_of):
    f, (y,) = package_of('[f]\nformula = "x * 2, y * y"').ops.f, leaves(0.1, dtype=torch.float64)
    assert torch.autograd.grad(f(randn(3), y)[1], y)[0].item() == 0.2


@pytest.mark.parametrize("bounds", [(0, 1), (0, None), (None, 1), (1, 1), (1, 0)])
@pytest.mark.parametrize("as_tensors", [False, True])
def test_clamp_at_its_bounds_is_as_in_this_torch(ops, bounds, as_tensors):
    def found(clamp):
        (x,) = leaves([-1.0, 0.0, 0.5, 1.0, 2.0, math.nan])
        ends = [torch.full_like(x, b).requires_grad_() if as_tensors and b is not None else b for b in bounds]
        return torch.autograd.grad(clamp(x, *ends).sum(), [x, *filter(torch.is_tensor, ends)])

    torch.testing.assert_close(found(ops.clamp), found(torch.clamp), rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_a_gradient_penalty_through_binary_cross_entropy(package_of, reduction):
    formula = f"F.binary_cross_entropy(p.sigmoid(), t, reduction='{reduction}') * 2"
    ours = package_of(f'[f]\nformula = "{formula}"').ops.f
    p, t = randn(3, 5).requires_grad_(), randn(3, 5).sigmoid()

    def penalty_gradient(loss):
        (slope,) = torch.autograd.grad(loss.sum(), p, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), p)

    expected = F.binary_cross_entropy(p.sigmoid(), t, reduction=reduction) * 2
    torch.testing.assert_close(penalty_gradient(ours(p, t)), penalty_gradient(expected))
