"""Views of tensors without their data: the five steps that every view is made of.

A view of a computed value is the same computation on views of its operands. An operand that is
broadcast stays so wherever it can. Steps count dimensions from the end, as broadcasting does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import meta, strides, subdimensions
from .meta import Meta, Subdimensions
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


class Expand(NamedTuple):
    """Repeats the one element of a dimension."""

    tail: int
    size: int


Step = Slice | Regroup | Permute | Diagonal | Expand


class View(NamedTuple):
    """A view of a tensor of this shape, or of anything that broadcasts to it."""

    shape: Ints
    steps: tuple[Step, ...]


def applied(value: Any, view: View | None) -> Any:
    """The part of an operand that a view reads. What is no tensor stays as it is."""
    if view is None or type(value) is not Meta or (view.shape and not value.shape):
        return value
    whole = Meta(value.dtype, view.shape, (0,) * len(view.shape), value.name)  # only its shape counts
    for step in view.steps:
        if (missing := step.tail + _width(step) - len(value.shape)) > 0:
            value = stepped(value, Regroup(len(value.shape), (), (1,) * missing))
        value = replayed(value, _for_operand(step, value, whole))
        whole = _strided_or_copied(whole, step)
    return value


def replayed(value: Meta, steps: Sequence[Step]) -> Meta:
    for step in steps:
        value = stepped(value, step)
    return value


def like_eagers(value: Meta, steps: Sequence[Step]) -> Meta:
    """A tensor of its own, with the shape and the strides that eager gives the view."""
    for step in steps:
        value = _strided_or_copied(value, step)
    return value._replace(steps=(), subdimensions=(), offset=0)


def stepped(value: Meta, step: Step) -> Meta:
    if not value.subdimensions and type(step) is not Expand and (plain := _strided(value, step)):
        return plain
    eagers = _strided_or_copied(value, step)
    if 0 in eagers.shape:
        return eagers._replace(subdimensions=(), offset=0)
    dimensions, group = subdimensions.of(value), _group(step, len(value.shape))
    if (found := _in_runs(dimensions[group], step)) is None:
        raise subdimensions.needs_copy(value)
    new = (*dimensions[: group.start], *found[0], *dimensions[group.stop :])
    return eagers._replace(subdimensions=new, offset=value.offset + found[1])


def _strided_or_copied(value: Meta, step: Step) -> Meta:
    found = _strided(value, step) or _strided(value._replace(strides=meta.contiguous(value).strides), step)
    assert found is not None
    return found


def _strided(value: Meta, step: Step) -> Meta | None:
    """None if eager would copy."""
    group = _group(step, len(value.shape))
    sizes, paces, offset = value.shape[group], value.strides[group], value.offset
    if type(step) is Slice:
        sizes, paces, offset = (step.length,), (paces[0] * step.step,), offset + step.start * paces[0]
    elif type(step) is Permute:
        sizes, paces = (tuple(each[dim] for dim in step.order) for each in (sizes, paces))
    elif type(step) is Expand:
        sizes, paces = (step.size,), (0,)
    elif type(step) is Regroup:
        if sizes != step.old:
            raise RuntimeError(
                "the formula broadcasts a result of cat or stack along a dimension that a view gave it;"
                " apply that view to the parts instead"
            )
        regrouped = strides.regrouped(sizes, paces, step.new, empty=0 in value.shape)
        if regrouped is None:
            return None
        sizes, paces = step.new, regrouped
    else:
        sizes, paces = (min(sizes),), (sum(paces),)
    return value._replace(
        shape=value.shape[: group.start] + sizes + value.shape[group.stop :],
        strides=value.strides[: group.start] + paces + value.strides[group.stop :],
        steps=(*value.steps, step),
        offset=offset,
    )


def _in_runs(old: Sequence[Subdimensions], step: Step) -> tuple[Sequence[Subdimensions], int] | None:
    """The dimensions that take the place of the `old`, and how far the first element moves."""
    if type(step) is Slice:
        found = subdimensions.sliced(old[0], step.start, step.length, step.step)
        return found and ([found[0]], found[1])
    if type(step) is Permute:
        return [old[dim] for dim in step.order], 0
    if type(step) is Expand:
        return [((step.size, 0),)], 0
    if type(step) is Regroup:
        new = subdimensions.regrouped(old, step.new)
        return None if new is None else (new, 0)
    if any(len(each) > 1 for each in old):
        return None
    ((rows, down),), ((columns, across),) = old
    return [((min(rows, columns), down + across),)], 0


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
        elif type(step) is Expand:
            tensor = tensor.expand((*tensor.shape[:first], step.size, *tensor.shape[group.stop :]))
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
    return len(step.order) if type(step) is Permute else 2 if type(step) is Diagonal else 1


def _group(step: Step, rank: int) -> slice:
    return slice(rank - step.tail - _width(step), rank - step.tail)


def _for_operand(step: Step, value: Meta, whole: Meta) -> Sequence[Step]:
    own, full = (each.shape[_group(step, len(each.shape))] for each in (value, whole))
    if own == full or type(step) is Permute:
        return [step]
    if type(step) is Slice:
        return []
    if type(step) is Regroup and 0 not in full:
        in_order = strides.dense(own, reversed(range(len(own))), floor=1)
        if paces := strides.regrouped(full, strides.expanded(own, in_order, full), step.new, empty=False):
            sizes = tuple(size if pace else 1 for size, pace in zip(step.new, paces, strict=True))
            return [Regroup(step.tail, own, sizes)]
    pairs = enumerate(zip(own[::-1], full[::-1], strict=True), step.tail)
    return [*(Expand(tail, size) for tail, (have, size) in pairs if have != size), step]
