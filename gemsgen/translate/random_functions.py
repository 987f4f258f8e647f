"""The functions that draw random numbers. Each is made from the uniform numbers of `Builder.noise`."""

from __future__ import annotations

import ast
import math

from ..errors import Mistake
from ..ir import dtypes, host_functions as functions
from ..ir.graph import FLOAT, INTEGER, Mark, Node
from ..ir.primitives import PRIMITIVES, Primitive, Spelling, Typing
from ..ir.scalars import OPERATORS
from .builder import Builder
from .intrinsics import ask, check_device, like_row, overwritten, row, typed
from .values import Value

_INT64 = dtypes.BY_NAME["int64"]
_MOST_DIGITS = 4  # that `digit_count` in the runtime's `random_numbers.py` asks for
# It is no row of `PRIMITIVES`, because a formula cannot call it.
_CARRY = Primitive("carry", ("digit", "count", "carried"), Typing.COMMON, Spelling("random_numbers", "carry"))


def _uniform(builder: Builder, like: Value) -> Value:
    """Implements `rand_like`. It is capped below 1, as the largest numbers would round to 1 in a half."""
    largest = builder.scalar(builder.host.call(functions.BELOW_ONE, like.type, bounds=FLOAT))
    return builder.primitive(PRIMITIVES["minimum"], [builder.noise(like), largest])


def _normal(builder: Builder, like: Value) -> Value:
    """Implements `randn_like` as the normal quantile of a uniform number, which reaches 5.4 deviations.

    Each 24-bit uniform number is first moved to the middle of its interval, so no quantile is infinite.
    """
    step = builder.step
    centred = step("add", step("mul", builder.noise(like), 2), 2.0**-24 - 1)
    return step("mul", step("erfinv", centred), math.sqrt(2))


def _bernoulli(builder: Builder, like: Value, p: Value) -> Value:
    """Implements `bernoulli`. Without `p`, the tensor itself holds the probabilities."""
    is_own = p.is_none is builder.host.true
    shaped, chance = (like, like) if is_own else (typed(builder, like, builder.constant(dtypes.FLOAT32)), p)
    hit = builder.primitive(PRIMITIVES["lt"], [builder.noise(shaped), chance])
    return builder.marked(builder.cast(hit, builder.types.dtype_of(like.type)), Mark.NO_DERIVATIVE)


def _randint_like(
    builder: Builder, input: Value, low_or_high: Value, high: Value, low: Value, dtype: Value, device: Value
) -> Value:
    """Implements `randint_like(x, high)` and `randint_like(x, low, high)`."""
    host, types = builder.host, builder.types
    given = [bound for bound in (low, low_or_high, high) if bound.is_none is not host.true]
    if len(given) not in (1, 2) or (low.is_none is not host.true and high.is_none is host.true):
        raise Mistake("randint_like() takes (input, high) or (input, low, high)")
    start, stop = (_bound(builder, bound) for bound in [builder.constant(0), *given][-2:])
    check_device(builder, device)
    like = typed(builder, input, dtype)
    wanted = types.dtype_of(like.type)
    builder.check(host.call(functions.CHECK_BOUNDS, start, stop, wanted))
    drawn = _integers(builder, like, start, stop)

    def held() -> Value:
        """A float cannot hold every large integer, and rounding must not take one out of the range."""
        first = builder.scalar(host.call(functions.FIRST_HELD, start, wanted, bounds=INTEGER))
        last = builder.scalar(host.call(functions.LAST_HELD, stop, wanted, bounds=INTEGER))
        return builder.step("minimum", builder.step("maximum", drawn, first), last)

    inside = builder.choose(ask("is_floating_point", builder, like).type, held, lambda: drawn)
    return builder.marked(builder.cast(inside, wanted), Mark.NO_DERIVATIVE)


def _bound(builder: Builder, bound: Value) -> Node:
    node = builder.on_host(bound, "a bound of randint_like()")
    if node.is_constant and not (type(node.value) is int and -(2**63) <= node.value < 2**63):
        raise Mistake("a bound of randint_like() must be an int from -2**63 to 2**63 - 1")
    return node


def _integers(builder: Builder, like: Value, low: Node, high: Node) -> Value:
    """Random int64s from `low` to below `high`, as the runtime's `random_numbers.py` describes them.

    A call draws only the digits that its range needs.
    """
    host, int64 = builder.host, builder.host.constant(_INT64)
    shaped = builder.cast(like, host.constant(dtypes.FLOAT32))
    digits = [
        builder.cast(builder.step("mul", builder.noise(shaped), 2**24), int64) for _ in range(_MOST_DIGITS)
    ]

    def operand(number: Node) -> Value:
        """The number as an int64. A count from 2**63 on wraps, and `carry` reads it as unsigned."""
        is_too_big = number.is_constant and number.value >= 2**63
        value = builder.constant(number.value - 2**64) if is_too_big else builder.scalar(number)
        return builder.converted(value, digits[0].type)

    starts_at_zero = low is host.constant(0)
    count = operand(high if starts_at_zero else host.apply(OPERATORS[ast.Sub], [high, low]))
    needed = host.call(functions.DIGIT_COUNT, low, high, bounds=INTEGER)
    carried = zero = operand(host.constant(0))
    for place in reversed(range(_MOST_DIGITS)):
        carried = builder.primitive(_CARRY, [digits[place], count, carried])
        if place:
            is_needed = host.apply(OPERATORS[ast.Gt], [needed, host.constant(place)])
            carried = _named(builder, builder.select(is_needed, carried, zero), "carried")
    drawn = carried if starts_at_zero else builder.step("add", carried, operand(low))
    return _named(builder, drawn, "drawn")


def _named(builder: Builder, value: Value, name: str) -> Value:
    assert value.device is not None
    builder.names.hints.setdefault(value.device, name)
    return value


FUNCTIONS = {
    "bernoulli": row(_bernoulli, "input", p=None),
    "noise_like": like_row(Builder.noise),
    "rand_like": like_row(_uniform),
    "randint_like": row(
        _randint_like, "input", low_or_high=None, high=None, low=None, dtype=None, device=None
    ),
    "randn_like": like_row(_normal),
}
METHODS = {"bernoulli_": overwritten(_bernoulli, p=0.5)}
