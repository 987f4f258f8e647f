"""Checks an op that draws random numbers: by their statistics, and by forward and backward agreeing.

Each input holds one value throughout, so the elements of a result are draws from one distribution,
which has to be eager's. The differences between neighbours, and the results mixed with their gradients,
have to be distributed as eager's too. The elements of a row that is reduced count as one draw.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import torch

from . import compare, samples
from .case import GRADIENT, Case
from .oracle import Arguments, Oracle, Results
from .trial import Fault, Outcome, Trial
from .twins import widen

# Two sorted samples of n values may be shifted by this many times sqrt(n) places. That gives one false alarm
# in millions.
_SHIFT = 3.9
_REDRAWS = 10


def check_random(ops: ModuleType, oracle: Oracle, device: torch.device, case: Case) -> Outcome:
    trial, arguments = Trial(ops, oracle, device), case.build(oracle.op, device)
    for position, value in enumerate(filter(torch.is_tensor, arguments.values())):
        storage = samples.storage(value)
        storage.fill_(storage[position % len(storage)].item())
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            expected = oracle.expected(arguments)
        except Exception:
            return trial.run(case)  # `Trial.run` knows which calls have to raise
        try:
            _check(trial, oracle, arguments, expected, case.form == GRADIENT)
        except Fault as fault:
            return Outcome("failed", case.describe(), str(fault), "each tensor filled with one value")
    return Outcome("passed", case.describe(), size=sum(each.numel() for each in expected))


def _check(trial: Trial, oracle: Oracle, arguments: Arguments, expected: Results, backward: bool) -> None:
    def seeded(seed: int) -> Results:
        torch.manual_seed(seed)
        return trial.call(oracle.op.name, arguments)

    first, following = seeded(1), trial.call(oracle.op.name, arguments)
    for got, again, other, eager in zip(first, seeded(1), following, expected, strict=True):
        if fault := compare.layout_fault(got, eager, strides_too=False):
            raise Fault(fault)
        if not compare.same(got, again).all():
            raise Fault("it is not repeatable under torch.manual_seed")
        usual = got.flatten().float().median()
        if (got.float() != usual).sum() > 50 and not usual.isnan() and compare.same(got, other).all():
            raise Fault("two calls in a row draw the same numbers")
    wide = {name: widen(value, torch.float32) for name, value in arguments.items()}
    dtypes = {name: value.dtype for name, value in arguments.items() if torch.is_tensor(value)}

    def drawn() -> Iterator[tuple[str, torch.Tensor, torch.Tensor, float]]:
        ours = _statistics(lambda own: trial.call(oracle.op.name, own), arguments, backward)
        theirs = _statistics(lambda own: oracle.widened(own, torch.float32, dtypes), wide, backward)
        for (what, got, size), (_, eager, _) in zip(ours, theirs, strict=False):
            yield what, got, eager, size

    def is_one_draw(what: str, *samples: torch.Tensor) -> bool:
        """Whether each sample is one value throughout that changes from call to call, and so one draw."""
        if not all(compare.same(each, each.flatten()[:1].expand_as(each)).all() for each in samples):
            return False
        later = (pair for _ in range(_REDRAWS) for name, *pair, _ in drawn() if name == what)
        return any(not compare.same(a, b).all() for pair in later for a, b in zip(pair, samples, strict=True))

    # Eager's samples are computed in float32 or wider, while ours are rounded to the result's dtype.
    eps = max(torch.finfo(t.dtype).eps for t in (*first, torch.empty(0)) if t.is_floating_point())
    together = (
        max((each.length for each in oracle.reductions(arguments)), default=1) if oracle.op.summed else 1
    )
    for what, got, eager, size in drawn():
        if not _same_distribution(got, eager, 4 * eps * size, together) and not is_one_draw(what, got, eager):
            raise Fault(
                f"the distribution of {what} is not eager's: its mean and deviation are {got.mean():.4g}"
                f" and {got.std():.4g}, not {eager.mean():.4g} and {eager.std():.4g}"
            )


def _statistics(
    function: Callable[[Arguments], Results], arguments: Arguments, backward: bool
) -> Iterator[tuple[str, torch.Tensor, float]]:
    """Yields each sample to compare, as its description, its values, and the magnitude of their sources."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in arguments.items()
        if backward and torch.is_tensor(value) and value.is_floating_point()
    }
    for index, result in enumerate(function({**arguments, **leaves})):
        values = result.detach().double()
        yield f"output {index}", values, _size([values])
        for dim in (dim for dim, length in enumerate(values.shape) if length > 1):
            yield f"output {index}'s steps along dimension {dim}", values.diff(dim=dim), _size([values])
        if result.requires_grad:
            grads = torch.autograd.grad(
                result,
                list(leaves.values()),
                torch.ones_like(result),
                retain_graph=True,
                materialize_grads=True,
            )
            for name, grad in zip(leaves, grads, strict=True):
                if grad.shape == values.shape:
                    what = f"output {index} together with the gradient of {name}"
                    yield what, values + 0.7 * grad.double(), _size([values, grad])


def _size(tensors: Sequence[torch.Tensor]) -> float:
    return max(tensor.double().abs().nan_to_num(0, 0).max().item() for tensor in tensors)


def _same_distribution(a: torch.Tensor, b: torch.Tensor, rounding: float, together: int) -> bool:
    """Kolmogorov and Smirnov's test, where values that differ only by rounding count as equal.

    Each value can depend on others, in groups of `together`.
    """
    for dim in range(a.ndim):  # numbers that are broadcast have been drawn only once
        if a.shape[dim] > 1 and all((each.diff(dim=dim) == 0).all() for each in (a, b)) and a.max() > a.min():
            a, b = a.narrow(dim, 0, 1), b.narrow(dim, 0, 1)
    a, b = (each.flatten().nan_to_num(1e300, 1e299, -1e299).sort().values for each in (a, b))
    shift = math.ceil(_SHIFT * math.sqrt(len(a) * together))
    return bool(((a[:-shift] <= b[shift:] + rounding) & (b[:-shift] <= a[shift:] + rounding)).all())
