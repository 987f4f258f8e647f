"""Views that no strides can express, such as the reshape of a transposed or a broadcast tensor.

Eager copies these. Here a dimension can instead be made of several subdimensions, each a size and a stride,
listed fastest first. A subdimension with a stride of 0 repeats its element, and one with a negative stride
runs backwards. A launch splits such a dimension in the same way in all its tensors.

For a contiguous `x` of shape (2, 3), the one dimension of `x.t().flatten()` is ((2, 3), (3, 1)).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

import torch

from .meta import Meta, Subdimensions
from .strides import Ints


def of(value: Meta) -> tuple[Subdimensions, ...]:
    """The subdimensions of each dimension. An ordinary dimension has just one."""
    return value.subdimensions or tuple((pair,) for pair in zip(value.shape, value.strides, strict=True))


def offsets(value: Meta) -> torch.Tensor:
    """The offset of each element, as a tensor with at least one dimension."""
    found = torch.full(value.shape or (1,), value.offset)
    for tail, (length, parts) in enumerate(zip(value.shape[::-1], of(value)[::-1], strict=True)):
        place = torch.arange(length).view(length, *[1] * tail)
        for size, stride in parts:
            found, place = found + place % size * stride, place // size
    return found


def sliced(dimension: Subdimensions, start: int, length: int, step: int) -> tuple[Subdimensions, int] | None:
    """Slices one dimension, and returns its new subdimensions and the offset of its first element.

    Returns None if the slice divides a subdimension unevenly.
    """
    (size, stride), *slower = _joined(dimension) or [(1, 0)]
    if not slower:
        return ((length, stride * step),), start * stride
    block, first = start // size, start % size
    if first + (length - 1) * step < size:
        taken, outer = length, sliced(tuple(slower), block, 1, 1)
    elif step % size == 0:
        taken, outer = 1, sliced(tuple(slower), block, length, step // size)
    elif size % step == 0 and first < step and length % (size // step) == 0:
        taken, outer = size // step, sliced(tuple(slower), block, length // (size // step), 1)
    else:
        return None
    return outer and (((taken, stride * step), *outer[0]), first * stride + outer[1])


def flipped(dimension: Subdimensions) -> tuple[Subdimensions, int]:
    """Reverses one dimension, and returns its new subdimensions and the offset of its first element."""
    last = sum((size - 1) * stride for size, stride in dimension)
    return tuple((size, -stride) for size, stride in dimension), last


def regrouped(dimensions: Iterable[Subdimensions], new: Ints) -> tuple[Subdimensions, ...] | None:
    """Reshapes dimensions to the sizes `new`, or returns None if a size divides a subdimension unevenly.

    The dimensions must not be empty.
    """
    left = _joined(pair for dimension in reversed(list(dimensions)) for pair in dimension)
    found = []
    for wanted in reversed(new):
        taken = []
        while wanted != 1:
            size, stride = left.pop(0)
            if size % wanted == 0 and size != wanted:
                left.insert(0, (size // wanted, stride * wanted))
                size = wanted
            elif wanted % size:
                return None
            taken.append((size, stride))
            wanted //= size
        found.append(tuple(taken) or ((1, 1),))
    return tuple(reversed(found))


class Splits:
    """The sizes into which a launch splits its dimensions, so that each of its tensors has plain strides."""

    def __init__(self, tensors: Iterable[Meta]) -> None:
        # The key is a dimension's position from the end, and its size. The value holds the element counts at
        # which some tensor's subdimension ends: {1, 2, 6} for subdimensions of sizes 2 and 3.
        ends: dict[tuple[int, int], set[int]] = defaultdict(set)
        for tensor in tensors:
            for tail, dimension in enumerate(reversed(tensor.subdimensions if 0 not in tensor.shape else ())):
                sizes = [size for size, _ in _joined(dimension)]
                own = ends[tail, math.prod(sizes)]
                own.update(math.prod(sizes[:count]) for count in range(len(sizes) + 1))
                if any(longer % shorter for shorter, longer in pairwise(sorted(own))):
                    raise needs_copy(tensor)
        self._sizes = {
            key: tuple(b // a for a, b in pairwise(sorted(own)))[::-1] for key, own in ends.items()
        }
        self._widths: dict[int, int] = defaultdict(lambda: 1)
        for (tail, _), split in self._sizes.items():
            self._widths[tail] = max(self._widths[tail], len(split))

    def applied(self, tensor: Meta) -> Meta:
        """The tensor with its dimensions split, so that it has plain strides.

        A subdimension that repeats gets a size of 1, so it is broadcast when read and summed when written.
        """
        if not (self._sizes or tensor.subdimensions):
            return tensor
        found: list[tuple[int, int]] = []
        for tail, size, own in zip(range(len(tensor.shape))[::-1], tensor.shape, of(tensor), strict=True):
            sizes = self._sizes.get((tail, size), (size,))
            sizes = (1,) * (self._widths[tail] - len(sizes)) + sizes
            parts = regrouped([own], sizes) if 0 not in tensor.shape else [((n, 1),) for n in sizes]
            assert parts is not None
            found += [
                (1, 1) if tensor.subdimensions and not stride else (n, stride) for ((n, stride),) in parts
            ]
        shape, strides = (tuple(pair[field] for pair in found) for field in (0, 1))
        return tensor._replace(shape=shape, strides=strides, subdimensions=())


def needs_copy(value: Meta) -> RuntimeError:
    return RuntimeError(
        f"a view in the formula would need a copy of '{value.name}', as it cuts across the order in which"
        " that is stored or repeated; make that view outside the op"
    )


def _joined(subdimensions: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Drops subdimensions of size 1, and merges neighbours that are contiguous with each other."""
    found: list[tuple[int, int]] = []
    for size, stride in subdimensions:
        if size != 1 and found and stride == found[-1][0] * found[-1][1]:
            found[-1] = (found[-1][0] * size, found[-1][1])
        elif size != 1:
            found.append((size, stride))
    return found
