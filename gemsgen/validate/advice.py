"""Finds the keys of a spec that would settle an op's failures, by keeping the failing calls from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from ..package.manifest import Entry
from .case import Case, tensor_names
from .samples import FLOATS

_LOW, _HIGH = 0.1, 0.9  # a range without poles, roots of negative numbers or overflows, in most formulas
_ADVICE = {
    "dtypes": 'if the op is only for floats, give it dtypes = "floating" (new-op: --dtypes floating)',
    "signature": "if a parameter is always a tensor, say so in a signature (new-op: --signature 'x: Tensor')",
    "domain": f"it passes on inputs from {_LOW} to {_HIGH}, so if the op only meets some range, give it that"
    " domain (new-op: --domain NAME=LOW,HIGH)",
}


def keys_that_avoid(op: Entry, case: Case, passes: Callable[[Entry, Case], bool]) -> Iterator[str]:
    """Yields each key that could keep this failing case from the op. `passes` tries another op and case."""
    dtypes = [case.arguments[name] for name in tensor_names(op, case.arguments)]
    if not op.dtypes and not any(dtype in FLOATS for dtype in dtypes):
        yield "dtypes"
    numbers = [p for p in op.parameters if isinstance(case.arguments[p.name], int | float)]
    if any(p.can_be_tensor for p in numbers):
        yield "signature"
    free = [p for p in op.parameters if p.name not in op.domain and p.name not in case.indices]
    domain = {p.name: (_LOW, _HIGH) for p in free if p.can_be_tensor}
    middles = {p.name: 0.5 for p in free if p in numbers and {"Scalar", "float"} & set(p.types)}
    inside = replace(case, arguments={**case.arguments, **middles})
    # Integers in that range are 0 or 1, on which even a wrong op can pass.
    if all(dtype in FLOATS for dtype in dtypes) and passes(
        replace(op, domain={**op.domain, **domain}), inside
    ):
        yield "domain"


def lines(keys: Sequence[Collection[str]]) -> list[str]:
    """The advice for the fewest keys that avoid all failures. `keys[i]` has the keys that avoid failure i."""
    for count in range(1, len(_ADVICE) + 1):
        for chosen in combinations(_ADVICE, count):
            if all(set(chosen) & set(each) for each in keys):
                return [_ADVICE[key] for key in chosen]
    return []
