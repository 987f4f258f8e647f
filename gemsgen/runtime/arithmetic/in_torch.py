"""Runs an op's Triton body on torch tensors, by replacing each function that it calls with a torch twin.

A twin is torch's function of the same name, unless `_TWINS` has another or the function's own module has
one named `NAME_in_torch`. This needs no Triton.

Every tensor here has at least one dimension. In torch a 0-dim float64 tensor times a float32 tensor is
float32, but a body relies on Triton's promotion, in which the wider operand always wins.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, reduce
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..lang import parameter_names, python_function
from ..shapes import meta
from ..shapes.unknown import Unknown

_Function = Callable[..., Any]


@dataclass
class Placed:
    """A body's value that is written where the index says."""

    value: torch.Tensor
    index: tuple[torch.Tensor, ...]


@cache
def body_in_torch(body: Any) -> _Function:
    """The body's own code, with twins for its globals. Its inputs are tensors, and `at` is not used."""
    function = python_function(body)
    names: dict[str, Any] = {"__builtins__": builtins, "tl": _Twins(None), "libdevice": _Twins(None)}
    for name, value in function.__globals__.items():
        names.setdefault(name, _Twins(value) if isinstance(value, ModuleType) else value)
    names |= {"load": _load, "placed": Placed, "reread": lambda value, written, at: value}
    return FunctionType(function.__code__, names)


def const(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """A Python number as a tensor, on the default device."""
    if type(value) is Unknown:
        if value.is_tensor:
            return value.value.reshape(1).to(dtype)
        value = value.value
    return torch.full((1,), value, dtype=meta.exact_dtype(value)).to(dtype)


def _load(operand: Any, at: None, index: tuple[torch.Tensor, ...] = ()) -> Any:
    """An operand with picked dimensions is a function of the index, and one with an addend is a list."""
    if type(operand) is list:
        return sum(_load(each, at, index) for each in operand)
    if callable(operand):
        return operand(index)
    return const(0, torch.float32) if operand is None else operand


class _Twins:
    """Stands in for a module of Triton functions."""

    def __init__(self, module: ModuleType | None) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        twin = getattr(self._module, f"{name}_in_torch", None) or _AS_THEY_ARE.get(name)
        if twin is None:
            own = _TWINS.get(name) or getattr(torch, name, None) or getattr(torch.special, name)
            twin = partial(_with_tensors, own, _operand_count(getattr(self._module, name, None)))
        setattr(self, name, twin)
        return twin


def _operand_count(helper: Any) -> int | None:
    """How many parameters come before FAST, which torch has no use for."""
    parameters = parameter_names(helper) if helper else ()
    return parameters.index("FAST") if "FAST" in parameters else None


def _with_tensors(function: _Function, count: int | None, *arguments: Any) -> torch.Tensor:
    """Calls `function` with each plain number made a tensor of the other operands' dtype."""
    operands = arguments[:count]
    dtype = reduce(torch.promote_types, (each.dtype for each in operands if isinstance(each, torch.Tensor)))
    return function(*(each if isinstance(each, torch.Tensor) else const(each, dtype) for each in operands))


def _add_scaled(a: torch.Tensor, b: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(a, b, alpha) if a.is_floating_point() else a + alpha * b


def _over_halves(function: _Function, x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """function(x) + function(x - 1/2) + function(x - 1) + ..., to `count` terms."""
    return reduce(torch.add, (function(x - step / 2) for step in range(int(count))))


def _round_to(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return value.to(dtype).to(meta.compute_dtype(dtype))


def _view(value: torch.Tensor, own: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    return value.detach().to(own).view(dtype).to(meta.compute_dtype(dtype))


def _ldexp(value: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    """Multiplies in three steps, as the power of two may be out of range by itself."""
    dtype = torch.promote_types(value.dtype, exponent.dtype)
    value, exponent = value.to(dtype), exponent.to(dtype)
    limit = -3 * math.log2(torch.finfo(value.dtype).tiny)
    exponent = exponent.detach().real.clamp(-limit, limit)
    third = (exponent / 3).trunc()
    return value * torch.exp2(third) * torch.exp2(third) * torch.exp2(exponent - 2 * third)


# These are used without `_with_tensors`: the functions that take dtypes, and Triton's names for dtypes.
_AS_THEY_ARE: dict[str, Any] = {"const": const, "round_to": _round_to, "view": _view, "int1": torch.bool}
_AS_THEY_ARE |= {
    "float8e4nv": torch.float8_e4m3fn,
    "float8e5": torch.float8_e5m2,
    "E8M0": torch.float8_e8m0fnu,
}
_AS_THEY_ARE |= {
    name: getattr(torch, name)
    for name in "uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()
}
_TWINS: dict[str, _Function] = {
    "add_scaled": _add_scaled,
    "binary_exponent": lambda x: torch.frexp(x)[1].to(x.dtype),
    "close_tanh": torch.tanh,
    "conj": torch.conj_physical,
    "div_by_large": torch.div,
    "div_by_number": torch.div,
    "fast_sin": torch.sin,
    # torch.floor_divide has no derivative, which the second derivative of a remainder would ask for.
    "floor_divide": partial(torch.div, rounding_mode="floor"),
    "gradient_digamma": torch.digamma,
    "gradient_div": torch.div,
    "ldexp": _ldexp,
    "mvdigamma": partial(_over_halves, torch.digamma),
    "mvlgamma": partial(_over_halves, torch.lgamma),
    "one_plus_tanh": lambda x: 1 + torch.tanh(x),
    "power": torch.pow,
    "ratio": torch.div,
    "reciprocal_ratio": torch.reciprocal,
    "round_half_even": torch.round,
    # The derivative of torch's own takes a cube, which a second derivative of `sqrt` could not afford.
    "rsqrt": lambda x: torch.rsqrt(x) if x.is_complex() else torch.reciprocal(torch.sqrt(x)),
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "trigamma": partial(torch.polygamma, 1),
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
    "whole_power": torch.pow,
}
