"""Views that no strides can express, such as the reshape of a transposed or a broadcast tensor.

Eager copies these. Here a dimension can instead be made of several subdimensions, each a size and a stride,
listed fastest first. A subdimension with a stride of 0 repeats its element, and one with a negative stride
runs backwards. A launch splits such a dimension in the same way in all its tensors.

For a contiguous `x` of shape (2, 3), the one dimension of `x.t().flatten()` is ((2, 3), (3, 1)).

A slice that starts or ends inside a subdimension leaves the dimension *ragged*, as `x.repeat(3)[:7]` does for
an `x` of size 3. It then keeps all its subdimensions, and notes which stretch of their elements it has. No
launch sees such a dimension, as `planning/core/views.py` first cuts it into slices that are even.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch

from .meta import Meta
from .origins import Noise
from .selection import Dimension, Subdimensions
from .strides import Ints, dense


class Uneven(Exception):
    """One launch cannot follow all its tensors' subdimensions, so the planner copies those tensors first."""


def is_ragged(value: Meta) -> bool:
    return any(dimension.stretch for dimension in value.selection.subdimensions)


def offsets(value: Meta) -> torch.Tensor:
    """The offset of each element, as a tensor with at least one dimension. Picked dimensions come first."""
    found = torch.full(value.shape or (1,), value.selection.offset)
    picked = (each.dimension for each in value.selection.picked)
    for tail, dimension in enumerate((*reversed(value.dimensions), *picked)):
        start, length = _stretch(dimension)
        place = torch.arange(start, start + length).view(length, *[1] * tail)
        for size, stride in dimension.parts:
            found, place = found + place % size * stride, place // size
    if (source := value.selection.source) is None:
        return found
    count = len(source.selection.picked)
    return offsets(source).movedim(tuple(range(count)), tuple(reversed(range(count)))).flatten()[found]


def table(value: Meta) -> Meta:
    """All the elements that a view with plain strides can pick from, each of them once."""
    if not value.selection.picked:
        return value
    parts = [part for each in value.selection.picked for part in reversed(each.dimension.parts) if part[1]]
    shape, strides = (tuple(part[field] for part in parts) for field in (0, 1))
    return value._replace(shape=shape + value.shape, strides=strides + value.strides).selecting(picked=())


def sliced(dimension: Dimension, start: int, length: int, step: int) -> tuple[Dimension, int] | None:
    """Slices one dimension, and returns the new one and the change in the offset.

    Returns None if the step divides a subdimension unevenly.
    """
    start += _stretch(dimension)[0]
    if found := _sliced_evenly(dimension.parts, start, length, step):
        return Dimension(found[0]), found[1]
    first = start % step  # the slice is a stretch of the one that goes from end to end with the same step
    found = _sliced_evenly(dimension.parts, first, (_count(dimension.parts) - first + step - 1) // step, step)
    return found and (Dimension(found[0], (start // step, length)), found[1])


def even_length(dimension: Dimension, start: int, length: int) -> int:
    """The length of the longest slice from `start` that is not ragged, up to `length`."""
    start, block = start + _stretch(dimension)[0], 1
    for size, _ in _joined(dimension.parts):
        larger = block * size
        if start % larger or length < larger:  # the slice takes whole blocks, within one of the larger ones
            return min(length // block * block, larger - start % larger)
        block = larger
    return length


def flipped(dimension: Dimension) -> tuple[Dimension, int]:
    """Reverses one dimension, and returns the new one and the change in the offset."""
    parts, stretch = dimension
    mirrored = stretch and (_count(parts) - sum(stretch), stretch[1])
    last = sum((size - 1) * stride for size, stride in parts)
    return Dimension(tuple((size, -stride) for size, stride in parts), mirrored), last


def diagonal(rows: Dimension, columns: Dimension) -> Dimension | None:
    """The diagonal of two dimensions, or None unless each of them has a single stride."""
    parts = [_joined(each.parts) or [(1, 0)] for each in (rows, columns)]
    if any(len(each) > 1 for each in parts):
        return None
    ((height, down),), ((width, across),) = parts
    return Dimension(((min(height, width), down + across),))


def regrouped(dimensions: Sequence[Dimension], new: Ints) -> tuple[Sequence[Dimension], int] | None:
    """Reshapes dimensions to the sizes `new`, and returns the new ones and the change in the offset.

    Returns None if a size divides a subdimension unevenly, or if a ragged dimension is not the slowest. The
    dimensions must not be empty.
    """
    parts = tuple(part for dimension in reversed(dimensions) for part in dimension.parts)
    if not any(dimension.stretch for dimension in dimensions):
        found = _regrouped_evenly(parts, new)
        return None if found is None else (found, 0)
    # This reshapes all that the ragged dimension is cut from, and then cuts the slowest of the new ones.
    slowest, *faster = (dimension for dimension in dimensions if _count(dimension.parts) != 1)
    lead = next(dim for dim, size in enumerate(new) if size != 1)
    skipped = _stretch(slowest)[0] * math.prod(_count(dimension.parts) for dimension in faster)
    pitch = math.prod(new[lead + 1 :])
    if any(dimension.stretch for dimension in faster) or skipped % pitch or _count(parts) % pitch:
        return None
    found = _regrouped_evenly(parts, (*new[:lead], _count(parts) // pitch, *new[lead + 1 :]))
    if found is None or (cut := sliced(found[lead], skipped // pitch, new[lead], 1)) is None:
        return None
    return (*found[:lead], cut[0], *found[lead + 1 :]), cut[1]


class Splits:
    """The sizes into which a launch splits its dimensions, so that each of its tensors has plain strides.

    None of the tensors may be ragged.
    """

    def __init__(self, tensors: Iterable[Meta]) -> None:
        # The key is a dimension's position from the end, and its size. The value holds the element counts at
        # which some tensor's subdimension ends: {1, 2, 6} for subdimensions of sizes 2 and 3.
        ends: dict[tuple[int, int], set[int]] = defaultdict(set)
        for tensor in tensors:
            for tail, dimension in enumerate(
                reversed(tensor.selection.subdimensions if 0 not in tensor.shape else ())
            ):
                sizes = [size for size, _ in _joined(dimension.parts)]
                own = ends[tail, math.prod(sizes)]
                own.update(math.prod(sizes[:count]) for count in range(len(sizes) + 1))
                if any(longer % shorter for shorter, longer in pairwise(sorted(own))):
                    raise Uneven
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
        if not (self._sizes or tensor.selection.subdimensions):
            return tensor
        found: list[tuple[int, int]] = []
        for tail, size, own in zip(
            range(len(tensor.shape))[::-1], tensor.shape, tensor.dimensions, strict=True
        ):
            sizes = self._sizes.get((tail, size), (size,))
            sizes = (1,) * (self._widths[tail] - len(sizes)) + sizes
            is_empty = 0 in tensor.shape
            split = [Dimension(((n, 1),)) for n in sizes] if is_empty else _regrouped_evenly(own.parts, sizes)
            assert split is not None
            for ((n, stride),) in (each.parts for each in split):
                found.append((1, 1) if tensor.selection.subdimensions and not stride else (n, stride))
        shape, strides = (tuple(pair[field] for pair in found) for field in (0, 1))
        return tensor._replace(shape=shape, strides=strides).selecting(subdimensions=())


def has_one_stride(dimension: Dimension) -> bool:
    return not dimension.stretch and len(_joined(dimension.parts)) <= 1


def copied(value: Meta) -> Meta:
    """The same view in the contiguous copy of `planning/core/copies.py`, whose picked dimensions lead."""
    if isinstance(value.origin, Noise):
        raise RuntimeError(
            "a view in the formula cuts across the order of its random numbers; draw those after the view"
        )
    picked = value.selection.picked
    sizes = (*(each.size for each in picked), *value.shape)
    dimensions = [
        Dimension((pair,)) for pair in zip(sizes, dense(sizes, reversed(range(len(sizes)))), strict=True)
    ]
    own = tuple(
        each._replace(dimension=dimension) for each, dimension in zip(picked, dimensions, strict=False)
    )
    return value.selecting(offset=0, subdimensions=tuple(dimensions[len(picked) :]), picked=own, source=value)


def _sliced_evenly(
    parts: Subdimensions, start: int, length: int, step: int
) -> tuple[Subdimensions, int] | None:
    """The subdimensions of a slice and the offset of its first element, or None if it cuts one unevenly."""
    (size, stride), *slower = _joined(parts) or [(1, 0)]
    if not slower:
        return ((length, stride * step),), start * stride
    block, first = start // size, start % size
    if first + (length - 1) * step < size:
        taken, outer = length, _sliced_evenly(tuple(slower), block, 1, 1)
    elif step % size == 0:
        taken, outer = 1, _sliced_evenly(tuple(slower), block, length, step // size)
    elif size % step == 0 and first < step and length % (size // step) == 0:
        taken, outer = size // step, _sliced_evenly(tuple(slower), block, length // (size // step), 1)
    else:
        return None
    return outer and (((taken, stride * step), *outer[0]), first * stride + outer[1])


def _regrouped_evenly(parts: Subdimensions, new: Ints) -> Sequence[Dimension] | None:
    """Shares subdimensions out among dimensions of the sizes `new`, or returns None if that is uneven."""
    left = _joined(parts)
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
        found.append(Dimension(tuple(taken) or ((1, 1),)))
    return found[::-1]


def _count(parts: Subdimensions) -> int:
    return math.prod(size for size, _ in parts)


def _stretch(dimension: Dimension) -> tuple[int, int]:
    return dimension.stretch or (0, _count(dimension.parts))


def _joined(subdimensions: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Drops subdimensions of size 1, and merges neighbours that are contiguous with each other."""
    found: list[tuple[int, int]] = []
    for size, stride in subdimensions:
        if size != 1 and found and stride == found[-1][0] * found[-1][1]:
            found[-1] = (found[-1][0] * size, found[-1][1])
        elif size != 1:
            found.append((size, stride))
    return found
