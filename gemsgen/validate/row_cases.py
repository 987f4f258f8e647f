"""The further calls of an op with a reduction: each schedule's boundaries, and values that test a row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from . import row_values, samples, search
from .case import GRADIENT, Case, error_of, tensor_names
from .eager_formula import Broken, accepts
from .options import names_sizes
from .oracle import Oracle

_REFITS = 40  # the shapes to try for a call whose options do not suit the usual ones
ACROSS = "in reverse order"  # neighbours in memory are then in different rows


class Boundary(NamedTuple):
    rows: int
    width: int
    layout: str = "in order"
    is_quick: bool = False


BOUNDARIES = {
    "no columns": Boundary(3, 0, is_quick=True),
    "no rows": Boundary(0, 8),
    "one column": Boundary(5, 1, is_quick=True),
    "one row": Boundary(1, 2050),
    "below a power of two": Boundary(5, 63),
    "a power of two": Boundary(5, 64),
    "above a power of two": Boundary(5, 65, is_quick=True),
    "one row to a program": Boundary(9, 2049),
    "several programs for a weight's gradient": Boundary(301, 24, is_quick=True),
    "too wide for a weight's gradient": Boundary(3, 8193),
    "the widest in registers": Boundary(2, 16384),
    "streamed": Boundary(2, 16385, is_quick=True),
    "split over programs": Boundary(2, 66_000),
    "across, several programs": Boundary(301, 24, ACROSS),
    "across, streamed": Boundary(33, 513, ACROSS),
    "across, split over programs": Boundary(3, 2100, ACROSS, is_quick=True),
}


def fitted(oracle: Oracle, working: Case, cases: Sequence[Case]) -> list[Case]:
    """Gives each case shapes that suit its options, valid indices, and special values that can be added."""
    op, found = oracle.op, []
    fits: dict[str, Case | None] = {}
    for case in cases:
        case = replace(case, overflows=case.arguments.get("reduction") == "none" and not working.indices)
        if working.shapes:
            # The dtypes of the working case show whether the shapes suit.
            dtypes = {name: working.arguments[name] for name in tensor_names(op, working.arguments)}
            usual = {
                **case.arguments,
                **{n: dtypes[n] for n in tensor_names(op, case.arguments) if n in dtypes},
            }
            if repr(usual) not in fits:
                fits[repr(usual)] = _fit(oracle, Case(usual, shapes=working.shapes))
            fit = fits[repr(usual)]
            case = replace(case, shapes=(fit or working).shapes, indices=(fit or working).indices)
            # On a GPU, eager would end the process for an index that is out of range.
            if working.indices and not fit and not isinstance(error_of(oracle, case), Broken):
                continue
        found.append(case)
    return found


def of_rows(oracle: Oracle, quick: bool) -> list[Case]:
    """The cases that the standard ones lack. Each is run forward, and backward if it can have a gradient."""
    natural = search.natural_case(oracle)
    if natural is None:
        return []
    op = oracle.op
    dtypes = [dtype for dtype in samples.FLOATS if accepts(op, dtype)][: 1 if quick else 4]
    sized = {
        name: resized(oracle, natural, each)
        for name, each in BOUNDARIES.items()
        if each.is_quick or not quick
    }
    plain = list(filter(None, [*sized.values(), *_variants(oracle, natural)]))
    plain += [replace(natural, layout=layout) for layout in ([] if quick else samples.SHAPED)]
    found = [_typed(oracle, case, dtype) for dtype in dtypes[:2] or [torch.float32] for case in plain]
    padded = [sized["above a power of two"] or natural]
    if not quick:
        padded += filter(None, (sized[name] for name in ("streamed", "across, split over programs")))
    patterned = [
        replace(_typed(oracle, case, dtype), values=values)
        for case in padded
        for dtype in (dtypes if case is padded[0] else dtypes[:1])
        for values in row_values.PATTERNS
    ]
    # What a NaN or an infinity makes of a gradient depends on which zeros are multiplied out.
    finite = [case for case in patterned if case.values not in (row_values.SPOILED, row_values.MASKED)]
    has_floats = any(
        natural.arguments[name] in samples.FLOATS for name in tensor_names(op, natural.arguments)
    )
    return found + patterned + [replace(case, form=GRADIENT) for case in found + finite if has_floats]


def of_many_rows(oracle: Oracle, cases: Sequence[Case]) -> list[Case]:
    """Gives the cases of a random op many short rows, since the elements of one row are not independent."""
    natural = search.natural_case(oracle)
    many = natural and resized(oracle, natural, Boundary(1024, 8))
    if not many:
        return list(cases)
    sizes = {p.name: many.arguments[p.name] for p in oracle.op.parameters if names_sizes(p)}
    return [replace(many, arguments={**case.arguments, **sizes}, form=case.form) for case in cases]


def resized(oracle: Oracle, natural: Case, boundary: Boundary) -> Case | None:
    """The natural case with that many rows of that width, or of the next width that the op takes."""
    assert natural.shapes
    first = max(natural.shapes.values(), key=len)
    built = natural.build(oracle.op, torch.device("cpu"))
    steps = oracle.shapes_of_steps(built) if oracle.is_indexing else []
    # In these ops, no argument has the shape of the rows.
    if search.is_projecting(oracle) or search.starts_with_lookup(oracle.op):
        reduced = (each.shape for each in oracle.reductions(built))
        first = max([*reduced, *steps], key=math.prod, default=first)
    if not first:
        return None
    width = _reduced_size(oracle, natural, first)
    others = [size for size in first if size != width]
    for multiple in dict.fromkeys((1, 2, 6, 16, max(width // 2, 1), width)):
        new = -(-boundary.width // multiple) * multiple
        for rest in ([1] * len(others), others):
            sizes = {width // 2: new // 2} if width // 2 > 1 else {}
            sizes |= dict(zip(others, [boundary.rows, *rest[1:]], strict=False)) | {width: new}

            def mapped(shape: Sequence[int], sizes: dict[int, int] = sizes) -> tuple[int, ...]:
                return tuple(sizes.get(size, size) for size in shape)

            lists = (p.name for p in oracle.op.parameters if names_sizes(p) and natural.arguments[p.name])
            arguments = {**natural.arguments, **{name: mapped(natural.arguments[name]) for name in lists}}
            shapes = {name: mapped(shape) for name, shape in natural.shapes.items()}
            largest = max(map(math.prod, [*shapes.values(), *map(mapped, steps)]))
            if largest > 64 * boundary.rows * new:  # another size equals the width
                continue
            if found := search.with_indices(oracle, Case(arguments, boundary.layout, shapes=shapes)):
                return found
    return None


def _reduced_size(oracle: Oracle, natural: Case, first: Sequence[int]) -> int:
    """The size in `first` of a dimension that the formula reduces, or else the last size."""
    with suppress(Exception):
        for reduction in oracle.reductions(natural.build(oracle.op, torch.device("cpu"))):
            for dim in reversed(reduction.dims):
                if reduction.shape[dim] in first:
                    return reduction.shape[dim]
    return first[-1]


def _fit(oracle: Oracle, case: Case) -> Case | None:
    """The case with the ranges of its indices, and with other shapes if eager rejects its own."""
    assert case.shapes
    guesses = {name: [value] for name, value in case.arguments.items()}
    first = [case.shapes[oracle.op.target]] if oracle.op.target in case.shapes else []
    return search.with_indices(oracle, case) or search.search(oracle, guesses, first, _REFITS)


def _variants(oracle: Oracle, natural: Case) -> Iterator[Case | None]:
    """Yields the call with probabilities or int32 for its indices, with other ranks, and with repeats."""
    assert natural.shapes
    first = next(iter(natural.shapes.values()))
    changes: list[dict[str, object]] = [{name: torch.float32} for name in natural.indices]
    changes += [{p.name: first[-2:]} for p in oracle.op.parameters if names_sizes(p)]
    for change in changes:
        guesses = {name: [value] for name, value in {**natural.arguments, **change}.items()}
        found = search.search(oracle, guesses, [first], 3 * _REFITS)
        yield found if found and not error_of(oracle, found) and change.keys() - found.indices else None
    same = {name: [value] for name, value in natural.arguments.items()}
    same |= {p.name: [] for p in oracle.op.parameters if names_sizes(p)}
    for other in () if oracle.op.shapes else search.FIRST_SHAPES[:3]:
        yield search.search(oracle, same, [other], 3 * _REFITS) if other != first else None
    if natural.indices:
        yield replace(natural, arguments={**natural.arguments, **dict.fromkeys(natural.indices, torch.int32)})
    yield from (replace(natural, layout=layout) for layout in samples.EXPANDED)


def _typed(oracle: Oracle, case: Case, dtype: torch.dtype) -> Case:
    floats = (
        name for name in tensor_names(oracle.op, case.arguments) if case.arguments[name] in samples.FLOATS
    )
    return replace(case, arguments={**case.arguments, **dict.fromkeys(floats, dtype)})
