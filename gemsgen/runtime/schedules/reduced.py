"""The reductions that a body calls, as in `total = reduced.sum(terms, total, at)`.

A body sees one tile, so it cannot finish a reduction by itself. It returns the terms among its values, the
schedule combines them, and the body is run again. Each function here gives the finished statistic, from
wherever the schedule keeps it. In a run before that, the compiler drops all that depends on it.

The eager fallback runs a body once, and there these functions do reduce their terms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..lang import tl, triton
from .access import At, Operand, load


@triton.jit
def _finished(terms: tl.tensor, statistic: Operand, at: At) -> tl.tensor:
    return statistic if isinstance(statistic, tl.tensor) else load(statistic, at)


def _finished_in_torch(terms: Any, statistic: Callable[..., torch.Tensor] | torch.Tensor, at: None) -> Any:
    return statistic(terms if isinstance(terms, tuple) else (terms,)) if callable(statistic) else statistic


sum = prod = amax = amin = sum_exp = checked = _finished
sum_in_torch = prod_in_torch = amax_in_torch = amin_in_torch = _finished_in_torch
sum_exp_in_torch = checked_in_torch = _finished_in_torch
