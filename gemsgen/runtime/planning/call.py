"""What an op's `bind` function returns: the inputs that one call gives the body, and where its values go.

Wherever a dtype is asked for here, the `Meta` of a step of the formula can be given instead. It means the
dtype in which that step is computed, which is float32 for a half.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..shapes import meta
from ..shapes.meta import Meta


class Load(NamedTuple):
    """An input that the kernel reads with `load`, which converts it to `step`'s dtype."""

    source: Any  # a tensor's Meta, or the number that a call passes in a tensor's place
    step: Meta | torch.dtype | None = None  # if None, the dtype in which the source itself is computed

    @property
    def dtype(self) -> torch.dtype:
        if self.step is None:
            return meta.compute_dtype(meta.exact_dtype(self.source))
        return meta.computed_in(self.step)


def incoming(grad: Meta | None, step: Meta | torch.dtype | None = None) -> Load | None:
    """The `Load` for the gradient of one of several results. It is None if the loss does not use that one."""
    return None if grad is None else Load(grad, step)


class Scalar(NamedTuple):
    """A number that reaches the kernel at run time, in `step`'s dtype."""

    value: Any
    step: Meta | torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return meta.computed_in(self.step)


class Result(NamedTuple):
    """A tensor that a call computes. It takes one of the body's values, or one for each of its pieces.

    The result of a `cat` has pieces, and so has the gradient of an argument that is read through views.
    """

    meta: Any  # a Meta; in a backward pass, None if the gradient is not wanted
    # The views of the result that the values fill. A piece is None if this call's options leave it out.
    pieces: tuple[Meta | None, ...] = ()


class Destination(NamedTuple):
    """Where one of the body's values is written."""

    value: int  # the value's position among those that the body returns
    result: int  # the position in `Call.results`
    steps: tuple[Any, ...]  # the steps of `shapes/view_steps.py` that select the piece from the result


class Call(NamedTuple):
    body: Any  # the op's `@triton.jit` function, which computes one tile
    # For each of the body's parameters: a Load, a Scalar, or a compile-time constant such as a flag or a
    # dtype. An input is None if this call's options leave it out of the formula.
    inputs: Mapping[str, Any]
    results: Sequence[Result]
    # For a sum or a gradient: the shape of the body's values, which are summed down to their results' shapes.
    terms: Meta | None = None
    is_mean: bool = False  # each sum is divided by the number of its terms
    votes: bool = False  # the body branches on a test of its whole tile, so its warps wait for each other
    backward: Callable[..., Call] | None = None  # binds the backward kernel, given the incoming gradients

    def metas(self) -> dict[int, Meta]:
        """The results that are wanted, by their positions."""
        return {index: result.meta for index, result in enumerate(self.results) if result.meta is not None}

    def loads(self) -> dict[str, Load]:
        return {name: each for name, each in self.inputs.items() if type(each) is Load}

    def destinations(self) -> Iterator[Destination]:
        """Yields a destination for each of the body's values that this call wants."""
        value = 0
        for index, result in enumerate(self.results):
            paths = [piece.steps if type(piece) is Meta else None for piece in result.pieces] or [()]
            for steps in paths:
                if result.meta is not None and steps is not None:
                    yield Destination(value, index, steps)
                value += 1
