"""The matrix products of a formula, for an op's `bind` function.

A *projection* is the result of `F.linear`. A body loads it as it loads an argument, but it is never in memory
whole: see `planning/projections/`.
"""

from __future__ import annotations

from typing import Any

import torch

from . import amp, meta, views
from .meta import Meta
from .origins import Matmul, MatmulInput

_DTYPES = ("float16", "bfloat16", "float32", "float64")


def linear(input: Any, weight: Any, bias: Any, autocast: str | None, number: int) -> Meta:
    """The op's projection `number`. Each operand is a `Meta`, or the result of a function below."""
    given = (input, weight) if bias is None else (input, weight, bias)
    operands = tuple(_under_autocast(_operand(each), autocast) for each in given)
    _check(operands)
    return meta.whole_projection(
        Meta(operands[0].dtype, (), (), f"projection {number}", origin=Matmul(operands))
    )


def cast(value: Any, dtype: torch.dtype) -> MatmulInput:
    tensor, casts, is_detached = _operand(value)
    return MatmulInput(tensor, (*casts, dtype), is_detached or not dtype.is_floating_point)


def detached(value: Any) -> MatmulInput:
    return _operand(value)._replace(is_detached=True)


def transposed(value: Any) -> MatmulInput:
    """The weight with which `F.linear(a, weight)` is `a @ value`."""
    operand = _operand(value)
    return operand._replace(tensor=views.of(operand.tensor, views.reversed_dims(operand.tensor)))


def _operand(value: Any) -> MatmulInput:
    if type(value) is MatmulInput:
        return value
    meta.shape(value)  # which raises unless it is a tensor
    return MatmulInput(value)


def _under_autocast(operand: MatmulInput, autocast: str | None) -> MatmulInput:
    dtype = amp.to_half(operand.tensor._replace(dtype=operand.dtype), "linear", autocast).dtype
    return operand if dtype is operand.dtype else cast(operand, dtype)


def _check(operands: tuple[MatmulInput, ...]) -> None:
    first, *others = (each.tensor._replace(dtype=each.dtype) for each in operands)
    weight, *biases = others
    meta.accept(_DTYPES, "a matrix product", first)
    for other in others:
        if other.dtype is not first.dtype:
            raise RuntimeError(
                f"a matrix product needs one dtype, but '{first.name}' is {first.dtype} and"
                f" '{other.name}' is {other.dtype}"
            )
    if len(weight.shape) != 2:
        raise RuntimeError(
            f"the weight of a matrix product needs 2 dimensions, but '{weight.name}' has {len(weight.shape)}"
        )
    if not first.shape or first.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"'{weight.name}' projects rows of size {weight.shape[1]}, but '{first.name}' has shape"
            f" {list(first.shape)}"
        )
    for bias in biases:
        if bias.shape != weight.shape[:1]:
            raise RuntimeError(f"'{bias.name}' has shape {list(bias.shape)}, but needs [{weight.shape[0]}]")
