"""A load by index for the eager fallback, as `schedules/indexing.py` makes it in a kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..shapes.selection import Picked


def taken(
    table: torch.Tensor, picked: Sequence[Picked], index: Sequence[torch.Tensor], fill: int = 0
) -> torch.Tensor:
    """`table` has the picked dimensions first, from the last to the first."""
    key = []
    for dim, (own, given) in enumerate(zip(picked[::-1], index[::-1], strict=True)):
        place = _bounded(given.to(table.device, torch.int64), own.size, own.boundary)
        key.append(torch.where((place >= 0) & (place < own.size), place, own.size))  # at which torch raises
        if own.boundary == "constant" or (own.boundary == "circular" and not own.size):  # in a pad
            table = torch.cat(
                [table, table.new_full((*table.shape[:dim], 1, *table.shape[dim + 1 :]), fill)], dim
            )
    for tail, size in reversed(list(enumerate(table.shape[len(picked) :][::-1]))):
        key.append(torch.arange(size, device=table.device).view(size, *[1] * tail))
    return table[tuple(key)]


def _bounded(index: torch.Tensor, size: int, boundary: str) -> torch.Tensor:
    if boundary == "replicate":
        return index.clamp(0, size - 1)
    if boundary == "reflect":
        return size - 1 - (size - 1 - index.abs()).abs()
    if boundary == "circular":
        return index % max(size, 1)
    return torch.where(index < 0, index + size, index) if boundary == "wrapped" else index
