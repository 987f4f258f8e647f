"""Lists the ways an op can run on the shards of DTensors. DTensor picks the cheapest to redistribute to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice, product
from typing import Any, NamedTuple

import torch

from ..planning import executable, reads
from ..planning.call import Call
from ..shapes import strides, view_steps
from ..shapes.meta import Meta

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]  # of the tensor arguments, by name

_MARK = 7919  # a size for a cut dimension, by which it can be told from all the others
_MOST_TRIES = 64  # for each dimension


class Cut(NamedTuple):
    """One way to split a call among the ranks."""

    inputs: Mapping[str, int]  # the dimension along which each sharded argument is cut
    results: Mapping[int, int]  # the same for the results
    partial: frozenset[int]  # the results of which a rank has only its part of a sum


def dummy(spec: Any, shape: Shape) -> torch.Tensor:
    """A tensor without data that stands for a DTensor, or for one like it that has the given shape."""
    order = strides.dense_like(shape, spec.stride)
    return torch.empty_strided(shape, order, dtype=spec.tensor_meta.dtype, device="meta")


def strategies(
    bind: Callable[[Shapes], Call], shapes: Shapes, reads_shapes: bool
) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Yields the valid placements of the results and the tensor arguments, on one dimension of the mesh.

    No strategy takes a `Partial` input, so DTensor reduces such an input first.
    """
    from torch.distributed.tensor import Partial, Replicate, Shard

    def placed(key: Any, dims: Mapping[Any, int]) -> Any:
        return Shard(dims[key]) if key in dims else Replicate()

    call = bind(shapes)
    cuts = _by_trial(bind, shapes, call) if reads_shapes else _by_broadcasting(shapes, call)
    for cut in (Cut({}, {}, frozenset()), *cuts):
        results = [
            Partial() if index in cut.partial else placed(index, cut.results) for index in call.metas()
        ]
        yield results, {name: placed(name, cut.inputs) for name in shapes}


def _by_broadcasting(shapes: Shapes, call: Call) -> Iterator[Cut]:
    """The cuts for an op that is the same at any shape. It can be cut along any dimension."""
    results = {index: result.shape for index, result in call.metas().items()}
    whole = call.terms.shape if call.terms else max(results.values(), key=lambda shape: (len(shape), shape))
    if not all(strides.broadcasts(shape, whole) for shape in (*results.values(), *shapes.values())):
        return

    def dims(each: Mapping[Any, Shape], last: int) -> dict[Any, int]:
        return {
            key: len(shape) - last for key, shape in each.items() if last <= len(shape) and shape[-last] != 1
        }

    for last in range(len(whole), 0, -1):
        if whole[-last] > 1:
            cut = dims(results, last)
            yield Cut(dims(shapes, last), cut, frozenset(results.keys() - cut.keys() if call.terms else ()))


def _by_trial(bind: Callable[[Shapes], Call], shapes: Shapes, call: Call) -> Iterator[Cut]:
    """The cuts for any other op, along each dimension of its largest tensor that allows one."""
    lead = max(shapes.values(), key=lambda shape: (len(shape), shape))
    for dim, size in enumerate(lead):
        # Another tensor may line up with that one from the front, as labels do, or from the end.
        choices = (
            [
                *dict.fromkeys(
                    d for d in (dim, dim + len(own) - len(lead)) if 0 <= d < len(own) and own[d] == size
                ),
                None,
            ]
            for own in shapes.values()
        )
        tries = (
            {n: d for n, d in zip(shapes, each, strict=True) if d is not None} for each in product(*choices)
        )
        cuts = (
            _tried(bind, shapes, call, dims, size) for dims in islice(tries, _MOST_TRIES) if dims and size > 1
        )
        yield from islice(filter(None, cuts), 1)


def _tried(
    bind: Callable[[Shapes], Call], shapes: Shapes, call: Call, dims: Mapping[str, int], size: int
) -> Cut | None:
    """Binds the call with other sizes along `dims`, and returns the cut if nothing else changes with them."""
    try:
        marked, single = (
            bind({name: _resized(shape, dims.get(name), n) for name, shape in shapes.items()})
            for n in (_MARK, 1)
        )
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    results = {
        index: each.shape.index(_MARK) for index, each in marked.metas().items() if _MARK in each.shape
    }
    for other, n in ((call, size), (single, 1)):
        wanted = {
            index: _resized(each.shape, results.get(index), n) for index, each in marked.metas().items()
        }
        if _settings(other) != _settings(marked) or wanted != {
            i: each.shape for i, each in other.metas().items()
        }:
            return None
    is_ambiguous = any(_MARK in shape for shape in shapes.values())
    partial = None if is_ambiguous else _partial_results(marked, set(dims))
    return None if partial is None else Cut(dims, results, partial)


def _partial_results(call: Call, cut: set[str]) -> frozenset[int] | None:
    """The results that are summed over the marked dimension, or None if a step would need other shards."""
    cut = cut | {each.meta.name for each in call.statistics if each.meta and _MARK in each.meta.shape}
    loads = {name: load.source for name, load in call.loads().items() if type(load.source) is Meta}
    for source in loads.values():
        is_positioned = source.stream > 0 or (source.stream and _MARK in source.shape)
        if is_positioned or (source.name in cut and not _follows_mark(source)):
            return None
    partial: dict[int, bool] = {}
    summed: set[str] = set()  # the statistics of which a rank has only its part
    values = reads.of(call)
    for value, index, steps, terms in sorted(
        call.destinations(), key=lambda each: each.result < len(call.results)
    ):
        result = call.computed[index]
        view = view_steps.replayed(result.meta, steps)
        shape, parts = (
            (terms or view).shape,
            {loads[n].name for n in values[value].names if n in loads} & summed,
        )
        is_summed = _MARK in shape and _MARK not in result.meta.shape
        if shape.count(_MARK) > 1 or (_MARK in result.meta.shape and not _follows_mark(view)):
            return None
        if (is_summed and result.combine != "sum") or (parts and not values[value].is_copy):
            return None
        if partial.setdefault(index, is_summed or bool(parts)) != (is_summed or bool(parts)):
            return None
        summed.update([result.meta.name] * (partial[index] and index >= len(call.results)))
    saved = {index for index, each in call.metas().items() if index < 0 and each.name in summed}
    return frozenset(index for index in call.metas() if partial.get(index) or index in saved)


def _follows_mark(view: Meta) -> bool:
    """Whether a view of a cut tensor keeps the marked dimension as it is, and so stays within a shard."""

    def before(sizes: Shape) -> Shape | None:
        return tuple(size for size in sizes[: sizes.index(_MARK)] if size != 1) if _MARK in sizes else None

    is_kept = (
        before(step.old) == before(step.new)
        if type(step) is view_steps.Regroup
        else type(step) is not view_steps.Diagonal
        for step in view.steps
    )
    return view.shape.count(_MARK) == 1 and all(is_kept)


def _settings(call: Call) -> tuple[Any, ...]:
    """The numbers and the flags that a call gives its body."""
    flags = [given for given in call.inputs.values() if isinstance(given, int | None)]
    return repr(executable.numbers_of(call, {})), flags


def _resized(shape: Shape, dim: int | None, size: int) -> Shape:
    return tuple(size if d == dim else n for d, n in enumerate(shape))
