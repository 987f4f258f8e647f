"""Torch's rules for tensors that an op writes to: casting, resizing and overlap."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..shapes import strides
from ..shapes.meta import KINDS, Meta, kind


class Overlap(NamedTuple):
    """An output and another tensor, which must either share no memory or be exactly the same elements."""

    out: str  # this and `other` are the names of arguments
    other: str
    out_bytes: int
    other_bytes: int
    alike: bool  # the two may be exactly the same elements, as in `add(x, y, out=x)`


def check(result: Meta, out: Meta, device: torch.device, tensor: torch.Tensor) -> None:
    """Raises if `result` cannot be written to `tensor`, which `out` describes. Shapes are not compared."""
    if tensor.device != device:
        raise RuntimeError(f"argument '{out.name}' is on {tensor.device}, but the inputs are on {device}")
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(
            f"result type {result.dtype} can't be cast to {out.dtype}, the dtype of '{out.name}'"
        )
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"'{out.name}' is an inference tensor, which only InferenceMode can update")
    repeats = any(n > 1 and stride == 0 for n, stride in zip(out.shape, out.strides, strict=True))
    if repeats and 0 not in out.shape:
        raise RuntimeError(
            f"more than one element of '{out.name}' refers to a single memory location;"
            " clone() it before writing to it"
        )


def resize(op: str, out: torch.Tensor, result: Meta, inputs: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in inputs.items():
        if tensor is out:
            raise RuntimeError(
                f"{op}(): argument '{name}' is written in place, but its shape {list(out.shape)}"
                f" doesn't match the broadcast shape {list(result.shape)}"
            )
    if out.numel():
        warnings.warn(
            f"{op}(): An output with one or more elements was resized since it had shape"
            f" {list(out.shape)}, which does not match the required output shape"
            f" {list(result.shape)}. Reuse an out tensor by calling resize_(0) on it first.",
            stacklevel=2,
        )
    out.resize_(result.shape).as_strided_(result.shape, result.strides)


def possible_overlaps(
    tensors: Mapping[int, Meta], outs: Sequence[int], can_replace: Callable[[int, str], bool]
) -> list[Overlap]:
    """The pairs for `check_overlaps`. As in torch, a tensor with gaps is too hard to judge and is skipped."""
    sizes = {position: size for position, tensor in tensors.items() if (size := _dense_bytes(tensor))}
    return [
        Overlap(
            tensors[out].name,
            tensors[other].name,
            sizes[out],
            size,
            other not in outs
            and can_replace(out, tensors[other].name)
            and (sizes[out], tensors[out].strides) == (size, tensors[other].strides),
        )
        for out in outs
        for other, size in sizes.items()
        if out in sizes and other != out
    ]


def check_overlaps(op: str, possible: Sequence[Overlap], addresses: Mapping[str, int]) -> None:
    for out, other, out_bytes, other_bytes, alike in possible:
        # Two spans meet if their middles are closer than half their lengths together. Put this way, the
        # test is one line of a shortcut, which holds whichever of the two comes first in memory.
        distance = addresses[out] - addresses[other]
        meet = abs(2 * distance + (out_bytes - other_bytes)) < out_bytes + other_bytes
        if meet and not (alike and distance == 0):
            raise RuntimeError(
                f"{op}(): some elements of the written-to tensor '{out}' and of '{other}'"
                " refer to a single memory location; clone() one of them first"
            )


def _dense_bytes(tensor: Meta) -> int:
    dense = strides.is_dense(tensor.shape, tensor.strides)
    return math.prod(tensor.shape) * tensor.dtype.itemsize if dense else 0


def copy_into(op: str, result: torch.Tensor, out: torch.Tensor, in_place: bool) -> None:
    """Writes a result with `copy_`, which autograd and tracers can follow and which checks for overlap."""
    if KINDS.index(kind(result.dtype)) > KINDS.index(kind(out.dtype)) or result.device != out.device:
        raise RuntimeError(
            f"{op}(): a result of {result.dtype} on {result.device} can't be cast to the output's"
            f" {out.dtype} on {out.device}"
        )
    if out.shape != result.shape:
        if in_place:
            raise RuntimeError(f"{op}(): a shape written in place doesn't match the broadcast shape")
        out.resize_(result.shape)
    out.copy_(result)
