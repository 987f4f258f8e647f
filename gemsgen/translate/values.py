"""What an expression of a formula stands for, while the formula is being translated."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..ir.graph import Node
from ..spec.op_spec import Spec


@dataclass(frozen=True)
class Value:
    """A Python value, a tensor, or whichever of the two a call's `Tensor | Scalar` arguments make it."""

    is_scalar: Node  # a host condition; often a constant
    host: Node | None  # the value in a call where it is a scalar
    device: Node | None  # the value in a call where it is a tensor
    type: Node
    is_none: Node
    loaded: bool = False  # `device` holds the value even in a call where it is a scalar
    items: tuple[Value, ...] = ()  # for a tuple or a list
    parts: tuple[Value, Value] | None = None  # for a complex number: see `complex_numbers.py`
    maybe_real: frozenset[str] = frozenset()  # the arguments that make it a pair, if all of them may be real


class Retranslate(Exception):
    """A later step shows that an earlier one needs another form, so the formula is translated again."""

    def __init__(self, facts: Mapping[Hashable, bool]) -> None:
        self.facts = facts  # for `Builder.facts`


class Overwritten(NamedTuple):
    """A local after assignments to its slices."""

    base: Value  # what it held before
    written: Mapping[tuple[Node, ...], Value]  # by their keys
    are_apart: Node  # the condition that no two of those slices overlap
    in_turn: Value  # the same local, if it is written to memory between one assignment and the next


class Reduced(NamedTuple):
    """One place at which a formula reduces."""

    path: tuple[Node, ...]  # the conditions that hold there
    terms: Node
    statistic: Node
    dims: Node | None


class Reducing(NamedTuple):
    """What the `grad` formulas of an op with a reduction need. They are written for one of its terms."""

    result: Node  # the type of the op's result
    terms: Node  # the type of the terms of its first reduction
    unsqueezed: Node | None  # the view that gives the result its reduced dimensions back
    is_viewed: bool = False  # the caller has taken a view of the result


@dataclass(frozen=True, eq=False)
class Override:
    """One inlined call of an op that has `grad` formulas, with the arguments that those formulas can read."""

    spec: Spec
    scope: Mapping[str, Value]
    reducing: Reducing | None = None
