"""Formulas that are also plain Python, so that eager PyTorch can run the same text as the oracle."""

import os
from typing import NamedTuple
from unittest.mock import patch

import tomlkit
import torch
from conftest import DEVICE

from gemsgen.bench.cases import as_python
from support.ahead_of_time import compiled


class Index(NamedTuple):
    shape: tuple[int, ...]
    end: int
    start: int = 0
    is_distinct: bool = False


class Formula:
    """`inputs` has a shape for each float tensor, and an `Index` for each tensor of integers."""

    def __init__(self, text, **inputs):
        self.text, self.inputs = text.replace("; ", "\n"), inputs

    def eager(self, *tensors):
        scope = {"torch": torch, "F": torch.nn.functional, "inf": torch.inf}
        exec(as_python("f", self.inputs, self.text.splitlines()), scope)
        return scope["f"](*tensors)

    def tensors(self, dtype=torch.float64, is_reversed=False):
        """`is_reversed` gives them their dimensions in the opposite order in memory."""

        def made(given):
            if not isinstance(given, Index):
                return torch.randn(given, dtype=torch.float64).to(dtype)
            if given.is_distinct:
                return torch.randperm(given.end)[: torch.Size(given.shape).numel()].view(given.shape)
            return torch.randint(given.start, given.end, given.shape)

        found = [made(each).to(DEVICE) for each in self.inputs.values()]
        return [reversed_in_memory(each) for each in found] if is_reversed else found


def reversed_in_memory(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def specs(formulas):
    def table(formula):
        return {"signature": ", ".join(f"{name}: Tensor" for name in formula.inputs), "formula": formula.text}

    return tomlkit.dumps({name: table(each) for name, each in formulas.items()})


def with_gradients(function, tensors, order=1):
    """The results, and then the gradients up to that order of a sum that weighs them unevenly."""
    tensors = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
    leaves, last = [each for each in tensors if each.requires_grad], function(*tensors)
    found = last = list(last) if isinstance(last, tuple) else [last]
    for step in range(order):
        if live := [each for each in last if each.requires_grad]:
            weights = [
                (torch.arange(t.numel(), device=t.device).view(t.shape).cos() * 8).round() / 8 for t in live
            ]
            total = sum(
                (each.sin() if step + 1 < order else each).mul(w).sum()
                for each, w in zip(live, weights, strict=True)
            )
            last = torch.autograd.grad(total, leaves, create_graph=step + 1 < order, materialize_grads=True)
            found = [*found, *last]
    return found


def moving_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_like_eager(op, formula, tensors, order=1):
    got, expected = (with_gradients(each, tensors, order) for each in (op, formula.eager))
    torch.testing.assert_close(got, expected, equal_nan=True)
    if expected[0].numel() and expected[0]._base is None:
        assert moving_strides(got[0]) == moving_strides(expected[0])


def assert_all_forms(ops, name, formula):
    """Kernels in two layouts, the eager fallback with second derivatives, and vmap."""
    op = getattr(ops, name)
    for is_reversed in (False, True):
        assert_like_eager(op, formula, formula.tensors(is_reversed=is_reversed))
    with patch.dict(os.environ, GEMSGEN_BACKEND="auto"):
        assert_like_eager(op, formula, [each.cpu() for each in formula.tensors()], order=2)
    batch = [torch.stack(each) for each in zip(formula.tensors(), formula.tensors(), strict=True)]

    def one_by_one(*tensors):
        samples = [formula.eager(*each) for each in zip(*tensors, strict=True)]
        is_several = isinstance(samples[0], tuple)
        return tuple(map(torch.stack, zip(*samples, strict=True))) if is_several else torch.stack(samples)

    torch.testing.assert_close(
        with_gradients(torch.vmap(op), batch), with_gradients(one_by_one, batch), equal_nan=True
    )


def assert_halves_are_close(ops, name, formula):
    """Each result is within a rounding or two of the exact one for the same inputs."""
    tensors = formula.tensors(torch.bfloat16)
    got = with_gradients(getattr(ops, name), tensors)
    exact = with_gradients(
        formula.eager, [each.double() if each.is_floating_point() else each for each in tensors]
    )
    assert [each.dtype for each in got] == [each.dtype for each in with_gradients(formula.eager, tensors)]
    torch.testing.assert_close(
        [each.double() for each in got], [each.double() for each in exact], rtol=2**-7, atol=1e-4
    )


def kernels_of(ops, name, tensors):
    """The kernels of a forward and a backward pass on CPU tensors, compiled for a GPU."""

    def both_ways():
        leaves = [each.cpu().requires_grad_(each.is_floating_point()) for each in tensors]
        results = getattr(ops, name)(*leaves)
        results = [
            each for each in (results if isinstance(results, tuple) else [results]) if each.requires_grad
        ]
        torch.autograd.backward(results, [torch.empty_like(each) for each in results])

    return compiled(ops, both_ways)
