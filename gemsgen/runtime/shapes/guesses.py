"""Reasons about conditions on sizes that depend on data, which a tracer cannot decide.

`unknown.py` runs `bind` with a guess for each such condition, and then with the other answers too. Where
those give other results, the traced graph gets an assertion, so it never goes on with a wrong size.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch

from .. import torch_private

# `bind` sets 0 and 1 apart all the time, so a size is tried in each of these ranges. None is no bound.
_RANGES = ((2, None), (1, 1), (0, 0), (None, -1))
_MOST_SYMBOLS = 4


def can_all_hold(conditions: Sequence[torch.SymBool]) -> bool:
    """False only if the conditions are sure to contradict each other."""
    symbols = sorted({s for each in conditions for s in torch_private.sizes_from_data(each)}, key=str)
    symbols = symbols[:_MOST_SYMBOLS]
    trials = (
        dict(zip(symbols, ranges, strict=True)) for ranges in itertools.product(_RANGES, repeat=len(symbols))
    )
    return any(all(torch_private.can_hold(each, trial) for each in conditions) for trial in trials)


def rule_out(conditions: Sequence[torch.SymBool]) -> None:
    """Has the traced graph raise if all the conditions hold."""
    if can_all_hold(conditions):
        torch_private.assert_when_run(reduce(operator.or_, map(torch.sym_not, conditions)))


def rule_out_differences(conditions: Sequence[torch.SymBool], traced: Any, true: Any) -> None:
    """Has the graph raise if the conditions hold, and two nested sequences of sizes and dtypes differ."""
    found = list(_differences(traced, true))
    if any(each is True for each in found):
        rule_out(conditions)
    elif found := [each for each in found if each is not False]:
        rule_out([*conditions, reduce(operator.or_, found)])


def _differences(a: Any, b: Any) -> Iterator[Any]:
    """Yields, for each pair of items, whether the two differ: as a bool if that is known, or as a symbol."""
    if isinstance(a, tuple | list) and isinstance(b, tuple | list) and len(a) == len(b):
        for pair in zip(a, b, strict=True):
            yield from _differences(*pair)
    elif isinstance(a, int | torch.SymInt) and isinstance(b, int | torch.SymInt):
        yield False if str(a) == str(b) else a != b
    else:
        yield isinstance(a, tuple | list) or a is not b
