"""Primitives whose Triton spelling would not give torch's answer, or depends on the dtype.

In a function of two operands, one may be a plain Python number, or have a narrower dtype than the other.
"""

from __future__ import annotations

import torch

from ..lang import libdevice, tl, triton
from . import hardware


@triton.jit
def const(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A literal at the full precision of DTYPE; an integer that is out of range wraps."""
    if isinstance(VALUE, float):
        return tl.full([], VALUE, tl.float64).to(DTYPE)
    else:
        return tl.full([], VALUE, tl.int64).to(DTYPE)


@triton.jit
def alike(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Both operands as tensors of one shape and dtype. Triton itself would narrow a number to float32."""
    if not isinstance(a, tl.tensor):
        return tl.full(b.shape, a, b.dtype), b
    elif not isinstance(b, tl.tensor):
        return a, tl.full(a.shape, b, a.dtype)
    else:
        return tl.broadcast(widened_for(a, b), widened_for(b, a))


@triton.jit
def widened_for(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`x` in the dtype in which Triton's own operators would combine it with `other`."""
    return x if x.dtype == other.dtype else x.to((x + other).dtype)


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    """The maximum over the whole tile."""
    return x if len(x.shape) == 0 else tl.reduce(x, None, _larger)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def anywhere(mask: tl.tensor) -> tl.tensor:
    """Whether the mask holds for any element of the tile. This is a vote: the warps wait for each other."""
    return largest(mask.to(tl.int32)) > 0


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a + b`. For bools that is `or`, as in torch; Triton's one-bit addition would wrap."""
    a, b = alike(a, b)
    return a | b if a.dtype.is_bool() else a + b


@triton.jit
def add_scaled(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """`a + alpha * b`, rounded once as it is by torch on CUDA."""
    a, b = alike(a, b)
    a, alpha = alike(a, alpha)
    b = widened_for(b, a)
    if a.dtype.is_floating():
        return tl.fma(alpha, b, a)
    else:
        return add(a, alpha * b)


@triton.jit
def overwritten(old: tl.tensor, new: tl.tensor) -> tl.tensor:
    return alike(old, new)[1]


def overwritten_in_torch(old: torch.Tensor | float, new: torch.Tensor) -> torch.Tensor:
    old = torch.as_tensor(old)
    result = torch.broadcast_tensors(old, new)[0].to(torch.promote_types(old.dtype, new.dtype), copy=True)
    result.detach().copy_(new)
    return result


@triton.jit
def neg(x: tl.tensor) -> tl.tensor:
    """`-x`. Triton's own is `0 - x`, which loses the sign of zero."""
    return x * -1.0 if x.dtype.is_floating() else 0 - x


@triton.jit
def div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded division. In float32, Triton's `/` is up to 2 ulp off."""
    if not isinstance(a, tl.tensor):
        return tl.div_rn(const(a, b.dtype), b) if b.dtype.is_fp32() else a / b
    elif not isinstance(b, tl.tensor):
        return _div_by_shared(a, const(b, tl.float32)) if a.dtype.is_fp32() else a / b
    else:
        return _div_tensors(widened_for(a, b), widened_for(b, a))


@triton.jit
def div_by_number(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a / b` as torch has it on CUDA for a Python number `b`: in float32, a product with the reciprocal."""
    number = b if isinstance(b, tl.tensor) else const(b, a.dtype)
    return a * div(1, number) if a.dtype.is_fp32() and number.dtype.is_fp32() else div(a, b)


@triton.jit
def gradient_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a / b` to 1.5 ulps. It has none of `div_rn`'s branches, which leave no room to overlap work."""
    divisor = b if isinstance(b, tl.tensor) else const(b, a.dtype)
    if not (isinstance(a, tl.tensor) and a.dtype.is_fp32() and divisor.dtype.is_fp32()):
        return div(a, b)
    elif divisor.numel < a.numel:
        scale = scale_for_reciprocal(divisor)
        return a * scale * _div_by_shared(const(1, tl.float32), divisor * scale)
    else:
        return _div_by_shared(a, divisor)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return div(1, x)


@triton.jit
def _div_tensors(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if not a.dtype.is_fp32():
        return a / b
    elif b.numel < a.numel:
        return _div_by_shared(a, b)
    else:
        return tl.div_rn(a, b)


@triton.jit
def _div_by_shared(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a / b` where many elements share a divisor: one reciprocal, then one correction for each element.

    That is half the work of `div_rn`, which also takes a slow path for each zero.
    """
    scale = scale_for_reciprocal(b)
    a, b = a * scale, b * scale
    inverse = hardware.reciprocal(b)
    guess = a * inverse
    better = tl.fma(tl.fma(guess, neg(b), a), inverse, guess)
    # A guess of zero or infinity is kept: the correction would lose its sign, or make it NaN.
    return tl.where(tl.abs(better) > 0, better, guess)


@triton.jit
def scale_for_reciprocal(x: tl.tensor) -> tl.tensor:
    """A power of two that keeps both a float32 and its reciprocal clear of the subnormals."""
    return tl.where(tl.abs(x) < 1e-30, 4294967296.0, tl.where(tl.abs(x) > 1e30, 2.3283064365386963e-10, 1.0))


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    """-1, 0 or 1. The sign of NaN is 0, as in torch."""
    return x if x.dtype.is_bool() else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def angle(x: tl.tensor) -> tl.tensor:
    return tl.where(x != x, x, (x < 0).to(x.dtype) * 3.141592653589793)


@triton.jit
def hypot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.hypot(*alike(a, b))


@triton.jit
def atan2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.atan2(*alike(a, b))


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype.is_fp32() else libdevice.sqrt(x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return div(1, 1 + libdevice.exp(neg(x)))


@triton.jit
def one_plus_tanh(x: tl.tensor) -> tl.tensor:
    return 1 + libdevice.tanh(x)


@triton.jit
def ndtr(x: tl.tensor) -> tl.tensor:
    return 0.5 * (1 + libdevice.erf(x * 0.7071067811865476))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = alike(a, b)
    if a.dtype.is_bool():
        return a | b
    else:
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = alike(a, b)
    if a.dtype.is_bool():
        return a & b
    else:
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def horner(t: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    """A polynomial in `t`. The coefficient of the highest power comes first."""
    total = tl.full(t.shape, COEFFICIENTS[0], t.dtype)
    for i in tl.static_range(1, len(COEFFICIENTS)):
        total = tl.fma(total, t, tl.full(t.shape, COEFFICIENTS[i], t.dtype))
    return total


@triton.jit
def isnan(x: tl.tensor) -> tl.tensor:
    return x != x


# These three are trivial in a kernel. A body calls them for the sake of the eager fallback, which has complex
# numbers and autograd.


@triton.jit
def sgn(x: tl.tensor) -> tl.tensor:
    return sign(x)


@triton.jit
def conj(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def detach(x: tl.tensor) -> tl.tensor:
    return x
