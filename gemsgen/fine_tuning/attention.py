"""Causal attention within each sequence of a flat row, by torch's kernels for variable lengths."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import efficient_attention

aten = torch.ops.aten


class Sequences(NamedTuple):
    """What attention needs to know of a flat row. This record takes the place of the mask."""

    bounds: Tensor  # int32: where each sequence starts, and then where the last one ends
    longest: int  # at least the length of each
    window: int | None = None  # how many tokens a token sees, with itself


def attend(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, dropout: float, scale: float | None
) -> Tensor:
    """Each tensor has the shape (tokens, heads, size). Several heads of the query can share a key."""
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    bounds, longest, window = sequences
    # `varlen_attn` calls the same kernel, but has no dropout, and before torch 2.12 no shared keys.
    if _suits_flash(query, value):
        left, right = (None, None) if window is None else (window - 1, 0)
        return aten._flash_attention_forward.default(
            *(query, key, value, bounds, bounds, longest, longest, dropout, True, False),
            scale=scale,
            window_size_left=left,
            window_size_right=right,
        )[0]
    if _suits_efficient(query, value) and not dropout:
        given = (each[None] for each in (query, *_for_each_head(query, key, value)))
        return efficient_attention.forward(*given, bounds, longest, window, scale)[0].squeeze(0)
    place = torch.arange(len(query), device=query.device)
    sequence = (place[:, None] >= bounds).sum(-1)
    return _with_mask(query, key, value, sequence[:, None] == sequence, window, dropout, scale)


def attend_one_by_one(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float | None
) -> Tensor:
    """The same without dropout. Not even a NaN gets from one sequence to another, as it would past a mask."""
    parts = (slice(*each) for each in pairwise(sequences.bounds.unique().tolist()))
    return torch.cat(
        [_with_mask(query[p], key[p], value[p], True, sequences.window, 0.0, scale) for p in parts]
    )


def _with_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_same: Tensor | bool,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    place = torch.arange(len(query), device=query.device)
    mask = (place <= place[:, None]) & is_same
    mask = mask if window is None else mask & (place > place[:, None] - window)
    query, key, value = (each.transpose(0, 1)[None] for each in (query, *_for_each_head(query, key, value)))
    return (
        F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
        .squeeze(0)
        .transpose(0, 1)
    )


def _for_each_head(query: Tensor, *shared: Tensor) -> list[Tensor]:
    repeats = query.shape[1] // shared[0].shape[1]
    return [each.repeat_interleave(repeats, 1) if repeats > 1 else each for each in shared]


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    is_usual = query.is_cuda and query.itemsize == 2 and size == value.shape[-1] and size % 8 == 0
    return is_usual and size <= _widest_for_flash(query.device.index)


def _suits_efficient(query: Tensor, value: Tensor) -> bool:
    is_aligned = query.shape[-1] % 8 == 0 and value.shape[-1] % 8 == 0
    is_nvidias = query.is_cuda and torch.version.hip is None
    return is_nvidias and is_aligned and query.dtype in (torch.float32, torch.float16)


@torch.compiler.assume_constant_result
def _widest_for_flash(gpu: int) -> int:
    """The largest size of a head that flash attention can train on that GPU, or 0."""
    capability = torch.cuda.get_device_capability(gpu)
    if capability < (8, 0) or torch.version.hip or not torch.backends.cuda.is_flash_attention_available():
        return 0
    return 256 if capability in ((8, 0), (9, 0), (10, 0)) else 192
