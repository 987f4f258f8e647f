"""What a formula's reductions mean in eager PyTorch, and which dimensions a call of one reduces."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._prims_common import suggest_memory_format

# For each function, the position of its `dim` and the default. None stands for all dimensions.
_DIM: dict[str, tuple[int, int | None]] = dict.fromkeys(
    "all amax amin any argmax argmin log_softmax logsumexp max mean min moments prod softmax softmax_shift"
    " nanmean nansum std std_mean sum var var_mean gather special_log_softmax special_softmax"
    " cummax cummin cumprod cumsum logcumsumexp".split(),
    (1, None),
)
_DIM |= {"norm": (2, None), "vector_norm": (2, None), "normalize": (2, 1), "cosine_similarity": (2, 1)}
_DIM |= {"topk": (2, -1)}
# These functions cast their input to their `dtype`, and then reduce it.
CASTING = frozenset("floats log_softmax mean nanmean nansum norm prod softmax sum vector_norm".split())
CASTING |= {"cumprod", "cumsum"}


class Reduction(NamedTuple):
    shape: tuple[int, ...]  # of the terms
    dims: tuple[int, ...]

    @property
    def length(self) -> int:
        """How many terms each result has."""
        return math.prod(self.shape[dim] for dim in self.dims)

    def restored(self, result: torch.Tensor) -> torch.Tensor:
        """Gives a result back the dimensions that the reduction dropped."""
        for dim in self.dims if 0 < result.ndim < len(self.shape) else ():
            result = result.unsqueeze(dim)
        return result


def reduction_of(name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Reduction | None:
    """The first reduction that a call of the named function makes, if it makes any."""
    terms = [*args, *keywords.values(), None][0]
    if not isinstance(terms, torch.Tensor) or (name in ("max", "min") and compares(args, keywords)):
        return None
    dims: Any
    if name in _DIM:
        position, default = _DIM[name]
        dims = args[position] if len(args) > position else keywords.get("dim", keywords.get("axis", default))
    elif name in ("layer_norm", "rms_norm"):
        dims = range(-len(args[1] if args[1:] else keywords["normalized_shape"]), 0)
    elif name == "conv1d":
        dims = -1
    elif name in ("cross_entropy", "nll_loss"):
        dims = min(1, terms.ndim - 1)
    elif name in ("group_norm", "group_norm_by_channel"):
        dims = range(1, terms.ndim)
    elif name in ("batch_norm", "instance_norm"):
        dims = [*[0] * (name == "batch_norm"), *range(2, terms.ndim)]
    elif name.endswith(("_loss", "_entropy", "_logits", "kl_div")):
        dims = None
    else:
        return None
    if isinstance(dims, bool) or dims in (None, ()):  # the bool is the `unbiased` of a variance
        dims = range(terms.ndim)
    each = [dims] if isinstance(dims, int) else dims
    return Reduction(tuple(terms.shape), tuple(sorted(dim % terms.ndim for dim in each if terms.ndim)))


def compares(args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether torch's `max` or `min` compares two tensors, given these arguments, and so reduces nothing."""
    return "other" in keywords or any(map(torch.is_tensor, args[1:]))


def _floats(input: torch.Tensor, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
    if not input.is_floating_point():
        raise NotImplementedError(f"{name} is not implemented for {input.dtype}")
    return input


def _last_dims(input: torch.Tensor, normalized_shape: Sequence[int], *alike: Any) -> tuple[int, ...]:
    sizes = tuple(normalized_shape)
    shapes = [input.shape[-len(sizes) :], *(each.shape for each in alike if each is not None)]
    if not sizes or any(shape != sizes for shape in shapes):
        raise RuntimeError(f"the tensors do not end in the sizes {sizes}")
    return tuple(range(-len(sizes), 0))


def _moments(input: torch.Tensor, dim: Any, keepdim: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
    """The input less its mean, and its variance without a correction."""
    return input - input.mean(dim, keepdim=True), input.var(dim, correction=0, keepdim=True)


def _group_norm_by_channel(input: torch.Tensor, *args: Any, **keywords: Any) -> torch.Tensor:
    result = torch.nn.functional.group_norm(input.contiguous(), *args, **keywords)
    return torch.empty_like(input, dtype=result.dtype).copy_(result)


def _channel_norm(input: torch.Tensor, dims: Any, weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    centered, variance = _moments(input, dims)
    result, mean = centered * torch.rsqrt(variance + eps), input.mean(dims, keepdim=True)
    result = result if weight is None else result * weight.reshape(mean.shape[1:])
    result = result if bias is None else result + bias.reshape(mean.shape[1:])
    return result.to(input.dtype), mean.masked_fill(mean.isinf(), math.nan), variance


def _softmax_shift(input: torch.Tensor, dim: Any, keepdim: bool = True) -> torch.Tensor:
    if not input.numel():
        return torch.full_like(input.sum(dim, keepdim=True), -math.inf)
    return input.detach().amax(dim, keepdim=True)


def _with_mean(name: str, *args: Any, **keywords: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Torch's running mean of a row with an infinity depends on where that stands, so this uses `mean`."""
    spread, mean = getattr(torch, name)(*args, **keywords)
    reduction = reduction_of(name, args, keywords)
    assert reduction
    plain = [*args, *keywords.values()][0].mean(reduction.dims).reshape(mean.shape)
    return spread, torch.empty_like(mean).copy_(plain)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: partial(_with_mean, name) for name in ("std_mean", "var_mean")
}
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "channel_norm": _channel_norm,
    "floats": _floats,
    "group_norm_by_channel": _group_norm_by_channel,
    "is_channels_last": lambda input: suggest_memory_format(input) is not torch.contiguous_format,
    "last_dims": _last_dims,
    "moments": _moments,
    "pick": lambda input, dim, index, like: input.expand_as(like).gather(dim, index.long()),
    "softmax_shift": _softmax_shift,
}
