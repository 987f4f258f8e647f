"""A scan or a top-k for the eager fallback, as `schedules/ordered.py` makes it in a kernel."""

from __future__ import annotations

import torch

from .call import Result


def computed(result: Result, terms: torch.Tensor) -> torch.Tensor:
    """The statistic, from its terms."""
    assert result.along is not None
    # A row of one term can lie along any dimension.
    terms, shape = terms.unsqueeze(-1), (*result.along.shape, 1)
    dim = next((dim for dim in range(-len(shape), 0) if shape[dim] != 1), -1)
    if result.combine == "topk":
        (picked,) = next(filter(None, result.pieces)).selection.picked
        order = terms.argsort(dim=dim, descending=not result.is_reversed, stable=True)
        return order.narrow(dim, 0, picked.size).reshape(result.meta.shape)
    found = getattr(torch, result.combine)(terms.flip(dim) if result.is_reversed else terms, dim)
    values: torch.Tensor = found if torch.is_tensor(found) else found.values
    return (values.flip(dim) if result.is_reversed else values).reshape(result.meta.shape)
