"""The sums that can close a formula. A factor that follows one is applied to each of its terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..errors import Mistake
from ..ir import dtypes, host_functions as functions
from ..ir.dtypes import Kind
from ..ir.graph import BOOLEAN, FLOAT, INTEGER, Code, Node
from ..ir.host_functions import view_function
from ..ir.primitives import PRIMITIVES
from . import view_pushdown
from .builder import SUM_COMES_LAST, Builder
from .values import Value

LINEAR = {"mul": "mul", "multiply": "mul", "div": "div", "divide": "div", "true_divide": "div"}
LINEAR |= {"neg": "neg", "negative": "neg"}


def total(builder: Builder, value: Value, dim: Value, keepdim: Value) -> Value:
    host, types = builder.host, builder.types
    if value.terms:
        return _again(builder, value, dim, keepdim, averaged=False)
    if view_pushdown.is_joined(value):
        raise Mistake("the result of cat or stack cannot be summed; add up its parts instead")
    dims, keep = builder.on_host(dim, "dim"), builder.on_host(keepdim, "keepdim")
    over_all = dims is host.none and keep is host.false
    type = types.sum_type(value.type, *(() if over_all else (dims, keep)))
    terms = value.type if value.is_scalar is host.false else builder.materialize(value).type
    view = None if over_all else host.call(view_function("with_summed_dims"), type, terms, dims)
    return replace(builder.tensor(builder.convert(value, type), type), terms=terms, with_summed_dims=view)


def mean(builder: Builder, value: Value, dim: Value, keepdim: Value) -> Value:
    """Builds a mean. The runtime divides the total, which rounds once; the gradient scales each term."""
    builder.accept(("floating", "complex"), "mean", [value.type])
    if value.terms:
        return _again(builder, value, dim, keepdim, averaged=True)
    result = replace(total(builder, value, dim, keepdim), is_mean=builder.host.true)
    dims = [] if dim.is_none is builder.host.true else [builder.on_host(dim, "dim")]
    return builder.with_surrogate(result, _times(builder, result, _share(builder, value.type, *dims)))


def _again(builder: Builder, sums: Value, dim: Value, keepdim: Value, averaged: bool) -> Value:
    """Builds a reduction of sums, such as `x.sum(-1).mean()`, as one scaled sum of all their terms."""
    host, one = builder.host, builder.host.constant(1)
    if dim.is_none is not host.true or keepdim.type is not host.false or sums.type.bounds == BOOLEAN:
        raise Mistake(SUM_COMES_LAST)
    _check_linear(builder, sums)
    count, share = _count(builder, sums.type), _share(builder, sums.type) if averaged else one
    result = unscaled = replace(sums, type=builder.types.sum_type(sums.type), with_summed_dims=None)
    # If the first sums were means, the schedule now divides by the number of all the terms.
    factor = host.select(sums.is_mean or host.false, one if averaged else count, share)
    if factor is not one:
        result = scaled(builder, "mul", [result, builder.scalar(factor)])
    result = builder.with_surrogate(result, _times(builder, unscaled, share) if averaged else unscaled)
    if averaged:  # the mean of nothing is NaN
        return replace(result, is_mean=host.or_(sums.is_mean or host.false, host.equals(count, 0)))
    return replace(result, is_mean=sums.is_mean and host.and_(sums.is_mean, host.not_(host.not_(count))))


def _share(builder: Builder, type: Node, *dims: Node) -> Node:
    """One over the number of terms of a mean."""
    share = builder.host.call(functions.SHARE, type, *dims, bounds=FLOAT)
    builder.names.hints.setdefault(share, "one_over_count")
    return share


def _times(builder: Builder, sums: Value, factor: Node) -> Value:
    """The terms of a sum, times a number."""
    return builder.primitive(PRIMITIVES["mul"], [replace(sums, terms=None), builder.scalar(factor)])


def cast(builder: Builder, sums: Value, dtype: Node) -> Value:
    """Casts a sum's result, which happens at the store. The terms keep the dtype they are added up in."""
    types = builder.types
    _check_linear(builder, sums)
    assert sums.terms is not None
    if sums.scaled:  # fifty fiftieths can add up to less than 1
        with builder.assuming(_is_float(builder, types.dtype_of(sums.type))):
            message = "a scaled sum cannot be cast to an integer; cast the op's result instead"
            builder.require(_is_float(builder, dtype), "NotImplementedError", message)
    terms = sums.terms if sums.recast else types.with_dtype(types.dtype_of(sums.type), [sums.terms])
    if sums.type.bounds == BOOLEAN:
        raise Mistake(SUM_COMES_LAST)
    return replace(sums, type=types.with_dtype(dtype, [sums.type]), terms=terms, recast=True)


def _check_linear(builder: Builder, sums: Value) -> None:
    """Refuses a step after a sum was cast to an integer, as the step could not be applied to each term."""
    if sums.recast:
        message = "no step can follow the cast of a sum to an integer; apply it to the op's result"
        builder.require(_is_float(builder, builder.types.dtype_of(sums.type)), "NotImplementedError", message)


def _count(builder: Builder, type: Node) -> Node:
    return builder.host.call(functions.NUMEL, type, bounds=INTEGER)


def _is_float(builder: Builder, dtype: Node) -> Node:
    low, high = dtype.bounds
    if low >= Kind.FLOATING or high < Kind.FLOATING:
        return builder.host.constant(low >= Kind.FLOATING)
    return builder.host.attribute(dtype, "is_floating_point", BOOLEAN)


def any_(builder: Builder, value: Value, dim: Value, keepdim: Value) -> Value:
    """Implements `any` as a count of the true elements, which becomes a bool when it is stored."""
    boolean = builder.host.constant(dtypes.BOOL)
    count = total(builder, builder.cast(value, boolean), dim, keepdim)
    return replace(count, type=builder.types.with_dtype(boolean, [count.type]))


def loss_reduction(builder: Builder, reduction: Value, size_average: Value, reduce: Value) -> Value:
    """Returns a loss's `reduction`. As in torch, the older `size_average` and `reduce` override it."""
    host = builder.host

    def is_off(value: Value) -> Node:
        return host.and_(host.not_(value.is_none), host.not_(builder.on_host(value, "a reduction")))

    none, summed, averaged = map(host.constant, ("none", "sum", "mean"))
    older = host.select(is_off(reduce), none, host.select(is_off(size_average), summed, averaged))
    is_usual = host.and_(size_average.is_none, reduce.is_none)
    chosen = host.select(is_usual, builder.on_host(reduction, "a reduction"), older)
    if chosen.code is Code.SELECT:
        builder.names.hints.setdefault(chosen, "reduction")
    return builder.scalar(chosen)


def of_loss(builder: Builder, loss: Value, reduction: Value, size_average: Value, reduce: Value) -> Value:
    """The mean or the sum of a loss, or the loss itself, as the parameters of torch's losses ask."""
    host = builder.host
    chosen = loss_reduction(builder, reduction, size_average, reduce).type
    everything = builder.scalar(host.none), builder.scalar(host.false)

    def not_mean() -> Value:
        return builder.choose(
            host.equals(chosen, "none"), lambda: loss, lambda: total(builder, loss, *everything)
        )

    return builder.choose(host.equals(chosen, "mean"), lambda: mean(builder, loss, *everything), not_mean)


def scaled(builder: Builder, name: str, args: Sequence[Value]) -> Value:
    """Applies a step to a sum's result by applying it to each term. Only mul, div and neg allow that."""
    host, types, sums = builder.host, builder.types, [arg for arg in args if arg.terms]
    if name not in LINEAR or len(sums) > 1 or (LINEAR[name] == "div" and sums[0] is not args[0]):
        raise Mistake(SUM_COMES_LAST)
    primitive = PRIMITIVES[LINEAR[name]]
    if len(args) != len(primitive.parameters) or sums[0].type.bounds == BOOLEAN:
        raise Mistake(SUM_COMES_LAST)
    _check_linear(builder, sums[0])
    for factor in (arg for arg in args if arg.device and not arg.terms):
        rank = host.call(functions.NDIM, factor.type, bounds=INTEGER)
        message = "a sum can be scaled only by a number or a 0-dim tensor; scale its terms instead"
        builder.require(host.equals(rank, 0), "RuntimeError", message)
    step = builder.primitive(primitive, [replace(arg, terms=None) for arg in args])
    result = replace(sums[0], device=step.device, type=step.type, scaled=sums[0].scaled or len(args) > 1)
    if len(args) == 1:
        return result
    assert result.terms is not None
    # If the factor makes integer terms floats, they are added up as floats.
    if types.lowest(result.terms) < Kind.FLOATING:
        result = replace(result, terms=types.with_dtype(types.dtype_of(step.type), [result.terms]))
    return _zero_over_zero(builder, result, args[1]) if LINEAR[name] == "div" else result


def _zero_over_zero(builder: Builder, sums: Value, divisor: Value) -> Value:
    """Makes an empty sum divided by 0 give NaN. It has no term to divide, so it is marked as a mean."""
    host = builder.host
    if divisor.device or not (divisor.host and sums.terms):
        return sums
    count = _count(builder, sums.terms)
    undefined = host.and_(host.equals(divisor.host, 0), host.equals(count, 0))
    return (
        sums
        if undefined is host.false
        else replace(sums, is_mean=host.or_(sums.is_mean or host.false, undefined))
    )
