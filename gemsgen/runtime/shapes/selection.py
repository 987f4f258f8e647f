"""Which elements of a tensor a view has. `view_steps.py` and `subdimensions.py` work that out."""

from __future__ import annotations

from typing import Any, NamedTuple

Subdimensions = tuple[tuple[int, int], ...]  # the sizes and strides that make up a dimension, fastest first


class Dimension(NamedTuple):
    """One dimension of a view that strides cannot express."""

    parts: Subdimensions
    # A ragged dimension has only a stretch of the elements that `parts` give: this start and this length.
    stretch: tuple[int, int] | None = None


class Picked(NamedTuple):
    """A dimension along which a body picks elements by an index. The view has a size of 1 in its place."""

    size: int
    dimension: Dimension
    boundary: str  # what an index means if it is outside the dimension: see `schedules/indexing.py`
    number: int  # of the index, among those of the formula


class Selection(NamedTuple):
    steps: tuple[Any, ...] = ()  # the steps of `view_steps.py` that make the view
    offset: int = 0  # of the view's first element
    # Set only if strides cannot express the view. Its strides are then those of the copy that eager makes.
    subdimensions: tuple[Dimension, ...] = ()
    picked: tuple[Picked, ...] = ()  # in the order of their indices
    # The `Meta` of an earlier view, if the offsets are those in a contiguous copy of that view.
    source: Any = None


WHOLE = Selection()  # of a tensor that is not a view
