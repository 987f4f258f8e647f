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
    host: Node | None  # what it is when it is a scalar
    device: Node | None  # what it is when it is a tensor
    type: Node
    is_none: Node
    loaded: bool = False  # `device` holds it even when it is a scalar
    terms: Node | None = None  # for a sum: the type of `device`, which is summed
    with_summed_dims: Node | None = (
        None  # the view of that sum which broadcasts to its terms, if it needs one
    )
    is_mean: Node | None = None  # whether it is divided by the number of its terms
    recast: bool = False  # whether it may have been cast to a dtype other than that of its terms
    scaled: bool = False  # whether its terms may have been multiplied or divided in its stead
    items: tuple[Value, ...] = ()  # for a tuple or a list


@dataclass(frozen=True, eq=False)
class Override:
    """One call of an op that has `grad`: what its formulas can refer to."""

    spec: Spec
    scope: Mapping[str, Value]
