"""The sums that can close a formula. A factor that follows one is applied to each of its terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..errors import Mistake
from ..ir import dtypes, scalars
from ..ir.dtypes import Kind
from ..ir.graph import BOOLEAN, Node
from ..ir.primitives import PRIMITIVES
from . import view_pushdown
from .builder import SUM_COMES_LAST, Builder, Value

LINEAR = {"mul": "mul", "multiply": "mul", "div": "div", "divide": "div", "true_divide": "div"}
LINEAR |= {"neg": "neg", "negative": "neg"}


def total(builder: Builder, value: Value, dim: Value, keepdim: Value) -> Value:
    host = builder.host
    if value.terms:
        return _again(builder, value, dim, keepdim, averaged=False)
    if view_pushdown.is_joined(value):
        raise Mistake("the result of cat or stack cannot be summed; add up its parts instead")
    dims, keep = builder.on_host(dim, "dim"), builder.on_host(keepdim, "keepdim")
    over_all = dims is host.constant(None) and keep is host.false
    type = host.sum_type(value.type, *(() if over_all else (dims, keep)))
    terms = value.type if value.is_scalar is host.false else builder.materialize(value).type
    cut = None if over_all else host.call("views.kept", type, terms, dims)
    return replace(builder.tensor(builder.convert(value, type), type), terms=terms, cut=cut)


def mean(builder: Builder, value: Value, dim: Value, keepdim: Value) -> Value:
    """The schedule divides the total, which rounds once. To a gradient that is a factor of each term."""
    host, floating = builder.host, (Kind.FLOATING, Kind.FLOATING)
    builder.accept(("floating", "complex"), "mean", [value.type])
    if value.terms:
        return _again(builder, value, dim, keepdim, averaged=True)
    result = total(builder, value, dim, keepdim)
    if not builder.is_for_gradients:
        return replace(result, averages=host.true)
    share = host.call("meta.share", value.type, builder.on_host(dim, "dim"), bounds=floating)
    return scaled(builder, "mul", [result, builder.scalar(share)])


def _again(builder: Builder, sums: Value, dim: Value, keepdim: Value, averaged: bool) -> Value:
    """A sum or a mean of all of some sums is one sum of their terms, scaled."""
    host, floating = builder.host, (Kind.FLOATING, Kind.FLOATING)
    if dim.is_none is not host.true or keepdim.type is not host.false or sums.type.bounds == BOOLEAN:
        raise Mistake(SUM_COMES_LAST)
    _check_linear(builder, sums)
    count = _count(builder, sums.type)
    result = replace(sums, type=host.sum_type(sums.type), cut=None)
    # Where the schedule takes a mean, it now divides by the number of all the terms.
    factor = host.call("meta.share", sums.type, bounds=floating) if averaged else host.constant(1)
    factor = host.select(sums.averages or host.false, host.constant(1) if averaged else count, factor)
    if factor is not host.constant(1):
        result = scaled(builder, "mul", [result, builder.scalar(factor)])
    if averaged and not builder.is_for_gradients:  # the mean of nothing is NaN
        empty = host.apply(scalars.EQUAL, [count, host.constant(0)])
        return replace(result, averages=host.or_(sums.averages or host.false, empty))
    return replace(result, averages=sums.averages and host.and_(sums.averages, host.not_(host.not_(count))))


def cast(builder: Builder, sums: Value, dtype: Node) -> Value:
    """The store does it. The terms keep the dtype that they are added up in."""
    host = builder.host
    _check_linear(builder, sums)
    assert sums.terms is not None
    if sums.scaled:  # fifty fiftieths can add up to less than 1
        with builder.assuming(_is_float(builder, host.dtype_of(sums.type))):
            message = "a scaled sum cannot be cast to an integer; cast the op's result instead"
            builder.require(_is_float(builder, dtype), "NotImplementedError", message)
    terms = sums.terms if sums.recast else host.with_dtype(host.dtype_of(sums.type), [sums.terms])
    if sums.type.bounds == BOOLEAN:
        raise Mistake(SUM_COMES_LAST)
    return replace(sums, type=host.with_dtype(dtype, [sums.type]), terms=terms, recast=True)


def _check_linear(builder: Builder, sums: Value) -> None:
    """A step can be applied to each term instead, unless a cast has made the sum an integer."""
    if sums.recast:
        message = "no step can follow the cast of a sum to an integer; apply it to the op's result"
        builder.require(_is_float(builder, builder.host.dtype_of(sums.type)), "NotImplementedError", message)


def _count(builder: Builder, type: Node) -> Node:
    return builder.host.call("views.numel", type, bounds=(Kind.INTEGRAL, Kind.INTEGRAL))


def _is_float(builder: Builder, dtype: Node) -> Node:
    low, high = dtype.bounds
    if low >= Kind.FLOATING or high < Kind.FLOATING:
        return builder.host.constant(low >= Kind.FLOATING)
    return builder.host.python("{0}.is_floating_point", dtype, bounds=BOOLEAN)


def any_(builder: Builder, value: Value, dim: Value, keepdim: Value) -> Value:
    """A count, which the store makes a bool."""
    boolean = builder.host.constant(dtypes.BOOL)
    count = total(builder, builder.cast(value, boolean), dim, keepdim)
    return replace(count, type=builder.host.with_dtype(boolean, [count.type]))


def of_loss(builder: Builder, loss: Value, reduction: Value, size_average: Value, reduce: Value) -> Value:
    """As the parameters of torch's losses ask. The last two are an older way to say it."""
    host = builder.host

    def equal(value: Value, constant: object) -> Node:
        return host.apply(scalars.EQUAL, [builder.on_host(value, "a reduction"), host.constant(constant)])

    def is_off(value: Value) -> Node:
        return host.and_(host.not_(value.is_none), host.not_(builder.on_host(value, "a reduction")))

    usual = host.and_(size_average.is_none, reduce.is_none)
    unreduced = host.select(usual, equal(reduction, "none"), is_off(reduce))
    summed = host.select(usual, equal(reduction, "sum"), is_off(size_average))
    everything = builder.scalar(host.constant(None)), builder.scalar(host.false)

    def reduced() -> Value:
        return builder.choose(
            summed, lambda: total(builder, loss, *everything), lambda: mean(builder, loss, *everything)
        )

    return builder.choose(unreduced, lambda: loss, reduced)


def scaled(builder: Builder, name: str, args: Sequence[Value]) -> Value:
    """A step of which an operand is a sum."""
    host, sums = builder.host, [arg for arg in args if arg.terms]
    if name not in LINEAR or len(sums) > 1 or (LINEAR[name] == "div" and sums[0] is not args[0]):
        raise Mistake(SUM_COMES_LAST)
    primitive = PRIMITIVES[LINEAR[name]]
    if len(args) != len(primitive.parameters) or sums[0].type.bounds == BOOLEAN:
        raise Mistake(SUM_COMES_LAST)
    _check_linear(builder, sums[0])
    for factor in (arg for arg in args if arg.device and not arg.terms):
        rank = host.call("meta.ndim", factor.type, bounds=(Kind.INTEGRAL, Kind.INTEGRAL))
        message = "a sum can be scaled only by a number or a 0-dim tensor; scale its terms instead"
        builder.require(host.apply(scalars.EQUAL, [rank, host.constant(0)]), "RuntimeError", message)
    step = builder.primitive(primitive, [replace(arg, terms=None) for arg in args])
    result = replace(sums[0], device=step.device, type=step.type, scaled=sums[0].scaled or len(args) > 1)
    if builder.is_for_gradients or len(args) == 1:
        return result
    assert result.terms is not None
    if result.terms.bounds[0] < Kind.FLOATING:  # integers are added up as such only while they stay so
        result = replace(result, terms=host.with_dtype(host.dtype_of(step.type), [result.terms]))
    return _zero_over_zero(builder, result, args[1]) if LINEAR[name] == "div" else result


def _zero_over_zero(builder: Builder, sums: Value, divisor: Value) -> Value:
    """An empty sum over its size is NaN, as the mean of nothing is."""
    host, zero = builder.host, builder.host.constant(0)
    if divisor.device or not (divisor.host and sums.terms):
        return sums
    count = _count(builder, sums.terms)
    undefined = host.and_(*(host.apply(scalars.EQUAL, [each, zero]) for each in (divisor.host, count)))
    return (
        sums
        if undefined is host.false
        else replace(sums, averages=host.or_(sums.averages or host.false, undefined))
    )
