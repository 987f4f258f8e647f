"""Views of tensors without their data: the four steps that every view is made of.

A view of a computed value is the same computation on views of its operands. An operand that is
broadcast stays so, and is never expanded. Steps count dimensions from the end, as broadcasting does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import strides
from .meta import Meta
from .strides import Ints

# Each step has a first field `tail`: how many dimensions come after those that it changes.


class Slice(NamedTuple):
    tail: int
    start: int
    length: int
    step: int = 1


class Regroup(NamedTuple):
    """Other sizes for the same elements in the same order. It also adds and drops sizes of 1."""

    tail: int
    old: Ints
    new: Ints


class Permute(NamedTuple):
    tail: int
    order: Ints


class Diagonal(NamedTuple):
    """Of two neighbouring dimensions."""

    tail: int


Step = Slice | Regroup | Permute | Diagonal


class Cut(NamedTuple):
    """A view of a tensor of this shape, or of anything that broadcasts to it."""

    shape: Ints
    steps: tuple[Step, ...]


def of(value: Any, cut: Cut | None) -> Any:
    """The part of an operand that a view reads. What is no tensor stays as it is."""
    if cut is None or type(value) is not Meta or (cut.shape and not value.shape):
        return value
    whole = Meta(value.dtype, cut.shape, (0,) * len(cut.shape), value.name)
    for step in cut.steps:
        if (missing := step.tail + _width(step) - len(value.shape)) > 0:
            value = stepped(value, Regroup(len(value.shape), (), (1,) * missing))
        if (own := _for_operand(step, value, whole)) is not None:
            value = stepped(value, own)
        whole = stepped(whole, step)
    return value


def replayed(value: Meta, steps: Sequence[Step]) -> Meta:
    for step in steps:
        value = stepped(value, step)
    return value


def stepped(value: Meta, step: Step) -> Meta:
    group = _group(step, len(value.shape))
    sizes, paces, offset = value.shape[group], value.strides[group], value.offset
    if type(step) is Slice:
        sizes, paces, offset = (step.length,), (paces[0] * step.step,), offset + step.start * paces[0]
    elif type(step) is Permute:
        sizes, paces = (tuple(each[dim] for dim in step.order) for each in (sizes, paces))
    elif type(step) is Regroup:
        if sizes != step.old:
            raise RuntimeError(
                "the formula broadcasts a result of cat or stack along a dimension that a view gave it;"
                " apply that view to the parts instead"
            )
        regrouped = strides.regrouped(sizes, paces, step.new, empty=0 in value.shape)
        if regrouped is None:
            raise _needs_copy(value, step)
        sizes, paces = step.new, regrouped
    else:
        sizes, paces = (min(sizes),), (sum(paces),)
    return value._replace(
        shape=value.shape[: group.start] + sizes + value.shape[group.stop :],
        strides=value.strides[: group.start] + paces + value.strides[group.stop :],
        views=(*value.views, step),
        offset=offset,
    )


def in_torch(tensor: torch.Tensor, steps: Sequence[Step]) -> torch.Tensor:
    for step in steps:
        group = _group(step, tensor.ndim)
        first = group.start
        if type(step) is Slice:
            stop = step.start + step.length * step.step
            tensor = torch.ops.aten.slice(tensor, first, step.start, stop, step.step)
        elif type(step) is Permute:
            after = range(group.stop, tensor.ndim)
            tensor = tensor.permute((*range(first), *(first + dim for dim in step.order), *after))
        elif type(step) is Regroup:
            tensor = tensor.reshape((*tensor.shape[:first], *step.new, *tensor.shape[group.stop :]))
        else:
            tensor = tensor.diagonal(0, first, first + 1).movedim(-1, first)
    return tensor


def inverse(step: Step) -> Step:
    """Of a step that keeps every element."""
    if type(step) is Permute:
        return Permute(step.tail, tuple(map(step.order.index, range(len(step.order)))))
    assert type(step) is Regroup
    return Regroup(step.tail, step.new, step.old)


def merges(step: Step) -> bool:
    """Whether it is a view of some memory orders only."""
    return type(step) is Regroup and sum(size != 1 for size in step.old) > 1


def are_disjoint(a: Sequence[Step], b: Sequence[Step]) -> bool:
    """Whether two views of one tensor are sure to share no element."""
    for first, second in zip(a, b, strict=False):
        if first != second:
            if type(first) is not Slice or type(second) is not Slice or first.tail != second.tail:
                return False
            low, high = sorted((first, second), key=lambda each: each.start)
            apart = low.start + (low.length - 1) * low.step < high.start
            return apart or (high.start - low.start) % math.gcd(low.step, high.step) != 0
    return False


def _width(step: Step) -> int:
    """How many dimensions it replaces."""
    if type(step) is Regroup:
        return len(step.old)
    return len(step.order) if type(step) is Permute else 1 if type(step) is Slice else 2


def _group(step: Step, rank: int) -> slice:
    return slice(rank - step.tail - _width(step), rank - step.tail)


def _for_operand(step: Step, value: Meta, whole: Meta) -> Step | None:
    own, full = (each.shape[_group(step, len(each.shape))] for each in (value, whole))
    if own == full or type(step) is Permute:
        return step
    if type(step) is Slice:
        return None
    if type(step) is Diagonal:  # along the one dimension that it has, which may be the longer
        if max(own) > min(full):
            raise _needs_copy(value, step)
        return Regroup(step.tail, own, (math.prod(own),))
    assert type(step) is Regroup
    in_order = strides.dense(own, reversed(range(len(own))), floor=1)
    paces = strides.regrouped(full, strides.expanded(own, in_order, full), step.new, empty=False)
    if paces is None:
        raise _needs_copy(value, step)
    return Regroup(step.tail, own, tuple(n if pace else 1 for n, pace in zip(step.new, paces, strict=True)))


def _needs_copy(value: Meta, step: Step) -> RuntimeError:
    return RuntimeError(
        f"a view in the formula would need a copy of '{value.name}', with shape {list(value.shape)} and"
        f" strides {list(value.strides)}; pass it contiguous and in full, or reshape outside the op"
    )
