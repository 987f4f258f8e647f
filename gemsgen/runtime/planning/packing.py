"""Where a kernel's outputs go when they are pieces of a call's results: of a cat, or of a gradient."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..shapes import strides, subdimensions, view_steps
from ..shapes.meta import Meta
from .call import Call


class Piece(NamedTuple):
    result: str
    view: Meta  # of that result's tensor
    outputs: tuple[str, ...]  # the kernel's, whose sum it is
    overlaps: bool = False  # an earlier piece, so it has to be added afterwards


def pieces(call: Call, targets: Mapping[str, Meta]) -> list[Piece]:
    """Those that have something to write. `targets` are the results' tensors."""
    found: list[Piece] = []
    for output, (result, steps) in located(call).items():
        view = view_steps.replayed(targets[result], steps)
        if 0 in view.shape or not is_fed(call, view.shape):
            continue
        siblings = [index for index, other in enumerate(found) if other.result == result]
        if same := [index for index in siblings if _elements(found[index].view) == _elements(view)]:
            found[same[0]] = found[same[0]]._replace(outputs=(*found[same[0]].outputs, output))
        else:
            direct = (found[index].view.views for index in siblings if not found[index].overlaps)
            overlaps = not all(view_steps.are_disjoint(other, steps) for other in direct)
            found.append(Piece(result, view, (output,), overlaps))
    return found


def located(call: Call) -> dict[str, tuple[str, tuple[view_steps.Step, ...]]]:
    """For each output that this call has: its result, and the view of that which it is."""
    if call.pieces is None:
        return {name: (name, ()) for name in call.results}
    return {
        output: (result, view.views)
        for output, (result, view) in call.pieces.items()
        if result in call.results and type(view) is Meta
    }


def is_fed(call: Call, shape: tuple[int, ...]) -> bool:
    """Whether an output of this shape has any terms to sum, if it is a sum."""
    return call.terms is None or (0 not in call.terms.shape and strides.broadcasts(shape, call.terms.shape))


def count(call: Call, shape: tuple[int, ...]) -> int:
    """How many terms each element of a sum of this shape has."""
    assert call.terms is not None
    return math.prod(call.terms.shape[dim] for dim in lacking(shape, call.terms.shape))


def lacking(shape: tuple[int, ...], of: tuple[int, ...]) -> set[int]:
    """The dimensions `of` some terms that a sum of this shape is taken over."""
    padded = (1,) * (len(of) - len(shape)) + shape
    return {dim for dim, size in enumerate(of) if padded[dim] != size}


def is_covered(result: str, target: Meta, found: Sequence[Piece]) -> bool:
    direct = (piece.view for piece in found if piece.result == result and not piece.overlaps)
    return sum(math.prod(view.shape) for view in direct) == math.prod(target.shape)


def can_replace(call: Call, result: str, argument: str) -> bool:
    """Whether a result can be written over an argument: each element is read only where it is written."""
    placed = located(call).values()
    shapes = {view_steps.replayed(call.results[name], steps).shape for name, steps in placed}
    written = [steps for name, steps in placed if name == result]
    read = (value.views for value in call.operands.values() if type(value) is Meta and value.name == argument)
    return len(shapes) == 1 and all(steps in written for steps in read)


def _elements(view: Meta) -> tuple[object, ...]:
    return view.shape, subdimensions.of(view), view.offset
