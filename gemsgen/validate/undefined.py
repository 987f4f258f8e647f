"""Finds the calls and the elements for which a formula has no defined answer, although eager gives one."""

from __future__ import annotations

import ast
import math
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .eager_formula import parsed
from .oracle import Arguments, Oracle

# What a cast out of range gives in turn. A later step is unlikely to give the same for all of them.
_STAND_INS = (0, 1, 7, -1, 2**63 - 1, -(2**63))


class Undefined(Exception):
    """No element of a result has a defined answer, so the call shows nothing."""


def turns_complex(oracle: Oracle, arguments: Arguments) -> bool:
    """Whether Python's arithmetic makes a complex number out of real ones, as `(-2) ** 0.5` does."""
    nodes = parsed(oracle.op.formula).nodes()
    if any(isinstance(node, ast.Constant) and isinstance(node.value, complex) for node in nodes):
        return False
    with _Watching() as watch, suppress(Exception):
        oracle.expected(arguments)
    return watch.saw_complex


def by_casts(oracle: Oracle, arguments: Arguments, index: int) -> torch.Tensor:
    """Returns a mask of a result's elements that depend on a cast of a float to an integer that it exceeds.

    Such a cast, like that of a NaN, is undefined in C, and a CPU and a GPU give different values for it.
    A running product is as open once some stretch of its factors overflows, as that depends on their order.
    """
    with _Casting(_STAND_INS[0]) as casting:
        first = oracle.widened(arguments, torch.float32)[index].double()
    differs = torch.zeros_like(first, dtype=torch.bool)
    for stand_in in _STAND_INS[1:] if casting.overflowed else ():
        with _Casting(stand_in):
            other = oracle.widened(arguments, torch.float32)[index].double()
        differs |= (other != first) & ~(other.isnan() & first.isnan())
    return differs


class _Watching(TorchFunctionMode):
    saw_complex = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_complex |= any(isinstance(each, complex) for each in (*args, *(kwargs or {}).values()))
        return func(*args, **kwargs or {})


class _Casting(TorchDispatchMode):
    """Under this mode, a float that does not fit the integer dtype that it is cast to becomes `stand_in`.

    So does a running product that may have overflowed.
    """

    def __init__(self, stand_in: int) -> None:
        super().__init__()
        self._stand_in, self.overflowed = stand_in, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the mode imports dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.cumprod.default and result.is_floating_point() and result.ndim:
            bits = args[0].double().abs().log2().nan_to_num(0, 0, 0).cumsum(args[1])
            span = bits.cummax(args[1]).values.clamp(min=0) - bits.cummin(args[1]).values.clamp(max=0)
            is_open = span > -math.log2(torch.finfo(result.dtype).tiny)
            self.overflowed |= bool(is_open.any())
            return result.masked_fill(is_open, self._stand_in)
        if func is not torch.ops.aten._to_copy.default or not args[0].is_floating_point():
            return result
        if result.is_floating_point() or result.is_complex() or result.dtype is torch.bool:
            return result
        limits, whole = torch.iinfo(result.dtype), args[0].double().trunc().to(result.device)
        fits = (whole >= limits.min) & (whole < float(limits.max + 1))
        self.overflowed |= not fits.all()
        return result.masked_fill(~fits, max(limits.min, min(self._stand_in, limits.max)))
