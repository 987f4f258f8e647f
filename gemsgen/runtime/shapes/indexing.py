"""The shapes of indexing by tensors, for an op's `bind` function.

A body picks elements from a *table*. That is a view of a tensor with a size of 1 in the place of each indexed
dimension, so that the table and the views of the indices broadcast to the shape of what is picked.

A *key* is a tuple as `views.indexed` takes it, which also holds tensors. A `number` is that of the index.
"""

from __future__ import annotations

from typing import Any

import torch

from . import meta, reductions, strides, view_steps, views
from .meta import Meta
from .origins import POSITIONS
from .strides import Ints
from .view_steps import Pick, Regroup, Slice, Step, View

Key = tuple[Any, ...]

_ALL = views.Span(None, None, None)


def along(value: Any, dim: int, index: Meta) -> Key:
    """The key with which `index_select` and its kin index one dimension."""
    if len(meta.shape(index)) > 1:
        raise IndexError(
            f"the index '{index.name}' is supposed to be a vector, but has shape {list(index.shape)}"
        )
    if not meta.shape(value):
        raise IndexError(f"'{value.name}' has no dimensions, so it cannot be indexed along one")
    vector = index if index.shape else index._replace(shape=(1,), strides=(1,))
    return (*[_ALL] * meta.wrapped(dim, len(value.shape)), vector)


def table(value: Any, key: Key, boundary: str, number: int) -> View:
    basic, tails, after = _placed(value, key)
    rank = max(len(each.shape) for each in key if type(each) is Meta)
    steps: list[Step] = [Pick(tail, boundary, number) for tail in tails]
    steps += [Regroup(tail, (1,), ()) for tail in tails]
    return View(value.shape, (*basic.steps, *steps, Regroup(after, (), (1,) * rank)))


def index(value: Any, key: Key, position: int) -> View:
    """The view of the key's tensor of that position, in which it broadcasts against the table."""
    own = [each for each in key if type(each) is Meta][position]
    return View(own.shape, (Regroup(0, (), (1,) * _placed(value, key)[2]),))


def indexed(value: Any, key: Key) -> Meta:
    """`value[key]`."""
    tensors = [each for each in key if type(each) is Meta]
    try:
        shape = meta.broadcast_shape(tensors)
    except RuntimeError as error:
        raise IndexError(f"the indices of '{value.name}' do not broadcast together: {error}") from None
    whole, after = view_steps.like_eagers(value, table(value, key, "", 0).steps), _placed(value, key)[2]
    before = len(whole.shape) - after - len(shape)
    if 0 in value.shape and 0 not in (*whole.shape, *shape):
        raise IndexError(f"'{value.name}' has no elements, so any index is out of range")
    # Dimensions with a size of 1 affect the result's order, so each tensor gets eager's strides.
    steps = (*whole.strides[:before], *(0,) * len(shape), *whole.strides[before + len(shape) :])
    expanded = (e._replace(shape=shape, strides=strides.expanded(e.shape, e.strides, shape)) for e in tensors)
    reshape = Regroup(0, shape, (*(1,) * before, *shape, *(1,) * after))
    viewed = (view_steps.like_eagers(each, [reshape]) for each in expanded)
    return meta.elementwise(value.dtype, whole._replace(dtype=torch.int64, strides=steps), *viewed)


def _placed(value: Any, key: Key) -> tuple[View, list[int], int]:
    """The view of a key's other items, its tensors' tails there, and the indices' tail in the result."""
    basic = views.indexed(value, *(_ALL if type(item) is Meta else item for item in key))
    named = sum(item is not None and item is not ... for item in key)
    kept: list[Any] = []  # an item for each dimension of the view
    for item in key if ... in key else (*key, ...):
        if item is ...:
            kept += [_ALL] * (len(value.shape) - named)
        elif item is None or type(item) in (Meta, views.Span):
            kept.append(item)
    tails = [len(kept) - 1 - dim for dim, item in enumerate(kept) if type(item) is Meta]
    # As in torch, a 0-dim tensor counts as an int, and indices that are not neighbours go to the front.
    marks = "".join(
        "i" if type(item) is Meta else ":" for item in kept if type(item) is not Meta or item.shape
    )
    return basic, tails, (marks if ":" in marks.strip(":") else marks.rpartition("i")[2]).count(":")


def rows(value: Any, dim: int, index: Meta, boundary: str, number: int) -> View:
    """The table of `gather` and `scatter`. The index may be smaller than `value` in other dimensions."""
    steps = reductions.gathered_rows(value, dim, index).steps
    tail = max(len(value.shape), 1) - 1 - meta.wrapped(dim, len(value.shape))
    first, last = [Regroup(0, (), (1,))] * (not value.shape), [Regroup(0, (1,), ())] * (not index.shape)
    return View(value.shape, (*first, *steps, Pick(tail, boundary, number), *last))


def broadcast_rows(value: Any, dim: int, index: Meta, boundary: str, number: int) -> View:
    """The table of `take_along_dim`, whose index broadcasts against `value` in the other dimensions."""
    if len(meta.shape(value)) != len(meta.shape(index)):
        raise RuntimeError(f"the index '{index.name}' must have as many dimensions as '{value.name}'")
    return View(value.shape, (Pick(views.size_and_tail(value, dim)[1], boundary, number),))


def ranks(indices: Meta, dim: int) -> View:
    """The table to which `topk` writes the indices of a row."""
    return View(indices.shape, (Pick(views.size_and_tail(indices, dim)[1], "checked"),))


def scattered(source: Any, index: Meta) -> View:
    """The part of `source` that `scatter` writes."""
    own, wanted = meta.shape(source) or (1,), index.shape or (1,)
    if len(own) != len(wanted) or any(n < m for n, m in zip(own, wanted, strict=True)):
        raise RuntimeError(
            f"the index '{index.name}' of shape {list(index.shape)} does not fit within '{source.name}'"
            f" of shape {list(source.shape)}"
        )
    pairs = enumerate(zip(source.shape[::-1], wanted[::-1], strict=False))
    steps: list[Step] = [Slice(tail, 0, length) for tail, (size, length) in pairs if size != length]
    return View(source.shape, (*steps, *[Regroup(0, (1,), ())] * (len(source.shape) - len(index.shape))))


def check_source(source: Any, place: Meta, broadcasts: bool) -> None:
    """Raises unless `source` can be written to the elements that `place` describes."""
    if type(source) is not Meta or source.weak:
        return
    if source.dtype is not place.dtype and (source.shape or not broadcasts):
        raise RuntimeError(
            f"'{source.name}' is {source.dtype}, but is written by index to a tensor of {place.dtype}"
        )
    if not (strides.broadcasts(source.shape, place.shape) if broadcasts else source.shape == place.shape):
        raise RuntimeError(
            f"'{source.name}' has shape {list(source.shape)}, but the index has place for {list(place.shape)}"
        )


def padding_row(weight: Meta, index: int) -> int:
    """The row that the `padding_idx` of an embedding stands for."""
    if not -weight.shape[0] <= index < weight.shape[0]:
        raise IndexError(f"padding_idx is {index}, but '{weight.name}' has {weight.shape[0]} rows")
    return index % weight.shape[0]


def check_index(index: Any) -> None:
    if meta.dtype_of(index) in (torch.bool, torch.uint8):
        raise IndexError(
            f"'{index.name}' is a mask, and only the GPU could tell how many elements that picks;"
            " use where or masked_fill"
        )
    meta.accept(("int32", "int64"), "an index", index)


def positions(shape: Ints, steps: Ints, first: int) -> Meta:
    """An index that starts at `first`, and grows by these steps along the dimensions."""
    reach = abs(first) + sum(size * step for size, step in zip(shape, steps, strict=True))
    dtype = torch.int32 if reach < 2**30 else torch.int64
    return Meta(dtype, shape, steps, "positions", origin=POSITIONS).selecting(offset=first)
