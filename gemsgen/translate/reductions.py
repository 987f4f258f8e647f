"""Builds the nodes of a reduction. Torch's functions are written with these, in `reducing_functions.py`.

The result of a reduction is a *statistic*. Later steps load it as they load an argument, through any views,
so a formula can go on after a reduction in any way. The runtime decides whether it is ever in memory.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from ..errors import Mistake
from ..ir import host_functions as functions
from ..ir.graph import INTEGER, Code, Mark, Node, passed_on
from ..ir.primitives import PRIMITIVES
from ..ir.program import Part, Reduction
from . import view_pushdown
from .builder import Builder
from .values import Reduced, Value

_EXP, _SUB = PRIMITIVES["exp"], PRIMITIVES["sub"]


def statistic(builder: Builder, value: Value, combine: Value, dim: Value, keepdim: Value) -> Value:
    """Reduces a value, and keeps the reduced dimensions until `finished` drops them.

    `combine` is the name of a way to combine terms, of those in `runtime/schedules/combining.py`.
    """
    dims = None if _is_over_all(builder, dim, keepdim) else builder.on_host(dim, "dim")
    return reduced(builder, value, combine.type.value, dims)


def reduced(builder: Builder, value: Value, combine: str, dims: Node | None) -> Value:
    """The same, for the host node of the dimensions, or None for a reduction to a 0-dim tensor."""
    if value.device is None:
        raise Mistake("this needs a tensor, and is given a Python value")
    builder.require(builder.host.not_(value.is_none), "TypeError", "the formula reduces a value that is None")
    types = builder.types
    shape = value.type if value.is_scalar is builder.host.false else builder.materialize(value).type
    own = types.widened(shape) if combine in ("sum", "prod") else shape
    device, peak = builder.convert(value, types.promote([own])), None
    if combine == "sum" and (peak := _peak_under(builder, device, shape, dims)):
        combine, device = "sum_exp", device.args[0]
    # Statistics are computed in the order of their numbers, and to split the terms can add some.
    found = list(view_pushdown.parts(builder, device, shape))
    number = builder.statistics.setdefault((combine, device, shape, dims), len(builder.statistics) + 1)
    type = types.statistic(own, dims, number, is_reduced=combine != "checked")
    parts = tuple(Part(terms, view_pushdown.cut(builder, type, views), views) for _, terms, views in found)
    builder.reduced.append(Reduced(builder.path, shape, type, dims))
    reduction = Reduction(combine, type, parts, dims, peak)
    return builder.tensor(builder.reduce(reduction, [part for part, _, _ in found], type), type)


def finished(builder: Builder, value: Value, dim: Value, keepdim: Value) -> Value:
    """Drops the reduced dimensions from a value that is computed from statistics, unless `keepdim` is set."""
    host, keep = builder.host, builder.on_host(keepdim, "keepdim")
    if keep is host.true or _is_over_all(builder, dim, keepdim):
        return value
    options = builder.on_host(dim, "dim"), *([] if keep is host.false else [keep])
    return view_pushdown.viewed(
        builder, value, host.call(functions.SQUEEZED, value.type, *options), True, False
    )


def with_slope(builder: Builder, value: Value, slope: Value) -> Value:
    """Gives a statistic its derivative by each of its terms, where that is not 1."""
    node = value.device
    assert node is not None and node.code is Code.REDUCE
    whole = builder.materialize(slope)
    assert whole.device is not None
    slopes = [part for part, _, _ in view_pushdown.parts(builder, whole.device, whole.type)]
    if not slopes[1:]:  # a slope that no cat's elements go into is cut as the terms are
        through = partial(view_pushdown.through, builder)
        slopes = [reduce(through, part.cuts, slopes[0]) for part in node.value.parts]
    parts = tuple(part._replace(slope=each) for part, each in zip(node.value.parts, slopes, strict=True))
    return replace(value, device=builder.reduce(node.value._replace(parts=parts), node.args[1:], value.type))


def cancelling(builder: Builder, value: Value) -> Value:
    """Marks a value whose gradient is known to add up to zero, such as the shift of a softmax.

    Unlike a `detach`, the mark does not hide the value from second derivatives.
    """
    return builder.marked(value, Mark.NO_DERIVATIVE)


def term_count(builder: Builder, value: Value, dim: Value) -> Value:
    dims = [] if dim.is_none is builder.host.true else [builder.on_host(dim, "dim")]
    count = builder.host.call(functions.COUNT, value.type, *dims, bounds=INTEGER)
    builder.names.hints.setdefault(count, "count")
    return builder.scalar(count)


def positions(builder: Builder, value: Value, dim: Value) -> Value:
    source = builder.host.call(functions.POSITIONS, value.type, builder.on_host(dim, "dim"), bounds=INTEGER)
    return builder.load(builder.types.positions(source))


def _is_over_all(builder: Builder, dim: Value, keepdim: Value) -> bool:
    return dim.is_none is builder.host.true and keepdim.type is builder.host.false


def _peak_under(builder: Builder, terms: Node, shape: Node, dims: Node | None) -> Node | None:
    """If the terms of a sum are `exp(x - peak)`, and `peak` is the maximum of the same `x`, returns `peak`.

    One pass can find both, by rescaling the sum whenever the running maximum grows.
    """
    if terms.value is not _EXP or passed_on(terms.args[0]).value is not _SUB:
        return None
    x, peak = map(passed_on, passed_on(terms.args[0]).args)
    if peak.code is not Code.REDUCE or peak.args[0] is not peak.value.statistic or peak.args[2:]:
        return None
    own: Reduction = peak.value
    is_same = passed_on(peak.args[1]) is x and own.dims is dims
    is_alike = builder.shapes.sources(own.parts[0].terms) == builder.shapes.sources(shape)
    return own.statistic if own.combine == "amax" and is_same and is_alike else None
