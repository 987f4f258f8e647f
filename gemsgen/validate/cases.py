"""Which calls an op is validated on: dtypes by layouts, special values, options and call forms."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from . import row_cases, samples
from .case import FORMS, GRADIENT, KINKS, SPECIAL, Case, error_of, is_defined, tensor_names
from .eager_formula import accepts
from .options import options as options_of
from .oracle import Oracle
from .samples import DTYPES, LARGE, LAYOUTS, SHAPED
from .search import working_case


def cases(oracle: Oracle, quick: bool) -> list[Case]:
    """Lists the calls to check. A quick run takes each dtype, layout and option once, not their products."""
    op = oracle.op
    working = working_case(oracle)
    base, shapes = working.arguments, working.shapes
    tensors = tensor_names(op, base)
    # A mask or a shift count keeps its dtype while the other tensors' dtypes vary.
    varied = [name for name in tensors if base[name] in samples.FLOATS]
    varied = varied or [name for name in tensors if name not in working.indices] or tensors
    usual = base[varied[0]]

    def typed(arguments: Mapping[str, Any], *dtypes: torch.dtype) -> dict[str, Any]:
        still = [name for name in varied if isinstance(arguments[name], torch.dtype)]
        return {**arguments, **dict(zip(still, itertools.cycle(dtypes)))}

    accepted = [dtype for dtype in DTYPES if accepts(op, dtype)]
    swept = [usual] if quick else accepted
    options = list(options_of(op, base, quick))
    if op.random:
        found = [Case(typed(base, dtype), "large") for dtype in accepted]
        found += [Case(arguments, "large", GRADIENT) for arguments in options]
        if oracle.has_sums:
            return [case for case in row_cases.of_many_rows(oracle, found) if is_defined(oracle, case)]
        return found + [Case(each, layout, GRADIENT) for layout in LARGE for each in (base, *options[-2:])]
    layouts = list(SHAPED if shapes else LAYOUTS)
    found = [Case(typed(base, dtype), layout) for dtype in DTYPES for layout in ("contiguous", SPECIAL)]
    found += [Case(typed(base, dtype), layout) for dtype in swept for layout in layouts]
    found += [
        Case(typed(arguments, dtype), layout)
        for arguments in options
        for dtype in swept
        for layout in ("contiguous", SPECIAL)
    ]
    if len(varied) > 1:
        pairs = list(itertools.permutations(DTYPES, 2))[:: 15 if quick else 1]
        found += [Case(typed(base, *pair)) for pair in pairs]
        found += [Case(typed(base, *pair), "with a 0-dim tensor") for pair in pairs[::4]]
    suffixes = {"in place": "_", "foreach": "_foreach"}
    forms = [form for form in FORMS if suffixes.get(form, "_out") in op.forms]
    found += [Case(typed(base, dtype), form=form) for dtype in swept for form in forms]
    if not quick:
        found += [Case(base, layout, form) for layout in layouts for form in forms[1::3]]
    if usual in samples.FLOATS:
        floats = [dtype for dtype in accepted if dtype in samples.FLOATS]
        both = ("contiguous", KINKS)
        found += [Case(typed(base, dtype), layout, GRADIENT) for dtype in floats for layout in both]
        found += [Case(arguments, layout, GRADIENT) for arguments in options for layout in both]
        found += [
            Case(typed(base, dtype), layout, GRADIENT)
            for dtype in floats[: 1 if quick else 2]
            for layout in layouts[:: 2 if quick else 1]
        ]
        mixed = [
            (torch.bfloat16, torch.float32),
            (torch.float32, torch.float64),
            (torch.float32, torch.int32),
        ]
        found += [Case(typed(base, *pair), "with a row", GRADIENT) for pair in mixed if len(varied) > 1]
    if oracle.has_sums and not shapes:  # a loss broadcasts its tensors only if it has no weight
        bare = {**base, **{p.name: None for p in op.parameters if p.can_be_tensor and p.optional}}
        broadcast = ["with a row", "outer product"] if quick else layouts
        found += [Case(bare, layout, form) for layout in broadcast for form in ("", GRADIENT)]
    found = list({repr(case): replace(case, shapes=shapes) for case in found}.values())
    if oracle.has_sums:
        found = row_cases.fitted(oracle, working, found) + row_cases.of_rows(oracle, quick)
    found = [_without_integer_division_by_zero(oracle, case) for case in found]
    return [case for case in found if is_defined(oracle, case)]


def _without_integer_division_by_zero(oracle: Oracle, case: Case) -> Case:
    """Changes a case that divides integers by zero: eager raises on a CPU, and gives any bits on a GPU."""
    exact = [n for n in tensor_names(oracle.op, case.arguments) if case.arguments[n] not in samples.FLOATS]
    if exact and "ZeroDivisionError" in str(error_of(oracle, case)):
        case = replace(case, nonzero=frozenset(exact))
        if "ZeroDivisionError" in str(error_of(oracle, case)):
            return replace(case, layout="empty")
    return case
