"""The seven view steps that every view is made of, and what each does to a shape and strides.

A view of a computed value is the same computation on views of its operands: `(a + b)[0]` is `a[0] + b[0]`. An
operand that is broadcast stays broadcast wherever it can. Steps count dimensions from the end, as
broadcasting does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import meta, strides, subdimensions, unknown
from .meta import Meta
from .selection import WHOLE, Dimension, Picked
from .strides import Ints

# Each step has a first field `tail`: how many dimensions come after those that it changes.


class Slice(NamedTuple):
    tail: int
    start: int
    length: int
    step: int = 1


class Regroup(NamedTuple):
    """Reshapes neighbouring dimensions from the sizes `old` to `new`. It also adds and drops sizes of 1."""

    tail: int
    old: Ints
    new: Ints


class Permute(NamedTuple):
    tail: int
    order: Ints


class Diagonal(NamedTuple):
    """Replaces two neighbouring dimensions with their diagonal."""

    tail: int


class Expand(NamedTuple):
    """Repeats a dimension of size 1, as `Tensor.expand` does."""

    tail: int
    size: int


class Flip(NamedTuple):
    """Reverses a dimension. That takes a negative stride, which only a subdimension can have."""

    tail: int


class Pick(NamedTuple):
    """Leaves a size of 1 in the place of a dimension along which the body picks elements by an index."""

    tail: int
    boundary: str  # this and `number` are as in `Picked`
    number: int = 0


Step = Slice | Regroup | Permute | Diagonal | Expand | Flip | Pick


class View(NamedTuple):
    """Steps to apply to a tensor of this shape, or to any tensor that broadcasts to it."""

    shape: Ints
    steps: tuple[Step, ...]


def applied(value: Any, view: View | None) -> Any:
    """The part of an operand that a view reads. A value that is not a tensor is returned as it is."""
    if view is None or type(value) is not Meta:
        return value
    if view.shape and not value.shape and not any(type(step) is Pick for step in view.steps):
        return value
    whole = Meta(value.dtype, view.shape, (0,) * len(view.shape), value.name)  # only its shape counts
    for step in view.steps:
        if (missing := step.tail + _width(step) - len(value.shape)) > 0:
            value = stepped(value, Regroup(len(value.shape), (), (1,) * missing))
        value = replayed(value, _for_operand(step, value, whole))
        whole = _strided_or_copied(whole, step)
    return value


def replayed(value: Meta, steps: Sequence[Step]) -> Meta:
    """Applies the steps to a tensor that has exactly the shape they were made for."""
    for step in steps:
        value = stepped(value, step)
    return value


def for_broadcast(steps: tuple[Step, ...], value: Meta, whole: Meta) -> tuple[Step, ...]:
    """Adapts steps on `value` to a tensor that it is broadcast to. The old view broadcasts to the new one.

    If a step would cut or merge a dimension that is broadcast, then all such dimensions first move to the
    front, and each leaves a size of 1 in its place.
    """
    rank, small, large = len(value.shape), value, whole
    spread = [dim for dim in range(rank) if value.shape[dim] != whole.shape[dim - rank]]
    for step in steps if spread else ():
        own, full = (each.shape[_group(step, len(each.shape))] for each in (small, large))
        if own != full and type(step) is not Permute:
            order = (*spread, *(dim for dim in range(rank) if dim not in spread))
            return Permute(0, order), *(Regroup(rank - 1 - dim, (), (1,)) for dim in spread[::-1]), *steps
        small, large = like_eagers(small, [step]), like_eagers(large, [step])
    return steps


def like_eagers(value: Meta, steps: Sequence[Step]) -> Meta:
    """A new tensor, not a view, with the shape and the strides that eager gives the result of the steps."""
    for step in steps:
        value = _strided_or_copied(value, step)
    return value._replace(selection=WHOLE)


def stepped(value: Meta, step: Step) -> Meta:
    """Applies one step. Where strides cannot express the result, it gets subdimensions, or else a copy."""
    if (
        not value.selection.subdimensions
        and type(step) not in (Expand, Flip)
        and (plain := _strided(value, step))
    ):
        return plain
    as_eager = _strided_or_copied(value, step)
    if 0 in as_eager.shape:
        return as_eager.selecting(subdimensions=(), offset=0, source=None)
    dimensions, group = value.dimensions, _group(step, len(value.shape))
    if (found := _in_subdimensions(dimensions[group], step)) is None:
        return stepped(subdimensions.copied(value), step)
    new = (*dimensions[: group.start], *found[0], *dimensions[group.stop :])
    return as_eager.selecting(subdimensions=new, offset=value.selection.offset + found[1])


def _strided_or_copied(value: Meta, step: Step) -> Meta:
    """Applies one step as eager does: to a contiguous copy, if strides cannot express the result."""
    found = _strided(value, step) or _strided(value._replace(strides=meta.contiguous(value).strides), step)
    assert found is not None
    return found


def _strided(value: Meta, step: Step) -> Meta | None:
    """Applies one step by changing the strides, or returns None if eager would make a contiguous copy."""
    steps, offset, picked = value.selection.steps, value.selection.offset, value.selection.picked
    if type(step) is Flip:  # eager's copy keeps the order of the dimensions in memory
        return value._replace(strides=strides.preserved(value.shape, value.strides)).selecting(
            steps=(*steps, step)
        )
    group = _group(step, len(value.shape))
    sizes, group_strides = value.shape[group], value.strides[group]
    if type(step) is Slice:
        sizes, group_strides, offset = (
            (step.length,),
            (group_strides[0] * step.step,),
            offset + step.start * group_strides[0],
        )
    elif type(step) is Permute:
        sizes, group_strides = (tuple(each[dim] for dim in step.order) for each in (sizes, group_strides))
    elif type(step) is Expand:
        sizes, group_strides = (step.size,), (0,)
    elif type(step) is Pick:
        picked, sizes = (*picked, Picked(sizes[0], value.dimensions[group.start], *step[1:])), (1,)
    elif type(step) is Regroup:
        assert sizes == step.old
        regrouped = strides.regrouped(sizes, group_strides, step.new, empty=0 in value.shape)
        if regrouped is None:
            return None
        sizes, group_strides = step.new, regrouped
    else:
        sizes, group_strides = (unknown.least(*sizes),), (sum(group_strides),)
    return value._replace(
        shape=value.shape[: group.start] + sizes + value.shape[group.stop :],
        strides=value.strides[: group.start] + group_strides + value.strides[group.stop :],
        selection=value.selection._replace(steps=(*steps, step), offset=offset, picked=picked),
    )


def _in_subdimensions(old: Sequence[Dimension], step: Step) -> tuple[Sequence[Dimension], int] | None:
    """Applies a step to the dimensions `old`, and returns the new ones and the change in the offset.

    Returns None if not even subdimensions can express the result.
    """
    if type(step) is Slice:
        found = subdimensions.sliced(old[0], step.start, step.length, step.step)
        return found and ([found[0]], found[1])
    if type(step) is Permute:
        return [old[dim] for dim in step.order], 0
    if type(step) is Expand:
        return [Dimension(((step.size, 0),))], 0
    if type(step) is Pick:
        return [Dimension(((1, 1),))], 0
    if type(step) is Flip:
        dimension, last = subdimensions.flipped(old[0])
        return [dimension], last
    if type(step) is Regroup:
        return subdimensions.regrouped(old, step.new)
    diagonal = subdimensions.diagonal(*old)
    return diagonal and ([diagonal], 0)


def in_torch(tensor: torch.Tensor, steps: Sequence[Step]) -> torch.Tensor:
    """Applies the steps to a real tensor. Torch has no negative strides, so a `Flip` copies it.

    A `Pick` moves its dimension to the front, where later steps do not see it.
    """
    for step in steps:
        group = _group(step, tensor.ndim)
        first = group.start
        if type(step) is Slice:
            stop = step.start + step.length * step.step
            tensor = tensor[(*[slice(None)] * first, slice(step.start, stop, step.step))]
        elif type(step) is Permute:
            after = range(group.stop, tensor.ndim)
            tensor = tensor.permute((*range(first), *(first + dim for dim in step.order), *after))
        elif type(step) is Expand:
            tensor = tensor.expand((*tensor.shape[:first], step.size, *tensor.shape[group.stop :]))
        elif type(step) is Regroup:
            tensor = tensor.reshape((*tensor.shape[:first], *step.new, *tensor.shape[group.stop :]))
        elif type(step) is Flip:
            tensor = tensor.flip(first)
        elif type(step) is Pick:
            tensor = tensor.unsqueeze(first + 1).movedim(first, 0)
        else:
            tensor = tensor.diagonal(0, first, first + 1).movedim(-1, first)
    return tensor


def undone(grad: torch.Tensor, whole: Meta, steps: Sequence[Step]) -> torch.Tensor:
    """The gradient of a tensor like `whole`, given that of its view."""
    for count, step in reversed(list(enumerate(steps))):
        shape = like_eagers(whole, steps[:count]).shape
        first = _group(step, len(shape)).start
        if type(step) is Slice:
            stop = step.start + step.length * step.step
            grad = torch.ops.aten.slice_backward(grad, shape, first, step.start, stop, step.step)
        elif type(step) is Diagonal:
            grad = torch.ops.aten.diagonal_backward(grad.movedim(first, -1), shape, 0, first, first + 1)
        else:
            grad = grad.sum_to_size(shape) if type(step) is Expand else in_torch(grad, [inverse(step)])
    return grad


def inverse(step: Step) -> Step:
    """The step that undoes a `Permute`, a `Regroup` or a `Flip`."""
    if type(step) is Flip:
        return step
    if type(step) is Permute:
        return Permute(step.tail, tuple(map(step.order.index, range(len(step.order)))))
    assert type(step) is Regroup
    return Regroup(step.tail, step.new, step.old)


def merges(step: Step) -> bool:
    """Whether the step merges dimensions, which is a view in some memory orders and a copy in others."""
    return type(step) is Regroup and len([size for size in step.old if size != 1]) > 1


def _width(step: Step) -> int:
    """How many dimensions the step replaces."""
    if type(step) is Regroup:
        return len(step.old)
    return len(step.order) if type(step) is Permute else 2 if type(step) is Diagonal else 1


def _group(step: Step, rank: int) -> slice:
    """The dimensions that the step replaces, as a slice of a shape."""
    return slice(rank - step.tail - _width(step), rank - step.tail)


def _for_operand(step: Step, value: Meta, whole: Meta) -> Sequence[Step]:
    """Adapts a step on `whole` to an operand that broadcasts to it, expanding the operand only if needed."""
    own, full = (each.shape[_group(step, len(each.shape))] for each in (value, whole))
    if own == full or type(step) is Permute:
        return [step]
    if type(step) in (Slice, Flip):
        return []
    if type(step) is Regroup and 0 not in full:
        in_order = strides.dense(own, reversed(range(len(own))), floor=1)
        if found := strides.regrouped(full, strides.expanded(own, in_order, full), step.new, empty=False):
            sizes = tuple(size if stride else 1 for size, stride in zip(step.new, found, strict=True))
            return [Regroup(step.tail, own, sizes)]
    pairs = enumerate(zip(own[::-1], full[::-1], strict=True), step.tail)
    return [*(Expand(tail, size) for tail, (have, size) in pairs if have != size), step]
