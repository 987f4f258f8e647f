"""Works out which piece of a result each of the body's values is written to.

A result has several pieces if it comes from a `cat`, or if it is the gradient of an argument that the formula
reads through several views, such as the two halves of `x.chunk(2)`. A piece that reads or writes a ragged
view is cut further, into one for each of its regions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, groupby
from typing import NamedTuple

from ..shapes import overlap, strides, subdimensions, view_steps
from ..shapes.meta import Meta
from ..shapes.view_steps import Permute, Regroup, View
from . import reads, regions
from .call import Call
from .regions import Region

Loads = Mapping[str, Meta]  # tensors, by the names of the body's parameters


class Piece(NamedTuple):
    result: int  # a position in `Call.computed`
    view: Meta  # of that result's tensor
    values: tuple[int, ...]  # the positions of the body's values that are added up to fill it
    terms: Meta | None  # the shape of those values, if they are reduced to that of the view
    loads: Loads  # what they read
    overlaps: bool = False  # it shares elements with an earlier piece, so it has to be combined with that
    region: Region = ()  # the slices that have cut it from a larger piece

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape over which its values are computed."""
        return (self.terms or self.view).shape


def pieces(call: Call, targets: Mapping[int, Meta], loads: Loads) -> list[Piece]:
    """The pieces that have something to write. `targets` are the results' tensors."""
    needs = reads.of(call) if call.statistics or call.projections() else None
    by_result: dict[int, list[Piece]] = {}
    for value, result, steps, terms in call.destinations():
        view = view_steps.replayed(targets[result], steps)
        if 0 not in view.shape and _has_terms(terms, view.shape):
            own = {name: each for name, each in loads.items() if not needs or name in needs[value].names}
            by_result.setdefault(result, []).append(Piece(result, view, (value,), terms, own))
    found = [piece for own in by_result.values() for piece in (_cut_alike(own) if needs else own)]
    found = _in_regions(found, len(call.results))
    return [
        piece
        for result, own in groupby(found, lambda piece: piece.result)
        for piece in _joined(list(own), call.computed[result].combine == "sum")
    ]


def summed_dims(shape: tuple[int, ...], terms: tuple[int, ...]) -> set[int]:
    """The dimensions of the shape `terms` that are reduced to give a result of `shape`."""
    padded = (1,) * (len(terms) - len(shape)) + shape
    return {dim for dim, size in enumerate(terms) if padded[dim] != size}


def is_covered(result: int, target: Meta, found: Sequence[Piece]) -> bool:
    """Whether the pieces write every element of the result."""
    direct = (piece.view for piece in found if piece.result == result and not piece.overlaps)
    return sum(math.prod(view.shape) for view in direct) == math.prod(target.shape)


def can_replace(call: Call, result: int, argument: str) -> bool:
    """Whether a result can overwrite an argument, as each element is read only where it is written."""
    destinations = [each for each in call.destinations() if each.result < len(call.results)]
    shapes = {view_steps.replayed(call.results[each.result].meta, each.steps).shape for each in destinations}
    written = [each.steps for each in destinations if each.result == result]
    sources = (load.source for load in call.loads().values())
    read = (source.steps for source in sources if type(source) is Meta and source.name == argument)
    return len(shapes) == 1 and all(steps in written for steps in read)


def agree(a: Mapping[str, object], b: Mapping[str, object]) -> bool:
    """Whether one run of a body can serve both, as they give no parameter two different tensors."""
    return all(a[name] == b[name] for name in a.keys() & b.keys())


def _joined(found: Sequence[Piece], adds: bool) -> list[Piece]:
    """Makes one piece of those whose values can be added in registers, and marks the others that overlap."""
    joined: list[Piece] = []
    for piece in found:
        for index, other in enumerate(joined):
            if adds and _elements(other) == _elements(piece) and agree(other.loads, piece.loads):
                joined[index] = other._replace(
                    values=other.values + piece.values, loads={**other.loads, **piece.loads}
                )
                break
        else:
            direct = (other.view for other in joined if not other.overlaps)
            overlaps = not all(overlap.are_disjoint(view, piece.view) for view in direct)
            joined.append(piece._replace(overlaps=overlaps))
    return joined


def _cut_alike(found: Sequence[Piece]) -> list[Piece]:
    """Gives the pieces that fill the whole result the same views as the others, so that they can be joined.

    A formula may reduce `x` whole and go on with its halves, or reduce a reshaped `x`. The gradient of `x`
    then has pieces that overlap. One is moved to another view by giving that view to all that it loads.
    """
    plain = [piece for piece in found if piece.terms and piece.terms.shape == piece.view.shape]
    whole = [p for p in plain if all(type(step) in (Regroup, Permute) for step in p.view.steps)]
    if not whole:
        return list(found)
    parts = {piece.view.steps: piece for piece in plain if piece not in whole}
    size = sum(math.prod(piece.view.shape) for piece in parts.values())
    tile = size == math.prod(whole[0].view.shape) and all(
        overlap.are_disjoint(a.view, b.view) for a, b in combinations(parts.values(), 2)
    )
    models = list(parts.values()) if tile else [max(whole, key=lambda piece: len(piece.view.steps))]
    if any(type(step) is view_steps.Expand for model in models for step in model.view.steps):
        return list(found)
    try:
        return [moved for p in found for moved in (_moved(p, models) if p in whole else [p])]
    except RuntimeError:  # one of the loads has no such view
        return list(found)


def _moved(piece: Piece, models: Sequence[Piece]) -> Iterator[Piece]:
    for model in models:
        own, wanted = piece.view.steps, model.view.steps
        while own and wanted and own[0] == wanted[0]:
            own, wanted = own[1:], wanted[1:]
        view = View(piece.view.shape, (*map(view_steps.inverse, reversed(own)), *wanted))
        loads = {name: view_steps.applied(each, view) for name, each in piece.loads.items()}
        yield model._replace(values=piece.values, loads=loads)


def _in_regions(found: Sequence[Piece], results: int) -> list[Piece]:
    """Cuts the pieces so that none has a ragged tensor. `results` counts the call's results.

    Results of one shape are cut alike, so that they still share launches: one of them may overwrite what
    another reads. A statistic is cut only for its own terms, as it is fastest with its rows whole.
    """
    if not any(subdimensions.is_ragged(each) for p in found for each in (p.view, *p.loads.values())):
        return list(found)

    def kind(piece: Piece) -> object:
        return piece.shape, piece.result if piece.result >= results else None

    def read_by(piece: Piece) -> Loads:  # a load of any other shape is for another piece
        return {
            name: each for name, each in piece.loads.items() if strides.broadcasts(each.shape, piece.shape)
        }

    def within(piece: Piece, region: Region) -> Piece:
        view = View(piece.shape, region)
        return piece._replace(
            view=view_steps.applied(piece.view, view),
            terms=piece.terms and view_steps.like_eagers(piece.terms, region),
            loads={name: view_steps.applied(each, view) for name, each in read_by(piece).items()},
            region=region,
        )

    tensors: dict[object, list[Meta]] = {}
    for piece in found:
        tensors.setdefault(kind(piece), []).extend((piece.view, *read_by(piece).values()))
    return [within(p, region) for p in found for region in regions.of(p.shape, tensors[kind(p)])]


def _has_terms(terms: Meta | None, shape: tuple[int, ...]) -> bool:
    """Whether anything goes into a piece of this shape.

    Nothing does if the reduction is empty, or if this launch's incoming gradients do not reach the piece.
    """
    return terms is None or (0 not in terms.shape and strides.broadcasts(shape, terms.shape))


def _elements(piece: Piece) -> tuple[object, ...]:
    view = piece.view
    return view.shape, subdimensions.of(view), view.offset, piece.terms and piece.terms.shape
