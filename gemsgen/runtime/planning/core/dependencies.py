"""Finds the inputs that each of a body's values depends on, under one call's options.

It runs the body's own code with a set of names in the place of each value, as `arithmetic/in_torch.py` runs
it with tensors. The result of a reduction depends on its statistic alone, and not on its terms.
"""

from __future__ import annotations

import builtins
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import torch

from ...lang import parameter_names, python_function
from ...shapes.meta import Meta
from ..call import Call, Load, Scalar


class Dependencies:
    """Stands for a value, a function or a module. Whatever is done with it gathers the operands' names."""

    def __init__(self, names: frozenset[str] = frozenset(), is_copy: bool = False) -> None:
        self.names = names  # of the parameters whose loads it needs
        self.is_copy = is_copy  # it is one of those, as it was loaded

    def __call__(self, *operands: Any) -> Dependencies:
        return Dependencies(
            self.names.union(*(each.names for each in operands if type(each) is Dependencies))
        )

    def __getattr__(self, name: str) -> Dependencies:
        return self


for _operator in "add radd sub rsub mul rmul and rand or ror xor rxor invert eq ne lt le gt ge".split():
    setattr(Dependencies, f"__{_operator}__", Dependencies.__call__)


class _Reduced:
    def __getattr__(self, name: str) -> Any:
        return lambda terms, statistic, at: statistic


def of(call: Call) -> tuple[Dependencies, ...]:
    """The inputs that each of the body's values depends on."""
    return _traced(call.body, tuple(_kind(call.inputs[name]) for name in parameter_names(call.body)[1:]))


def _kind(given: Any) -> Any:
    """All that matters of an input: that it is loaded, or is a number or a dtype, or else its truth."""
    if type(given) is Load:
        return Load
    return Scalar if isinstance(given, Scalar | Meta | torch.dtype) else bool(given)


@lru_cache(maxsize=1024)
def _traced(body: Any, kinds: tuple[Any, ...]) -> tuple[Dependencies, ...]:
    function = python_function(body)

    def argument(name: str, kind: Any) -> Any:
        if kind is Load:
            return Dependencies(frozenset([name]), is_copy=True)
        return kind if kind is not Scalar and name in function.__annotations__ else Dependencies()

    scope: dict[str, Any] = {
        name: Dependencies() if isinstance(each, ModuleType) else each
        for name, each in function.__globals__.items()
    }
    scope |= {"__builtins__": builtins, "load": lambda operand, at: operand, "reduced": _Reduced()}
    returned = FunctionType(function.__code__, scope)(None, *map(argument, parameter_names(body)[1:], kinds))
    return returned if isinstance(returned, tuple) else (returned,)
