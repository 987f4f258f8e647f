"""What a decorated function reads at each call, and what gemsgen has to know about each of those values.

`torch.compile` traces `read` and `kind_of`, so they use only what Dynamo can follow.
"""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn.modules import module as _modules

from ..runtime import torch_private
from .portable import PortableOp

# The name of a sort of value, and whatever else about the value decides the formula. Calls whose values are
# of the same kinds run the same op. For a parameter of that op, the name is its type.
Kind = tuple[str, Any]
# How to read a value, the position of the earlier value that it is read from, and its name or its key.
# An "answer" has instead the positions of several values, and the name of the function to call on them.
Read = tuple[str, Any, Any]
# The functions that calls run. Dynamo takes only literals for constants, and looks into a module afresh.
FUNCTIONS = ModuleType("variants")
_numbers = itertools.count()


class Missing:
    """What is read in place of an attribute, an item or a global that does not exist."""


class CompiledFunction:
    """What `@gemsgen.op` has made of a function."""

    function: Any
    key: str  # in `registry.OPS`
    keys: dict[str, Any]

    def table(self) -> dict[str, Any]:
        """A spec of the function, for any arguments."""
        raise NotImplementedError


def kept(function: object) -> str:
    """Puts the function into `FUNCTIONS`, and returns its name there."""
    setattr(FUNCTIONS, name := f"function_{next(_numbers)}", function)
    return name


def read_next(step: Read, values: list[Any]) -> Kind:
    """Appends one more value, and returns its kind. A "constant" or an "answer" is part of its own kind."""
    how, owner, key = step
    if how == "answer":
        values.append(getattr(FUNCTIONS, key)(*[values[position] for position in owner]))
    else:
        values.append(_read(how, values[owner], key))
    if how != "answer" and how != "constant":
        return kind_of(values[-1], values[owner])
    is_whole = isinstance(values[-1], (int, torch.SymInt)) and not isinstance(values[-1], bool)
    return "option", operator.index(values[-1]) if is_whole else values[-1]


def _read(how: str, owner: Any, key: Any) -> Any:
    if how == "attribute":
        return getattr(owner, key, Missing)
    if how == "member":  # an attribute that is sure to exist
        return getattr(owner, key)
    if how == "base":
        return type(owner).__mro__[key]
    if how == "global":
        return owner.__globals__.get(key, Missing)
    if how == "cell":
        return owner.__closure__[key].cell_contents
    if how == "hooks":
        forward = len(owner._forward_hooks) + len(owner._forward_pre_hooks)
        return forward + len(owner._backward_hooks) + len(owner._backward_pre_hooks) > 0
    if how == "global hooks":
        forward = len(_modules._global_forward_hooks) + len(_modules._global_forward_pre_hooks)
        return forward + len(_modules._global_backward_hooks) + len(_modules._global_backward_pre_hooks) > 0
    if how == "transforms":
        return torch_private.is_transformed()
    if how == "items":
        return list(owner)
    if how == "constant":
        return tuple(owner) if key is None else owner[key]
    try:
        return owner[key]
    except LookupError:
        return Missing


def kind_of(value: Any, owner: Any = None) -> Kind:
    """`owner` is what the value has been read from."""
    if isinstance(value, torch.Tensor):
        return "Tensor", None
    if isinstance(value, Enum):
        return "fixed", value
    if value is None or isinstance(value, (bool, str)):
        return "option", value
    if isinstance(value, (float, torch.SymFloat)):
        return "float", None
    if isinstance(value, (int, torch.SymInt)):
        return "int", None
    if isinstance(value, torch.nn.Module):
        return "object", type(value)
    if isinstance(value, (ModuleType, type, torch.dtype, torch.memory_format, BuiltinFunctionType)):
        return "fixed", value
    if isinstance(value, FunctionType):
        return "function", value.__code__
    if isinstance(value, MethodType):
        return "method", value.__self__ is owner
    if isinstance(value, (tuple, list)):
        are_sizes = (
            len(value) > 0
            and not hasattr(value, "_fields")
            and all([kind_of(item)[0] == "int" for item in value])
        )
        return (
            ("Sequence[int]", None) if are_sizes else ("items", (len(value), getattr(value, "_fields", ())))
        )
    if isinstance(value, functools.partial):
        return "partial", tuple(value.keywords)
    if isinstance(value, (PortableOp, CompiledFunction)):
        return "op", value.key
    if isinstance(value, MethodDescriptorType):
        return "fixed", value
    if isinstance(value, numbers.Number):  # one of NumPy's, or a complex number
        return "Scalar", None
    return ("Tensor", None) if isinstance(value, torch.fx.Proxy) else ("object", type(value))
