"""The values that bring out faults in a reduction, and the values of a tensor that holds indices."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .samples import Domain, View, dense


@dataclass(frozen=True)
class Indices:
    count: int  # an index is below this, and not negative
    ignored: tuple[int, ...] = ()  # other values that an index can have, such as -100
    is_distinct: bool = False  # no index repeats, or failing that, none along any one dimension

    def drawn(self, dtype: torch.dtype, view: View, length: int, seed: int) -> torch.Tensor:
        """Random indices, among which the first, the last and the ignored ones are common."""
        generator = torch.Generator().manual_seed(seed)
        limits = torch.iinfo(torch.int8 if dtype.is_floating_point or dtype is torch.bool else dtype)
        count = min(self.count, limits.max)
        ends = torch.tensor([count - 1, 0, *(n for n in self.ignored if limits.min <= n <= limits.max)])
        values = torch.randint(count, (length,), generator=generator)
        values[1::3] = ends[torch.arange(len(values[1::3])) % len(ends)]
        if self.is_distinct:
            size = math.prod(view.shape)
            steps = dense(*view.shape).strides if size <= count else [1] * len(view.shape)
            places = torch.arange(length).as_strided(view.shape, view.strides, view.offset)
            turns = torch.arange(size).as_strided(view.shape, steps) % count
            values[places] = torch.randperm(count, generator=generator)[turns]
        return values.to(dtype)


def _masked(values: torch.Tensor) -> torch.Tensor:
    """Puts -inf in some elements, in a line along each dimension, and at the start of a row."""
    values = values.masked_fill(values < -3, -math.inf)
    for dim in range(values.ndim if values.ndim > 1 else 0):
        values.movedim(dim, -1)[(0,) * (values.ndim - 1)] = -math.inf
    if values.ndim:
        values[(-1,) * (values.ndim - 1)][: values.shape[-1] * 2 // 3] = -math.inf
    return values


def _spoiled(values: torch.Tensor) -> torch.Tensor:
    """Most rows stay finite, so they show a NaN that spreads too far. Two NaNs in one row are a tie."""
    flat = values.flatten().clone()
    for place, value in ((-1, math.nan), (-3, math.nan), (len(flat) // 2, math.inf), (1, -math.inf)):
        flat[place % len(flat)] = value
    return flat.view(values.shape)


TIES, MASKED, NEGATIVE = "ties", "rows of -inf", "negative values"
LARGE_MEAN, SPOILED = "a large mean", "a few NaNs"
# Each makes the values of the op's first tensor from ordinary ones.
PATTERNS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    TIES: lambda values: values.round().clamp(-2, 2),
    MASKED: _masked,
    NEGATIVE: lambda values: -1 - values.abs(),  # a padding of zeros would be the maximum
    LARGE_MEAN: lambda values: 1000 + values,
    SPOILED: _spoiled,
}


def patterned(name: str, view: View, storage: torch.Tensor, domain: Domain, position: int) -> torch.Tensor:
    """Gives a float tensor's storage a pattern. Ties need it in every tensor, and the others in the first."""
    if domain or not storage.is_floating_point() or 0 in view.shape or (position and name != TIES):
        return storage
    values = storage.as_strided(view.shape, view.strides, view.offset)
    values.copy_(PATTERNS[name](values))
    return storage
