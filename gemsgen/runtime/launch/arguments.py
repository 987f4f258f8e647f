"""A kernel launch as data: an entry point, and a tree of arguments whose leaves are constants or slots.

A slot is a run-time argument. The tree compares and hashes without the slots' values, so it is also the cache
key of the compiled kernel.

A tuple with both leaves and tuples has to be *sealed*, which means to end in a constant. Triton 3.6 works out
a tuple's type when it fills in one of its leaves, and in a loop it rebuilds the tuple from that type. The
constants in any inner tuple after the last leaf would then become None.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..shapes import varying

Perform = Callable[..., Any]  # `operator.call`, or else a tape's `perform`, which only records the call

TYPES = {
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float8_e8m0fnu: "u8",  # Triton has no such type, so a kernel moves its bytes
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True, slots=True)
class Slot:
    """An argument whose value arrives at run time."""

    type: str  # as Triton spells it in a signature

    def value_in(self, addresses: Mapping[str, Any], numbers: Mapping[str, Any]) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Size(Slot):
    value: int = field(compare=False)

    def value_in(self, addresses: Mapping[str, Any], numbers: Mapping[str, Any]) -> Any:
        return self.value


@dataclass(frozen=True, slots=True)
class Pointer(Slot):
    name: str = field(compare=False)  # of the tensor

    def value_in(self, addresses: Mapping[str, Any], numbers: Mapping[str, Any]) -> Any:
        return addresses[self.name]


@dataclass(frozen=True, slots=True)
class Number(Slot):
    """One of a body's numbers, or the address of one that is on the GPU."""

    name: str = field(compare=False)  # of the body's parameter

    def value_in(self, addresses: Mapping[str, Any], numbers: Mapping[str, Any]) -> Any:
        value = numbers[self.name]
        return value.data_ptr() if self.type[0] == "*" else varying.applied(_converted, value, self.type)


class Launch(NamedTuple):
    name: str  # the kernel's name, as a profiler shows it
    entry: Any
    arguments: tuple[Any, ...]
    warps: int
    programs: int
    registers: int | None = None  # the most that a thread may have

    @property
    def kernel(self) -> tuple[Any, ...]:
        """Equal for launches that run the same compiled kernel."""
        return self.name, self.entry, self.arguments, self.warps, self.registers

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that it reads or writes."""
        return [each.name for each in slots(self.arguments) if isinstance(each, Pointer)]

    def settled(self) -> Launch:
        """Makes its compile-time constants plain numbers, where the planner has left them varying."""
        arguments, warps = mapped(
            lambda leaf: leaf.read() if type(leaf) is varying.Varying else leaf, (self.arguments, self.warps)
        )
        return self._replace(arguments=arguments, warps=warps)


class TorchCall(NamedTuple):
    """A step between two launches that one of torch's own kernels does."""

    function: Callable[..., object]
    tensors: tuple[str, ...]  # the names of its arguments


class Launcher:
    """Starts one launch's kernel, with any values in its slots. It belongs to one thread."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.slots = launch, slots(launch.arguments)

    def run(
        self, addresses: Mapping[str, Any], numbers: Mapping[str, Any], perform: Perform = operator.call
    ) -> None:
        perform(self.start, self.launch.programs, *self.values(addresses, numbers))

    def values(self, addresses: Mapping[str, Any], numbers: Mapping[str, Any]) -> list[Any]:
        return [slot.value_in(addresses, numbers) for slot in self.slots]

    def start(self, programs: int, *values: Any) -> None:
        """`values` has one for each slot. This class itself starts nothing, which suits a dry run."""

    def filled(self, values: Iterable[Any]) -> tuple[Any, ...]:
        """The launch's arguments, with these in the place of its slots."""
        rest = iter(values)
        return mapped(lambda leaf: next(rest) if isinstance(leaf, Slot) else leaf, self.launch.arguments)


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(tree, tuple):
        for position, branch in enumerate(tree):
            yield from leaves(branch, (*path, position))
    else:
        yield path, tree


def slots(tree: Any) -> list[Slot]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, Slot)]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    branches = [mapped(function, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)


def _converted(value: Any, type: str) -> Any:
    """Converts a Python scalar as a C cast to `type` would: integers wrap and floats overflow."""
    if type == "fp64":
        return float(value)
    if type == "fp32":
        return float(value) if abs(value) < 2.0**128 - 2.0**103 else value * float("inf")
    if type == "u1":
        return bool(value)
    span = 1 << int(type[1:])
    lowest = 0 if type[0] == "u" else -span // 2
    return (int(value) - lowest) % span + lowest
