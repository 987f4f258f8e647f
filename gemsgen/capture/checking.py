"""The option `check`: compares a call of an op with the steps that it replaces, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import GemsgenError
from . import effects, examples, naming
from .region import Region
from .steps import Steps

# An op is right if it is within this many roundings of the steps, by the norm of the whole tensor. Where
# terms cancel that is too strict, so it is also right if it is about as near as they are to the steps in
# float64.
ROUNDINGS, TIMES_EAGERS_ERROR = 8, 4


class Check:
    """The check of one region."""

    def __init__(
        self, region: Region, op: Callable[..., Any], arguments: Sequence[Any], steps: Callable[..., Any]
    ) -> None:
        self._title = f"the op {op.__name__}, for {naming.main_place(region) or 'a sum of gradients'},"
        self._name, self._steps = op.__name__, steps
        self._autocast = region.steps.autocast[region.computing[0]]
        is_trained = any(map(examples.needs_gradient, region.outputs))
        self._trained = [is_trained and examples.needs_gradient(each) for each in region.inputs]
        self._names = list(map(naming.parameter, region.inputs))
        self._updated = list(map(region.inputs.index, region.updated))
        values = examples.tensors_in([examples.of(each) for each in (*region.inputs, *region.nodes)])
        self._rounding = max((torch.finfo(t.dtype).eps for t in values if t.is_floating_point()), default=0)
        places = [region.inputs.index(each) if each in region.inputs else None for each in arguments]
        constants = [each if place is None else None for each, place in zip(arguments, places, strict=True)]

        def by_op(*inputs: Any) -> Any:
            return op(*(c if p is None else inputs[p] for p, c in zip(places, constants, strict=True)))

        self._op = by_op

    def run(self, inputs: Sequence[Any]) -> None:
        """Raises an error that names the op, and the result or the gradient that is wrong."""
        # A checkpoint round the call must not count what these calls save.
        unseen = _disable_saved_tensors_hooks_during_tracing()
        with _disable_current_modes(), unseen, torch.enable_grad(), effects.under(self._autocast):
            ours, eager = dict(self._outcome(self._op, inputs)), dict(self._outcome(self._steps, inputs))
            for what, wanted in eager.items():
                if _distance(ours.get(what), wanted) <= self._allowed(wanted):
                    continue
                wide = [each.double() if _is_float(each) else each for each in inputs]
                true = dict(self._outcome(self._steps, wide))[what]
                error = _distance(ours.get(what), true)
                if error > TIMES_EAGERS_ERROR * _distance(wanted, true) + self._allowed(true):
                    raise GemsgenError(
                        f"{self._title} gives another {what} than the steps that it replaces: it is off by"
                        f" {error:.3g}, and the norm is {_distance(None, true):.3g}."
                        f' With options={{"exclude": ["{self._name}"]}} those steps stay in eager.'
                    )

    def _outcome(
        self, function: Callable[..., Any], inputs: Sequence[Any]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        own = [
            each.detach().requires_grad_(is_trained) if torch.is_tensor(each) else each
            for each, is_trained in zip(inputs, self._trained, strict=True)
        ]
        for index in self._updated:
            own[index] = own[index].clone()
        results = function(*own)
        yield from ((f"update of {self._names[index]}", own[index]) for index in self._updated)
        results = results if isinstance(results, tuple) else (results,)
        yield from ((f"result {index}", each.detach()) for index, each in enumerate(results))
        leaves = {i: each for i, each in enumerate(own) if self._trained[i]}
        if recorded := {index: each for index, each in enumerate(results) if each.requires_grad}:
            incoming = [_incoming(each, index) for index, each in recorded.items()]
            grads = torch.autograd.grad([*recorded.values()], [*leaves.values()], incoming, allow_unused=True)
            for index, grad in zip(leaves, grads, strict=True):
                if grad is not None:
                    yield f"gradient for its input {index} ({self._names[index]})", grad

    def _allowed(self, wanted: torch.Tensor) -> float:
        return ROUNDINGS * self._rounding * _distance(None, wanted.double().nan_to_num(0, 0, 0))


def before_first_call(module: GraphModule, steps: Steps, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Runs Dynamo's graph once in eager, which makes its checks, on copies of the inputs that it changes."""
    is_changed = [steps.is_written_after(each, each) for each in steps.position if each.op == "placeholder"]
    pending = [module]

    def run(*inputs: Any) -> Any:
        if pending:
            own = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in inputs]
            gpus = {each.device.index for each in examples.tensors_in(inputs) if each.is_cuda}
            unseen = _disable_saved_tensors_hooks_during_tracing()
            with torch.random.fork_rng(gpus), unseen, torch.set_grad_enabled(torch.is_grad_enabled()):
                module.forward(*(x.clone() if copy else x for x, copy in zip(own, is_changed, strict=True)))
            pending.clear()
        return compiled(*inputs)

    return run


def are_real(values: Sequence[Any]) -> bool:
    return all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in examples.tensors_in(values))


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def _incoming(result: torch.Tensor, index: int) -> torch.Tensor:
    """A gradient for a result. Its elements are exact in a half, so every run gets the same."""
    generator = torch.Generator(result.device).manual_seed(index)
    eighths = torch.randint(-8, 8, result.shape, generator=generator, device=result.device, dtype=torch.int8)
    return ((eighths + 0.5) / 8).to(result.dtype)


def _distance(got: torch.Tensor | None, wanted: torch.Tensor) -> float:
    """The norm of the difference, in which equal infinities and NaNs agree. None stands for zeros."""
    a, b = torch.zeros((), device=wanted.device) if got is None else got.double(), wanted.double()
    difference = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b)
    return float(difference.nan_to_num(torch.inf, torch.inf, torch.inf).norm())
