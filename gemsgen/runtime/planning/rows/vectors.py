"""Chooses the vectors in which a space of `schedules/rows.py` moves its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..core import layout
from ..core.layout import Access, Strided
from .layout import ACROSS_UNIT, Tile, Work


class Vectors(NamedTuple):
    """Vectors lie along whichever axis is contiguous in memory, and none crosses the end of a dimension."""

    first_column: int  # the position of the fastest column dimension among a tensor's strides
    row_unit: int = 1  # the elements of a vector that lies across the rows
    column_unit: int = 1  # those of one that lies along a row
    lead: Strided | None = None  # if the rows are not whole vectors: the tensor at whose vectors they are cut

    def access(self, tensor: Strided, is_loaded: bool, tile: Tile, index: str) -> Access:
        """`is_loaded` says that the tensor is an input in memory."""
        first, has_vectors = self.first_column, self.column_unit > 1
        slots = layout.stride_slots(tensor, index, range(first) if has_vectors and tile.rows > 1 else ())
        along_rows = layout.alignment(tensor, 0, self.row_unit) if self.row_unit > 1 else 1
        along_columns = layout.alignment(self._shifted(tensor), first, self.column_unit) if has_vectors else 1
        is_repeated = not (tensor.strides[first] or tensor.jumps) and any(tensor.strides[first:])
        per_vector = is_loaded and has_vectors and is_repeated
        return Access(slots, False, along_rows, along_columns, per_vector=per_vector)

    def _shifted(self, tensor: Strided) -> Strided:
        """The tensor as it lies once each row starts at the first aligned vector of `lead`."""
        if not (lead := self.lead):
            return tensor
        steps = (own - other for own, other in zip(tensor.strides[:-1], lead.strides, strict=False))
        start = tensor.misalignment - lead.misalignment // lead.itemsize * tensor.itemsize
        return tensor._replace(strides=(*steps, tensor.strides[-1]), misalignment=start)


def chosen(
    row_sizes: list[int],
    column_sizes: list[int],
    tensors: Sequence[Strided],
    work: Work,
    batch: int,
    streamed: Tile | None,
) -> Vectors:
    """`batch` is the number of rows in a batch, and `streamed` the space's tile if its rows are streamed."""
    sizes, first = row_sizes + column_sizes, len(row_sizes)
    width = layout.vector_width(sizes, tensors) if tensors else 1
    if work.across:
        width = width if work.is_later_pass else min(width, ACROSS_UNIT)
        return Vectors(first, row_unit=layout.unit_of(width, sizes[0], batch))
    if work.rows == 1 or width == 1:
        return Vectors(first)
    # An edge has fewer than two vectors, and its tile has a column for each vector of the space's tile.
    if streamed and streamed.rows == len(column_sizes) == 1 and streamed.columns >= 2 * width * width:
        contiguous = (each for each in layout.large(sizes, tensors) if each.strides[first] == 1)
        lead = max(contiguous, key=lambda each: each.itemsize, default=None)
        if lead and (sizes[first] % width or layout.alignment(lead, first, width) == 1):
            return Vectors(first, column_unit=width, lead=lead)
    return Vectors(first, column_unit=layout.unit_of(width, sizes[first]))
