"""Torch's view functions, `cat` and `stack`, for an op's `bind` function to call on `Meta` records.

A function with the name of one of torch's views checks its arguments as torch does, and returns a `View` made
of the steps in `view_steps.py`. `of` applies that to a tensor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import meta, strides, unknown, view_steps
from .meta import Meta, is_channels_last, numel, shape
from .strides import Ints
from .view_steps import Diagonal, Expand, Flip, Permute, Regroup, Slice, Step, View


class Cat(NamedTuple):
    """The result of a `cat` or `stack`. For each part, `parts` has the steps that select it from `whole`."""

    whole: Meta
    parts: tuple[tuple[Step, ...], ...]


class Span(NamedTuple):
    """A slice `start:stop:step` in the key of `indexed`."""

    start: int | None
    stop: int | None
    step: int | None


def of(value: Any, view: View | None) -> Any:
    """The elements of `value` that a view reads, where `value` broadcasts to the view's own shape."""
    return view_steps.applied(value, view)


def indexed(value: Any, *key: Any) -> View:
    """`value[key]`, where each item of `key` is an int, None, Ellipsis, or a `Span`."""
    sizes = shape(value)
    named = sum(item is not None and item is not ... for item in key)
    if named > len(sizes):
        raise IndexError(f"too many indices for '{value.name}', which has {len(sizes)} dimensions")
    steps: list[Step] = []
    left = len(sizes)
    for item in key:
        if item is None:
            steps.append(Regroup(left, (), (1,)))
        elif item is ...:
            left -= len(sizes) - named
        else:
            size, left = sizes[-left], left - 1
            steps += _sliced(size, left, *item) if type(item) is Span else _selected(size, left, item)
    return View(sizes, tuple(steps))


def narrow(value: Any, dim: int, start: int, length: int) -> View:
    size, tail = size_and_tail(value, dim)
    start, length = meta.integer(start), meta.integer(length)
    start += size if start < 0 else 0
    if not 0 <= start <= start + length <= size:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds the dimension's size ({size})")
    return View(value.shape, _stretch(size, Slice(tail, start, length)))


def select(value: Any, dim: int, index: int) -> View:
    return View(shape(value), _selected(*size_and_tail(value, dim), index))


def chunk(value: Any, chunks: int, dim: int, index: int, count: int | None) -> View:
    """`value.chunk(chunks, dim)[index]`. `count` is how many chunks the formula unpacks, if it does."""
    sizes = _chunk_sizes(value, chunks, dim)
    if count is None and not -len(sizes) <= index < len(sizes):
        raise IndexError(
            f"the formula takes piece {index} of '{value.name}', but its shape {list(value.shape)} gives"
            f" only {len(sizes)}"
        )
    return split(value, sizes, dim, index, count)


def chunk_in_cat(value: Any, chunks: int, dim: int, index: int, along: int) -> View:
    """A part of `cat(value.chunk(chunks, dim), along)`. It is empty if there are fewer chunks than that."""
    if index < len(_chunk_sizes(value, chunks, dim)):
        return chunk(value, chunks, dim, index, None)
    nothing = Slice(size_and_tail(value, along)[1], 0, 0)
    return View(value.shape, (*chunk(value, chunks, dim, 0, None).steps, nothing))


def split(value: Any, sizes: int | Ints, dim: int, index: int, count: int | None) -> View:
    size = size_and_tail(value, dim)[0]
    if not isinstance(sizes, tuple):
        if (length := meta.integer(sizes)) < 1:
            raise RuntimeError(f"split expects a size greater than 0, got: {length}")
        pieces = unknown.greatest((size + length - 1) // length, 1)
        _check_count(value, pieces, count)
        sizes = _in_lengths_of(length, size, count or pieces)
    if sum(sizes := flat(sizes)) != size:
        raise RuntimeError(f"the sizes of a split have to add up to {size}, but they are {list(sizes)}")
    _check_count(value, len(sizes), count)
    return narrow(value, dim, sum(sizes[:index]), sizes[index])


def tensor_split(value: Any, places: int | Ints, dim: int, index: int, count: int | None) -> View:
    """`places` is the number of pieces, or else the indices at which one piece ends and the next starts."""
    size, tail = size_and_tail(value, dim)
    if not isinstance(places, tuple):
        if (pieces := meta.integer(places)) < 1:
            raise RuntimeError(f"tensor_split expects a number of sections greater than 0, got: {pieces}")
        # The first `size % pieces` pieces have one element more than the others.
        places = tuple(i * (size // pieces) + unknown.least(i, size % pieces) for i in range(1, pieces))
    _check_count(value, len(places) + 1, count)
    bounds = (None, *places, None)
    return View(value.shape, _sliced(size, tail, bounds[index], bounds[index + 1], 1))


def unbind(value: Any, dim: int, index: int, count: int | None) -> View:
    _check_count(value, size_and_tail(value, dim)[0], count)
    return select(value, dim, index)


def unsqueeze(value: Any, dim: int) -> View:
    rank = len(shape(value))
    return View(value.shape, (Regroup(rank - meta.wrapped(dim, rank + 1), (), (1,)),))


def squeeze(value: Any, dim: int | Ints | None) -> View:
    dims = meta.dimensions(dim, len(shape(value)))
    return reshape(value, *(size for d, size in enumerate(value.shape) if size != 1 or d not in dims))


def flatten(value: Any, start_dim: int, end_dim: int) -> View:
    sizes = shape(value)
    start, end = (meta.wrapped(dim, len(sizes)) for dim in (start_dim, end_dim))
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    old = sizes[start : end + 1]
    return View(sizes, (Regroup(len(sizes[end + 1 :]), old, (math.prod(old),)),))


def unflatten(value: Any, dim: int, sizes: Ints) -> View:
    size, tail = size_and_tail(value, dim)
    return View(value.shape, (Regroup(tail, (size,), _inferred(flat(sizes), size)),))


def reshape(value: Any, *sizes: int | Ints) -> View:
    """Regroups only the dimensions that change, so the others can be broadcast or in any memory order."""
    old, new, tail = shape(value), _inferred(flat(sizes), numel(value)), 0
    while old and new and old[0] == new[0] != 0:
        old, new = old[1:], new[1:]
    while old and new and old[-1] == new[-1] != 0:
        old, new, tail = old[:-1], new[:-1], tail + 1
    return View(value.shape, (Regroup(tail, old, new),) if old or new else ())


def transpose(value: Any, dim0: int, dim1: int) -> View:
    order = list(range(len(shape(value))))
    a, b = (meta.wrapped(dim, len(order)) for dim in (dim0, dim1))
    return permute(value, *({a: b, b: a}.get(dim, dim) for dim in order))


def permute(value: Any, *dims: int | Ints) -> View:
    order = tuple(meta.wrapped(dim, len(shape(value))) for dim in flat(dims))
    if sorted(order) != list(range(len(value.shape))):
        raise RuntimeError(f"permute needs each dimension of '{value.name}' once, not {list(order)}")
    return View(value.shape, (Permute(0, order),))


def movedim(value: Any, source: int, destination: int) -> View:
    order = list(range(len(shape(value))))
    source, destination = (meta.wrapped(dim, len(order)) for dim in (source, destination))
    others = order[:source] + order[source + 1 :]
    return permute(value, *others[:destination], *order[source : source + 1], *others[destination:])


def reversed_dims(value: Any) -> View:
    return permute(value, *reversed(range(len(shape(value)))))


def flip(value: Any, *dims: int | Ints) -> View:
    rank, named = len(shape(value)), flat(dims)
    return View(value.shape, tuple(Flip(rank - 1 - dim) for dim in meta.dimensions(named, rank) if named))


def fliplr(value: Any) -> View:
    if len(shape(value)) < 2:
        raise RuntimeError(f"fliplr() needs a tensor of 2 or more dimensions, not {len(value.shape)}")
    return flip(value, 1)


def flipud(value: Any) -> View:
    if not shape(value):
        raise RuntimeError("flipud() needs a tensor of 1 or more dimensions, not 0")
    return flip(value, 0)


def expand(value: Any, *sizes: int | Ints) -> View:
    new = flat(sizes)
    old, steps = _padded(value, len(new))
    for tail, (have, size) in enumerate(zip(old[::-1], new[::-1], strict=True)):
        if size != have and (size != -1 or tail >= len(value.shape)):
            if have != 1 or size < 0:
                raise RuntimeError(
                    f"'{value.name}' of shape {list(value.shape)} cannot expand to {list(new)}"
                )
            steps.append(Expand(tail, size))
    return View(value.shape, tuple(steps))


def repeat(value: Any, *repeats: int | Ints) -> View:
    counts = flat(repeats)
    old, steps = _padded(value, len(counts))
    for tail, (size, count) in enumerate(zip(old[::-1], counts[::-1], strict=True)):
        steps += _repeated(size, tail, count, each=False)
    return View(value.shape, tuple(steps))


def tile(value: Any, *repeats: int | Ints) -> View:
    """`repeat`, which here may leave out the counts of the first dimensions."""
    counts = flat(repeats)
    return repeat(value, (1,) * (len(shape(value)) - len(counts)), counts)


def repeat_interleave(value: Any, repeats: int, dim: int | None) -> View:
    if dim is None:
        return View(
            shape(value), (*flatten(value, 0, -1).steps, *_repeated(numel(value), 0, repeats, each=True))
        )
    return View(shape(value), _repeated(*size_and_tail(value, dim), repeats, each=True))


def roll(value: Any, by: int | Ints, dims: int | Ints) -> View:
    """A dimension that is rolled is a stretch of that dimension repeated twice."""
    steps: list[Step] = []
    for tail, (size, shift) in shifts(value, by, dims).items():
        steps += (*_repeated(size, tail, 2, each=False), Slice(tail, size - shift, size)) if shift else ()
    return View(value.shape, tuple(steps))


def shifts(value: Any, by: int | Ints, dims: int | Ints) -> dict[int, tuple[int, int]]:
    """For the tail of each rolled dimension: its size, and its shift, which is less than that size."""
    by, dims = flat([by]), flat([dims])
    if len(by) != len(dims):
        raise RuntimeError(f"shifts and dimensions must align. shifts: {len(by)}, dims: {len(dims)}")
    totals: dict[int, tuple[int, int]] = {}
    for shift, dim in zip(by, dims, strict=True):
        size, tail = size_and_tail(value, dim)
        shift += totals[tail][1] if tail in totals else 0
        totals[tail] = size, shift % size if size else 0
    return totals


def shortened(value: Any, dim: int, start: int) -> View:
    """All but one element along `dim`, from 0 or from 1 on, as `diff` takes them."""
    size, tail = size_and_tail(value, dim)
    return View(value.shape, _sliced(size, tail, start, None if start else -1, 1))


def diagonal(value: Any, offset: int, dim1: int, dim2: int) -> View:
    if (rank := meta.ndim(value)) < 2:
        raise IndexError(f"diagonal() needs a tensor of 2 or more dimensions, not {rank}")
    offset, rows, columns = meta.integer(offset), meta.wrapped(dim1, rank), meta.wrapped(dim2, rank)
    if rows == columns:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    order = (*(dim for dim in range(rank) if dim not in (rows, columns)), rows, columns)
    # Any other diagonal is the main one of the matrix without its first rows or columns.
    dim, tail = (rows, 1) if offset < 0 else (columns, 0)
    rest = _sliced(value.shape[dim], tail, abs(offset), None, 1) if offset else ()
    return View(value.shape, (Permute(0, order), *rest, Diagonal(0)))


def blank(size: int | Ints) -> Meta:
    """A contiguous tensor of that size, of which only the shape and the strides are used."""
    if any(each < 0 for each in flat([size])):
        raise RuntimeError(f"a new tensor cannot have a negative size, as in {size}")
    return meta.contiguous(Meta(torch.bool, flat([size]), (), "a new tensor"))


def cat(dim: int, *values: Any) -> Cat:
    shapes = [shape(value) for value in values]
    if not all(shapes):
        raise RuntimeError("a zero-dimensional tensor cannot be concatenated")
    dim = meta.wrapped(dim, len(shapes[0]))
    others = [(len(each), each[:dim], each[dim + 1 :]) for each in shapes]
    if any(each != others[0] for each in others):
        raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}, but they are {shapes}")
    _, before, after = others[0]
    lengths = [each[dim] for each in shapes]
    sizes = (*before, sum(lengths), *after)
    last = all(map(is_channels_last, values))
    order = strides.channels_last(len(sizes)) if last else reversed(range(len(sizes)))
    dtype = meta.result_type(*(Meta(value.dtype, (1,), (1,), "") for value in values))
    parts = tuple((Slice(len(after), sum(lengths[:i]), length),) for i, length in enumerate(lengths))
    return Cat(
        Meta(dtype, sizes, strides.dense(sizes, order, floor=1), values[0].name, device=values[0].device),
        parts,
    )


def stack(dim: int, *values: Any) -> Cat:
    if any(shape(value) != values[0].shape for value in values):
        raise RuntimeError(f"stack expects each tensor to be equal size, not {[v.shape for v in values]}")
    view = unsqueeze(values[0], dim)
    whole, parts = cat(dim, *(view_steps.applied(value, view) for value in values))
    return Cat(whole, tuple((*steps, view_steps.inverse(view.steps[0])) for steps in parts))


def reshaped(joined: Cat | None, whole: Meta, view: View) -> Cat:
    """Reshapes or permutes the result of a `cat`, and finds each part in the new tensor.

    If `joined` is None, all of `whole` is one part.
    """
    back = tuple(map(view_steps.inverse, view.steps[::-1]))
    return Cat(
        view_steps.like_eagers(whole, view.steps), tuple(back + steps for steps in _parts(joined, whole))
    )


def _parts(joined: Cat | None, whole: Meta) -> tuple[tuple[Step, ...], ...]:
    """The steps that cut each part from `whole`, which is the result of a cat or is broadcast from it."""
    if joined is None:
        return ((),)
    return tuple(view_steps.for_broadcast(steps, joined.whole, whole) for steps in joined.parts)


def leading(a: Cat | None, b: Cat | None) -> Cat | None:
    """The parts of an elementwise op's result, given those of its two operands."""
    return a or b


def lines_up(own: Cat, joined: Cat, whole: Meta) -> bool:
    """Whether a step can take two results of cat part by part, as they are cut at the same places."""
    return _parts(own, whole) == _parts(joined, whole)


def part(joined: Cat | None, whole: Meta | None, index: int) -> View | None:
    """The view of `whole` that is part `index`, or None if this call's options give fewer parts."""
    if whole is None or index >= len(joined.parts if joined else [()]):
        return None
    return View(
        whole.shape, view_steps.for_broadcast(joined.parts[index], joined.whole, whole) if joined else ()
    )


def piece(whole: Meta | None, joined: Cat | None, index: int) -> Meta | None:
    """The view of a result that the body's value for part `index` is written to, or None if it is absent."""
    view = part(joined, whole, index)
    return None if whole is None or view is None else view_steps.replayed(whole, view.steps)


def size_and_tail(value: Any, dim: int) -> tuple[int, int]:
    if not shape(value):
        raise IndexError(f"'{value.name}' has no dimensions, so it cannot be cut along one")
    dim = meta.wrapped(dim, len(value.shape))
    return value.shape[dim], len(value.shape) - 1 - dim


def _sliced(size: int, tail: int, start: int | None, stop: int | None, step: int | None) -> tuple[Step, ...]:
    def inside(index: int | None, default: int) -> int:
        index = default if index is None else meta.integer(index)
        return unknown.greatest(index + size, 0) if index < 0 else unknown.least(index, size)

    first, last, step = inside(start, 0), inside(stop, size), 1 if step is None else meta.integer(step)
    if step < 1:
        raise ValueError("the step of a slice must be greater than zero")
    return _stretch(size, Slice(tail, first, unknown.greatest(0, (last - first + step - 1) // step), step))


def _stretch(size: int, step: Slice) -> tuple[Step, ...]:
    """A slice of a dimension of that size, or no step if it takes all of it."""
    return () if unknown.is_sure(step.length == size) else (step,)


def _selected(size: int, tail: int, index: int) -> tuple[Step, ...]:
    if isinstance(index, bool):
        raise TypeError("an index in a formula must be an int, not a bool")
    if not -size <= (index := meta.integer(index)) < size:
        raise IndexError(f"index {index} is out of bounds for a dimension of size {size}")
    return Slice(tail, index % size, 1), Regroup(tail, (1,), ())


def _padded(value: Any, rank: int) -> tuple[Ints, list[Step]]:
    """The shape of `value` with sizes of 1 in front up to `rank`, and the step that adds them."""
    if (missing := rank - len(shape(value))) < 0:
        raise RuntimeError(f"'{value.name}' has {len(value.shape)} dimensions, but {rank} sizes are given")
    ones = (1,) * missing
    return ones + value.shape, [Regroup(len(value.shape), (), ones)] if ones else []


def _repeated(size: int, tail: int, count: int, each: bool) -> tuple[Step, ...]:
    """The steps that repeat a dimension `count` times: as aabb if `each` is set, and otherwise as abab."""
    if (count := meta.integer(count)) < 0:
        raise RuntimeError(f"a number of repeats cannot be negative, but it is {count}")
    single, repeated = ((size, 1), (size, count)) if each else ((1, size), (count, size))
    spread = Regroup(tail, (size,), single), Expand(tail if each else tail + 1, count)
    return (*spread, Regroup(tail, repeated, (size * count,))) if count != 1 else ()


def _chunk_sizes(value: Any, chunks: int, dim: int) -> Ints:
    """There can be fewer than `chunks`: a size of 6 gives three chunks of 2 where four are asked for."""
    if (chunks := meta.integer(chunks)) < 1:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    size = size_and_tail(value, dim)[0]
    length = (size + chunks - 1) // chunks
    while size and (chunks - 1) * length >= size:
        chunks -= 1
    return _in_lengths_of(length, size, chunks)


def _in_lengths_of(length: int, size: int, pieces: int) -> Ints:
    return (length,) * (pieces - 1) + (size - (pieces - 1) * length,)


def _check_count(value: Meta, pieces: int, count: int | None) -> None:
    if count not in (None, pieces):
        raise ValueError(
            f"the formula unpacks {count} pieces of '{value.name}', but its shape {list(value.shape)}"
            f" gives {pieces}"
        )


def flat(items: Sequence[int | Ints]) -> Ints:
    return tuple(meta.integer(n) for item in items for n in (item if isinstance(item, tuple) else (item,)))


def _inferred(sizes: Ints, count: int) -> Ints:
    """The sizes for `count` elements, with any -1 filled in."""
    known = math.prod(size for size in sizes if size != -1)
    full = tuple(count // known if size == -1 and known else size for size in sizes)
    if sizes.count(-1) > 1 or any(size < 0 for size in full) or math.prod(full) != count:
        raise RuntimeError(f"shape {list(sizes)} is invalid for {count} elements")
    return full
