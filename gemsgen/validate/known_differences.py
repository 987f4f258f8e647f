"""The one way in which an op differs from its formula in eager PyTorch, and is no worse for it.

No gradient goes through a function that is flat between its jumps, such as `round`. Eager sends zeros
through, which become NaN at the next infinite derivative.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .oracle import Arguments, Oracle, Results

_FLAT = ("ceil", "fix", "floor", "round", "sgn", "sign", "trunc")


class OracleWithDifferences(Oracle):
    """Eager, changed in that way."""

    def expected(self, arguments: Arguments) -> Results:
        with _Differences():
            return super().expected(arguments)

    def widened(
        self, arguments: Arguments, least: torch.dtype, dtypes: Mapping[str, torch.dtype] | None = None
    ) -> Results:
        with _Differences():
            return super().widened(arguments, least, dtypes)


def could_matter(oracle: Oracle, arguments: Arguments) -> bool:
    """Whether the call has a function that is flat between its jumps."""
    with _Differences() as differences, suppress(Exception):
        oracle.expected(arguments)
    return differences.were_met


class _Differences(TorchFunctionMode):
    were_met = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if name in _FLAT or kwargs.get("rounding_mode"):
            self.were_met = True
            return result.detach()
        return result
