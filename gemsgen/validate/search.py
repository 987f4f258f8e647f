"""Finds a call of an op that eager accepts, from nothing but the op's spec."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..package.manifest import Entry
from . import row_search
from .case import Case, Shapes, error_of, tensor_names
from .eager_formula import accepts
from .options import names_sizes, scalars
from .oracle import Oracle
from .samples import DTYPES

_MAX_PROBES = 300
# For an op whose tensors cannot all have one shape: the shapes to try for the first, and for the others.
_FIRST_SHAPES = ((4, 6, 48), (6, 48), (2, 4, 6, 48))
_OTHER_SHAPES = ((4, 6, 24), (6, 24), (48,), (24,), (4, 6), (4, 48), (6,), (4,), (6, 12), (6, 16), (1,), ())


def working_case(oracle: Oracle) -> Case:
    """A call that eager accepts, with its shapes if it needs its own, and the range of each index."""
    if found := _of_rows(oracle):
        return replace(found, shapes=None) if row_search.takes_any_layout(oracle, found) else found
    arguments = _working_arguments(oracle)
    return Case(arguments, shapes=_working_shapes(oracle, arguments))


def working_arguments(oracle: Oracle) -> dict[str, Any]:
    """The arguments of `working_case`."""
    found = _of_rows(oracle)
    return dict(found.arguments) if found else _working_arguments(oracle)


def working_shapes(oracle: Oracle, arguments: Mapping[str, Any]) -> Shapes | None:
    """Shapes that eager accepts for `working_arguments`, or None if the op can use the standard layouts."""
    return working_case(oracle).shapes if _of_rows(oracle) else _working_shapes(oracle, arguments)


def _of_rows(oracle: Oracle) -> Case | None:
    op = oracle.op
    return row_search.natural_case(oracle) if op.summed or any(map(names_sizes, op.parameters)) else None


def _working_arguments(oracle: Oracle) -> dict[str, Any]:
    """Arguments that eager accepts: every optional tensor present, and as many floats as can be."""
    op = oracle.op
    tensors = [parameter.name for parameter in op.parameters if parameter.can_be_tensor]
    base = {
        p.name: next(iter(scalars(op, p)), None) if p.name not in tensors else None for p in op.parameters
    }
    kinds = [next((d for d in DTYPES if accepts(op, d)), torch.float32), torch.bool, torch.int64]
    assignments = (
        dict.fromkeys(tensors, kinds[0]) | dict.fromkeys(others, kind)
        for count in range(len(tensors) + 1)
        for others in itertools.combinations(tensors, count)
        for kind in kinds[1:]
    )
    tried = list(itertools.islice(assignments, _MAX_PROBES))
    for shapes in (None, *itertools.islice(_proposals(op, tensors), len(_OTHER_SHAPES) + 1)):
        for assignment in tried:
            case = Case(base | assignment, "one element", nonzero=frozenset(tensors), shapes=shapes)
            if error_of(oracle, case) is None:
                return base | assignment
    absent = {p.name: None for p in op.parameters if p.can_be_tensor and p.optional}
    if absent and error_of(oracle, Case(base | tried[0] | absent, "one element")) is None:
        return base | tried[0] | absent
    # Eager may refuse tensors where the op takes either: `x * math.sqrt(s)` with no signature.
    either = [p for p in op.parameters if p.can_be_tensor and p.can_be_number]
    usual = base | dict.fromkeys(tensors, kinds[0])
    subsets = (c for count in range(1, len(tensors)) for c in itertools.combinations(either, count))
    for subset in itertools.islice(subsets, _MAX_PROBES):
        arguments = usual | {p.name: scalars(op, p)[0] for p in subset}
        if error_of(oracle, Case(arguments, "one element")) is None:
            return arguments
    return _with_other_numbers(oracle, usual) if op.random else usual


def _with_other_numbers(oracle: Oracle, usual: dict[str, Any]) -> dict[str, Any]:
    """Searches the scalars, since `randint_like(x, low, high)` refuses floats and two equal bounds."""
    op = oracle.op
    choices = {p.name: [usual[p.name], *scalars(op, p)] for p in op.parameters}
    for values in itertools.islice(itertools.product(*choices.values()), _MAX_PROBES):
        arguments = dict(zip(choices, values, strict=True))
        if tensor_names(op, arguments) and error_of(oracle, Case(arguments, "one element")) is None:
            return arguments
    return usual


def _working_shapes(oracle: Oracle, arguments: Mapping[str, Any]) -> Shapes | None:
    """Finds shapes that eager accepts, or returns None if the op can use the standard layouts."""
    tensors = tensor_names(oracle.op, arguments)
    usual = Case(arguments, nonzero=frozenset(tensors))
    if not oracle.op.shapes and error_of(oracle, usual) is None:
        return None
    proposals = itertools.islice(_proposals(oracle.op, tensors), 3 * _MAX_PROBES)
    found = next((each for each in proposals if not error_of(oracle, replace(usual, shapes=each))), None)
    return next(_proposals(oracle.op, tensors)) if oracle.op.shapes else found


def _proposals(op: Entry, tensors: Sequence[str]) -> Iterator[Shapes]:
    """Yields shapes to try: the spec's `shapes` if it has any, and otherwise a search.

    The search starts with one shape for all tensors, and then gives some of them a second shape.
    """
    if op.shapes:
        yield dict.fromkeys(tensors, max(op.shapes.values(), key=math.prod)) | dict(op.shapes)
        return
    for first in _FIRST_SHAPES:
        yield dict.fromkeys(tensors, first)
        for count in reversed(range(1, len(tensors))):
            for others in itertools.combinations(reversed(tensors), count):
                for shape in _OTHER_SHAPES:
                    yield dict.fromkeys(tensors, first) | dict.fromkeys(others, shape)
