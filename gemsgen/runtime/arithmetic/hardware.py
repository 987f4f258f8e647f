"""The GPU's one-instruction approximations, on float32. Subnormals in and out count as zero.

Triton's own spellings add several instructions to each to handle subnormals.
"""

from __future__ import annotations

import torch

from ..lang import tl, triton


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own division, which for float32 multiplies by a reciprocal, and keeps subnormals."""
    return a / b


if torch.version.hip is None:

    @triton.jit
    def _instruction(TEXT: tl.constexpr, x: tl.tensor) -> tl.tensor:
        return tl.inline_asm_elementwise(TEXT, "=f,f", [x], tl.float32, is_pure=True, pack=1)

    @triton.jit
    def exp2(x: tl.tensor) -> tl.tensor:
        return _instruction("ex2.approx.ftz.f32 $0, $1;", x)

    @triton.jit
    def log2(x: tl.tensor) -> tl.tensor:
        """Near 1, the absolute error is 2**-22."""
        return _instruction("lg2.approx.ftz.f32 $0, $1;", x)

    @triton.jit
    def reciprocal(x: tl.tensor) -> tl.tensor:
        return _instruction("rcp.approx.ftz.f32 $0, $1;", x)

    @triton.jit
    def sqrt(x: tl.tensor) -> tl.tensor:
        return _instruction("sqrt.approx.ftz.f32 $0, $1;", x)

else:

    @triton.jit
    def exp2(x: tl.tensor) -> tl.tensor:
        return tl.exp2(x)

    @triton.jit
    def log2(x: tl.tensor) -> tl.tensor:
        return tl.log2(x)

    @triton.jit
    def reciprocal(x: tl.tensor) -> tl.tensor:
        return 1.0 / x

    @triton.jit
    def sqrt(x: tl.tensor) -> tl.tensor:
        return tl.sqrt(x)
