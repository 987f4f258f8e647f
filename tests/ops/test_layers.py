"""The formulas that people fuse by hand match eager, and each is one kernel each way."""

import tomllib

import pytest
import torch
from conftest import DEVICE
from support.ahead_of_time import access_widths, compiled, launches_of

from gemsgen.bench import layers
from gemsgen.bench.cases import Input
from gemsgen.runtime.planning.pointwise import layout

SPECS = layers.SPECS.read_text()
NAMES = list(tomllib.loads(SPECS))


@pytest.mark.share(18, always={"snake_beta"})
@pytest.mark.parametrize("name", NAMES)
def test_matches_eager(layer_package, name):
    layer_package.assert_valid(name)


@pytest.mark.parametrize("name", NAMES)
def test_is_one_wide_kernel_at_its_real_shape(layer_package, name):
    (case,) = (case for case in layers.cases(layer_package.entries) if case.op == name)
    arguments = [torch.empty(a.view.shape, dtype=a.dtype) if type(a) is Input else a for a in case.arguments]
    named = zip(layer_package.entries[name].parameters, arguments, strict=True)
    leaves = [value.requires_grad_() for parameter, value in named if parameter.name in case.trained]

    def both():
        result = getattr(layer_package.ops, name)(*arguments)
        if leaves:
            torch.autograd.grad(result, leaves, result)

    pairs = zip(launches_of(layer_package.ops, both), compiled(layer_package.ops, both), strict=True)
    kernels = [(launch.arguments[-1], kernel) for launch, kernel in pairs if "_partials_" not in kernel.name]
    assert len(kernels) == 1 + bool(leaves)
    if arguments[0].numel() > 10_000:
        for space, kernel in kernels:
            # A launch that would leave the GPU idle can have a thread for each element instead.
            is_small = hasattr(space, "vectors") and space.count.value <= layout.IDLE
            assert is_small or 16 in access_widths(kernel, "ld") + access_widths(kernel, "st")


@pytest.mark.parametrize(
    ("name", "sizes", "passes"),
    [
        ("swiglu", [(64, 512)] * 2, 0),
        ("bias_gelu_tanh", [(2048, 512), (512,)], 1),
        ("adaln_modulate", [(4, 512, 384), (4, 1, 384), (4, 1, 384)], 1),
        ("dynamic_tanh", [(2048, 512), (1,), (512,), (512,)], 2),
        ("snake_beta", [(4, 32, 2048), (1, 32, 1), (1, 32, 1)], 1),
    ],
)
def test_one_wide_kernel_and_small_partial_sums(layer_package, name, sizes, passes):
    inputs = [torch.empty(size, dtype=torch.bfloat16, requires_grad=True) for size in sizes]

    def both():
        result = getattr(layer_package.ops, name)(*inputs)
        torch.autograd.grad(result, inputs, torch.empty_like(result))

    _, backward, *later = launches_of(layer_package.ops, both)
    assert len(later) == passes
    for launch in later:
        space = launch.arguments[-1]
        assert "partials" in launch.name and space.rows.value * space.columns.value < inputs[0].numel() / 8
    kernel = compiled(layer_package.ops, both)[1]
    assert kernel.name.startswith(f"_{name}_backward")
    assert 16 in access_widths(kernel, "ld") and 16 in access_widths(kernel, "st")


PARTIAL_ROTATION = '''
[f]
signature = "x: Tensor, bias: Tensor, cos: Tensor, sin: Tensor"
formula = """
x = (x + bias).unflatten(-1, (-1, 64))
a, b, rest = x[..., :16], x[..., 16:32], x[..., 32:]
torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
"""
'''


def test_pieces_of_several_shapes_write_one_gradient(package_of):
    """Only kernels run, and the pieces of the bias's gradient that have one shape share a later pass."""
    own = package_of(PARTIAL_ROTATION).ops
    x, bias = (
        torch.empty(size, dtype=torch.bfloat16, requires_grad=True) for size in ((4096, 2048), (2048,))
    )
    angles, results = torch.empty(4096, 1, 16, dtype=torch.bfloat16), []
    launches_of(own, lambda: results.append(own.f(x, bias, angles, angles)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        launches = launches_of(own, lambda: torch.autograd.grad(results, (x, bias), results))
    assert ["partials" in launch.name for launch in launches] == [False, False, True, True]
    assert not {"aten::add", "aten::fill_", "aten::copy_"} & {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "formula",
    [
        "torch.cat([x * y]), x * 2",
        "x * 2, torch.cat([x * y], dim=1)",
        "torch.cat([x + y]), (x * y).flatten()",
        "torch.cat([x * y]), torch.cat([x.sin()])",
        "torch.cat([x * y, x + y]), x * 2",
        "torch.stack([x * y]), x * 2",
    ],
)
def test_a_cat_beside_a_result_of_another_shape(package_of, formula):
    """A cat of one tensor is what a model's empty cache gives. Most of these shapes would broadcast."""
    own = package_of(f'[f]\nformula = "{formula}"').ops
    x, y = (torch.randn(rows, 8, device=DEVICE, requires_grad=True) for rows in (1, 3))
    actual, expected = own.f(x=x, y=y), eval(formula, {"torch": torch, "x": x, "y": y})
    grads = [torch.randn_like(each) for each in expected]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, y), grads) for each in (actual, expected)))
