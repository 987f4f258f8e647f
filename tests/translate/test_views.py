"""Views on the way in and out, and sums over dimensions."""

import importlib
import tomllib

import pytest
import torch
from conftest import DEVICE, assert_identical, randn
from support.ahead_of_time import access_widths, compiled, launches_of
from support.formulas import Formula, assert_like_eager, kernels_of, specs

SPECS = '''
[lstm_cell]
signature = "gates: Tensor, bias: Tensor, cell: Tensor"
formula = """
i, f, g, o = (gates + bias).chunk(4, dim=-1)
cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
o.sigmoid() * cell.tanh(), cell
"""
shapes = { gates = [5, 64], bias = [64], cell = [5, 16] }

[rotate_half]
signature = "x: Tensor, cos: Tensor, sin: Tensor"
formula = """
half = x.shape[-1] // 2
x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin
"""

[partly_rotated]
signature = "x: Tensor, angle: Tensor"
formula = """
a, b, rest = x.split([8, 8, x.shape[-1] - 16], dim=-1)
torch.cat([a * angle.cos(), b * angle.sin(), rest], -1)
"""
shapes = { x = [7, 40], angle = [8] }

[differences]
signature = "x: Tensor"
formula = "(x[..., 1:] - x[..., :-1]).square()"

[per_channel]
signature = "x: Tensor, scale: Tensor"
formula = "x * scale[:, None, None] + scale.view(1, -1, 1, 1)"
shapes = { x = [2, 5, 4, 6], scale = [5] }

[row_means]
signature = "x: Tensor, w: Tensor"
formula = "-(x * w).abs().mean(dim=(0, -1), keepdim=True) / 2"
'''
SWAP = "torch.stack((x[..., 1::2], x[..., ::2]), -1).flatten(-2)"


@pytest.fixture(scope="module")
def package(package_of):
    return package_of(f'{SPECS}\n[swap]\nformula = "{SWAP}"\n[total]\nformula = "(x * y).sum(-1)"')


@pytest.mark.share(6)
@pytest.mark.parametrize("name", tomllib.loads(SPECS))
def test_matches_eager(package, name):
    report = package.validate(name)
    assert report.ok and report.gradients, "\n".join(report.lines())


def test_a_packed_gradient_is_written_by_one_kernel(package):
    gates, bias, cell = torch.randn(64, 256, requires_grad=True), torch.randn(256), torch.randn(64, 64)

    def both():
        torch.autograd.grad(package.ops.lstm_cell(gates, bias, cell), gates, (cell, cell))

    names = [launch.name for launch in launches_of(package.ops, both)]
    assert names == ["lstm_cell_linear", "_lstm_cell_backward_linear"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("start", [0, 1, 2, 3])
def test_interleaved_elements_at_any_offset(package, ops, dtype, start):
    whole = torch.randint(0, 100, (9, 72), device=DEVICE).mul(randn(9, 72) > 0).to(dtype)
    x = whole[:, start : start + 68]
    assert_identical(package.ops.swap(x), eval(SWAP))
    assert_identical(ops.maximum(x[:, ::4], x[:, 3::4]), torch.maximum(x[:, ::4], x[:, 3::4]))
    out = whole.clone()
    package.ops.swap(x, out=out[:, start : start + 68])
    whole[:, start : start + 68] = eval(SWAP)
    assert_identical(out, whole)


def test_interleaved_elements_move_in_vectors(package):
    (kernel,) = compiled(package.ops, lambda: package.ops.swap(torch.empty(64, 128, dtype=torch.bfloat16)))
    assert max(access_widths(kernel, "ld")) == max(access_widths(kernel, "st")) == 16


def test_in_place_when_a_result_reads_other_elements(package):
    x = randn(40, 64)
    expected = eval(SWAP)
    assert package.ops.swap_(x) is x
    assert_identical(x, expected)


def test_overlapping_gradients_of_a_half_are_rounded_once(package_of):
    f = package_of('[f]\nformula = "x[1:] * 257 - x[:-1] * 256"').ops.f
    x = randn(4, dtype=torch.bfloat16).requires_grad_()
    assert torch.autograd.grad(f(x).sum(), x)[0].tolist() == [-256, 1, 1, 256]


def test_a_view_beside_a_parameter_that_is_given_a_number(package_of):
    x = randn(4).requires_grad_()
    assert torch.autograd.grad(package_of('[f]\nformula = "x[::2] * k"').ops.f(x, 3).sum(), x)[0][2] == 3


@pytest.mark.parametrize("shape", [(10_003,), (3, 4096), (3, 4099), (127,), (40, 1000)])
def test_row_sums_of_any_length_are_exact(package, shape):
    x = torch.randint(-9, 9, (*shape[:-1], shape[-1] + -shape[-1] % 8), device=DEVICE).float()[
        ..., : shape[-1]
    ]
    assert_identical(package.ops.total(x, x), (x * x).sum(-1))


def test_a_sum_of_odd_length_loads_vectors(package):
    x = torch.empty(100_003)
    assert 16 in access_widths(compiled(package.ops, lambda: package.ops.total(x, x))[0], "ld")


def test_under_torch_compile_with_dynamic_shapes(package):
    compiled_op = torch.compile(package.ops.lstm_cell, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, width in ((3, 8), (5, 12)):
        inputs = [
            randn(*shape).requires_grad_() for shape in ((rows, 4 * width), (4 * width,), (rows, width))
        ]
        found = [
            torch.autograd.grad(sum(f(*inputs)).sum(), inputs) for f in (compiled_op, package.ops.lstm_cell)
        ]
        torch.testing.assert_close(*found)


def test_a_shape_that_does_not_suit_is_named(package):
    with pytest.raises(ValueError, match=r"lstm_cell\(\): the formula unpacks 4 pieces of 'gates'"):
        package.ops.lstm_cell(randn(2, 6), randn(6), randn(2, 2))


@pytest.mark.parametrize("count", [1, 3, 96, 1000, 30_001])
def test_a_mean_is_rounded_once(package_of, count):
    mean = package_of('[f]\nformula = "x.mean(-1)"').ops.f
    assert mean(torch.ones(2, count, device=DEVICE)).tolist() == [1, 1]
    assert mean(torch.ones(2, 0, device=DEVICE)).isnan().all()


def test_a_summing_kernel_keeps_its_constants_on_triton_3_6(package_of):
    """`launch/arguments.py` has the cause. Its rule is checked too, as that can be done on any version."""
    f = package_of('[f]\nformula = "torch.stack([(x * y)[::2], (x - y)[::2]])"').ops
    x, y = torch.empty(256, requires_grad=True), torch.empty(1, requires_grad=True)

    def both():
        f.f(x, y).backward(torch.empty(2, 128))

    def check(tree):
        inner = [each for each in tree if isinstance(each, tuple)]
        if any(inner) and len(inner) < len(tree):
            assert not isinstance(tree[-1], tuple) and not hasattr(tree[-1], "value_in")
        for each in inner:
            check(each)

    _, summed, *_ = launches_of(f, both)
    check(summed.arguments[1:])
    assert compiled(f, both)[1].name == "_f_backward_summed"


@pytest.mark.parametrize("shape", [(20_003,), (3, 8_200)])
def test_a_sum_that_passes_through_the_cache(package_of, monkeypatch, shape):
    ops = package_of('[f]\nformula = "(x * y).sum(-1)"').ops
    monkeypatch.setattr(
        importlib.import_module(f"{ops.__package__}._runtime.planning.summed.layout"), "CACHE_BYTES", 0
    )
    x, y = (randn(*shape) * 4).round(), (randn(shape[-1]) * 4).round()
    assert torch.equal(ops.f(x, y), (x * y).sum(-1))


@pytest.mark.share(4)
@pytest.mark.parametrize(
    ("formula", "x", "y"),
    [
        ("(x.reshape(-1, 4) * y).reshape(x.shape)", (6, 8), (12, 1)),
        ("(x * y.unsqueeze(-1)).flatten(-2).relu()", (5, 3, 4), (5, 3)),
        ("x.view(6, 4, 2).transpose(2, 1).reshape(6, 8)[:, 4:] * y", (6, 8), (4,)),
        ("x * y.repeat_interleave(2, dim=-1)", (3, 8), (3, 4)),
        ("x * y.repeat(3, 2)", (3, 8), (4,)),
        ("(x * y).repeat(1, 2)[:, 1::2]", (3, 8), (3, 1)),
        ("x[:, None].expand(-1, 2, 8).reshape(6, 8) + y", (3, 8), (6, 1)),
        ("(x * y.expand_as(x)).flatten().mean()", (3, 8), (3, 1)),
        ("y.expand(len(x), -1).sum(axis=0, keepdims=True)", (3, 8), (1, 8)),
        ("torch.cat((x.T.flatten(), y.mT.movedim(0, 1).flatten()))", (3, 8), (2, 4)),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_views_that_eager_copies_take_one_kernel(package_of, monkeypatch, formula, x, y, transposed):
    ops = package_of(f'[f]\nsignature = "x: Tensor, y: Tensor"\nformula = "{formula}"').ops
    x = randn(*x[::-1]).permute(*range(len(x))[::-1]) if transposed and "view" not in formula else randn(*x)
    x, y = x.requires_grad_(), randn(*y).requires_grad_()
    expected = eval(formula)
    grad = torch.randn_like(expected)

    def with_gradients(result, *inputs):
        found = torch.autograd.grad(result, inputs, grad.to(result.device), materialize_grads=True)
        return [each.cpu() for each in (result, *found)]

    expected = with_gradients(expected, x, y)
    torch.testing.assert_close(with_gradients(ops.f(x, y), x, y), expected)
    x, y = (each.detach().cpu().requires_grad_() for each in (x, y))
    assert len(launches_of(ops, lambda: ops.f(x.data, y.data))) == 1 + ("cat" in formula)
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    fallback = package_of(f'[g]\nsignature = "x: Tensor, y: Tensor"\nformula = "{formula}"').ops.g
    torch.testing.assert_close(with_gradients(fallback(x, y), x, y), expected)


@pytest.mark.parametrize(("index", "value"), [("n", True), ("y.shape", 0)])
def test_an_index_that_torch_would_gather_by_is_refused(package_of, index, value):
    f = package_of(f'[f]\nsignature = "x: Tensor, y: Tensor, n: Scalar"\nformula = "x[:, {index}]"').ops.f
    with pytest.raises(TypeError, match="must be an int"):
        f(randn(4, 4), randn(1, 3, 1), value)


@pytest.mark.parametrize(
    "formula", ["(x + y).flatten()", "(x + y).view(len(x), 2, 2)", "(x * y).repeat(2, 1)"]
)
def test_an_empty_batch_with_a_broadcast_operand(package_of, formula):
    x, y = randn(0, 4).requires_grad_(), randn(4).requires_grad_()
    result = package_of(f'[f]\nformula = "{formula}"').ops.f(x=x, y=y)
    assert result.shape == eval(formula).shape
    assert torch.autograd.grad(result.sum(), y)[0].tolist() == [0] * 4


def test_the_gradient_of_sliced_heads_is_laid_out_as_the_heads_are(ops):
    """Or autograd would have to copy it, to undo the transpose."""
    x = randn(2, 5, 3, 8).requires_grad_().transpose(1, 2)
    (grad,) = torch.autograd.grad(ops.rotary(x, randn(5, 4), randn(5, 4)), x, x)
    assert grad.stride() == x.stride()


@pytest.mark.parametrize(
    ("formula", "margins"),
    [
        ("x[:, :-1] * 2", 1),
        ("x[1:-1, 2:].t().sin()", 3),
        ("x.view(-1)[3:].flip(0) * 2", 1),
        ("x[::2] * 2", 0),
    ],
)
def test_the_gradient_of_a_large_slice_gets_zeros_only_round_it(package_of, monkeypatch, formula, margins):
    own = Formula(formula, x=(12, 20))
    ops = package_of(specs({"f": own})).ops
    monkeypatch.setattr(f"{ops.__package__}._runtime.planning.core.margins.FEWEST_ELEMENTS", 200)
    assert_like_eager(ops.f, own, own.tensors())
    names = [kernel.name for kernel in kernels_of(ops, "f", own.tensors(torch.float32))]
    assert sum("zeros" in name for name in names) == margins
