"""A plan: all that follows from a call's dtypes, layouts and devices, worked out once and run many times."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..lang import HAVE_TRITON
from ..launch.arguments import TYPES
from ..shapes import meta
from ..shapes.meta import Meta
from . import eager, out_arguments, packing
from .call import Call, Load, Scalar
from .definition import Definition
from .executable import Executable, Run, key_of
from .layout import VECTOR_BYTES
from .operands import Buffer, Place

BACKENDS = ("auto", "interpreter", "triton")
MAX_EXECUTABLES = 64  # for one plan, which needs another when a scalar changes a branch of the formula
_NUMBERS = meta.Scalar | meta.Symbolic


class Plan:
    """Serves calls with the same dtypes, layouts and devices. It keeps no tensor, and is for one thread.

    The arguments are the op's own, followed by any tensors to write the results to.
    """

    run: Run
    needs_routing = False  # whether autograd, a mode or a transform has to see its calls
    bumps = True  # whether to bump the version counters of written tensors, for autograd
    fits: Callable[..., bool]  # whether a call's tensors match those that the plan was made for

    def __init__(self, op: Definition, arguments: Sequence[Any], in_place: bool = False) -> None:
        self.op, self.in_place = op, in_place
        self.scalars: list[Any] = []  # the non-tensor arguments that `run` is set up for
        self.stale = True  # whether `set_up` has to be called even if the scalars compare equal to those
        # What `set_up` chose last, kept if it can be reused when the scalars are the very same objects.
        self._settled: tuple[Executable, Call] | None = None
        self._apart: Plan | None = None  # the out-of-place plan that `_run_apart` uses
        self.executables: dict[tuple[Any, ...], Executable] = {}
        count = len(op.parameters)
        out_names = _out_names(len(arguments) - count)
        if in_place:
            out_names = [op.parameters[index].name for index in op.targets if index is not None]
        names = [parameter.name for parameter in op.parameters] + out_names
        tensors = {i: value for i, value in enumerate(arguments) if isinstance(value, torch.Tensor)}
        self.positions = {index: position for position, index in enumerate(tensors)}
        self.metas = {i: _describe(tensor, names[i]) for i, tensor in tensors.items()}
        self.inputs = [i for i in tensors if i < count and "Tensor" in op.parameters[i].types]
        self.outs = [i for i in tensors if i >= count]
        self.device = _device({names[i]: tensors[i] for i in self.inputs})
        self.gpu = self.device.index if self.device.type == "cuda" else None
        self.by_value = [i for i in self.inputs if tensors[i].device != self.device]
        # A 0-dim tensor is passed for a scalar parameter, so every call has to read its value again.
        self.binds_values = len(self.inputs) + len(self.outs) < len(tensors)
        self.backend = backend()

    def bind(self, arguments: Sequence[Any]) -> Call:
        """Checks the op's own arguments, and calls the op's `bind` function with a `Meta` for each tensor."""
        values = []
        for index, parameter in enumerate(self.op.parameters):
            value = parameter.admit(arguments[index])
            values.append(self.metas[index] if index in self.inputs else value)
        call = self.op.bind(*values)
        for name, given in call.inputs.items():
            if type(given) is Load and given.source is None:
                raise TypeError(f"argument '{name}' is None, but the formula uses its value")
            if type(given) is Scalar and not isinstance(given.value, _NUMBERS):
                raise TypeError(f"'{name}' is {given.value!r}, but the formula uses it as a number")
        return call

    def in_eager(self, call: Call, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return eager.compute(call, self._input_tensors(arguments), self.device)

    def set_up(self, arguments: Sequence[Any], scalars: list[Any]) -> None:
        """Makes `run` ready for these arguments: finds or compiles their kernels, and sets their scalars."""
        if self._settled and all(map(operator.is_, scalars, self.scalars)):
            if self.by_value:
                self._set_numbers(*self._settled, arguments)
            return
        self.stale, self._settled = True, None
        call = self.bind(arguments)
        key = key_of(call)
        executable = self.executables.get(key)
        if executable is None:
            if other := self._instead_of_kernels(call, arguments):
                self.run = other
                return
            if len(self.executables) >= MAX_EXECUTABLES:
                self.executables.clear()
            executable = self.executables[key] = self._new_executable(call, arguments)
        self._set_numbers(executable, call, arguments)
        self.run = executable.entry
        scalars = [list(v) if type(v) is list else v for v in scalars]  # the caller may change a list later
        self.scalars, self._settled = scalars, None if self.binds_values else (executable, call)
        # 0.0 and -0.0 compare equal but can give different results, so a zero is never taken as unchanged.
        has_zero = any(v == 0 and not isinstance(v, int) for v in scalars)
        self.stale = self.binds_values or bool(self.by_value) or has_zero

    def _set_numbers(self, executable: Executable, call: Call, arguments: Sequence[Any]) -> None:
        executable.set_numbers(call, {self.metas[i].name: arguments[i].item() for i in self.by_value})

    def _new_executable(self, call: Call, arguments: Sequence[Any]) -> Executable:
        def place(index: int) -> Place:
            tensor = arguments[index]
            return Place(self.positions[index], tensor.data_ptr() % VECTOR_BYTES, tensor.is_neg())

        inputs = {self.metas[i].name: place(i) for i in self.inputs if i not in self.by_value}
        outs = {key: Buffer(self.metas[index], place(index)) for key, index in self._written(call).items()}
        return Executable(
            self.op.name, call, self.gpu, inputs, outs, self._overlaps(call), len(self.metas), self.bumps
        )

    def _written(self, call: Call) -> dict[int, int]:
        """Maps the position of each result that is written to an argument to the index of that argument."""
        keys = list(call.metas()) if self.outs else []
        if self.in_place:
            keys = [key for key, target in zip(keys, self.op.targets, strict=False) if target is not None]
        if len(keys) != len(self.outs):
            raise TypeError(f"argument 'out' must hold {len(call.results)} tensors")
        return dict(zip(keys, self.outs, strict=True))

    def obstacle(self, call: Call, arguments: Sequence[Any]) -> str | None:
        """The reason why this call cannot run as a kernel, or None if it can."""
        if not HAVE_TRITON:
            return "triton is not installed"
        if self.device.type != ("cpu" if self.backend == "interpreter" else "cuda"):
            return f"the tensors are on {self.device}"
        if any(arguments[i].data_ptr() == 0 and arguments[i].numel() for i in self.inputs):
            return "a tensor has no memory"
        return _unsupported(call, [self.metas[i] for i in self.outs])

    def _instead_of_kernels(self, call: Call, arguments: Sequence[Any]) -> Run | None:
        """Checks the outputs, and returns what has to run in place of a plain launch, if anything."""
        written = self._written(call)
        for key, index in written.items():
            out_arguments.check(call.results[key].meta, self.metas[index], self.device, arguments[index])
        obstacle = self.obstacle(call, arguments)
        if obstacle and self.backend != "auto":
            raise RuntimeError(f"GEMSGEN_BACKEND={self.backend} cannot run this call: {obstacle}")
        if any(self.metas[index].shape != call.results[key].meta.shape for key, index in written.items()):
            return partial(self._resize_and_run, call)
        if obstacle:
            return partial(self._run_and_copy, call, partial(self._run_eager, call))
        if self.in_place and not all(
            packing.can_replace(call, k, self.metas[i].name) for k, i in written.items()
        ):
            return partial(self._run_and_copy, call, self._run_apart)
        return None

    def _input_tensors(self, arguments: Sequence[Any]) -> dict[str, torch.Tensor]:
        return {self.metas[index].name: arguments[index] for index in self.inputs}

    def _resize_and_run(self, call: Call, arguments: Sequence[Any], _: list[int]) -> Any:
        for key, index in self._written(call).items():
            if arguments[index].shape != (result := call.results[key].meta).shape:
                out_arguments.resize(self.op.name, arguments[index], result, self._input_tensors(arguments))
        resized = Plan(self.op, arguments, self.in_place)
        resized.bumps = self.bumps
        resized.set_up(arguments, [])
        return resized.run(arguments, [arguments[index].data_ptr() for index in self.positions])

    def _run_and_copy(
        self, call: Call, compute: Callable[..., Any], arguments: Sequence[Any], addresses: list[int]
    ) -> Any:
        """Computes new tensors first, and only then writes to any argument."""
        out_arguments.check_overlaps(self.op.name, self._overlaps(call, at_once=False), addresses)
        results = dict(zip(call.metas(), compute(arguments), strict=True))
        results |= {key: arguments[index].copy_(results[key]) for key, index in self._written(call).items()}
        return tuple(results.values()) if len(results) > 1 else results.popitem()[1]

    def _run_eager(self, call: Call, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        return eager.as_new(self.in_eager(call, arguments), call, self._input_tensors(arguments).values())

    def _run_apart(self, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        """Runs the op out of place, for an in-place call that would overwrite elements it has yet to read."""
        own = arguments[: len(self.op.parameters)]
        plan = self._apart = self._apart or Plan(self.op, own)
        plan.set_up(own, [value for value in own if not isinstance(value, torch.Tensor)])
        results = plan.run(own, [own[index].data_ptr() for index in plan.positions])
        return results if isinstance(results, tuple) else (results,)

    def _overlaps(self, call: Call, at_once: bool = True) -> list[out_arguments.Overlap]:
        """The pairs of tensors whose addresses each call has to check for overlap.

        `at_once` says that results are written while arguments are still being read.
        """
        placed = [index for index in self.inputs + self.outs if index not in self.by_value]
        tensors = {self.positions[index]: self.metas[index] for index in placed}
        keys = {self.positions[index]: key for key, index in self._written(call).items()}
        return out_arguments.possible_overlaps(
            tensors, list(keys), lambda out, name: not at_once or packing.can_replace(call, keys[out], name)
        )


def backend() -> str:
    name = os.environ.get("GEMSGEN_BACKEND", "").strip().lower() or "auto"
    if name not in BACKENDS:
        raise ValueError(f"GEMSGEN_BACKEND must be one of {', '.join(BACKENDS)}, not {name!r}")
    return name


def _out_names(count: int) -> list[str]:
    return ["out"] if count == 1 else [f"out[{index}]" for index in range(count)]


def _describe(tensor: torch.Tensor, name: str) -> Meta:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise NotImplementedError(f"argument '{name}' must be a dense tensor, not sparse or nested")
    return meta.describe(tensor, name)


def _device(tensors: dict[str, torch.Tensor]) -> torch.device:
    """The device that all the inputs are on. As in torch, a 0-dim CPU tensor can go with any device."""
    if not tensors:
        raise TypeError("at least one argument must be a Tensor")
    placed = {name: t.device for name, t in tensors.items() if t.ndim or not t.is_cpu}
    first = next(iter(placed), None)
    for name, device in placed.items():
        if first is not None and device != placed[first]:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but '{first}' is on"
                f" {placed[first]} and '{name}' is on {device}"
            )
    return torch.device("cpu") if first is None else placed[first]


def _unsupported(call: Call, outs: list[Meta]) -> str | None:
    inputs = [given.source if type(given) is Load else given for given in call.inputs.values()]
    steps = [given.step for given in call.inputs.values() if type(given) in (Load, Scalar)]
    for value in (*inputs, *steps, *call.metas().values(), *outs):
        dtype = meta.dtype_of(value) if type(value) in (Meta, complex) else value
        if isinstance(dtype, torch.dtype) and dtype not in TYPES:
            return f"there is no kernel for {dtype}"
    return None
