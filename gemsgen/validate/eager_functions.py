"""What a formula's functions mean in eager PyTorch, where torch's function of that name will not do."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from .eager_indexing import take_along_dim, topk


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def common_dtype(*values: Any, kind: str = "default") -> torch.dtype:
    known = ELEMENTWISE_TYPE_PROMOTION_KIND[kind.upper()]
    return elementwise_dtypes(*values, type_promotion_kind=known)[1]


def _fits(value: Any, dtype: torch.dtype) -> bool:
    try:
        if isinstance(value, int | float):
            torch.full((2,), value, dtype=dtype)
    except RuntimeError:
        return False
    return True


def _scaled_last(
    own: Callable[..., Any], step: Callable[..., Any], input: Any, tensor1: Any, tensor2: Any, value: Any = 1
) -> torch.Tensor:
    """addcmul or addcdiv in CUDA's order. A CPU multiplies by `value` first, and so overflows elsewhere."""
    result = own(input, tensor1, tensor2, value=value)
    if not (result.is_cpu and result.is_floating_point()) or value == 1:
        return result
    input, tensor1, tensor2 = (each.to(result.dtype) for each in (input, tensor1, tensor2))
    return torch.empty_like(result).copy_(torch.add(input, step(tensor1, tensor2), alpha=value))


def _ordering_zeros(own: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Calls a maximum, minimum or clamp so that -0 is less than 0, as on CUDA. A CPU may return either."""

    def apart(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        value = value.detach().double()
        return value.abs().clamp(min=torch.finfo(value.dtype).tiny).copysign(value)

    result = own(*args, **keywords)
    if torch.is_tensor(result) and result.is_cpu and result.is_floating_point():
        signs = own(*map(apart, args), **{name: apart(value) for name, value in keywords.items()})
        result.data.copy_(result.data.double().copysign(signs))  # unseen by autograd
    return result


# The bounds and fill values that a function rounds to a half on CUDA: position, name and default.
_BOUNDS: dict[str, tuple[tuple[int, str, float | None], ...]] = {
    **dict.fromkeys(("hardshrink", "softshrink"), ((1, "lambd", 0.5),)),
    **dict.fromkeys(("clamp", "clip"), ((1, "min", None), (2, "max", None))),
    **dict.fromkeys(("index_fill", "pad", "scatter"), ((3, "value", None),)),
    "clamp_max": ((1, "max", None),),
    "clamp_min": ((1, "min", None),),
    "cosine_similarity": ((3, "eps", 1e-8),),
    "gaussian_nll_loss": ((4, "eps", 1e-6),),
    "hinge_embedding_loss": ((2, "margin", 1.0),),
    "normalize": ((3, "eps", 1e-12),),
    "threshold": ((1, "threshold", None),),
    "threshold_backward": ((2, "threshold", None),),
}
CLAMPS = ("clamp", "clamp_max", "clamp_min", "clip")  # in a formula, only their gradients round the bounds


def with_held_bounds(
    name: str, dtypes: Sequence[torch.dtype], args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a call on halves, with its `_BOUNDS` rounded. `dtypes` has the tensors' dtypes."""
    args, keywords = list(args), dict(keywords)
    if name in ("cosine_similarity", "threshold_backward"):
        dtypes = [reduce(torch.promote_types, dtypes)]
    dtype = next(iter(dtypes[2:] or dtypes if name == "gaussian_nll_loss" else dtypes), None)
    for position, key, default in _BOUNDS.get(name, ()) if dtype in (torch.float16, torch.bfloat16) else ():
        bound = args[position] if position < len(args) else keywords.get(key, default)
        if isinstance(bound, int | float):
            held = torch.tensor(bound, dtype=dtype, device="cpu").item()
            if position < len(args):
                args[position] = held
            else:
                keywords[key] = held
    return args, keywords


def _holding_bounds(name: str, own: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """A CPU compares a half with a float32 in these functions, where CUDA rounds that first."""
    held, keywords = with_held_bounds(name, [a.dtype for a in args if torch.is_tensor(a)], args, keywords)
    return own(*held, **keywords)


def _by_float32_sixth(own: Callable[..., Any], input: Any, *args: Any, **keywords: Any) -> Any:
    """A CPU divides by 6 in hardswish and hardsigmoid, where CUDA multiplies by float32's sixth."""
    result = own(input, *args, **keywords)
    if result.is_cpu and result.dtype is torch.float64:
        result.data.mul_(6 * torch.tensor(1 / 6, dtype=torch.float32).item())  # unseen by autograd
    return result


def _without_infinite_mean(own: Callable[..., Any], input: Any, *args: Any, **keywords: Any) -> Any:
    """A channel with an infinity has an infinite mean on a CPU. On CUDA that is NaN, unless it comes last."""
    mean = args[0] if args else keywords.get("running_mean")
    was_finite = None if mean is None else mean.isfinite()
    result = own(input, *args, **keywords)
    if mean is not None and (became_infinite := mean.isinf() & was_finite).any():
        mean.data[became_infinite] = torch.nan  # unseen by autograd
    return result


# What takes the place of each of torch's functions that gives other values on a CPU than on CUDA.
AS_ON_CUDA: dict[Callable[..., Any], Callable[..., Any]] = {
    **{own: partial(_by_float32_sixth, own) for own in (F.hardsigmoid, F.hardswish)},
    **{own: partial(_without_infinite_mean, own) for own in (F.batch_norm, F.instance_norm)},
    F.softshrink: partial(_holding_bounds, "softshrink", F.softshrink),
    F.threshold: partial(_holding_bounds, "threshold", F.threshold),
    torch.topk: topk,
    torch.ops.aten.threshold_backward: partial(
        _holding_bounds, "threshold_backward", torch.ops.aten.threshold_backward
    ),
}


def with_part(whole: torch.Tensor, key: Any, part: torch.Tensor) -> torch.Tensor:
    """A copy of `whole` after `whole[key] = part`."""
    whole = whole.clone()
    whole[key] = part
    return whole


FILLS = {
    "empty": "zeros",
    "full": "full",
    "ones": "ones",
    "zeros": "zeros",
}  # an op's empty tensor holds zeros


def new_tensor(name: str, device: torch.device | None, /, *args: Any, **keywords: Any) -> torch.Tensor:
    """Calls `torch.zeros`, `Tensor.new_zeros` or one of their kin."""
    prefix, _, fill = name.rpartition("_")
    function = (
        getattr(torch.Tensor, f"new_{FILLS.get(fill, fill)}") if prefix else getattr(torch, FILLS[fill])
    )
    made: torch.Tensor = function(*args, **{**keywords, "device": device})
    return made


def _imaginary(value: Any) -> Any:
    return torch.zeros_like(value) if torch.is_tensor(value) and not value.is_complex() else value.imag


def _view_as_complex(input: torch.Tensor) -> torch.Tensor:
    """Torch's takes only a last dimension that is contiguous."""
    return torch.view_as_complex(input.clone(memory_format=torch.contiguous_format))


def _bernoulli(input: torch.Tensor, p: Any = None) -> torch.Tensor:
    return torch.bernoulli(input) if p is None else torch.empty_like(input).bernoulli_(p)


def _randint_like(input: torch.Tensor, *bounds: Any, **keywords: Any) -> torch.Tensor:
    """Takes only numbers for bounds, as an op does. Torch warns of a range that a float has gaps in."""
    if any(map(torch.is_tensor, (*bounds, *keywords.values()))):
        raise TypeError("a bound of randint_like is a tensor")
    with warnings.catch_warnings(action="ignore"):
        return torch.randint_like(input, *bounds, **keywords)


EXTRAS: dict[str, Callable[..., Any]] = {
    "add_scaled": lambda input, other, alpha: (
        torch.addcmul(input, other, alpha) if torch.is_tensor(alpha) else torch.add(input, other, alpha=alpha)
    ),
    "addcdiv": partial(_scaled_last, torch.addcdiv, torch.div),
    "addcmul": partial(_scaled_last, torch.addcmul, torch.mul),
    "bernoulli": _bernoulli,
    "data": torch.detach,
    "dim": lambda value: getattr(value, "ndim", 0),
    "empty_like": torch.zeros_like,
    "expit": torch.sigmoid,
    "fits": _fits,
    "hardsigmoid": AS_ON_CUDA[F.hardsigmoid],
    "hardswish": AS_ON_CUDA[F.hardswish],
    "imag": _imaginary,
    "is_complex": lambda value: common_dtype(value).is_complex,
    "is_floating_point": lambda value: common_dtype(value).is_floating_point,
    "isinstance": isinstance,
    "item": lambda value: value.item() if torch.is_tensor(value) else value,
    "len": len,
    "log_sigmoid": F.logsigmoid,
    "ndtr": torch.special.ndtr,
    "one_plus_tanh": lambda input: 1 + torch.tanh(input),
    "real": lambda value: value.real,
    "randint_like": _randint_like,
    "result_type": common_dtype,
    "roll": lambda *args, **keywords: torch.roll(*args, **keywords).contiguous(),  # as on a GPU
    "torch_is_from": lambda major, minor: torch.__version__ >= f"{major}.{minor}.0.dev0",
    "take_along_dim": take_along_dim,
    "topk": topk,
    "trigamma": partial(torch.polygamma, 1),
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
    "view_as_complex": _view_as_complex,
    "zero": torch.zeros_like,
}
_EXTREMES = {"max": torch.maximum, "min": torch.minimum} | {
    name: getattr(F, name, None) or getattr(torch, name)
    for name in "clamp clamp_max clamp_min clip fmax fmin hardtanh maximum minimum relu relu6".split()
}
EXTRAS |= {name: partial(_ordering_zeros, own) for name, own in _EXTREMES.items()}


def _over_halves(function: Callable[..., torch.Tensor], input: torch.Tensor, count: int) -> torch.Tensor:
    if count < 1:
        raise ValueError("a sum of no terms")
    return reduce(torch.add, (function(input - step / 2) for step in range(count)))


def _ldexp(input: Any, other: Any) -> torch.Tensor:
    """Computes `input * 2 ** other` for whole exponents, in three factors so that none overflows."""
    like = torch.add(input, other) * 1.0
    steps = (torch.as_tensor(other).double().nan_to_num(0).clamp(-3000, 3000).trunc() / 3).to(like.device)
    whole = torch.exp2(steps.trunc())
    return (input * whole * whole * torch.exp2((3 * steps).round() - 2 * steps.trunc())).to(like.dtype)


def _loss_reduction(reduction: str, size_average: Any = None, reduce: Any = None) -> str:
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def _reduce_loss(loss: torch.Tensor, reduction: str, size_average: Any = None, reduce: Any = None) -> Any:
    reduction = _loss_reduction(reduction, size_average, reduce)
    return loss if reduction == "none" else getattr(loss, reduction)()


# The primitives that are not quite torch's function of the same name.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "binary_exponent": lambda input: torch.frexp(input := input * 1.0)[1].to(input.dtype),
    "conj": torch.conj_physical,
    "ldexp": _ldexp,
    "loss_reduction": _loss_reduction,
    "noise_like": torch.rand_like,
    "whole_pow": torch.pow,
    "reduce_loss": _reduce_loss,
    "mvdigamma": partial(_over_halves, torch.digamma),
    "mvlgamma": partial(_over_halves, torch.lgamma),
}


def taking_scalars(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Calls the function, and retries with tensors if torch refuses a number, as in maximum(x, 0)."""
    try:
        return function(*args, **keywords)
    except TypeError:
        if not any(map(torch.is_tensor, args)):  # scalars stay scalars, in double precision
            first = torch.tensor(args[0], dtype=torch.float64 if isinstance(args[0], float) else None)
            with default_dtype(torch.float64):
                return taking_scalars(function, first, *args[1:], **keywords).item()
        dtype = common_dtype(*(arg for arg in args if isinstance(arg, torch.Tensor | int | float)))
        device = next((arg.device for arg in args if isinstance(arg, torch.Tensor)), None)
        exact = (
            torch.tensor(a, dtype=None if isinstance(a, bool) else dtype, device=device)
            if isinstance(a, int | float)
            else a
            for a in args
        )
        return function(*exact, **keywords)
