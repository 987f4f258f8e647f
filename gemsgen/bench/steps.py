"""A step is what gets timed: a forward call, and then the backward pass if the case trains anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import timing
from .cases import HOST_TRAINING, TRAINING, Case

Step = Callable[[], Any]


def leaves(case: Case, named: Mapping[str, Any]) -> list[torch.Tensor]:
    """Marks the arguments that get a gradient, and returns them."""
    every = case.group in (TRAINING, HOST_TRAINING)
    return [
        value.requires_grad_()
        for name, value in named.items()
        if (every or name in case.trained) and torch.is_tensor(value) and value.is_floating_point()
    ]


def with_backward(forward: Step, trained: Sequence[torch.Tensor]) -> Step:
    """Returns a step that gives the results and then the gradients of `trained`.

    Its first call makes the incoming gradients, and so is not one to measure.
    """
    if not trained:
        return forward
    given: list[torch.Tensor] = []

    def step() -> tuple[torch.Tensor, ...]:
        results = timing.as_tuple(forward())
        if not (recorded := [result for result in results if result.requires_grad]):
            return *results, *map(torch.zeros_like, trained)
        if not given:
            given.extend(_incoming(each, index) for index, each in enumerate(results) if each.requires_grad)
        return *results, *torch.autograd.grad(recorded, trained, given, materialize_grads=True)

    return step


def floor_bytes(
    named: Mapping[str, Any], results: Sequence[torch.Tensor], mutates: Sequence[str] = ()
) -> int:
    """Counts the bytes that a step has to move, from its arguments and from all that it returned."""
    trained = sum(torch.is_tensor(value) and value.requires_grad for value in named.values())
    # The backward pass reads the inputs again, and a gradient for each result.
    again = [*named.values(), *results[:-trained]] if trained else []
    unseen = [named[name] for name in mutates if not any(named[name] is each for each in results)]
    return timing.bytes_to_move([*named.values(), *results, *again, *unseen])


def _incoming(result: torch.Tensor, index: int) -> torch.Tensor:
    """Makes a result's gradient, in that result's order in memory.

    It is seeded, and exact in a half, so every implementation gets the same.
    """
    if result.ndim == 0:  # a 0 would hide a wrong gradient, and for a 1 a peer can skip a pass
        return torch.full_like(result, 0.75)
    generator = torch.Generator(result.device).manual_seed(1 + index)
    values = torch.randn(result.shape, generator=generator, device=result.device)
    return torch.empty_like(result).copy_(values.mul_(8).round_().div_(8))
