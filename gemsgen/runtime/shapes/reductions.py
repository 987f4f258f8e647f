"""The shapes that a formula's reductions need, for an op's `bind` function.

The result of a reduction is a *statistic*: a tensor of the call's own, which later steps load as they load an
argument. It has a size of 1 in each reduced dimension, and a name that no argument can have.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from . import meta, scalars, strides, unknown
from .meta import Meta
from .origins import POSITIONS
from .strides import Ints
from .view_steps import Regroup, Slice, Step, View

Dims = int | Ints | None

# A program of topk holds the row, and goes over it for each element that it chooses.
MOST_RANKED, WIDEST_RANKED = 64, 16384


def over(terms: Meta, dim: Dims, number: int) -> Meta:
    """The op's statistic `number`, for a reduction of `terms` over `dim`."""
    reduced = meta.dimensions(dim, len(terms.shape))
    shape = tuple(1 if d in reduced else size for d, size in enumerate(terms.shape))
    return shaped_like(meta.contiguous(terms._replace(shape=shape)), number)


def over_all(terms: Meta, number: int) -> Meta:
    """The same for a reduction of all the terms to a 0-dim tensor."""
    return shaped_like(terms._replace(shape=(), strides=()), number)


def shaped_like(value: Meta, number: int) -> Meta:
    """The same for a statistic with the shape of `value`, and its order in memory."""
    order = strides.preserved(value.shape, value.strides)
    return Meta(value.dtype, value.shape, order, f"reduction {number}", device=value.device)


def gradient(value: Meta, step: Meta | torch.dtype, number: int) -> Meta:
    """The statistic that holds the gradient of `value`, in the dtype in which `step` is computed."""
    return shaped_like(value._replace(dtype=meta.computed_in(step)), number)


def of_loss(reduction: str, size_average: bool | None, reduce: bool | None) -> str:
    """A loss's `reduction`. As in torch, the older `size_average` and `reduce` override it."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "sum" if size_average is not None and not size_average else "mean"


def widened(terms: Meta) -> Meta:
    """The terms of a sum or a product. Torch takes integers and bools as int64."""
    return (
        terms
        if terms.dtype.is_floating_point or terms.dtype.is_complex
        else terms._replace(dtype=torch.int64)
    )


def count(value: Any, dim: Dims = None) -> int:
    """How many terms each element of a reduction over `dim` has."""
    shape = meta.promote(value).shape
    return math.prod([shape[d] for d in meta.dimensions(dim, len(shape))])


def share(terms: Meta, wide: Meta) -> float:
    """1 over the number of times that each of the terms is repeated when they are broadcast to `wide`."""
    return count(terms) / max(count(wide), 1)


def check_not_empty(value: Any, dim: Dims) -> None:
    if count(value, dim) == 0:
        raise IndexError(
            f"'{value.name}' is empty along a reduced dimension, so it has no maximum or minimum"
        )


def truth_dtype(value: Any) -> torch.dtype:
    """The dtype of `any` and `all`."""
    return torch.uint8 if meta.dtype_of(value) is torch.uint8 else torch.bool


def last_dims(value: Meta, sizes: int | Ints, *alike: Meta | None) -> Ints:
    """The dimensions that a norm's `normalized_shape` stands for. Tensors in `alike` must have that shape."""
    sizes = sizes if isinstance(sizes, tuple) else (sizes,)
    if not sizes or value.shape[-len(sizes) :] != sizes:
        raise RuntimeError(
            f"normalized_shape is {list(sizes)}, which has to be the last one or more sizes of"
            f" '{value.name}', of shape {list(value.shape)}"
        )
    for tensor in alike:
        if tensor is not None and tensor.shape != sizes:
            raise RuntimeError(f"'{tensor.name}' has shape {list(tensor.shape)}, but needs {list(sizes)}")
    return tuple(range(-len(sizes), 0))


def squeezed(statistic: Meta, dim: Dims, keepdim: bool = False) -> View:
    """The view that drops the reduced dimensions from a statistic, unless `keepdim` is set."""
    rank = len(statistic.shape)
    dropped = () if keepdim else meta.dimensions(dim, rank)
    return View(statistic.shape, tuple(Regroup(rank - 1 - d, (1,), ()) for d in dropped))


def unsqueezed(value: Meta, statistic: Meta, dim: Dims) -> View:
    """The view that gives `value` the dimensions that `squeezed` dropped from `statistic`."""
    rank = len(statistic.shape)
    missing = meta.dimensions(dim, rank) if 0 < len(value.shape) < rank else []
    return View(value.shape, tuple(Regroup(rank - 1 - d, (), (1,)) for d in reversed(missing)))


def in_order(value: Any, dim: int) -> Meta:
    """The positions along which a scan or a top-k goes."""
    return positions(value, meta.integer(dim))


def first_few(value: Any, count: int, dim: int) -> View:
    """A view in the shape of the result of `topk`."""
    if not meta.shape(value):
        raise IndexError(f"'{value.name}' has no dimensions, so topk has no row to choose from")
    size, count = value.shape[meta.wrapped(dim, len(value.shape))], meta.integer(count)
    if not 0 <= count <= size:
        raise RuntimeError(f"topk cannot choose {count} of the {size} elements of a row of '{value.name}'")
    if count > MOST_RANKED or size > WIDEST_RANKED:
        raise NotImplementedError(
            f"topk in a formula chooses at most {MOST_RANKED} of {WIDEST_RANKED:,} elements, and not {count}"
            f" of {size:,}; compute it first and pass the result to the op"
        )
    return View(value.shape, (Slice(_tail(value, dim), 0, count),))


def arange(start: Any, end: Any, step: Any) -> Meta:
    """The numbers from 0 up, as many as `torch.arange(start, end, step)` has."""
    start, end, step = map(unknown.size, (start, end, step))
    if step == 0 or (end - start) * step < 0:
        raise RuntimeError(f"arange cannot go from {start} to {end} in steps of {step}")
    are_whole = not any(isinstance(each, float | torch.SymFloat) for each in (start, end, step))
    return _positions((-((start - end) // step) if are_whole else scalars.ceil((end - start) / step),))


def positions(value: Any, dim: Dims) -> Meta:
    """The position of each element of `value` along `dim`. Several dimensions count in row-major order."""
    shape = meta.promote(value).shape
    along = meta.dimensions(dim, len(shape))
    return _positions(tuple(size if d in along else 1 for d, size in enumerate(shape)))


def _positions(shape: Ints) -> Meta:
    """A kernel works these out from its coordinates. Comparing them is cheaper in int32."""
    dtype = torch.int32 if math.prod(shape) < 2**31 else torch.int64
    row_major = strides.dense(shape, reversed(range(len(shape))), floor=1)
    return Meta(dtype, shape, row_major, "positions", origin=POSITIONS)


# A gather compares each index with the positions along `dim`. One index for each row broadcasts against its
# row as it is. Several need a dimension of their own, which goes in front of `dim`.


def gathered_rows(value: Any, dim: int, index: Meta) -> View:
    """The view of `value` that `gather` reads, as the index may be smaller in the other dimensions."""
    if len(meta.shape(value) or (1,)) != len(meta.shape(index) or (1,)):
        raise RuntimeError(f"the index '{index.name}' must have as many dimensions as '{value.name}'")
    dim, rank = meta.wrapped(dim, len(value.shape)), len(value.shape)
    if value.shape and value.shape[dim] == 0 and 0 not in index.shape:
        raise IndexError(f"'{value.name}' is empty in dimension {dim}, so every index is out of range")
    steps: list[Step] = []
    for d, (size, taken) in enumerate(zip(value.shape, index.shape or (1,), strict=False)):
        if d != dim and taken > size:
            raise RuntimeError(
                f"the index '{index.name}' of shape {list(index.shape)} is larger than '{value.name}' of"
                f" shape {list(value.shape)} in dimension {d}"
            )
        steps += [Slice(rank - 1 - d, 0, taken)] if d != dim and taken != size else []
    return View(value.shape, tuple(steps))


def check_picked(value: Meta, dim: int, index: Meta, like: Meta) -> None:
    """Raises unless `value` broadcasts to `like`, and `index` has one element for each row of `like`."""
    rows = over(like, dim, 0).shape
    if index.shape != rows or not strides.broadcasts(value.shape, like.shape):
        raise RuntimeError(
            f"to pick from rows of shape {list(like.shape)}, '{value.name}' has to broadcast to that, and"
            f" '{index.name}' needs the shape {list(rows)}"
        )
    if 0 in like.shape and 0 not in rows:
        raise IndexError(f"'{like.name}' is empty in dimension {dim}, so every index is out of range")


def gather_source(value: Meta, dim: int, index: Meta) -> View:
    steps = gathered_rows(value, dim, index).steps
    is_spread = _has_several(index, dim) and value.shape
    return View(value.shape, (*steps, Regroup(_tail(value, dim) + 1, (), (1,))) if is_spread else steps)


def gather_index(index: Meta, dim: int) -> View:
    return View(index.shape, (Regroup(_tail(index, dim), (), (1,)),) if _has_several(index, dim) else ())


def gather_dim(index: Meta, dim: int) -> int:
    """The dimension that a gather reduces, after the two views above."""
    return -1 - _tail(index, dim)


def _has_several(index: Meta, dim: int) -> bool:
    return bool(index.shape) and index.shape[dim] != 1


def _tail(value: Meta, dim: int) -> int:
    return max(len(value.shape), 1) - 1 - meta.wrapped(dim, len(value.shape))
