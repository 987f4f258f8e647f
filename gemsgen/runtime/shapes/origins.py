"""Where the elements of a tensor come from, if a body loads the tensor although no argument holds it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Formula:
    """A kernel computes each element from the element's offset, so the tensor takes no memory."""


POSITIONS = Formula()  # each element is its own offset, as in `torch.arange`


@dataclass(frozen=True)
class Noise(Formula):
    """Uniform random numbers. The tensor has the name of the argument that is their key."""

    stream: int  # from 1 up; each draw in a formula has a stream of its own


class MatmulInput(NamedTuple):
    tensor: Any  # the `Meta` of an argument, or of a view of an argument
    casts: tuple[torch.dtype, ...] = ()  # the dtypes that the tensor is converted to first, in order
    is_detached: bool = False

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = (self.tensor.dtype, *self.casts)[-1]
        return dtype


class Matmul(NamedTuple):
    """The tensor is a projection: the result of `F.linear`, which exists one block of rows at a time."""

    inputs: tuple[MatmulInput, ...]  # the input, the weight and any bias

    @property
    def shape(self) -> tuple[int, ...]:
        input, weight, *_ = self.inputs
        return (*input.tensor.shape[:-1], weight.tensor.shape[0])
