"""What an expression of a formula stands for, while the formula is being translated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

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
    # The next five fields describe a sum. Its `device` holds the terms, which the runtime adds up.
    terms: Node | None = None  # the type of the terms; None if the value is not a sum
    # The view that gives the sum its summed dimensions back, if it needs one to broadcast to its terms.
    with_summed_dims: Node | None = None
    is_mean: Node | None = None  # a host condition: whether the sum is divided by the number of its terms
    recast: bool = False  # whether the sum may have been cast to a dtype other than that of its terms
    scaled: bool = False  # whether a factor that follows the sum may have been moved onto its terms
    items: tuple[Value, ...] = ()  # for a tuple or a list


@dataclass(frozen=True, eq=False)
class Override:
    """One inlined call of an op that has `grad` formulas, with the arguments that those formulas can read."""

    spec: Spec
    scope: Mapping[str, Value]
