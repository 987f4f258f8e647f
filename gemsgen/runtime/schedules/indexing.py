"""Turns the indices that a body computes into offsets, for a load or a store that picks its elements.

No index that is outside its dimension ever becomes an address.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..lang import tl, triton


class Boundary(NamedTuple):
    """What an index means if it is outside its dimension. A kernel gets one of `BOUNDARIES` as a constant."""

    PLACE: Any  # the function that may bring an index back inside
    CHECKS: Any = False  # any other index stops the kernel with an assertion, as in torch's kernels
    FILLS: Any = False  # at any other index a load gives 0


class Lookup(NamedTuple):
    """One dimension along which a body picks elements."""

    size: Any
    start: Any  # of a ragged dimension, or else a compile-time 0
    sizes: Any  # of its subdimensions, fastest first, except the slowest
    strides: Any  # of its subdimensions
    BOUNDARY: Any
    SEALED: Any = 0  # see `launch/arguments.py`


@triton.jit
def placed(value: tl.tensor, index: tl.tuple) -> tl.tuple:
    """What a body returns for a value that is written where the index says."""
    return value, index


@triton.jit
def located(lookups: tl.tuple, index: tl.tuple, exists: tl.tensor, CHECKS: tl.constexpr) -> tl.tuple:
    """The offsets that the indices stand for, and whether all are inside. `exists` is the tile's mask."""
    jump, inside = tl.full([1, 1], 0, tl.int32), tl.full([1, 1], 1, tl.int1)
    for i in tl.static_range(len(lookups)):
        place = lookups[i].BOUNDARY.PLACE(index[i], lookups[i].size)
        is_inside = (place >= 0) & (place < lookups[i].size)
        if CHECKS and lookups[i].BOUNDARY.CHECKS:
            tl.device_assert(is_inside | ~exists, "an index is out of range")
        place = place.to(lookups[i].size.dtype) + lookups[i].start
        for part in tl.static_range(len(lookups[i].sizes)):
            jump = jump + place % lookups[i].sizes[part] * lookups[i].strides[part]
            place = place // lookups[i].sizes[part]
        jump, inside = jump + place * lookups[i].strides[len(lookups[i].sizes)], inside & is_inside
    return jump, inside


@triton.jit
def filled(value: tl.tensor, lookups: tl.tuple, inside: tl.tensor) -> tl.tensor:
    """Puts zeros in the place of the elements that were not loaded."""
    for i in tl.static_range(len(lookups)):
        if lookups[i].BOUNDARY.FILLS:
            value = tl.where(inside, value, tl.full([], 0, value.dtype))
    return value


@triton.jit
def _as_it_is(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index


@triton.jit
def _from_the_end(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(index < 0, index + size, index)


@triton.jit
def _replicated(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def _reflected(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return size - 1 - tl.abs(size - 1 - tl.abs(index))


@triton.jit
def _circular(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(index >= size, index - size, _from_the_end(index, size))


BOUNDARIES = {
    "checked": Boundary(_as_it_is, CHECKS=True),
    "wrapped": Boundary(_from_the_end, CHECKS=True),
    # The modes of `F.pad`
    "constant": Boundary(_as_it_is, FILLS=True),
    "replicate": Boundary(_replicated),
    "reflect": Boundary(_reflected),
    "circular": Boundary(_circular),
}
