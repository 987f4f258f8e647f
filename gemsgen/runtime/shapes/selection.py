"""Which elements of a tensor a view has. `view_steps.py` and `subdimensions.py` work that out."""

from __future__ import annotations

from typing import Any, NamedTuple

Subdimensions = tuple[tuple[int, int], ...]  # the sizes and strides that make up a dimension, fastest first


class Dimension(NamedTuple):
    """One dimension of a view that strides cannot express."""

    parts: Subdimensions
    # A ragged dimension has only a stretch of the elements that `parts` give: this start and this length.
    stretch: tuple[int, int] | None = None


class Selection(NamedTuple):
    steps: tuple[Any, ...] = ()  # the steps of `view_steps.py` that make the view
    offset: int = 0  # of the view's first element
    # Set only if strides cannot express the view. Its strides are then those of the copy that eager makes.
    subdimensions: tuple[Dimension, ...] = ()


WHOLE = Selection()  # of a tensor that is not a view
