"""What a local holds after an `if` whose arms leave different values in it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from ..errors import Mistake
from ..ir.graph import Node
from .builder import Builder
from .values import Value

Values = Value | tuple[Value, ...]


@dataclass(frozen=True)
class Either:
    """The conditional is built only where the local is read, as most locals of an arm never are."""

    condition: Node
    first: Values | Either | None  # None if that arm leaves it unassigned
    second: Values | Either | None


def current(builder: Builder, name: str, held: Values | Either | None) -> Values | None:
    """The local's value at this place in the formula, or None if it is not assigned here."""
    if not isinstance(held, Either):
        return held
    builder.graph.count_work()
    arms = {held.condition: held.first, builder.host.not_(held.condition): held.second}
    if known := next((test for test in arms if test in builder.path), None):
        return current(builder, name, arms[known])
    values = []
    for test, arm in arms.items():
        with builder.assuming(test):
            values.append(current(builder, name, arm))
            if values[-1] is None:
                builder.require(
                    builder.host.false, "UnboundLocalError", f"{name} is not assigned in this call"
                )
    a, b = values
    return (a or b) if a is None or b is None else selected(builder, held.condition, a, b)


def selected(builder: Builder, condition: Node, a: Values, b: Values) -> Values:
    """`a if condition else b`, item by item for several tensors."""
    if isinstance(a, Value) and isinstance(b, Value):
        return builder.select(condition, a, b)
    a, b = (builder.several(each) if isinstance(each, tuple) else each for each in (a, b))
    if a.host and b.host and len(a.items) != len(b.items):  # two shapes
        return builder.select(condition, a, b)
    if len(a.items) != len(b.items):
        raise Mistake("the two arms have to give the same number of values")
    return tuple(map(partial(builder.select, condition), a.items, b.items))
