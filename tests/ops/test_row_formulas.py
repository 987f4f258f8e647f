"""The formulas of `bench --rows` at small shapes, against the same lines in eager PyTorch."""

import importlib
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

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


def planning(package, name):
    return importlib.import_module(f"{package.ops.__package__}._runtime.planning.{name}")


def with_usage(package, monkeypatch, usage):
    """Makes the planner ask `usage` about a launch, as it would ask the driver on a GPU."""
    executable = planning(package, "executable")
    device = executable.Device(132, usage=usage)
    monkeypatch.setattr(executable, "Device", Mock(return_value=device, of=lambda gpu: device))


def test_a_kernel_that_spills_is_planned_again(package, monkeypatch, tmp_path):
    compilation, tried = planning(package, "executable").launchers, []

    def usage(launch):
        kernel = compilation.compile_launch(launch.settled(), GPUTarget("cuda", 90, 32))
        tried.append(stack_bytes(kernel, tmp_path) > compilation.MOST_STACK_BYTES)
        return compilation.Usage(tried[-1], 1)

    with_usage(package, monkeypatch, usage)
    student, teacher = halves(*[(128, 32768)] * 2)
    *_, backward = launches_of(
        package.ops, lambda: package.ops.jsd_distill_loss(student.requires_grad_(), teacher).backward()
    )
    assert tried[-2:] == [True, False] and backward.arguments[0][0].COLUMNS == 8192


@pytest.mark.parametrize("resident", [1, 2])
def test_programs_that_loop_all_run_at_once(package, monkeypatch, resident):
    with_usage(package, monkeypatch, lambda launch: SimpleNamespace(spills=False, resident=resident))
    arguments = halves((8192 + resident, 1024 << resident), (1024 << resident,), (1024 << resident,))
    (launch,) = launches_of(package.ops, lambda: package.ops.layer_norm(*arguments))
    assert launch.programs == 132 * resident


@pytest.mark.parametrize("steps", [1, 2])
def test_a_smaller_tile_gives_the_same_results(package, monkeypatch, steps):
    layout = planning(package, "rows.layout")
    tiles = layout.tiles
    monkeypatch.setattr(layout, "tiles", lambda work: tiles(work)[steps:] or tiles(work))
    arguments = [torch.randn(2, 17000 + 8 * steps, device=DEVICE) for _ in "st"] + [0.5]
    case = CASES["jsd_distill_loss"]
    functions = package.ops.jsd_distill_loss, case.eager
    assert_close(*(with_gradients(package, case, each, arguments) for each in functions))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("layer_norm", [(5, 2304), (2304,), (2304,)]),
        ("layer_norm", [(37, 96), (96,), (96,)]),
        ("channels_first_layer_norm", [(2, 96, 5, 8), (96,), (96,)]),
    ],
)
def test_the_last_tile_to_try_gives_the_same_results(package, monkeypatch, name, shapes):
    with_usage(package, monkeypatch, lambda launch: SimpleNamespace(spills=True, resident=1))
    arguments = [*(torch.randn(shape, device=DEVICE) for shape in shapes), 0.5]
    case = CASES[name]
    functions = getattr(package.ops, name), case.eager
    assert_close(*(with_gradients(package, case, each, arguments) for each in functions))


def test_a_weight_for_each_channel_is_loaded_once_for_a_vector(package):
    arguments = *halves((16, 64, 64, 64), (64,), (64,)), 8
    (kernel,) = compiled(package.ops, lambda: package.ops.group_norm_silu(*arguments))
    assert access_widths(kernel, "ld").count(2) == 2 * access_widths(kernel, "st").count(16)
