"""`F.pad`, `roll`, `diff` and a depthwise `conv1d`: the functions that read an element's neighbours."""

from __future__ import annotations

from functools import partial, reduce

from ..errors import Mistake
from ..ir import dtypes, host_functions as functions
from ..ir.graph import INTEGER, Code, Node
from ..ir.host_functions import neighbour_function
from ..ir.program import Part
from ..limits import MAX_DIFFERENCES
from . import intrinsics, picking, view_pushdown, views
from .builder import Builder
from .intrinsics import row
from .values import Value


def _pad(builder: Builder, value: Value, pad: Value, mode: Value, fill: Value) -> Value:
    host, sizes, kind = (
        builder.host,
        builder.on_host(pad, "pad()"),
        builder.on_host(mode, "the mode of pad()"),
    )
    if not pad.items or len(pad.items) % 2:
        raise Mistake("pad() needs its sizes spelled out in pairs, as in F.pad(x, (left, right))")
    view_pushdown.device_of(value)
    type = builder.types.rearranged(
        host.call(neighbour_function("padded"), value.type, sizes, kind, bounds=value.type.bounds)
    )
    is_changed = [each.type is not host.constant(0) for each in pad.items]
    tails = [tail for tail in range(len(is_changed) // 2) if any(is_changed[2 * tail : 2 * tail + 2])]
    if not tails:
        return builder.converted(value, type)
    positions = [
        _positions(builder, functions.PAD_POSITIONS, type, sizes, kind, host.constant(each)) for each in tails
    ]
    arguments = value.type, sizes, kind, host.tuple_of(list(map(host.constant, tails)))
    table = picking.table(builder, neighbour_function("pad_table"), *arguments)
    picked = picking.picked(builder, value, table, positions, type, is_checked=False)

    def filled() -> Value:
        number = builder.choose(fill.is_none, lambda: builder.constant(0), lambda: fill)
        return _filled(builder, value, picked, dict(zip(tails, positions, strict=True)), number)

    def unfilled() -> Value:
        is_unused = builder.choose(
            fill.is_none, lambda: builder.constant(True), lambda: builder.operator_on_host("eq", fill, 0)
        )
        builder.require(is_unused.type, "RuntimeError", "only the mode 'constant' of pad takes a value")
        return picked

    return builder.choose(host.equals(kind, "constant"), filled, unfilled)


def _filled(builder: Builder, value: Value, picked: Value, positions: dict[int, Value], fill: Value) -> Value:
    """Puts `fill` where a position for these tails is outside `value`. A load gives 0 there by itself."""
    host, device = builder.host, view_pushdown.device_of(value)
    while device.code in (Code.CAST, Code.CONVERT):  # which leave a zero as it is
        device = device.args[0]
    if device.code is Code.LOAD and fill.type.is_constant and repr(fill.type.value) in ("0", "0.0"):
        return picked
    sizes = intrinsics.shape(builder, value).type
    tests = (
        is_inside(builder, position, builder.scalar(host.item(sizes, host.constant(-1 - tail))))
        for tail, position in positions.items()
    )
    held = builder.cast(
        builder.scalar(builder.on_host(fill, "a fill value")),
        builder.types.dtype_of(picked.type),
        like=picked.type,
    )
    chosen = builder.step("where", reduce(partial(builder.step, "bitwise_and"), tests), picked, held)
    return builder.converted(chosen, picked.type)


def is_inside(builder: Builder, index: Value, size: Value) -> Value:
    return builder.step("bitwise_and", builder.step("ge", index, 0), builder.step("lt", index, size))


def _positions(builder: Builder, function: functions.Function, *args: Node) -> Value:
    return builder.load(builder.types.positions(builder.host.call(function, *args, bounds=INTEGER)))


def _roll(builder: Builder, value: Value, shifts: Value, dims: Value) -> Value:
    """The result is contiguous, as torch's is on a GPU."""
    host, zero = builder.host, builder.constant(0)
    if dims.is_none is host.true:
        flat = _roll(
            builder, views.called(builder, "flatten", value, zero, builder.constant(-1)), shifts, zero
        )
        return intrinsics.contiguous(
            builder, views.called(builder, "reshape", flat, intrinsics.shape(builder, value))
        )
    by, along = builder.on_host(shifts, "roll()"), builder.on_host(dims, "roll()")
    if not (along.is_constant or dims.items):  # only a call can tell how many indices a body would need
        return intrinsics.contiguous(
            builder, views.called(builder, "roll", value, shifts, dims, keeps_all=False)
        )
    places = map(host.constant, range(len(dims.items) or 1))
    positions = [
        _positions(builder, functions.ROLL_POSITIONS, value.type, by, along, each) for each in places
    ]
    table = picking.table(builder, neighbour_function("roll_table"), value.type, along)
    return picking.picked(
        builder, value, table, positions, intrinsics.contiguous(builder, value).type, is_checked=False
    )


def _diff(builder: Builder, value: Value, n: Value, dim: Value, prepend: Value, append: Value) -> Value:
    host = builder.host
    if not n.type.is_constant or n.type.value not in range(MAX_DIFFERENCES + 1):
        raise Mistake(f"the `n` of diff() has to be a constant from 0 to {MAX_DIFFERENCES}")
    if not (prepend.is_none.is_constant and append.is_none.is_constant):
        raise Mistake("diff() cannot take a tensor that may be None; join it with cat, under an `if`")
    parts = [each for each in (prepend, value, append) if each.is_none is host.false]
    if parts[1:] and n.type.value:
        value = view_pushdown.stored(
            builder, view_pushdown.joined(builder, "cat", parts, builder.on_host(dim, "dim"))
        )
    is_bool = host.equals(builder.types.dtype_of(value.type), dtypes.BOOL)
    for _ in range(n.type.value):
        pair = [
            views.called(builder, "shortened", value, dim, builder.constant(i), keeps_all=False)
            for i in (1, 0)
        ]
        steps = (partial(builder.step, name, *pair) for name in ("ne", "sub"))
        value = builder.choose(
            is_bool
            if builder.types.can_be_bool(view_pushdown.device_of(builder.materialize(value)))
            else host.false,
            *steps,
        )
    return builder.materialize(value)


def _conv1d(builder: Builder, value: Value, weight: Value, bias: Value, *options: Value) -> Value:
    """A sum over the taps, which are a further dimension."""
    host, types = builder.host, builder.types
    *spacing, groups = (builder.on_host(each, "conv1d()") for each in options)
    for each in (value, weight):
        view_pushdown.device_of(each)
    builder.accept(("floating",), "conv1d", [value.type])
    builder.check(host.call(neighbour_function("check_depthwise"), value.type, weight.type, groups))
    given = host.select(bias.is_none, host.constant(None), bias.type)
    table = picking.table(builder, neighbour_function("tap_table"), value.type, weight.type, given)
    position = _positions(builder, functions.TAP_POSITIONS, value.type, weight.type, *spacing)
    by_tap = partial(host.call, neighbour_function("by_tap"), value.type, weight.type, position.type)
    type, sums = (
        types.rearranged(by_tap(each, bounds=value.type.bounds)) for each in (host.false, host.true)
    )
    picked = picking.picked(builder, value, table, [position], type, is_checked=False)
    window = _filled(builder, value, picked, {0: position}, builder.constant(0))
    first, last = builder.constant(0), builder.constant(-1)
    # A copy of the weight with its channels last moves in vectors, if the input's channels do.
    moved = intrinsics.contiguous(builder, views.called(builder, "movedim", weight, first, last))
    terms = [
        builder.step(
            "mul",
            window,
            views.called(builder, "movedim", view_pushdown.stored(builder, moved), last, first),
        )
    ]
    if bias.is_none is not host.true:  # as one more term, its gradient is summed along with the weight's
        column = partial(
            views.called, builder, "reshape", bias, last, builder.constant(1), builder.constant(1)
        )
        each = builder.choose(bias.is_none, lambda: builder.constant(0), column)
        terms.append(builder.converted(view_pushdown.without_cats(builder, each), sums))
    pieces = [
        (builder.convert(view_pushdown.without_cats(builder, each), sums), Part(each.type)) for each in terms
    ]
    total = view_pushdown.assembled(builder, "sum", sums, pieces)
    return intrinsics.contiguous(builder, views.called(builder, "squeeze", total, last))


FUNCTIONS = {
    "conv1d": row(_conv1d, "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1),
    "diff": row(_diff, "input", n=1, dim=-1, prepend=None, append=None),
    "pad": row(_pad, "input", "pad", mode="constant", value=None),
    "roll": row(_roll, "input", "shifts", dims=None),
}
