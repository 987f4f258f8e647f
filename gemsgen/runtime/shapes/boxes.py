"""The parts of a tensor after assignments to its slices. A box is a range of indices for each dimension."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from . import views
from .meta import Meta
from .view_steps import Slice, Step

Box = tuple[range, ...]
Key = tuple[Any, ...]  # as `views.indexed` takes it
_ALL = views.Span(None, None, None)


def overwritten(whole: Meta, count: int, *keys: Key) -> views.Cat:
    """The slices with these keys, and then `count` boxes that hold the rest of the tensor."""
    cut = _where_cut(whole, keys)
    rest = _rest(cut, keys)
    nothing: tuple[Step, ...] = (Slice(0, 0, 0),)
    written = (views.indexed(whole, *key).steps for key in keys)
    kept = [_steps(cut, box) for box in rest] + [nothing] * (count - len(rest))
    return views.Cat(
        Meta(whole.dtype, whole.shape, whole.strides, whole.name, device=whole.device), (*written, *kept)
    )


def are_apart(whole: Meta, count: int, *keys: Key) -> bool:
    """Whether no two of the slices overlap, and `count` boxes can hold what they leave."""
    cut = _where_cut(whole, keys)
    pairs = combinations((_box(cut, key) for key in keys), 2)
    return not any(all(map(_common, a, b)) for a, b in pairs) and len(_rest(cut, keys)) <= count


def _rest(whole: Meta, keys: Sequence[Key]) -> list[Box]:
    rest = [tuple(map(range, whole.shape))]
    for key in keys:
        rest = [left for box in rest for left in _without(box, _box(whole, key))]
    return rest


def _where_cut(whole: Meta, keys: Sequence[Key]) -> Meta:
    """Shrinks the dimensions that no key cuts, so that the boxes hold for any size that those have."""
    items = [_items(whole, key) for key in keys]
    is_whole = [all(own[dim] == _ALL for own in items) for dim in range(len(whole.shape))]
    return whole._replace(shape=tuple(1 if w else n for n, w in zip(whole.shape, is_whole, strict=True)))


def _items(whole: Meta, key: Key) -> list[Any]:
    """The key's index or `Span` for each dimension."""
    views.indexed(whole, *key)  # which raises for a bad key
    items = [item for item in key if item is not None]
    position = items.index(...) if ... in items else len(items)
    before, after = items[:position], items[position + 1 :]
    return [*before, *[_ALL] * (len(whole.shape) - len(before + after)), *after]


def _box(whole: Meta, key: Key) -> Box:
    return tuple(
        range(size)[slice(*item)] if type(item) is views.Span else range(item % size, item % size + 1)
        for size, item in zip(whole.shape, _items(whole, key), strict=True)
    )


def _steps(whole: Meta, box: Box) -> tuple[Step, ...]:
    return views.indexed(whole, *(views.Span(each.start, each.stop, each.step) for each in box)).steps


def _common(a: range, b: range) -> range:
    step, low = math.lcm(a.step, b.step), max(a.start, b.start)
    first = next((index for index in range(low, low + step) if index in a and index in b), None)
    return range(0) if first is None else range(first, min(a.stop, b.stop), step)


def _without(box: Box, taken: Box) -> Sequence[Box]:
    """Boxes that hold the elements of `box` that are not in `taken`."""
    common = tuple(map(_common, box, taken))
    if not all(common):
        return [box]
    return [
        (*common[:dim], left, *box[dim + 1 :])
        for dim in range(len(box))
        for left in filter(None, _around(box[dim], common[dim]))
    ]


def _around(indices: range, inner: range) -> Iterator[range]:
    """Ranges that hold the indices that are not in `inner`, which is a part of them."""
    every = inner.step // indices.step
    for run in (indices[first::every] for first in range(every)):
        if inner[0] in run:
            yield from (run[: run.index(inner[0])], run[run.index(inner[-1]) + 1 :])
        else:
            yield run
