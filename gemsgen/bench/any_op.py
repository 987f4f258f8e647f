"""The cases of an op that the benchmark knows only by its spec."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..validate.case import Shapes, tensor_names
from ..validate.eager_formula import Broken
from ..validate.oracle import Oracle
from ..validate.samples import FLOATS, View, dense
from ..validate.search import working_case
from . import peers
from .cases import FORWARD, HOST, HOST_TRAINING, LAYOUTS, SUMS, SURVEY, TRAINING, Case, Input

_SMALL = "(8, 512)"
_TRAINED = ("contiguous", "row of 2880", _SMALL)


def on_layouts(oracle: Oracle, dtype: torch.dtype) -> Iterator[Case]:
    """The op on each distinct layout that it accepts, and on a small input for its host time."""
    op, seen = oracle.op, set()
    for layout, arguments, results in _calls(oracle, dtype, {**LAYOUTS, _SMALL: (dense(8, 512),) * 2}):
        inputs = [each for each in arguments if isinstance(each, Input)]
        big, name = any(each.view.extent > 2**20 for each in inputs), f"{op.name}: {layout}"
        if arguments in seen or not (big or layout == _SMALL or len(inputs) > 1):
            continue
        seen.add(arguments)
        yield Case(HOST if layout == _SMALL else SUMS if op.summed else FORWARD, name, op.name, arguments)
        trains = dtype in FLOATS and not op.mutates and any(result.dtype in FLOATS for result in results)
        if trains and layout in _TRAINED:
            yield Case(HOST_TRAINING if layout == _SMALL else TRAINING, name, op.name, arguments)


def surveyed(oracle: Oracle, dtype: torch.dtype) -> Iterator[Case]:
    """The op once, forward, on contiguous inputs of that dtype, if it takes those."""
    for _, arguments, _ in _calls(oracle, dtype, {"contiguous": (dense(2**13, 2**13),) * 2}):
        if any(isinstance(each, Input) and each.dtype is dtype for each in arguments):
            yield Case(SURVEY, oracle.op.name, oracle.op.name, arguments)
        return


def _calls(
    oracle: Oracle, dtype: torch.dtype, layouts: Mapping[str, tuple[View, View]]
) -> Iterator[tuple[str, tuple[Any, ...], Sequence[torch.Tensor]]]:
    """Each layout that the op takes, the arguments for it, and the results of a small call like it."""
    op, base = oracle.op, dict(working_case(oracle).arguments)
    names = tensor_names(op, base)

    def arguments(views: Mapping[str, View]) -> tuple[Any, ...]:
        return tuple(
            Input(views[name], dtype if value in FLOATS else value, op.domain.get(name, (0.1, 4)))
            if name in names
            else value
            for name, value in base.items()
        )

    if shapes := working_case(oracle).shapes:
        small = arguments({name: dense(*shape) for name, shape in shapes.items()})
        if results := _tried(oracle, small):
            yield "contiguous", arguments(_enlarged(shapes)), results
            yield _SMALL, small, results
        return
    for layout, (first, other) in layouts.items():
        full = arguments({name: other if position else first for position, name in enumerate(names)})
        tiny = [replace(a, view=dense(*[1] * len(a.view.shape))) if isinstance(a, Input) else a for a in full]
        if results := _tried(oracle, tiny):
            yield layout, full, results


def _enlarged(shapes: Shapes) -> dict[str, View]:
    """Grows the first dimension of the largest shape, and of any that match it, for about 2**26 elements."""
    largest = max(shapes.values(), key=math.prod)
    factor = max(1, 2**26 // math.prod(largest))
    return {
        name: dense(shape[0] * factor, *shape[1:]) if shape and shape[0] == largest[0] else dense(*shape)
        for name, shape in shapes.items()
    }


def _tried(oracle: Oracle, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
    """Returns eager's results for the arguments, or () if the op refuses them."""
    values = (each.make() if isinstance(each, Input) else each for each in arguments)
    named = {parameter.name: value for parameter, value in zip(oracle.op.parameters, values, strict=True)}
    try:
        return oracle.expected(peers.as_eager_takes(oracle, named))
    except (Broken, IndexError, RuntimeError, TypeError, ValueError):
        return ()
