"""The functions that draw random numbers. Each is made from the uniform numbers of `Builder.noise`."""

from __future__ import annotations

import math

from ..ir import dtypes, host_functions as functions
from ..ir.graph import FLOAT, Mark
from ..ir.primitives import PRIMITIVES
from .builder import Builder
from .intrinsics import like_row, overwritten, row, typed
from .values import Value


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


FUNCTIONS = {
    "bernoulli": row(_bernoulli, "input", p=None),
    "noise_like": like_row(Builder.noise),
    "rand_like": like_row(_uniform),
    "randn_like": like_row(_normal),
}
METHODS = {"bernoulli_": overwritten(_bernoulli, p=0.5)}
