"""The dtypes that `torch.autocast` gives the functions of a formula, for an op's `bind` function.

Autocast converts a function's arguments between halves and float32. A kernel computes all of those in float32
anyway, so here it only changes the dtype of the function's result, and rounds the arguments of a function
that runs in a half. Whether it covers a function is asked of torch, since its lists differ between devices
and between versions.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from .. import torch_private
from .meta import Meta, computed_in

_HALVES = (torch.float16, torch.bfloat16)


def state(*arguments: Any) -> str | None:
    """Says how autocast is set for the device of a call, as in "cuda bfloat16". It is None if that is off.

    The call passes this to its op as an argument, so a backward pass and a compiled graph get the same.
    """
    if not torch_private.is_any_autocast_enabled():
        return None
    devices = [each.device.type for each in arguments if isinstance(each, torch.Tensor) and not each.is_cpu]
    device = devices[0] if devices else "cpu"
    if device == "meta" or not torch.is_autocast_enabled(device):
        return None
    return f"{device} float16" if torch.get_autocast_dtype(device) == torch.float16 else f"{device} bfloat16"


def to_float32(result: Any, function: str, autocast: str | None, dtype: torch.dtype | None = None) -> Any:
    """The result of a function that autocast runs in float32, unless the call gives it a `dtype`."""
    if dtype is None and _covers(autocast, function, result) and result.dtype in _HALVES:
        return result._replace(dtype=torch.float32)
    return result


def to_widest(result: Any, function: str, autocast: str | None, *operands: Any) -> Any:
    """The same for a function that runs in float32 if any operand is one, even a 0-dim tensor."""
    is_wide = any(type(each) is Meta and each.dtype is torch.float32 and not each.weak for each in operands)
    return to_float32(result, function, autocast) if is_wide else result


def to_half(result: Any, function: str, autocast: str | None) -> Any:
    """The same for a function that runs in autocast's own dtype."""
    if autocast and _covers(autocast, function, result) and result.dtype in (torch.float32, *_HALVES):
        return result._replace(dtype=getattr(torch, autocast.split()[1]))
    return result


def rounded(given: Meta, converted: Meta) -> Meta:
    """An argument in the dtype that autocast rounds it to, or else in the one that it is computed in."""
    return given._replace(dtype=computed_in(given)) if converted.dtype is given.dtype else converted


def _covers(autocast: str | None, function: str, result: Any) -> bool:
    return bool(autocast) and type(result) is Meta and not result.weak and _is_listed(autocast, function)


@cache
def _is_listed(autocast: str, function: str) -> bool:
    return torch_private.has_autocast_rule(getattr(torch.ops.aten, function), autocast.split()[0])
