"""Arithmetic on shapes and strides, and the strides that eager PyTorch gives a new result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

Ints = tuple[int, ...]


def dense(shape: Sequence[int], fastest_first: Iterable[int], *, floor: int = 0) -> Ints:
    """Gapless strides with the dimensions in the given order; sizes count as at least `floor`."""
    strides, step = [0] * len(shape), 1
    for dim in fastest_first:
        strides[dim] = step
        step *= max(shape[dim], floor)
    return tuple(strides)


def is_dense(shape: Ints, strides: Ints, fastest_first: Iterable[int] | None = None) -> bool:
    """Whether the elements fill one range of memory, in the given order or in any."""
    if fastest_first is None:
        fastest_first = sorted(range(len(shape)), key=strides.__getitem__)
    wanted = dense(shape, fastest_first)
    return 0 in shape or all(n == 1 or s == w for n, s, w in zip(shape, strides, wanted, strict=True))


def broadcasts(shape: Ints, to: Ints) -> bool:
    return len(shape) <= len(to) and all(
        n == m or n == 1 for n, m in zip(shape[::-1], to[::-1], strict=False)
    )


def reduced_dims(shape: Ints, terms: Ints) -> set[int]:
    """The dimensions of the shape `terms` that are reduced to give a result of `shape`."""
    padded = (1,) * (len(terms) - len(shape)) + shape
    return {dim for dim, size in enumerate(terms) if padded[dim] != size}


def moving_dims(shape: Ints, strides: Ints) -> list[int]:
    """The dimensions along which a tensor has different elements, in the order of their strides."""
    return sorted(
        (dim for dim, size in enumerate(shape) if size > 1 and strides[dim]), key=strides.__getitem__
    )


def fastest_first(shape: Ints, strides: Ints) -> list[int]:
    """`moving_dims` for a tensor that may have negative strides."""
    return moving_dims(shape, tuple(map(abs, strides)))


def expanded(shape: Ints, strides: Ints, to: Ints) -> Ints:
    """The strides of a tensor broadcast to the shape `to`."""
    lead = len(to) - len(shape)
    kept = (s if n == m else 0 for n, s, m in zip(shape, strides, to[lead:], strict=True))
    return (0,) * lead + tuple(kept)


def of_result(shape: Ints, inputs: Sequence[tuple[Ints, Ints]]) -> Ints:
    """The strides that TensorIterator chooses for a result, given its inputs' shapes and strides."""
    row_major = list(reversed(range(len(shape))))
    if all(len(size) == len(shape) and size == shape for size, _ in inputs):
        for order in (row_major, [1, 3, 2, 0]) if len(shape) == 4 else (row_major,):
            if all(is_dense(*layout, order) for layout in inputs):
                return dense(shape, order, floor=1)
        if is_dense(*inputs[0]) and all(layout == inputs[0] for layout in inputs):
            return inputs[0][1]
    order = _sorted_dims(shape, [expanded(*layout, shape) for layout in inputs])
    return dense(shape, order, floor=1 if order == row_major else 0)


def preserved(shape: Ints, strides: Ints) -> Ints:
    """The strides that `torch.empty_like` gives a copy of a tensor."""
    if is_dense(shape, strides):
        return strides
    return dense(shape, _sorted_dims(shape, [strides]), floor=1)


def dense_like(shape: Ints, order: Ints) -> Ints:
    """Gapless strides for `shape` in the same memory order as the strides `order`, aligned from the end."""
    own = order[len(order) - len(shape) :]
    return dense(shape, sorted(reversed(range(len(shape))), key=lambda dim: abs(own[dim])), floor=1)


def regrouped(shape: Ints, strides: Ints, new: Ints, empty: bool) -> Ints | None:
    """The strides of `view(new)` on a tensor, or None if that reshape needs a copy."""
    if empty:
        return dense(new, reversed(range(len(new))), floor=1)
    merged: list[list[int]] = []  # the size and stride of each group of dimensions that can be merged
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if size != 1 and merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1][0] *= size
        elif size != 1:
            merged.append([size, stride])
    found, left, stride = [], 1, 1
    for size in reversed(new):
        if left == 1 and merged:
            left, stride = merged.pop(0)
        if left % size:
            return None
        found.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(found))


def channels_last(rank: int) -> list[int]:
    """The dimensions of the channels-last format, fastest first."""
    return [1, *range(rank - 1, 1, -1), 0]


def suggests_channels_last(shape: Ints, strides: Ints) -> bool:
    """Torch's guess at the memory format of a tensor that may have gaps."""
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    least = 0
    for dim in channels_last(len(shape)):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def _sorted_dims(shape: Ints, inputs: Sequence[Ints]) -> list[int]:
    """Sorts dimensions by the first input that tells them apart.

    The comparison is not a total order, so only torch's own insertion sort, copied here, gives its result.
    """

    def compare(a: int, b: int) -> int:
        for strides in inputs:
            if strides[a] and strides[b]:
                if strides[a] != strides[b]:
                    return strides[a] - strides[b]
                if shape[a] > shape[b]:
                    return 1
        return 0

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = compare(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
    return order
