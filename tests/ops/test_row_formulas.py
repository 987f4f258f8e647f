"""The formulas of `bench --rows` at small shapes, against the same lines in eager PyTorch."""

import importlib
from dataclasses import replace

import pytest
import torch
from conftest import DEVICE
from support.ahead_of_time import access_widths, compiled, launches_of, stack_bytes
from torch.testing import assert_close
from triton.backends.compiler import GPUTarget

from gemsgen.bench import rows

CASES = {case.name: replace(case, device=DEVICE.type) for case in rows.formulas(small=True)}


@pytest.fixture(scope="module")
def package(package_of):
    return package_of(rows.SPECS.read_text())


def widened(arguments):
    return [a.float() if torch.is_tensor(a) and a.is_floating_point() else a for a in arguments]


def with_gradients(package, case, function, arguments):
    """The results, and then the gradients that the case asks for. No dtype rounds the upstream ones."""
    named = dict(zip((p.name for p in package.entries[case.op].parameters), arguments, strict=True))
    leaves = {name: named[name].detach().requires_grad_() for name in case.trained}
    results = function(*(named | leaves).values())
    results = results if isinstance(results, tuple) else (results,)
    if not leaves:
        return results
    upstream = [
        (torch.arange(r.numel(), device=DEVICE) * 5 % 13 / 4 - 1).view(r.shape).to(r) for r in results
    ]
    return (*results, *torch.autograd.grad(results, list(leaves.values()), upstream))


@pytest.mark.parametrize("backend", ["kernel", "fallback"])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager_in_float32(package, monkeypatch, name, backend):
    case = CASES[name]
    if backend == "fallback":
        monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    arguments = widened(case.make())
    got, expected = (
        with_gradients(package, case, f, arguments) for f in (getattr(package.ops, name), case.eager)
    )
    assert_close(got, expected)


@pytest.mark.parametrize("name", CASES)
def test_is_as_accurate_as_eager_in_a_models_dtypes(package, name):
    """In bfloat16 the largest error is at most eager's, plus one rounding of the largest value."""
    case = CASES[name]
    arguments = case.make()
    got, eager = (
        with_gradients(package, case, f, arguments) for f in (getattr(package.ops, name), case.eager)
    )
    exact = with_gradients(package, case, case.eager, widened(arguments))
    for ours, theirs, true in zip(got, eager, exact, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype is torch.float32:
            assert_close(ours, true)
            continue
        our_error, their_error = ((each.float() - true.float()).abs().max() for each in (ours, theirs))
        assert our_error <= their_error + (2**-8 * true.abs().max() if ours.dtype is torch.bfloat16 else 0)


def halves(*shapes):
    return [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]


def test_a_norm_before_an_interleaved_rotation_stores_vectors(package):
    angles = torch.empty(64, 1, 64)
    arguments = *halves((2, 64, 8, 128), (128,)), angles, angles
    (kernel,) = compiled(package.ops, lambda: package.ops.qk_norm_rope_interleaved(*arguments))
    assert set(access_widths(kernel, "st")) == {16}


def test_quantising_by_groups_loads_each_input_once(package):
    (kernel,) = compiled(package.ops, lambda: package.ops.swiglu_group_fp8(*halves((64, 512), (64, 512))))
    assert access_widths(kernel, "ld") == [16] * 4  # a thread has two vectors of each


def test_a_tile_that_spills_has_a_smaller_one_that_does_not(package, tmp_path):
    runtime = f"{package.ops.__package__}._runtime.launch"
    compilation, launchers = (importlib.import_module(f"{runtime}.{n}") for n in ("compilation", "launchers"))
    launch, _ = launches_of(package.ops, lambda: package.ops.jsd_distill_loss(*halves(*[(128, 32768)] * 2)))
    kernels = (compilation.compile_launch(e, GPUTarget("cuda", 90, 32)) for e in (launch, launch.smaller()))
    assert [stack_bytes(each, tmp_path) > launchers.MOST_STACK_BYTES for each in kernels] == [True, False]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_smaller_tile_gives_the_same_results(package, monkeypatch, steps):
    layout = importlib.import_module(f"{package.ops.__package__}._runtime.planning.rows.layout")
    shapes = layout._streamed_shapes
    monkeypatch.setattr(layout, "_streamed_shapes", lambda work: shapes(work)[steps:] or shapes(work))
    arguments = [torch.randn(2, 17000 + 8 * steps, device=DEVICE) for _ in "st"] + [0.5]
    case = CASES["jsd_distill_loss"]
    functions = package.ops.jsd_distill_loss, case.eager
    assert_close(*(with_gradients(package, case, each, arguments) for each in functions))
