"""Runs eager PyTorch as another correct implementation might: each step rounds a little differently.

The model has three rules, in which `eps` is that of the dtype that the step is computed in.

- A step that rounds is off by up to `2 * eps` of its result. The error depends only on the result's value, so
  equal values stay equal, and a tie stays a tie. A result that ends in eight zero bits is taken to be exact.
- A sum of `n` terms can be added in any order. It is off by up to `eps * sqrt(1 + log2(n))` times the length
  of the vector of its terms and its total, because each level of a tree of additions rounds once. Small whole
  numbers add up exactly. A backward pass can multiply first and sum later, so each use of one of its sums,
  or of a multiple of one, has an error of its own.
- A function that torch computes in one piece, such as a softmax, is taken apart into its steps. Where torch
  has no such steps, the function is right for inputs that are off as in the first rule.

The errors then grow or shrink through the rest of the formula as real ones do: through cancellation, and
through casts, which can go either way for a value close to halfway.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

CHEAP_ERROR = 2**-14  # twice the relative error of the cheaper forms that an op with half results can use
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_EXACT = frozenset(
    "abs clamp clamp_max clamp_min clone fmax fmin hardtanh masked_fill maximum minimum nan_to_num neg relu"
    " threshold_backward where".split()
)
_TAKEN_APART = frozenset(
    "_fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _softmax"
    " _softmax_backward_data native_group_norm_backward native_layer_norm_backward nll_loss_forward"
    " nll_loss2d_forward binary_cross_entropy native_batch_norm native_batch_norm_backward cudnn_batch_norm"
    " cudnn_batch_norm_backward".split()
)
_IN_ONE_PIECE = frozenset(
    "addmm bmm mm mv binary_cross_entropy_with_logits huber_loss linalg_vector_norm logsumexp mse_loss"
    " native_group_norm native_layer_norm norm prod smooth_l1_loss std std_mean trace var var_mean"
    " _logcumsumexp convolution convolution_backward cumprod logcumsumexp".split()
)
# Each element of these results is a sum of some of the elements of the float arguments.
_ADDING = frozenset("cumsum embedding_dense_backward index_add scatter_add".split())


class _Sum(NamedTuple):
    total: torch.Tensor
    bound: torch.Tensor  # of the total's error
    result: torch.Tensor  # kept so that no other tensor gets its address


class Roundoff(TorchDispatchMode):
    """Under this mode, torch's steps make the errors of the model. `seed` decides which.

    `is_cheap` adds the error of the cheaper forms to each value that is cast to a half or a float8.
    """

    def __init__(self, seed: int, is_cheap: bool) -> None:
        super().__init__()
        self._generator, self._is_cheap = torch.Generator().manual_seed(seed), is_cheap
        self._factor = 2 * int(torch.randint(2**61, (), generator=self._generator)) + 1
        self._sums: dict[int, _Sum] = {}  # the sums of the backward pass, by their result's address

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the mode imports dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _TAKEN_APART and func in decomposition_table and args[0].numel():
            with self:
                return decomposition_table[func](*args, **kwargs)
        if name in _IN_ONE_PIECE:
            results = func(*(self._moved(arg, even_exact=True) for arg in args), **kwargs)
            return tuple(map(self._moved, results)) if isinstance(results, tuple) else self._moved(results)
        if name == "_to_copy" and self._is_cheap and _is_narrow(kwargs.get("dtype")):
            return func(self._moved(args[0], CHEAP_ERROR), **kwargs)
        is_pointwise = torch.Tag.pointwise in func.tags and not name.endswith("_")
        result = func(*(map(self._summed_again, args) if is_pointwise else args), **kwargs)
        if name in _ADDING or (name == "index_put" and any(args[3:])):
            return self._added_up(result, func, args, kwargs)
        if name in ("sum", "mean"):
            return self._reordered(result, args[0], args[1] if args[1:] else None, name == "mean")
        result = self._moved(result) if is_pointwise and name not in _EXACT else result
        if name == "mul":
            self._note_multiple(result, *args)
        return result

    def gradient_scale(self) -> float:
        """A factor from 1 to 2, by which a gradient can be multiplied after it is rounded."""
        return 1 + self._factor % 1021 / 1021

    def _note_multiple(self, product: torch.Tensor, a: Any, b: Any) -> None:
        """Keeps a product of one of the backward pass's sums as a sum too."""
        for value, factor in ((a, b), (b, a)):
            found = self._sums.get(value.data_ptr()) if isinstance(value, torch.Tensor) else None
            if found and value.shape == found.total.shape == product.shape and product.is_contiguous():
                total, bound = found.total * factor, (found.bound * factor).abs()
                self._sums[product.data_ptr()] = _Sum(total.to(product.dtype), bound, product)

    def _moved(self, value: Any, share: float | None = None, even_exact: bool = False) -> Any:
        if not isinstance(value, torch.Tensor) or value.dtype not in _BITS:
            return value
        bits = value.abs().view(_BITS[value.dtype]).long()
        mixed = bits * self._factor
        unit = ((mixed ^ (mixed >> 29)) * self._factor).to(value.dtype) * 2.0**-63  # from -1 to 1
        moved = value + value * (unit * (share or 2 * torch.finfo(value.dtype).eps))
        return torch.where(moved.isfinite() & (value != 0) & ((bits & 255 != 0) | even_exact), moved, value)

    def _reordered(
        self, total: torch.Tensor, terms: torch.Tensor, dims: list[int] | None, is_mean: bool
    ) -> torch.Tensor:
        if total.dtype not in _BITS or terms.numel() <= total.numel() or not terms.numel():
            return total
        count, eps, terms = terms.numel() // total.numel(), torch.finfo(total.dtype).eps, terms.double()
        length = torch.linalg.vector_norm(terms, 2, dims or None).reshape(total.shape)
        is_whole = (terms.frac().abs().sum(dims).reshape(total.shape) == 0) & (length * count**0.5 < 1 / eps)
        size = torch.hypot(length / (count if is_mean else 1), total.double())
        bound = (size * eps * math.sqrt(1 + math.log2(count))).masked_fill(is_whole, 0)
        total = self._moved(total) if is_mean else total
        result = self._within(total, bound)
        if not torch.is_grad_enabled():
            self._sums[result.data_ptr()] = _Sum(total, bound, result)
        return result

    def _added_up(self, total: torch.Tensor, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """Gives a scan or a scattered sum the errors of a sum, for each element by its own terms."""
        if total.dtype not in _BITS:
            return total

        def of(measure: Any) -> torch.Tensor:
            terms = (measure(a.double()) if torch.is_tensor(a) and a.dtype in _BITS else a for a in args)
            added: torch.Tensor = func(*terms, **{k: v**2 if k == "alpha" else v for k, v in kwargs.items()})
            return added

        count, length = of(torch.ones_like).clamp(min=1), of(torch.square).sqrt()
        eps = torch.finfo(total.dtype).eps
        is_whole = (of(lambda terms: terms.frac().abs()) == 0) & (length * count.sqrt() < 1 / eps)
        bound = torch.hypot(length, total.double()) * eps * (1 + count.log2()).sqrt()
        return self._within(total, bound.masked_fill(is_whole | (count == 1), 0))

    def _summed_again(self, value: Any) -> Any:
        found = self._sums.get(value.data_ptr()) if isinstance(value, torch.Tensor) else None
        if found is None or value.numel() != found.total.numel():
            return value
        return self._within(found.total, found.bound).as_strided(value.shape, value.stride())

    def _within(self, total: torch.Tensor, bound: torch.Tensor) -> torch.Tensor:
        unit = 2 * torch.rand(total.shape, generator=self._generator, device="cpu").to(total.device) - 1
        moved = (total + unit * bound).to(total.dtype)
        return torch.where(moved.isfinite(), moved, total).contiguous()


def _is_narrow(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point and dtype.itemsize <= 2
