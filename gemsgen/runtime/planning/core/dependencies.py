"""Finds the inputs that each of a body's values depends on, under one call's options.

It runs the body's own code with a set of names in the place of each value, as `arithmetic/in_torch.py` runs
it with tensors. The result of a reduction depends on its statistic alone, and not on its terms.
"""

from __future__ import annotations

import builtins
from dataclasses import dataclass, replace
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import torch

from ...lang import parameter_names, python_function
from ...shapes.meta import Meta
from ..call import ADDEND, Call, Load, Scalar


@dataclass(eq=False)
class Dependencies:
    """Stands for a value, a function or a module. Whatever is done with it gathers the operands' names."""

    names: frozenset[str] = frozenset()  # of the parameters whose loads it needs
    steering: frozenset[str] = frozenset()  # those of them that the index of another load needs
    is_copy: bool = False  # it is one of those, as it was loaded
    index: tuple[Dependencies, ...] = ()  # for a value that is written by index

    def __call__(self, *operands: Any) -> Dependencies:
        own = [self, *(each for each in operands if type(each) is Dependencies)]
        names, steering = (
            frozenset(name for each in own for name in getattr(each, key)) for key in ("names", "steering")
        )
        return Dependencies(names, steering)

    def __getattr__(self, name: str) -> Dependencies:
        return self


for _operator in "add radd sub rsub mul rmul and rand or ror xor rxor invert eq ne lt le gt ge".split():
    setattr(Dependencies, f"__{_operator}__", Dependencies.__call__)


class _Reduced:
    def __getattr__(self, name: str) -> Any:
        return lambda terms, *arguments: _load(*arguments)


def _load(operand: Dependencies, at: None, index: tuple[Dependencies, ...] = ()) -> Dependencies:
    return operand(*(Dependencies(each.names, each.names) for each in index)) if index else operand


def _placed(value: Dependencies, index: tuple[Dependencies, ...]) -> Dependencies:
    return replace(value(*index), index=index)


def of(call: Call) -> tuple[Dependencies, ...]:
    """The inputs that each of the body's values depends on."""
    return _traced(call.body, tuple(_kind(call, name) for name in parameter_names(call.body)[1:]))


def _kind(call: Call, name: str) -> Any:
    """All that matters of an input: that it is loaded, or is a number or a dtype, or else its truth."""
    if type(given := call.inputs[name]) is Load:
        return ADDEND if name + ADDEND in call.inputs else Load
    return Scalar if isinstance(given, Scalar | Meta | torch.dtype) else bool(given)


@lru_cache(maxsize=1024)
def _traced(body: Any, kinds: tuple[Any, ...]) -> tuple[Dependencies, ...]:
    function = python_function(body)

    def argument(name: str, kind: Any) -> Any:
        if kind is ADDEND:
            return Dependencies(frozenset([name, name + ADDEND]))
        if kind is Load:
            return Dependencies(frozenset([name]), is_copy=True)
        return kind if kind is not Scalar and name in function.__annotations__ else Dependencies()

    scope: dict[str, Any] = {
        name: Dependencies() if isinstance(each, ModuleType) else each
        for name, each in function.__globals__.items()
    }
    scope |= {"__builtins__": builtins, "load": _load, "placed": _placed, "reduced": _Reduced()}
    scope["reread"] = lambda value, written, at: written if written.names else value
    returned = FunctionType(function.__code__, scope)(None, *map(argument, parameter_names(body)[1:], kinds))
    return returned if isinstance(returned, tuple) else (returned,)
