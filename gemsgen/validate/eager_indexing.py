"""Where eager's indexing and `topk` need care: an index out of range, a repeated index, and a tie."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

MOST_RANKED, WIDEST_RANKED = 64, 16384
# The functions that take an index, each with its parameters as far as the index and what it indexes.
INDEXING = {
    **dict.fromkeys(
        "gather index_add index_copy index_fill index_select scatter scatter_add".split(),
        ("input", "dim", "index"),
    ),
    **dict.fromkeys(("index_put", "take_along_dim"), ("input", "indices")),
    "embedding": ("input", "weight"),
    "take": ("input", "index"),
}


def _places(input: torch.Tensor) -> torch.Tensor:
    return torch.arange(input.numel(), device=input.device).view(input.shape)


def _put(input: torch.Tensor, indices: Any, values: Any, accumulate: bool = False) -> torch.Tensor | None:
    return None if accumulate or not values.ndim else _places(input)[indices]


def _scattered(
    input: torch.Tensor, dim: int, index: Any, src: Any = None, value: Any = None
) -> torch.Tensor | None:
    return _places(input).gather(dim, index) if torch.is_tensor(src) else None


# For each function that replaces elements: the places that a call writes, or None if all get one number.
REPLACING: dict[str, Callable[..., torch.Tensor | None]] = {
    "index_copy": lambda input, dim, index, source: index,
    "index_put": _put,
    "scatter": _scattered,
    "with_part": _put,
}


def is_tensor_key(key: Any) -> bool:
    return any(map(torch.is_tensor, key if isinstance(key, tuple) else [key]))


def takes_index(name: str, args: Any) -> bool:
    return is_tensor_key(args[1]) if name in ("getitem", "with_part") else name in INDEXING


def in_range(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Has the CPU check the indices first, since one that is out of range ends the process on a GPU."""

    def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros(tensor.shape, device="cpu") if tensor.is_floating_point() else tensor.cpu()

    if any(torch.is_tensor(each) and each.is_cuda for each in tree_leaves((args, keywords))):
        function(*tree_map_only(torch.Tensor, on_cpu, args), **tree_map_only(torch.Tensor, on_cpu, keywords))
    return function(*args, **keywords)


def writes_twice(name: str, *args: Any, **keywords: Any) -> bool:
    """Whether a call replaces an element twice. Eager does not define which value then stays."""
    places = REPLACING[name](*args, **keywords) if name in REPLACING else None
    return places is not None and not places.is_meta and len(places.unique()) < places.numel()


def take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    """Torch's takes any index modulo the size, where an op takes only those that a subscript does."""
    if dim is not None and input.ndim and not indices.is_meta:
        if ((indices < -input.shape[dim]) | (indices >= input.shape[dim])).any():
            raise IndexError("an index of take_along_dim is out of range")
    return torch.take_along_dim(input, indices, dim)


def is_short(length: int, dims: tuple[int, ...], chosen: torch.Tensor) -> bool:
    """Whether an op's `topk` can choose that many elements from rows of that length."""
    return length <= WIDEST_RANKED and all(chosen.shape[dim] <= MOST_RANKED for dim in dims)


def topk(input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Of equal terms this takes the first, where torch's `topk` may take any."""
    like = torch.topk(input, k, dim, largest, sorted)
    if not input.ndim:
        return like
    indices = input.detach().sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    return type(like)((input.gather(dim, indices), indices.contiguous()))
