"""The formulas of `bench --rows` at small shapes, against the same lines in eager PyTorch."""

from dataclasses import replace

import pytest
import torch
from conftest import DEVICE
from torch.testing import assert_close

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
