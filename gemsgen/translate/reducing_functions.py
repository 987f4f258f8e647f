"""Torch's reductions, as a formula can call them. Most are formulas themselves, over `reductions.py`."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import Mistake, Origin
from ..ir import host_functions as functions
from ..ir.dtypes import Kind
from ..ir.graph import BOOLEAN, FLOAT, INTEGER
from ..ir.host_functions import reduction_function
from ..spec.formula import parse_formula
from . import intrinsics, reductions
from .builder import Builder
from .intrinsics import Intrinsic, row
from .values import Value

_ORDERED = ("bool", "integral", "floating")
_ALONG: dict[str, Any] = {"dim": None, "keepdim": False}


def _sum(builder: Builder, value: Value, dim: Value, keepdim: Value, dtype: Value) -> Value:
    value = intrinsics.typed(builder, value, dtype)
    total = reductions.statistic(builder, value, builder.constant("sum"), dim, keepdim)
    return _narrowed(builder, reductions.finished(builder, total, dim, keepdim), dtype)


def _mean(builder: Builder, value: Value, dim: Value, keepdim: Value, dtype: Value) -> Value:
    value = intrinsics.typed(builder, value, dtype)
    builder.accept(("floating", "complex"), "mean", [value.type])
    total = reductions.statistic(builder, value, builder.constant("sum"), dim, keepdim)
    mean = builder.step("div", total, reductions.term_count(builder, value, dim))
    return reductions.finished(builder, mean, dim, keepdim)


def _narrowed(builder: Builder, total: Value, dtype: Value) -> Value:
    """Gives a sum or a product the integer dtype that it was asked for. It was computed in int64."""
    return total if dtype.type.bounds[0] >= Kind.FLOATING else intrinsics.typed(builder, total, dtype)


def _peak(builder: Builder, value: Value, dim: Value, keepdim: Value) -> Value:
    """The maximum as the shift of a softmax. It has no gradient, and is -inf for an empty row."""
    peak = reductions.statistic(builder, value, builder.constant("amax"), dim, keepdim)
    return reductions.cancelling(builder, peak)


def _extreme(builder: Builder, value: Value, combine: Value, dim: Value, keepdim: Value) -> Value:
    builder.accept(_ORDERED, combine.type.value, [value.type])
    builder.check(builder.host.call(functions.CHECK_NOT_EMPTY, value.type, builder.on_host(dim, "dim")))
    return reductions.statistic(builder, value, combine, dim, keepdim)


def _as_truth(builder: Builder, truth: Value, like: Value) -> Value:
    """Gives the result of `any` or `all` its dtype, which is uint8 if that of the input is."""
    if not builder.types.lowest(like.type) <= Kind.INTEGRAL <= like.type.bounds[1]:
        return truth
    dtype = builder.host.call(functions.TRUTH_DTYPE, like.type, bounds=(Kind.BOOL, Kind.INTEGRAL))
    return builder.cast(truth, dtype)


def _floats(builder: Builder, value: Value, name: Value, dtype: Value) -> Value:
    """The value in `dtype`, if there is one. The function of that `name` takes only real floats."""
    host = builder.host
    if dtype.type.is_constant or dtype.type.value is functions.DTYPE_OF:
        value = intrinsics.typed(builder, value, dtype)
        builder.accept(("floating",), name.type.value, [value.type])
        return value
    wanted = host.call(
        functions.FLOATING, name.type, value.type, builder.on_host(dtype, "dtype"), bounds=FLOAT
    )
    builder.names.hints.setdefault(wanted, "dtype")
    return builder.cast(value, wanted)


def _typed_as(builder: Builder, value: Value, like: Value) -> Value:
    """Gives a value the dtype of `like` without rounding it, as the last step of a built-in op."""
    type = builder.types.with_dtype(builder.types.dtype_of(like.type), [value.type])
    return builder.converted(value, type)


def _held_by(builder: Builder, value: Value, like: Value) -> Value:
    """Rounds a bound to the dtype of `like`, as some of torch's kernels do before they compare with it."""
    if value.device is None and value.type.is_constant and _every_half_holds(value.type.value):
        return value
    if value.is_none is builder.host.true:
        return value
    dtype = builder.types.dtype_of(like.type)
    rounded = builder.cast(value, dtype, like=builder.types.with_dtype(dtype, [value.type]))
    return replace(rounded, is_none=value.is_none)


def _every_half_holds(number: object) -> bool:
    """Whether it is a multiple of 1/16 with at most the 8 significant bits of a bfloat16."""
    if not isinstance(number, int | float) or not abs(number) <= 2**15 or number * 16 % 1:
        return False
    return math.frexp(number)[0] * 2**8 % 1 == 0


def _is_channels_last(builder: Builder, value: Value) -> Value:
    return builder.scalar(builder.host.call(functions.IS_CHANNELS_LAST, value.type, bounds=BOOLEAN))


def _as_float(builder: Builder, value: Value) -> Value:
    builder.accept(_ORDERED, "logsumexp", [value.type])
    type = builder.types.raised(builder.types.promote([value.type]), Kind.FLOATING)
    return builder.converted(value, type)


def _last_dims(builder: Builder, value: Value, sizes: Value, *alike: Value) -> Value:
    builder.check_shapes_are_own()
    present = (each.type for each in alike if each.is_none is not builder.host.true)
    sizes_node = builder.on_host(sizes, "normalized_shape")
    dims = builder.host.call(
        reduction_function("last_dims"), value.type, sizes_node, *present, bounds=INTEGER
    )
    builder.names.hints.setdefault(dims, "dims")
    return builder.scalar(dims)


def loss_reduction(builder: Builder, reduction: Value, size_average: Value, reduce: Value) -> Value:
    """Returns a loss's `reduction`. As in torch, the older `size_average` and `reduce` override it."""
    host = builder.host
    if size_average.is_none is reduce.is_none is host.true:
        return reduction
    options = [builder.on_host(each, "a reduction") for each in (reduction, size_average, reduce)]
    chosen = host.call(functions.LOSS_REDUCTION, *options)
    builder.names.hints.setdefault(chosen, "reduction")
    return builder.scalar(chosen)


def _reduce_loss(
    builder: Builder, loss: Value, reduction: Value, size_average: Value, reduce: Value
) -> Value:
    """The mean or the sum of a loss, or the loss itself, as the parameters of torch's losses ask."""
    host, chosen = builder.host, loss_reduction(builder, reduction, size_average, reduce).type
    everything = builder.constant(None), builder.constant(False), builder.constant(None)

    def not_mean() -> Value:
        return builder.choose(
            host.equals(chosen, "none"), lambda: loss, partial(_sum, builder, loss, *everything)
        )

    return builder.choose(host.equals(chosen, "mean"), partial(_mean, builder, loss, *everything), not_mean)


def formula(text: str, *parameters: str, **defaults: Any) -> Intrinsic:
    parsed = parse_formula(textwrap.dedent(text), Origin("reducing_functions.py", "", ""))
    return Intrinsic((*parameters, *defaults), parsed, defaults=defaults)


def _both_extremes(name: str, make: Callable[[str], Intrinsic]) -> dict[str, Intrinsic]:
    return {name.format(end): make(f"a{end}") for end in ("max", "min")}


# Torch shares a gradient evenly among ties, but for `max(dim)`, which gives all of it to the first.
_AMAX = """
    peak = _extreme(input, {0!r}, dim, keepdim)
    is_peak = where((input == peak){1}, ones_like(input), 0)
    _finished(_with_slope(peak, is_peak / _statistic(is_peak, 'sum', dim, keepdim)), dim, keepdim)
"""
_FIRST = """
    peak = _extreme(input, {0!r}, dim, keepdim)
    position = _positions(input, dim)
    is_peak = (input == peak) | isnan(input)
    first = _statistic(where(is_peak, position, _count(input, dim)), 'amin', dim, keepdim)
    indices = _finished(as_tensor(first, dtype=torch.int64), dim, keepdim)
"""
_WITH_INDICES = """
    values = _with_slope(peak, where(position == first, ones_like(input), 0))
    _finished(values, dim, keepdim), indices
"""
# The second pass also finds how far the first mean was off, so a large mean costs no accuracy.
_MOMENTS = """
    count = _count(input, dim)
    mean = _statistic(input, 'sum', dim, keepdim) / count
    offset = input - _cancelling(mean)
    drift = _statistic(offset, 'sum', dim, keepdim) / count
    squares = _statistic(offset * offset, 'sum', dim, keepdim) - drift * drift * count
    squares = where(squares < 0, 0, squares)
"""
_VARIANCE = f"""
    input = floats(input, 'a variance')
    unbiased, dim = (dim, None) if isinstance(dim, bool) else (unbiased, dim)
    correction = correction if correction is not None else 1 if unbiased is None or unbiased else 0
    {_MOMENTS.strip()}
    variance = squares / max(count - correction, 0)
"""
_VAR = {"dim": None, "unbiased": None, "keepdim": False, "correction": None}
# In channels-last, a group's elements lie in short runs. So this takes the moments of each channel, in
# vectors, and combines those of a group. A sum of one term makes `scale` and `base` statistics, which are
# then loaded.
_GROUP_NORM_BY_CHANNEL = """
    x = floats(input, 'group_norm')
    pixels, groups = _count(x, (2, 3)), (num_groups, input.shape[1] // num_groups)
    shift = _cancelling(_statistic(x, 'sum', (2, 3), True) / pixels)
    offset = x - shift
    drift = (_statistic(offset, 'sum', (2, 3), True) / pixels).unflatten(1, groups)
    spread = (_statistic(offset * offset, 'sum', (2, 3), True) / pixels).unflatten(1, groups) - drift * drift
    shifts = shift.unflatten(1, groups)
    mean = _statistic(shifts + drift, 'sum', 2, True) / groups[1]
    gap = shifts - mean + drift
    variance = _statistic(where(spread < 0, 0, spread) + gap * gap, 'sum', 2, True) / groups[1]
    rstd = rsqrt(variance + eps) * ones_like(shifts)
    scales = rstd if weight is None else rstd * weight.reshape(num_groups, -1, 1, 1)
    bases = (shifts - mean) * scales
    bases = bases if bias is None else bases + bias.reshape(num_groups, -1, 1, 1)
    scale = _statistic(scales, 'sum', -1, True).flatten(1, 2)
    base = _statistic(bases, 'sum', -1, True).flatten(1, 2)
    typed_as(offset * scale + base, input)
"""
# One pass finds both moments, of the offsets from the mean of some 256 terms. That is near the true mean, so
# the moments hardly cancel. Those terms lie halfway down an image, away from most of its padding. `scale` and
# `base` are statistics, as above, and the views of the two sums make statistics of their gradients too. An
# infinity gives a mean of NaN, whether or not it is among those terms.
_CHANNEL_NORM = """
    batch = 8 if dims[0] == 0 else None
    each = 256 if dims[0] != 0 else 256 // max(min(input.shape[0], 8), 1)
    rows = each // max(min(input.shape[-1], 32), 1)
    top = max(input.shape[2] - rows, 0) // 2 if input.ndim > 3 else 0
    sample = (
        input[:256] if input.ndim <= 2
        else input[:batch, :, :each] if input.ndim == 3
        else input[:batch, :, top : top + rows, ..., :32]
    )
    shift = _cancelling(_statistic(sample / _count(sample, dims), 'sum', dims, True))
    offset, count = input - shift, max(_count(input, dims), 1)
    drift = _statistic(offset, 'sum', dims, True).reshape(shift.shape) / count
    spread = _statistic(offset * offset, 'sum', dims, True).reshape(shift.shape) / count - drift * drift
    variance = where(spread < 0, 0, spread)
    rstd = rsqrt(variance + eps)
    channels = input.shape[:2][-1:] + (1,) * (input.ndim - 2)
    gain = rstd if weight is None else rstd * typed_as(weight.reshape(channels), input)
    move = -drift * gain if bias is None else typed_as(bias.reshape(channels), input) - drift * gain
    scale = _statistic(gain, 'sum', dims, True)
    base = _statistic(move, 'sum', dims, True)
    mean = shift + drift
    offset * scale + base, where(abs(mean) == inf, nan, mean), variance
"""
_NORM = """
    x = floats(x, 'a norm', dtype)
    size = abs(x)
    if ord == inf:
        norm = amax(size, dim, keepdim)
    elif ord == -inf:
        norm = amin(size, dim, keepdim)
    else:
        raised = (
            x * x if ord == 2
            else size if ord == 1
            else where(isnan(x), 1, sign(size)) if ord == 0
            else _power(size, ord)
        )
        total = _statistic(raised, 'sum', dim, keepdim)
        root = _length(total) if ord == 2 else total if ord in (0, 1) else _power(total, 1 / ord)
        norm = _finished(root, dim, keepdim)
    norm
"""

# Only gemsgen's own formulas can call these.
PRIVATE = {
    "_as_float": row(_as_float, "input"),
    "_as_truth": row(_as_truth, "truth", "like"),
    "_cancelling": row(reductions.cancelling, "input"),
    "_count": row(reductions.term_count, "input", "dim"),
    "_extreme": row(_extreme, "input", "combine", "dim", "keepdim"),
    "_finished": row(reductions.finished, "input", "dim", "keepdim"),
    "_narrowed": row(_narrowed, "total", "dtype"),
    "_positions": row(reductions.positions, "input", "dim"),
    "_statistic": row(reductions.statistic, "input", "combine", "dim", "keepdim"),
    "_typed": row(intrinsics.typed, "input", "dtype"),
    "_with_slope": row(reductions.with_slope, "statistic", "slope"),
    # As in torch, the gradient is 0 where these have an infinite slope.
    "_root": formula("where(x == 0, 0, sqrt(where(x == 0, 1, x)))", "x"),
    # This one multiplies the gradient by 0 there, so as in torch a gradient that is NaN stays NaN.
    "_length": formula("sqrt(x + (x == 0)) * (x != 0)", "x"),
    "_power": formula(
        "at_zero = 0.0 if p > 0 else inf\nbase = where(x == 0, 1, x)\nwhere(x == 0, at_zero, pow(base, p))",
        "x",
        "p",
    ),
}
_OVER_ALL = _both_extremes("{}", lambda end: formula(_AMAX.format(end, " | isnan(input)"), "input", **_ALONG))
_ALONG_DIM = _both_extremes(
    "{}", lambda end: formula(_FIRST.format(end).rstrip() + _WITH_INDICES, "input", "dim", keepdim=False)
)
FUNCTIONS = {
    **_both_extremes("a{}", lambda end: formula(_AMAX.format(end, ""), "input", **_ALONG)),
    **_both_extremes("arg{}", lambda end: formula(_FIRST.format(end) + "    indices", "input", **_ALONG)),
    "all": formula("_as_truth(sum(input == 0, dim, keepdim) == 0, input)", "input", **_ALONG),
    "any": formula(
        "_as_truth(sum(as_tensor(input, dtype=torch.bool), dim, keepdim) != 0, input)", "input", **_ALONG
    ),
    "channel_norm": formula(_CHANNEL_NORM, "input", "dims", "weight", "bias", "eps"),
    "floats": row(_floats, "input", "name", dtype=None),
    "group_norm_by_channel": formula(
        _GROUP_NORM_BY_CHANNEL, "input", "num_groups", weight=None, bias=None, eps=1e-5
    ),
    "held_by": row(_held_by, "input", "like"),
    "is_channels_last": row(_is_channels_last, "input"),
    "last_dims": Intrinsic(("input", "normalized_shape"), _last_dims, variadic=True),
    "linalg_vector_norm": formula(_NORM, "x", ord=2, **_ALONG, dtype=None),
    "logsumexp": formula(
        """
        input = _as_float(input)
        peak = softmax_shift(input, dim, keepdim)
        total = _statistic(exp(input - peak), 'sum', dim, keepdim)
        _finished(peak + log(where(abs(peak) == inf, 1, total)), dim, keepdim)
        """,
        "input",
        "dim",
        keepdim=False,
    ),
    "loss_reduction": row(loss_reduction, "reduction", size_average=None, reduce=None),
    "mean": row(_mean, "input", **_ALONG, dtype=None),
    "moments": formula(_MOMENTS + "    offset - drift, squares / count", "input", "dim", keepdim=True),
    "nanmean": formula(
        "nansum(input, dim, keepdim, dtype) / sum(~isnan(floats(input, 'nanmean')), dim, keepdim)",
        "input",
        **_ALONG,
        dtype=None,
    ),
    "nansum": formula(
        "sum(where(isnan(input), False, input), dim, keepdim, dtype)", "input", **_ALONG, dtype=None
    ),
    "norm": formula(
        "linalg_vector_norm(input, 2 if p is None or p == 'fro' else p, dim, keepdim, dtype)",
        "input",
        p="fro",
        **_ALONG,
        dtype=None,
    ),
    "prod": formula(
        """
        input = _typed(input, dtype)
        product = _statistic(input, 'prod', dim, keepdim)
        is_zero = input == 0
        zeros = _statistic(is_zero, 'sum', dim, keepdim)
        nonzero = where(is_zero, 1, input)
        others = _statistic(nonzero, 'prod', dim, keepdim)
        slope = where((zeros == 0) | is_zero & (zeros == 1), others / nonzero, 0)
        _narrowed(_finished(_with_slope(product, slope), dim, keepdim), dtype)
        """,
        "input",
        **_ALONG,
        dtype=None,
    ),
    "reduce_loss": row(_reduce_loss, "loss", "reduction", size_average=None, reduce=None),
    "softmax_shift": row(_peak, "input", "dim", keepdim=True),
    "std": formula(_VARIANCE + "    _finished(_root(variance), dim, keepdim)", "input", **_VAR),
    "std_mean": formula(
        _VARIANCE + "    _finished(_root(variance), dim, keepdim), _finished(mean, dim, keepdim)",
        "input",
        **_VAR,
    ),
    "sum": row(_sum, "input", **_ALONG, dtype=None),
    "typed_as": row(_typed_as, "input", "like"),
    "var": formula(_VARIANCE + "    _finished(variance, dim, keepdim)", "input", **_VAR),
    "var_mean": formula(
        _VARIANCE + "    _finished(variance, dim, keepdim), _finished(mean, dim, keepdim)", "input", **_VAR
    ),
}


def extreme(name: str, args: list[Value], keywords: dict[str, Value]) -> Intrinsic | None:
    """What torch's `max` or `min` means for these arguments, or None if it compares two tensors."""
    if "other" in keywords or (args[1:] and args[1].device):
        return None
    if args[1:] and args[1].type.bounds[0] >= Kind.FLOATING:
        raise Mistake(f"torch's {name} takes a dimension or a second tensor, and not a number; use clamp")
    return (_ALONG_DIM if args[1:] or {"dim", "axis"} & keywords.keys() else _OVER_ALL)[name]
