"""Cuts a shape into regions in which no tensor has a ragged dimension, so that a launch can take each.

`scale.repeat_interleave(16)[:40]` is two whole blocks and a remainder. Its regions are `[:32]` and `[32:]`.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

from ..shapes import subdimensions
from ..shapes.meta import Meta
from ..shapes.view_steps import Slice

Region = tuple[Slice, ...]  # a slice for each dimension that is cut

# Along one dimension. Blocks that are shifted against each other never line up, and would need a cut each.
MOST_SLICES = 8


def of(shape: tuple[int, ...], tensors: Iterable[Meta]) -> list[Region]:
    """The regions of `shape`, to which all the tensors broadcast. With nothing to cut, there is one."""
    tensors = [tensor for tensor in tensors if tensor.subdimensions]
    along = (_slices(tail, size, tensors) for tail, size in enumerate(reversed(shape)))
    return list(product(*(slices for slices in along if len(slices) > 1)))


def _slices(tail: int, size: int, tensors: Iterable[Meta]) -> list[Slice]:
    """Cuts one dimension at each ragged place. A cut for one tensor can leave another one ragged."""
    spanning = [tensor for tensor in tensors if tail < len(tensor.shape) and tensor.shape[-1 - tail] == size]
    found: list[Slice] = []
    pending = [(0, size)]
    while pending:
        start, length = pending.pop()
        for tensor in spanning:
            if (even := subdimensions.even_length(tensor.subdimensions[-1 - tail], start, length)) < length:
                pending += [(start + even, length - even), (start, even)]
                if len(found) + len(pending) > MOST_SLICES:
                    raise subdimensions.needs_copy(tensor)
                break
        else:
            found.append(Slice(tail, start, length))
    return found
