"""Gives a large launch a tile of whole rows, if it picks those by an index or reads their neighbours."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..core import layout
from ..core.few_terms import MOST_TERMS
from ..core.layout import WARP, Strided

LARGE = 2**20  # above this many elements, a launch takes several rounds of programs


def tile(sizes: Sequence[int], tensors: Sequence[Strided], runs: int) -> tuple[int, int, int] | None:
    """The tile's rows, columns and warps. This is None where `linear` does as well."""
    large, width = layout.large(sizes, tensors), layout.vector_width(sizes, tensors)
    are_vectors = sizes[0] % width == 0 and all(layout.alignment(each, 0, width) > 1 for each in large)
    if len(sizes) == 1 or math.prod(sizes) <= LARGE or not are_vectors:
        return None
    of_a_warp = WARP * width
    if any(each.jumps for each in tensors):  # a thread then works out a row's index once for four vectors
        is_copy = runs == 1 and len(large) == 2 and sizes[0] >= 4 * of_a_warp
        return (1, 4 * of_a_warp, 1) if is_copy else None
    # The runs for the taps of a convolution find each other's rows in the L1 cache.
    has_taps = 2 < runs <= MOST_TERMS and len(large) > 3 and sizes[0] >= of_a_warp and sizes[1] >= 16
    return (16, of_a_warp, 4) if has_taps else None
