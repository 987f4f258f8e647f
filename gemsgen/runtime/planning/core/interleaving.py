"""Treats a tensor with a stride of 2 or 4, such as `x[..., 1::2]`, as a gapless tensor of wider words.

Triton moves strided elements one at a time, but words in vectors. A load picks its element out of each word.
A store has to write the whole word, so it works only for outputs that together fill one, as the parts of a
`stack` along the last dimension do.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ...shapes.meta import FLOAT8S, Meta

MAX_BYTES = 8  # of a word


class Word(NamedTuple):
    lanes: int = 1  # how many elements it holds
    lane: int = 0  # which of them is the tensor's


def word_of(tensor: Meta, misalignment: int) -> Word:
    """The word to access a tensor in, or a word of one lane if the tensor does not suit.

    Words are aligned, so reading a whole one never goes outside the memory that holds its element.
    """
    used = [abs(s) for size, s in zip(tensor.shape, tensor.strides, strict=True) if size > 1 and s]
    lanes, itemsize = min(used, default=1), tensor.dtype.itemsize
    usable = lanes in (2, 4) and lanes * itemsize <= MAX_BYTES and tensor.dtype not in (torch.bool, *FLOAT8S)
    if (
        not usable
        or not tensor.takes_memory
        or tensor.selection.picked
        or any(stride % lanes for stride in used)
        or misalignment % itemsize
    ):
        return Word()
    return Word(lanes, (misalignment // itemsize + tensor.selection.offset) % lanes)


def filled_words(pieces: Mapping[int, Meta], misalignment: int) -> list[tuple[int, ...]]:
    """Groups the pieces of one result that together fill whole words. A group has their keys, by lane."""
    keys = {(view.shape, view.strides, view.selection.offset): key for key, view in pieces.items()}
    groups = []
    for view in pieces.values():
        lanes, lane = word_of(view, misalignment)
        wanted = [(view.shape, view.strides, view.selection.offset + step) for step in range(lanes)]
        if lanes > 1 and lane == 0 and all(each in keys for each in wanted):
            groups.append(tuple(keys[each] for each in wanted))
    return groups
