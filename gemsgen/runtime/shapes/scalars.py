"""The functions of numbers that an op's `bind` calls: those of `math`, and int, float, round, min and max.

Each is Python's own, but also takes an `Unknown` of `unknown.py`.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from . import unknown
from .unknown import Function


def _gamma(x: torch.Tensor) -> torch.Tensor:
    return torch.where((x < 0) & (x.floor() % 2 == 1), -1, 1) * x.lgamma().exp()


def _on_tensors(function: Callable[..., torch.Tensor], *operands: Any) -> torch.Tensor:
    like = next(each for each in operands if isinstance(each, torch.Tensor))
    return function(
        *(each if isinstance(each, torch.Tensor) else like.new_full((), each) for each in operands)
    )


def _extreme(
    on_numbers: Callable[..., Any],
    on_symbols: Callable[..., Any],
    on_tensors: Callable[..., Any],
    *operands: Any,
) -> Any:
    """`min` or `max`. If it is unknown which operand wins, the result has the highest of their types."""
    if unknown.Unknown not in map(type, operands):
        return on_numbers(*operands)
    function = Function(on_symbols, on_tensors, unknown.widest(*operands))
    return reduce(partial(unknown.applied, function), operands)


# Those that torch has under another name, or lacks.
_IN_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "degrees": torch.rad2deg,
    "fabs": torch.abs,
    "gamma": _gamma,
    "hypot": lambda *sides: reduce(torch.hypot, sides).abs(),
    "log": lambda x, base=None: x.log() if base is None else x.log() / base.log(),
    "radians": torch.deg2rad,
}
_KINDS: dict[str, type] = dict.fromkeys(("ceil", "floor", "trunc"), builtins.int)
_KINDS |= dict.fromkeys(("isfinite", "isinf", "isnan"), bool)


def __getattr__(name: str) -> Callable[..., Any]:
    """Makes the function of `math` with that name, when it is first used."""
    if name.startswith("_"):
        raise AttributeError(name)
    twin = partial(_on_tensors, _IN_TORCH.get(name) or getattr(torch, name))
    function = Function(getattr(math, name), twin, _KINDS.get(name, builtins.float))
    return globals().setdefault(name, partial(unknown.applied, function))


int = partial(unknown.applied, Function(torch.sym_int, torch.trunc, builtins.int))
float = partial(unknown.applied, Function(torch.sym_float, torch.positive, builtins.float))
round = partial(
    unknown.applied,
    Function(builtins.round, lambda x, digits=0: x.double().round(decimals=builtins.int(digits))),
)
min = partial(_extreme, builtins.min, torch.sym_min, partial(_on_tensors, torch.minimum))
max = partial(_extreme, builtins.max, torch.sym_max, partial(_on_tensors, torch.maximum))
