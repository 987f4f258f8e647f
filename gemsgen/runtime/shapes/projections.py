"""The matrix products of a formula, for an op's `bind` function.

A *projection* is the result of `F.linear`. A body loads it as it loads an argument, but it is never in memory
whole: see `planning/blocks.py`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from . import amp, meta, views
from .meta import Meta

_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Operand(NamedTuple):
    """A tensor that goes into a projection."""

    source: Meta  # an argument, or a view of one
    casts: tuple[torch.dtype, ...] = ()  # the dtypes that it is converted to first, in order
    is_detached: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return (self.source.dtype, *self.casts)[-1]


def linear(input: Any, weight: Any, bias: Any, autocast: str | None, number: int) -> Meta:
    """The op's projection `number`. Each operand is a `Meta`, or the result of a function below."""
    given = (input, weight) if bias is None else (input, weight, bias)
    operands = tuple(_under_autocast(_operand(each), autocast) for each in given)
    _check(operands)
    return whole(Meta(operands[0].dtype, (), (), f"projection {number}", operands=operands))


def whole(view: Meta) -> Meta:
    """The projection that this is a view of."""
    rows, weights = (each.source.shape for each in view.operands[:2])
    return meta.contiguous(view._replace(shape=(*rows[:-1], weights[0])))._replace(operands=view.operands)


def cast(value: Any, dtype: torch.dtype) -> Operand:
    source, casts, is_detached = _operand(value)
    return Operand(source, (*casts, dtype), is_detached or not dtype.is_floating_point)


def detached(value: Any) -> Operand:
    return _operand(value)._replace(is_detached=True)


def transposed(value: Any) -> Operand:
    """The weight with which `F.linear(a, weight)` is `a @ value`."""
    operand = _operand(value)
    return operand._replace(source=views.of(operand.source, views.reversed_dims(operand.source)))


def _operand(value: Any) -> Operand:
    if type(value) is Operand:
        return value
    views.shape(value)  # which raises unless it is a tensor
    return Operand(value)


def _under_autocast(operand: Operand, autocast: str | None) -> Operand:
    dtype = amp.to_half(operand.source._replace(dtype=operand.dtype), "linear", autocast).dtype
    return operand if dtype is operand.dtype else cast(operand, dtype)


def _check(operands: tuple[Operand, ...]) -> None:
    first, *others = (each.source._replace(dtype=each.dtype) for each in operands)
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
