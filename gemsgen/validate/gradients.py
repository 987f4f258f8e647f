"""Checks an op's gradients against eager autograd, as if they were the results of another op."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from ..spec.op_spec import Tolerance
from . import samples
from .case import Case
from .eager_formula import result_names
from .oracle import Arguments, Oracle, Results
from .trial import Fault, Outcome, Trial
from .twins import widen

_SAME_FUNCTION = Tolerance(rtol=1e-4, atol=1e-6)


def _pulled_back(
    function: Callable[[Arguments], Results], arguments: Arguments, names: Sequence[str]
) -> Results:
    """Returns the named tensors' gradients. `arguments` holds the incoming ones as "grad 0" and so on."""
    own = {name: value for name, value in arguments.items() if not name.startswith("grad ")}
    leaves = {name: own[name].detach().requires_grad_() for name in names}
    with torch.enable_grad():
        pairs = [(r, arguments[f"grad {i}"]) for i, r in enumerate(function(own | leaves)) if r.requires_grad]
    if not pairs:
        return tuple(torch.zeros_like(leaf) for leaf in leaves.values())
    results, grads = [result for result, _ in pairs], [grad.to(result.dtype) for result, grad in pairs]
    return torch.autograd.grad(results, list(leaves.values()), grads, materialize_grads=True)


class GradientOracle(Oracle):
    is_gradient = True

    def __init__(self, forward: Oracle, names: Sequence[str]) -> None:
        self.op, self.ops, self._reference = forward.op, forward.ops, forward._reference
        self._forward, self.names = forward, names

    def expected(self, arguments: Arguments) -> Results:
        if self._reference:
            return _pulled_back(self._forward.expected, arguments, self.names)
        wide = self.widened(arguments, torch.float32)
        return tuple(grad.to(arguments[name].dtype) for name, grad in zip(self.names, wide, strict=True))

    def widened(
        self, arguments: Arguments, least: torch.dtype, dtypes: Mapping[str, torch.dtype] | None = None
    ) -> Results:
        wide = {name: widen(value, least) for name, value in arguments.items()}
        dtypes = {name: arguments[name].dtype for name in self.names}
        return _pulled_back(lambda own: self._forward.widened(own, least, dtypes), wide, self.names)

    def reading_results(self, arguments: Arguments) -> Iterator[Oracle]:
        return (GradientOracle(each, self.names) for each in self._forward.reading_results(arguments))


class GradientTrial(Trial):
    def __init__(self, ops: ModuleType, oracle: GradientOracle, device: torch.device) -> None:
        super().__init__(ops, oracle, device)
        self._names = oracle.names

    def wrong_elements(
        self, arguments: Arguments, index: int, got: torch.Tensor, eager: torch.Tensor
    ) -> torch.Tensor:
        """The backward pass of an op with a reduction can read a result in place of recomputing it."""
        wrong = super().wrong_elements(arguments, index, got, eager)
        if self._oracle.runs_formula and (wrong & eager.isnan()).any():
            # Where one of eager's own steps overflows, eager gives no measure of how close a gradient can be.
            exact = self._oracle.exact(arguments, got.dtype)[index].to(got.device)
            wrong &= ~(eager.isnan() & exact.isfinite())
        for other in self._oracle.reading_results(arguments) if self._oracle.has_sums and wrong.any() else ():
            trial = Trial(self._ops, other, self._device)
            if not trial.wrong_elements(arguments, index, got, other.expected(arguments)[index]).any():
                return torch.zeros_like(wrong)
        return wrong

    def _subject(self, index: int) -> str:
        return f"the gradient of {self._names[index]}"

    def call(self, name: str, arguments: Arguments, *last: Any, **extra: Any) -> Results:
        forward = super().call
        try:
            return _pulled_back(lambda own: forward(name, own), arguments, self._names)
        except Fault:
            raise
        except Exception as error:
            raise Fault(f"its backward pass raised {type(error).__name__}: {error}") from error


def _differentiated(
    forward: Oracle, arguments: Arguments, names: Sequence[str]
) -> tuple[GradientOracle, Results]:
    """Eager's gradients. Tensors for which eager has none, such as a loss's weight, are left out."""
    try:
        oracle = GradientOracle(forward, names)
        return oracle, oracle.expected(arguments)
    except RuntimeError as error:
        refused = re.search(r"not differentiable with respect to argument '(\w+)'", str(error))
        if not refused or refused[1] not in names or len(names) == 1:
            raise
        return _differentiated(forward, arguments, [name for name in names if name != refused[1]])


def check_gradients(ops: ModuleType, forward: Oracle, device: torch.device, case: Case) -> Outcome:
    arguments = case.build(forward.op, device)
    names = [
        name for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()
    ]
    if not names:
        return Outcome("not compared", case.describe(), "no argument can have a gradient")
    try:
        for index, result in enumerate(forward.expected(arguments)):
            values = samples.random_values(result.dtype, (-2, 2), result.numel(), 50 + index)
            arguments[f"grad {index}"] = values.view(result.shape).to(result.device)
        # A tensor that is both updated and returned is among the results twice, and gets one gradient.
        written = result_names(forward.op)
        for index in (i for i, name in enumerate(written) if name and name in written[:i]):
            arguments[f"grad {index}"].zero_()
        oracle, expected = _differentiated(forward, arguments, names)
    except Exception as error:
        return Outcome("not compared", case.describe(), f"{type(error).__name__}: {error}")
    is_empty = any(torch.is_tensor(value) and not value.numel() for value in arguments.values())
    if is_empty and any(each.isnan().any() for each in expected):
        return Outcome("not compared", case.describe(), "eager's gradient is NaN, although it sums no terms")
    outcome = GradientTrial(ops, oracle, device).judge(case, arguments, expected)
    op = forward.op
    if outcome.verdict == "passed" or not op.reference or op.grad:
        return outcome

    def agrees(inputs: Arguments, **changes: Any) -> bool:
        other = GradientOracle(Oracle(replace(op, **changes), forward.ops), oracle.names)
        with suppress(Exception):  # the formula may refuse a call that the reference takes
            return GradientTrial(ops, other, device).check(inputs) is None
        return False

    # A derived gradient has to match autograd on the formula. The reference's gradient is another expression,
    # which saturates and overflows elsewhere, so it only has to agree loosely, as the same function.
    if not agrees(arguments, reference=""):
        return outcome
    if agrees(arguments, tolerance=_SAME_FUNCTION):
        return Outcome("passed", case.describe())
    beside = dict(arguments)
    for position, name in enumerate(names, 1):
        low, high = op.domain.get(name, (-20, 20))
        inside = widen(arguments[name], torch.float32).clamp(low, max(low, high - 2**-10))
        beside[name] = inside + min(2**-10, high - low) / (position + 0.3)
    if not agrees(beside, tolerance=_SAME_FUNCTION):
        return outcome
    hint = f"the gradient differs from that of {op.reference} at a kink or an overflow; `grad` can set it"
    return replace(outcome, verdict="warned", detail=f"{hint}: {outcome.detail}, for {outcome.input}")
