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

from ..lang import parameter_names, python_function
from ..shapes.meta import Meta
from .call import Call, Load, Scalar


class _Reads:
    """Stands for a value, a function or a module. Whatever is done with it gathers the operands' names."""

    def __init__(self, names: frozenset[str] = frozenset()) -> None:
        self.names = names

    def __call__(self, *operands: Any) -> _Reads:
        return _Reads(self.names.union(*(each.names for each in operands if type(each) is _Reads)))

    def __getattr__(self, name: str) -> _Reads:
        return self


for _name in "add radd sub rsub mul rmul and rand or ror xor rxor invert eq ne lt le gt ge".split():
    setattr(_Reads, f"__{_name}__", _Reads.__call__)


class _Reduced:
    def __getattr__(self, name: str) -> Any:
        return lambda terms, statistic, at: _Reads()(statistic)


def of(call: Call) -> tuple[frozenset[str], ...]:
    """For each of the body's values, the parameters whose loads it needs."""
    given = (call.inputs[name] for name in parameter_names(call.body)[1:])
    return _traced(call.body, tuple(_kind(each) for each in given))


def _kind(given: Any) -> Any:
    if type(given) is Load:
        return Load
    return Scalar if isinstance(given, Scalar | Meta | torch.dtype) else bool(given)


@lru_cache(maxsize=1024)
def _traced(body: Any, kinds: tuple[Any, ...]) -> tuple[frozenset[str], ...]:
    function = python_function(body)
    scope: dict[str, Any] = {
        n: _Reads() for n, v in function.__globals__.items() if isinstance(v, ModuleType)
    }
    scope |= {"__builtins__": builtins, "load": _Reads(), "reduced": _Reduced()}
    arguments = (
        kind
        if name in function.__annotations__ and kind is not Scalar
        else _Reads(frozenset([name] * (kind is Load)))
        for name, kind in zip(parameter_names(body)[1:], kinds, strict=True)
    )
    returned = FunctionType(function.__code__, scope)(None, *arguments)
    return tuple(value.names for value in (returned if isinstance(returned, tuple) else (returned,)))
