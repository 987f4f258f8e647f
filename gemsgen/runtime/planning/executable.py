"""Allocates a call's results and starts its kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import torch_private
from ..launch import launchers
from ..launch.arguments import Launch
from ..shapes import meta
from ..shapes.meta import Meta
from ..shapes.unknown import Unknown
from . import launches, out_arguments
from .call import Call, Load, Scalar
from .operands import Buffer, Place
from .row_layout import Device

Run = Callable[[Sequence[Any], list[int]], Any]  # takes the arguments and the tensors' addresses


class Executable:
    """The compiled launches of a call, and the allocations that they need."""

    def __init__(
        self,
        name: str,
        call: Call,
        gpu: int | None,
        inputs: Mapping[str, Place],
        outs: Mapping[int, Buffer],
        overlaps: list[out_arguments.Overlap],
        addresses: int,
        bumps: bool,
    ) -> None:
        """Without a `gpu` the kernels are interpreted. `addresses` counts the tensor arguments.

        `outs` maps a result's position to the tensor that it is written to. Those are the last arguments.
        """
        results = call.metas()
        fresh = {index: result for index, result in results.items() if index not in outs}
        targets = {
            **outs,
            **{index: Buffer(fresh[index], Place(i)) for i, index in enumerate(fresh, addresses)},
        }
        addresses += len(fresh)
        device = Device() if gpu is None else Device.of(gpu)
        planned = launches.of_call(name, call, inputs, targets, addresses, device, overwrites=bool(outs))
        scratch = planned.memory.scratch
        self.name, self.outs, self.overlaps = name, len(outs), overlaps
        self.allocations = [(new.shape, new.strides, new.dtype) for new in (*fresh.values(), *scratch)]
        # `order` and `fills` index the list that `run` builds: the outs, and then the allocations.
        self.order = [list(targets).index(index) for index in results]
        first = addresses - len(targets)
        self.fills = [(position - first, value) for position, value in planned.memory.fills.items()]
        self.gpu, self.bumps = gpu, bumps
        self.empty = _empty_on_cpu if gpu is None else torch_private.empty_on_current_gpu
        self.launchers = launchers_of(planned.launches, gpu, addresses + len(scratch))
        usual = self.gpu is not None and len(self.allocations) == len(fresh) == len(self.launchers) == 1
        self.entry: Run = self.write if outs else self._run_usual() if usual and not self.fills else self.run

    def set_numbers(self, call: Call, tensors: dict[str, Any]) -> None:
        self.numbers = numbers_of(call, tensors)  # kept, as the launchers have only a tensor's address
        for launcher in self.launchers:
            launcher.set_numbers(self.numbers)

    def run(self, arguments: Sequence[Any], addresses: list[int]) -> Any:
        if self.gpu is not None and torch_private.current_device() != self.gpu:
            with torch.cuda.device(self.gpu):
                return self.run(arguments, addresses)
        tensors = list(arguments[-self.outs :]) if self.outs else []
        for shape, strides, dtype in self.allocations:
            tensor = self.empty(shape, strides, dtype)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
        for position, value in self.fills:
            tensors[position].fill_(value)
        for launcher in self.launchers:
            launcher.start(addresses)
        return tensors[0] if len(self.order) == 1 else tuple([tensors[index] for index in self.order])

    def _run_usual(self) -> Run:
        """Returns a faster `run`, without loops or look-ups, for one new tensor from one launch on a GPU."""
        ((shape, strides, dtype),), start = self.allocations, self.launchers[0].start
        empty, current_device, gpu = self.empty, torch_private.current_device, self.gpu
        several_gpus = torch.cuda.device_count() > 1

        def run(arguments: Sequence[Any], addresses: list[int]) -> Any:
            if several_gpus and current_device() != gpu:
                return self.run(arguments, addresses)
            result = empty(shape, strides, dtype)
            addresses.append(result.data_ptr())
            start(addresses)
            return result

        return run

    def write(self, arguments: Sequence[Any], addresses: list[int]) -> Any:
        out_arguments.check_overlaps(self.name, self.overlaps, addresses)
        if self.bumps:
            torch_private.bump_versions(arguments[-self.outs :])  # autograd does not see a kernel's writes
        return self.run(arguments, addresses)


def key_of(call: Call) -> tuple[Any, ...]:
    """The cache key of a call's launches: everything in the call but the values of its numbers."""
    key = [call.terms, call.saved, call.early and key_of(call.early), *call.results, *call.statistics]
    for given in call.inputs.values():
        if type(given) is Scalar:
            given = given.step, type(given.value) is Unknown
        elif type(given) is Load and type(given.source) is not Meta:
            given = meta.exact_dtype(given.source), given.step
        key.append(given)
    return tuple(key)


def numbers_of(call: Call, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the inputs that are passed as numbers. One that only the GPU knows is a tensor.

    `tensors` holds the values of any 0-dim CPU tensors in a GPU call, by name. Any other tensor gets a zero,
    for the launches that do not read it.
    """
    numbers = {}
    for name, given in call.inputs.items():
        if type(given) is Scalar:
            is_unknown = type(given.value) is Unknown
            numbers[name] = (
                given.value.value.to(meta.compute_dtype(given.dtype)) if is_unknown else given.value
            )
        elif type(given) is Load:
            numbers[name] = tensors.get(given.source.name, 0) if type(given.source) is Meta else given.source
    return numbers


def launchers_of(planned: Sequence[Launch], gpu: int | None, addresses: int) -> list[launchers.Launcher]:
    if gpu is None:
        from ..launch.interpreter import InterpretedLauncher

        return [InterpretedLauncher(launch) for launch in planned]
    with torch.cuda.device(gpu):
        return [launchers.for_gpu(launch, gpu, addresses) for launch in planned]


def _empty_on_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
