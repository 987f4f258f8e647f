"""Decides whether two views of one tensor share an element, from their offsets and strides."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from . import varying
from .meta import Meta

_MOST_TRIES = 8  # for one stride. Views that cut a tensor into parts need two or three.


def are_disjoint(a: Meta, b: Meta) -> bool:
    """Whether the views are sure to share no element. A ragged one counts as all that it is cut from.

    They share one if steps along their strides can make up the distance between their lowest elements.
    """
    # The fewest and the most steps of each length. Those of `b` count backwards.
    fewest, most, distance = (
        defaultdict[int, int](int),
        defaultdict[int, int](int),
        b.selection.offset - a.selection.offset,
    )
    for view, sign in ((a, 1), (b, -1)):
        dimensions = (*view.dimensions, *(each.dimension for each in view.selection.picked))
        for size, stride in (part for dimension in dimensions for part in dimension.parts):
            if size > 1 and stride:
                (most if sign > 0 else fewest)[abs(stride)] += sign * (size - 1)
                distance -= sign * min(stride, 0) * (size - 1)
    lengths = sorted({*fewest, *most}, reverse=True)
    return not _may_make_up(distance, [(length, fewest[length], most[length]) for length in lengths])


def _may_make_up(distance: int, steps: Sequence[tuple[int, int, int]]) -> bool:
    """`steps` has each length, longest first, with the fewest and the most times that it can be taken."""
    if not steps:
        return distance == 0
    if distance % varying.applied(math.gcd, *(length for length, _, _ in steps)):
        return False
    (length, fewest, most), *shorter = steps
    back, ahead = (sum(each[0] * each[end] for each in shorter) for end in (1, 2))
    # Only these counts leave a distance that the shorter steps can reach.
    first, last = max(fewest, -((ahead - distance) // length)), min(most, (distance - back) // length)
    tries = max(last - first + 1, 0)
    return tries > _MOST_TRIES or any(
        _may_make_up(distance - (first + n) * length, shorter) for n in range(tries)
    )
