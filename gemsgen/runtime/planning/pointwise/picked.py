"""Gives a large launch a tile of whole rows, if it picks those by an index or reads their neighbours."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..core import layout
from ..core.layout import WARP, Strided
from .layout import FEW_RUNS, Tile

LARGE = 2**20  # above this many elements, a launch takes several rounds of programs


def tile(sizes: Sequence[int], tensors: Sequence[Strided], runs: int) -> Tile | None:
    """None if `linear` does as well, or if the rows are not whole vectors."""
    large, width = layout.large(sizes, tensors), layout.vector_width(sizes, tensors)
    are_vectors = sizes[0] % width == 0 and all(layout.alignment(each, 0, width) > 1 for each in large)
    if len(sizes) == 1 or math.prod(sizes) <= LARGE or not are_vectors:
        return None
    of_a_warp = WARP * width
    if any(each.jumps for each in tensors):  # a thread then works out a row's index once for four vectors
        is_copy = runs == 1 and len(large) == 2 and sizes[0] >= 4 * of_a_warp
        return Tile(1, 4 * of_a_warp, 1, column_unit=width) if is_copy else None
    # The runs for the taps of a convolution find each other's rows in the L1 cache.
    has_taps = 2 < runs <= FEW_RUNS and len(large) > 3 and sizes[0] >= of_a_warp and sizes[1] >= 16
    return Tile(16, of_a_warp, 4, column_unit=width) if has_taps else None
