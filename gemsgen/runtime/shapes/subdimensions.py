"""Views that no strides can express, such as the reshape of a transposed or a broadcast tensor.

Eager copies these. Here a dimension can be several runs, each with a size and a stride, and a launch splits
that dimension in all its tensors alike. A run with a stride of 0 repeats its element.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from .meta import Meta, Subdimensions
from .strides import Ints


def of(value: Meta) -> tuple[Subdimensions, ...]:
    """For each dimension."""
    return value.subdimensions or tuple((run,) for run in zip(value.shape, value.strides, strict=True))


def sliced(runs: Subdimensions, start: int, length: int, step: int) -> tuple[Subdimensions, int] | None:
    """With the offset of the first element. None if the slice cuts a run unevenly."""
    (size, stride), *slower = _joined(runs) or [(1, 0)]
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


def regrouped(dimensions: Iterable[Subdimensions], new: Ints) -> tuple[Subdimensions, ...] | None:
    """None if a new size cuts a run unevenly. There has to be an element."""
    left = _joined(run for runs in reversed(list(dimensions)) for run in runs)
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
        # By a dimension's place from the end, and its size: the lengths after which some run ends.
        ends: dict[tuple[int, int], set[int]] = defaultdict(set)
        for tensor in tensors:
            for tail, runs in enumerate(reversed(tensor.subdimensions if 0 not in tensor.shape else ())):
                sizes = [size for size, _ in _joined(runs)]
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
        """What a view repeats gets a size of 1, so it is broadcast when read and summed when written."""
        if not (self._sizes or tensor.subdimensions):
            return tensor
        found: list[tuple[int, int]] = []
        for tail, size, runs in zip(range(len(tensor.shape))[::-1], tensor.shape, of(tensor), strict=True):
            sizes = self._sizes.get((tail, size), (size,))
            sizes = (1,) * (self._widths[tail] - len(sizes)) + sizes
            parts = regrouped([runs], sizes) if 0 not in tensor.shape else [((n, 1),) for n in sizes]
            assert parts is not None
            found += [
                (1, 1) if tensor.subdimensions and not stride else (n, stride) for ((n, stride),) in parts
            ]
        shape, paces = (tuple(run[field] for run in found) for field in (0, 1))
        return tensor._replace(shape=shape, strides=paces, subdimensions=())


def needs_copy(value: Meta) -> RuntimeError:
    return RuntimeError(
        f"a view in the formula would need a copy of '{value.name}', as it cuts across the order in which"
        " that is stored or repeated; make that view outside the op"
    )


def _joined(runs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """As few as there can be."""
    found: list[tuple[int, int]] = []
    for size, stride in runs:
        if size != 1 and found and stride == found[-1][0] * found[-1][1]:
            found[-1] = (found[-1][0] * size, found[-1][1])
        elif size != 1:
            found.append((size, stride))
    return found
