"""Decides which steps of a formula the validator rounds to their half dtype, as eager does.

An op has to round all the steps that lead to a decision or a compensation. This module finds those steps in a
run of the formula, without the compiler's help. An op may also round further steps, as eager rounds them all,
and the op's manifest lists the further steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .eager_functions import common_dtype
from .twins import Twin, real_of, rounded_like

Step = tuple[str, int]  # an op's name, and the position of an operator or a call among its formula's nodes
HALVES = (torch.float16, torch.bfloat16)
_SPELLINGS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "multiply": "mul"}
_SPELLINGS |= {"divide": "div", "true_divide": "div", "subtract": "sub", "not_equal": "ne"}
_SPELLINGS |= {"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_REMAINDERS = ("fmod", "remainder")
# A function decides if it makes an integer or a bool from floats. These functions decide although their
# results are floats.
_JUMPING = """
abs amax amin ceil clamp clip fix floor floor_divide fmod frac max maximum min minimum relu remainder round
sign trunc
""".split()


@dataclass(frozen=True)
class _History:
    """How a tensor has come about."""

    unrounded: frozenset[Step] = frozenset()  # earlier steps that eager rounds, and this run has not
    added: frozenset[int] = frozenset()  # the ids of the tensors that this tensor sums, and its own id
    subtracted: frozenset[int] = frozenset()


class Rounding:
    """Follows one run of a formula."""

    def __init__(self, rounded: Iterable[Step]) -> None:
        self.rounded = frozenset(rounded)
        self.overlooked: set[Step] = set()  # the steps that this run should have rounded too
        self._histories: dict[int, tuple[Twin, _History]] = {}  # by the ids of the tensors

    def operands(self, step: Step, name: str, values: Sequence[Any]) -> list[Any]:
        """The operands of a pointwise step, after any rounding to their common dtype."""
        name, tensors = _plain(name), [each for each in values if isinstance(each, Twin)]
        if not tensors or not (step in self.rounded or name in _COMPARISONS):
            return list(values)
        dtype = common_dtype(*(real_of(each) for each in values if isinstance(each, Twin | int | float)))
        on_cpu = all(each.real.is_cpu for each in tensors)

        def operand(position: int, value: Any) -> Any:
            is_always = name in (*_COMPARISONS, *_REMAINDERS) or (on_cpu and name in ("add", "sub"))
            if isinstance(value, int | float) and is_always and position < 2 and math.isfinite(value):
                return torch.tensor(float(value), device="cpu").to(dtype).item()
            if not isinstance(value, Twin) or value.real.dtype in (dtype, torch.bool):
                return value
            is_scale = name in ("mul", "div", "floor_divide") and position == 1
            if value.real.is_cpu and not value.real.ndim and not is_always and (is_scale or not on_cpu):
                return value
            wide = value.wide if value.wide.is_floating_point() else value.wide.float()
            return replace(value, wide=rounded_like(wide, dtype))

        return [operand(*each) for each in enumerate(values)] if dtype in HALVES else list(values)

    def result(self, step: Step, name: str, operands: Sequence[Any], result: Any) -> Any:
        """Rounds a step's result if the step is to be rounded. A step with no name decides nothing."""
        name, tensors = _plain(name), list(_twins_in(operands))
        histories = list(map(self._history, tensors))
        before = frozenset[Step]().union(*(each.unrounded for each in histories))
        added, subtracted = frozenset[int](), frozenset[int]()
        if name in ("add", "sub") and len(histories) == 2:
            first, second = histories
            same, opposite = (second.added, second.subtracted)[:: 1 if name == "add" else -1]
            added, subtracted = first.added | same, first.subtracted | opposite
        is_discrete = name and any(not each.real.is_floating_point() for each in _twins_in([result]))
        if is_discrete or name in _JUMPING or added & subtracted:
            self.overlooked |= before

        def finished(value: Any) -> Any:
            if not isinstance(value, Twin) or any(value is each for each in tensors):
                return value
            unrounded = before
            if value.real.dtype in HALVES and step in self.rounded:
                value = replace(value, wide=rounded_like(value.wide, value.real.dtype))
            elif value.real.dtype in HALVES and not _holds(value.real.dtype, value.wide):
                unrounded |= {step}
            self._histories[id(value)] = value, _History(unrounded, added | {id(value)}, subtracted)
            return value

        return tuple(map(finished, result)) if isinstance(result, tuple) else finished(result)

    def viewed(self, whole: Any, view: Any) -> Any:
        """Notes that a view has come about as its tensor has."""
        if isinstance(whole, Twin) and isinstance(view, Twin):
            self._histories[id(view)] = view, _History(self._history(whole).unrounded, frozenset([id(view)]))
        return view

    def _history(self, value: Twin) -> _History:
        return self._histories.setdefault(id(value), (value, _History(added=frozenset([id(value)]))))[1]


def _plain(name: str) -> str:
    name = name.removesuffix("_")
    return _SPELLINGS.get(name, name)


def _twins_in(values: Iterable[Any]) -> Iterator[Twin]:
    for value in values:
        yield from _twins_in(value) if isinstance(value, tuple) else [value] * isinstance(value, Twin)


def _holds(dtype: torch.dtype, values: torch.Tensor) -> bool:
    values = values.detach()
    return bool(((values.to(dtype).to(values.dtype) == values) | values.isnan()).all())
