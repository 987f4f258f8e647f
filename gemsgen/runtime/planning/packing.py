"""Works out which piece of a result each of the body's values is written to.

A result has several pieces if it comes from a `cat`, or if it is the gradient of an argument that the formula
reads through several views, such as the two halves of `x.chunk(2)`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..shapes import strides, subdimensions, view_steps
from ..shapes.meta import Meta
from .call import Call


class Piece(NamedTuple):
    result: int
    view: Meta  # of that result's tensor
    values: tuple[int, ...]  # the positions of the body's values that are added up to fill it
    overlaps: bool = False  # it shares elements with an earlier piece, so a later launch has to add it


def pieces(call: Call, targets: Mapping[int, Meta]) -> list[Piece]:
    """The pieces that have something to write. `targets` are the results' tensors."""
    found: list[Piece] = []
    for value, result, steps in call.destinations():
        view = view_steps.replayed(targets[result], steps)
        if 0 in view.shape or not _has_terms(call, view.shape):
            continue
        siblings = [index for index, other in enumerate(found) if other.result == result]
        if same := [index for index in siblings if _elements(found[index].view) == _elements(view)]:
            found[same[0]] = found[same[0]]._replace(values=(*found[same[0]].values, value))
        else:
            direct = (found[index].view.steps for index in siblings if not found[index].overlaps)
            overlaps = not all(view_steps.are_disjoint(other, steps) for other in direct)
            found.append(Piece(result, view, (value,), overlaps))
    return found


def term_count(call: Call, shape: tuple[int, ...]) -> int:
    """How many terms each element of a sum of this shape has."""
    assert call.terms is not None
    return math.prod(call.terms.shape[dim] for dim in summed_dims(shape, call.terms.shape))


def summed_dims(shape: tuple[int, ...], terms: tuple[int, ...]) -> set[int]:
    """The dimensions of the shape `terms` that are summed over to give a result of `shape`."""
    padded = (1,) * (len(terms) - len(shape)) + shape
    return {dim for dim, size in enumerate(terms) if padded[dim] != size}


def is_covered(result: int, target: Meta, found: Sequence[Piece]) -> bool:
    """Whether the pieces write every element of the result."""
    direct = (piece.view for piece in found if piece.result == result and not piece.overlaps)
    return sum(math.prod(view.shape) for view in direct) == math.prod(target.shape)


def can_replace(call: Call, result: int, argument: str) -> bool:
    """Whether a result can overwrite an argument, as each element is read only where it is written."""
    destinations = list(call.destinations())
    shapes = {view_steps.replayed(call.results[each.result].meta, each.steps).shape for each in destinations}
    written = [each.steps for each in destinations if each.result == result]
    sources = (load.source for load in call.loads().values())
    read = (source.steps for source in sources if type(source) is Meta and source.name == argument)
    return len(shapes) == 1 and all(steps in written for steps in read)


def _has_terms(call: Call, shape: tuple[int, ...]) -> bool:
    """Whether anything is summed into a piece of this shape.

    Nothing is if the sum is empty, or if this launch's incoming gradients do not reach the piece.
    """
    return call.terms is None or (0 not in call.terms.shape and strides.broadcasts(shape, call.terms.shape))


def _elements(view: Meta) -> tuple[object, ...]:
    return view.shape, subdimensions.of(view), view.offset
