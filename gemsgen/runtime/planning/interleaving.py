"""Treats a tensor with a step of 2 or 4, as in `x[..., 1::2]`, as one of wider words with no gaps.

Triton moves such elements one at a time, and words in vectors. A load picks its element out of each word.
A store needs the whole word, so it is for outputs that fill one between them, as the parts of a stack do.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..shapes.meta import FLOAT8S, Meta

MAX_BYTES = 8  # of a word


class Word(NamedTuple):
    lanes: int = 1  # how many elements it holds
    lane: int = 0  # which of them is the tensor's


def word_of(tensor: Meta, misalignment: int) -> Word:
    """A word is aligned, so to read all of it never leaves the memory that holds its element."""
    steps = [stride for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size > 1 and stride]
    lanes, itemsize = min(steps, default=1), tensor.dtype.itemsize
    usable = lanes in (2, 4) and lanes * itemsize <= MAX_BYTES and tensor.dtype not in (torch.bool, *FLOAT8S)
    if not usable or tensor.stream or any(step % lanes for step in steps) or misalignment % itemsize:
        return Word()
    return Word(lanes, (misalignment // itemsize + tensor.offset) % lanes)


def filled_words(pieces: Mapping[int, Meta], misalignment: int) -> list[tuple[int, ...]]:
    """The groups of one result's pieces that are the lanes of the same words, in order."""
    keys = {(view.shape, view.strides, view.offset): key for key, view in pieces.items()}
    groups = []
    for view in pieces.values():
        lanes, lane = word_of(view, misalignment)
        wanted = [(view.shape, view.strides, view.offset + step) for step in range(lanes)]
        if lanes > 1 and lane == 0 and all(each in keys for each in wanted):
            groups.append(tuple(keys[each] for each in wanted))
    return groups
