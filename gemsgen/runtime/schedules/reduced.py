"""The reductions that a body calls, as in `total = reduced.sum(terms, total, at)`.

A body sees one tile, so it cannot finish a reduction by itself. It returns the terms among its values, the
schedule combines them, and the body is run again. Each function here gives the finished statistic, from
wherever the schedule keeps it. In a run before that, the compiler drops all that depends on it.

The eager fallback runs a body once, and there these functions do reduce their terms.
"""

from __future__ import annotations

from typing import Any

from ..lang import tl, triton
from .access import At, Operand, Unfinished, load


@triton.jit
def _finished(terms: tl.tensor, statistic: Operand, at: At, index: tl.tuple = 0) -> tl.tensor:
    return load(statistic, at, index)


def _finished_in_torch(terms: Any, statistic: Any, at: None, index: tuple[Any, ...] = ()) -> Any:
    if type(statistic) is Unfinished:
        statistic = statistic.finish(terms if isinstance(terms, tuple) else (terms,))
    return statistic(index) if callable(statistic) else statistic


sum = prod = amax = amin = sum_exp = checked = stored = _finished
cumsum = cumprod = cummax = cummin = logcumsumexp = topk = _finished
sum_in_torch = prod_in_torch = amax_in_torch = amin_in_torch = _finished_in_torch
sum_exp_in_torch = checked_in_torch = stored_in_torch = _finished_in_torch
cumsum_in_torch = cumprod_in_torch = cummax_in_torch = cummin_in_torch = _finished_in_torch
logcumsumexp_in_torch = topk_in_torch = _finished_in_torch
