"""What the layout rules of all the schedules share: merged dimensions, vectors, alignment and index types."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ...launch import launchers
from ...launch.arguments import Launch, Size
from ...launch.launchers import Usage
from ...schedules.pointwise import Divisor
from ...shapes.strides import dense

VECTOR_BYTES = 16  # the widest access that a thread can make
WARP = 32
FEW = 128  # up to this many elements fit one program that has a thread for each
# Indices are int32 below this. The margin keeps those of a last, partly masked tile from overflowing.
INT32_LIMIT = 2**31 - 2**16


class Device(NamedTuple):
    processors: int = 4  # few, so that a program in the interpreter takes several tiles
    shared_bytes: int = 227 * 1024  # the most shared memory that a program can have
    usage: Callable[[Launch], Usage | None] = lambda launch: None  # None if the kernel is not compiled

    @staticmethod
    def of(gpu: int) -> Device:
        facts = torch.cuda.get_device_properties(gpu)
        shared_bytes = getattr(facts, "shared_memory_per_block_optin", 48 * 1024)
        return Device(facts.multi_processor_count, shared_bytes, partial(launchers.usage, device=gpu))


class Strided(NamedTuple):
    """One tensor of a launch, reduced to what the layout rules look at."""

    strides: tuple[int, ...]  # for each dimension of the launch; 0 if broadcast, and negative if flipped
    itemsize: int
    misalignment: int  # its address modulo VECTOR_BYTES
    jumps: tuple[int, ...] = ()  # the strides of the dimensions along which the body picks its elements


class Access(NamedTuple):
    """The fields of an `Operand` (see `schedules/access.py`) that follow from the layout."""

    strides: tuple[Any, ...]
    dense: bool
    row_align: int
    column_align: int
    evict_first: bool = False
    per_vector: bool = False


class Layout(NamedTuple):
    grid: Any  # the schedule's last argument: a `Linear`, `Tiled` or `Summed`
    accesses: list[Access]
    warps: int
    programs: int

    def launch(self, name: str, schedule: Any, *arguments: Any) -> Launch:
        return Launch(
            f"{name}_{schedule.__name__}", schedule, (*arguments, self.grid), self.warps, self.programs
        )


def merged(shape: Sequence[int], tensors: Sequence[Strided]) -> tuple[list[int], list[Strided]]:
    """Orders dimensions fastest first, and merges neighbours that are contiguous in every tensor."""
    dims = [dim for dim in reversed(range(len(shape))) if shape[dim] > 1]
    dims.sort(key=lambda dim: abs(tensors[0].strides[dim]) or math.inf)
    sizes: list[int] = []
    by_dim: list[list[int]] = []
    for dim in dims:
        strides = [tensor.strides[dim] for tensor in tensors]
        if sizes and all(s == last * sizes[-1] for s, last in zip(strides, by_dim[-1], strict=True)):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            by_dim.append(strides)
    if not sizes:
        sizes, by_dim = [1], [[1] * len(tensors)]
    return sizes, [t._replace(strides=tuple(s[i] for s in by_dim)) for i, t in enumerate(tensors)]


def merged_dims(
    shape: Sequence[int], dims: Sequence[int], tensors: Sequence[Strided]
) -> tuple[list[int], list[Any]]:
    """Merges the dimensions `dims`, in that order, and returns their sizes and each tensor's strides."""
    if not dims:
        return [1], [(0,)] * len(tensors)
    sizes = [shape[dim] for dim in dims]
    order = Strided(dense(sizes, range(len(sizes))), 1, 0)
    along = [tensor._replace(strides=tuple(tensor.strides[dim] for dim in dims)) for tensor in tensors]
    sizes, (_, *found) = merged(sizes, [order, *along])
    return sizes, [tensor.strides for tensor in found]


def element_count(sizes: Sequence[int], tensor: Strided) -> int:
    """How many different elements of the tensor the launch touches."""
    return math.prod(n for n, stride in zip(sizes, tensor.strides, strict=True) if stride or tensor.jumps)


def large(sizes: Sequence[int], tensors: Sequence[Strided]) -> list[Strided]:
    """The tensors that are large enough to make the memory traffic. The others stay in the caches."""
    if any(each.jumps and each.strides[0] for each in tensors):  # the indices then pick whole rows
        tensors = [each for each in tensors if each.strides[0] or not each.jumps]
    largest = max(element_count(sizes, tensor) for tensor in tensors)
    return [tensor for tensor in tensors if element_count(sizes, tensor) * 2 > largest]


def vector_width(sizes: Sequence[int], tensors: Sequence[Strided]) -> int:
    return VECTOR_BYTES // max(tensor.itemsize for tensor in large(sizes, tensors))


def unit_of(width: int, *sizes: int) -> int:
    """The longest vector of at most `width` elements of which each of the sizes is a multiple."""
    while any(size % width for size in sizes):
        width //= 2
    return width


def index_type(sizes: Sequence[int], tensors: Sequence[Strided]) -> str:
    reach = (sum(abs(s) * (n - 1) for s, n in zip(t.strides, sizes, strict=True)) for t in tensors)
    return "i32" if max([math.prod(sizes), *reach]) < INT32_LIMIT else "i64"


def alignment(tensor: Strided, dim: int, width: int, head: int = 0) -> int:
    """The bytes to which each vector of `width` elements along `dim` is aligned, or 1 if they are not.

    The first vector starts after `head` elements. Elements that run backwards make no vectors.
    """
    wanted = min(VECTOR_BYTES, width * tensor.itemsize)
    others = [stride for other, stride in enumerate((*tensor.strides, *tensor.jumps)) if other != dim]
    starts = [tensor.misalignment + head * tensor.itemsize, *(s * tensor.itemsize for s in others)]
    return wanted if tensor.strides[dim] == 1 and not any(s % wanted for s in starts) else 1


def stride_slots(tensor: Strided, index: str, rows: Sequence[int] = ()) -> tuple[Any, ...]:
    """The strides as kernel arguments: 0 and 1 are compile-time constants, and others come at run time.

    Triton gives a short row of weights a layout of its own, unless it takes that row for a whole tile. So a
    tensor that is the same along all of the dimensions `rows` gets a stride of 0 there only at run time.
    """
    slots = [stride if stride in (0, 1) else Size(index, stride) for stride in tensor.strides]
    if rows and any(slots) and not any(slots[dim] for dim in rows):
        slots[rows[0]] = Size(index, 0)
    return tuple(slots)


def divisor(size: int, index: str) -> Divisor:
    """The constants with which a kernel divides an int32 index by `size` with a multiply and a shift."""
    if index == "i64":
        return Divisor(Size(index, size), 0, 0)
    bits = (size - 1).bit_length()
    multiplier = (1 << (31 + bits)) // size + 1
    return Divisor(Size(index, size), Size("u32", multiplier), Size("u32", bits - 1))


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
