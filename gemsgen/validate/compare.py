"""Decides whether a result is right: it equals eager's, or is about as close to the float64 result."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..spec.op_spec import Tolerance

# The ulps that are allowed beyond eager's own error. In float64 the reference is itself rounded, so the
# errors of both sides count.
ULPS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 2, torch.float64: 4}
# A float8 ulp is far larger than any error.
ULPS |= {torch.float8_e4m3fn: 0, torch.float8_e5m2: 0, torch.float8_e8m0fnu: 0}
NOISE_SEEDS = 4


def layout_fault(got: object, expected: torch.Tensor, strides_too: bool = True) -> str | None:
    if not isinstance(got, torch.Tensor):
        return f"the result is a {type(got).__name__}, not a tensor"
    for what in ("dtype", "device", "shape"):
        if getattr(got, what) != getattr(expected, what):
            return f"the result's {what} is {getattr(got, what)}, not {getattr(expected, what)}"
    strides = zip(got.shape, got.stride(), expected.stride(), strict=True)
    if strides_too and got.numel() and any(size > 1 and ours != theirs for size, ours, theirs in strides):
        return f"the result's strides are {got.stride()}, not {expected.stride()}"
    return None


def same(a: torch.Tensor, b: torch.Tensor, zero_sign: bool = True) -> torch.Tensor:
    """Compares elementwise, with NaN equal to NaN. With `zero_sign`, 0.0 differs from -0.0."""
    if not a.is_floating_point():
        return a == b
    if a.itemsize == 1:  # torch has no arithmetic for float8
        a, b = a.float(), b.float()
    equal = (a == b) & (a.signbit() == b.signbit()) if zero_sign else a == b
    return equal | (a.isnan() & b.isnan())


def ulp(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The spacing of `dtype` at each float64 value."""
    info = torch.finfo(dtype)
    size = value.abs().clamp(info.tiny, info.max)
    return (size.view(torch.int64) & (0x7FF << 52)).view(torch.float64) * info.eps


def wrong_elements(
    got: torch.Tensor,
    eager: torch.Tensor,
    exact: Callable[[], torch.Tensor],
    noise: Callable[[int], torch.Tensor],
    tolerance: Tolerance,
    is_gradient: bool = False,
    is_sum: bool = False,
) -> torch.Tensor:
    """Returns a mask of the wrong elements of `got`.

    `exact()` gives the float64 result, and `noise(seed)` gives eager's error on inputs close to these.
    """
    # On a CPU, eager's maximum of 0.0 and -0.0 depends on where in the tensor they are.
    zero_sign = not (got.is_cpu or is_gradient or is_sum)
    right = same(got, eager, zero_sign)
    if right.all():
        return ~right
    dtype, truth = got.dtype, exact().to(got.device)
    right |= same(got, truth.to(dtype), zero_sign)
    if right.all() or not dtype.is_floating_point:
        return ~right
    ours, theirs, truth = got.double(), eager.double(), truth.double()
    truth = torch.where(truth.isfinite(), truth, theirs)
    spacing = ulp(truth, dtype)
    if dtype is not torch.float64:  # the step after the largest value is infinity
        beyond = torch.finfo(dtype).max + spacing
        ours = torch.where(ours.isinf() & (truth.abs() <= beyond), beyond.copysign(ours), ours)
    ulps = ULPS[dtype] if tolerance.ulps is None else tolerance.ulps
    if is_gradient and dtype.itemsize > 2:  # the chain rule multiplies several rounded factors
        ulps *= 4
    slack = ulps * spacing + tolerance.atol + tolerance.rtol * truth.abs()
    error, eager_error = (ours - truth).abs(), (theirs - truth).abs().nan_to_num(0, 0)
    comparable = error.isfinite() & ~((ours == 0) & (theirs == 0))
    right |= comparable & (error <= eager_error + slack)
    # Among thousands of elements, some will by chance see only small errors of eager's, so try several seeds.
    for seed in range(NOISE_SEEDS):
        if not (comparable & ~right).any():
            break
        right |= comparable & (error <= 2 * noise(seed).to(got.device) + slack)
    return ~right
