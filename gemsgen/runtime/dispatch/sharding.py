"""Works out from an op's `bind` function along which dimensions a call can be cut into shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

from ..planning import executable
from ..planning.call import Call
from ..planning.core import dependencies
from ..planning.plan import Plan
from ..shapes import strides, unknown, view_steps
from ..shapes.meta import Meta
from ..shapes.origins import POSITIONS, Noise

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]  # of the tensor arguments, by name

_MARK = 7919  # a size for a cut dimension, by which it can be told from all the others
_MOST_TRIES = 64  # for each dimension


class Cut(NamedTuple):
    """One way to split a call among the ranks."""

    inputs: Mapping[str, int]  # the dimension along which each sharded argument is cut
    results: Mapping[int, int]  # the same for the results
    partial: frozenset[int] = frozenset()  # the results of which a rank has only its part of a sum
    draws_apart: bool = False  # the shards have different random numbers


def cuts(plan: Plan, arguments: Sequence[Any]) -> list[Cut]:
    """The cuts that leave a call's results as they are. No cut takes an argument that is a partial sum."""
    if plan.op.projects:  # a trial would not see what the matmul sums over
        return []
    if not plan.op.reads_shapes:
        return list(_by_broadcasting(_shapes(plan), plan.results(arguments)))

    def bind(shapes: Shapes) -> Call:
        given = {i: (plan.metas[i], shapes[plan.metas[i].name]) for i in plan.inputs}
        metas = {
            i: m._replace(shape=shape, strides=strides.dense_like(shape, m.strides))
            for i, (m, shape) in given.items()
        }
        return plan.bind(arguments, metas)

    # A trial compares the numbers that the body gets, so it needs their values.
    return [] if plan.unknown else list(_by_trial(bind, _shapes(plan), plan.bind(arguments)))


def _shapes(plan: Plan) -> Shapes:
    return {plan.metas[index].name: plan.metas[index].shape for index in plan.inputs}


def _by_broadcasting(shapes: Shapes, call: Call) -> Iterator[Cut]:
    """The cuts for an op that is the same at any shape. It can be cut along any dimension."""
    results = {index: result.shape for index, result in call.metas().items()}
    whole = call.terms.shape if call.terms else max(results.values(), key=lambda shape: (len(shape), shape))
    if not all(strides.broadcasts(shape, whole) for shape in (*results.values(), *shapes.values())):
        return

    def dims(each: Mapping[Any, Shape], last: int) -> dict[Any, int]:
        fitting = {key: shape for key, shape in each.items() if last <= len(shape)}
        return {key: len(shape) - last for key, shape in fitting.items() if shape[-last] == whole[-last]}

    for last in range(len(whole), 0, -1):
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
    except unknown.ERRORS:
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
    # There is one key, so either all of a call's random numbers differ between the shards or none do.
    noise = (each for each in marked.tensors().values() if isinstance(each.origin, Noise))
    apart = {_MARK in each.shape and each.strides[each.shape.index(_MARK)] != 0 for each in noise}
    return None if partial is None or len(apart) > 1 else Cut(dims, results, partial, True in apart)


def _partial_results(call: Call, cut: set[str]) -> frozenset[int] | None:
    """The results that are summed over the marked dimension, or None if a step would need other shards."""
    cut = cut | {each.meta.name for each in call.statistics if each.meta and _MARK in each.meta.shape}
    loads = call.tensors()
    for source in loads.values():
        is_cut = source.name in cut if source.takes_memory else _MARK in source.shape
        if is_cut and (source.origin is POSITIONS or not _follows_mark(source)):
            return None
        # Each rank has all of a tensor that is not cut, and would slice it from the start for its own shard.
        if not is_cut and any(_marked_strides(source)):
            return None
    partial: dict[int, bool] = {}
    summed: set[str] = set()  # the statistics of which a rank has only its part
    values = dependencies.of(call)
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
        if result.along and _MARK in result.along.shape:
            return None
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
        for step in view.selection.steps
    )
    is_plain = view.shape.count(_MARK) == 1 and not view.selection.source
    return is_plain and all(is_kept) and min(_marked_strides(view)) >= 0


def _marked_strides(view: Meta) -> list[int]:
    """The strides by which a view moves along the marked dimension. They are negative if it is flipped."""
    dimensions = (each for size, each in zip(view.shape, view.dimensions, strict=True) if size == _MARK)
    return [stride for each in dimensions for size, stride in each.parts if size > 1]


def _settings(call: Call) -> tuple[Any, ...]:
    """The numbers and the flags that a call gives its body."""
    flags = [given for given in call.inputs.values() if isinstance(given, int | None)]
    return repr(executable.numbers_of(call, {})), flags


def _resized(shape: Shape, dim: int | None, size: int) -> Shape:
    return tuple(size if d == dim else n for d, n in enumerate(shape))
