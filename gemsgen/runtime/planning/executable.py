"""Allocates a call's results and starts its kernels."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import torch_private
from ..launch import launchers
from ..launch.arguments import Launch, Launcher, Perform
from ..launch.compilation import REHEARSAL
from ..shapes import meta
from ..shapes.meta import Meta
from ..shapes.unknown import Unknown
from . import launches, out_arguments
from .call import Call, Load, Scalar
from .operands import Buffer, Place
from .row_layout import Device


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
        self.bumps = bumps
        self.empty = _empty_on_cpu if gpu is None else torch_private.empty_on_current_gpu
        self.launchers = launchers_of(planned.launches, gpu)

    def run(
        self,
        numbers: Mapping[str, Any],
        arguments: Sequence[Any],
        addresses: list[Any],
        perform: Perform = operator.call,
    ) -> Any:
        """The call's GPU has to be the current one."""
        tensors = list(arguments[len(arguments) - self.outs :])
        out_arguments.check_overlaps(self.name, self.overlaps, addresses)
        if tensors and self.bumps:
            perform(torch_private.bump_versions, tuple(tensors))  # autograd does not see a kernel's writes
        for allocation in self.allocations:
            tensors.append(perform(self.empty, *allocation))
            addresses.append(perform(torch.Tensor.data_ptr, tensors[-1]))
        for position, value in self.fills:
            perform(torch.Tensor.fill_, tensors[position], value)
        for launcher in self.launchers:
            launcher.run(addresses, numbers, perform)
        return tensors[0] if len(self.order) == 1 else tuple([tensors[index] for index in self.order])


def key_of(call: Call) -> tuple[Any, ...]:
    """The cache key of a call's launches: everything in the call but the values of its numbers."""
    key = [call.terms, call.saved, call.early and key_of(call.early), *call.results, *call.statistics]
    for given in call.inputs.values():
        if type(given) is Scalar:
            given = given.step, type(given.value) is Unknown
        elif type(given) is Load and type(given.source) is not Meta:
            given = meta.exact_dtype(given.source), given.step, given.rounded_as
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


def launchers_of(planned: Sequence[Launch], gpu: int | None) -> list[Launcher]:
    planned = [launch.settled() for launch in planned]
    if (noted := getattr(REHEARSAL, "noted", None)) is not None:
        noted |= {launch.kernel: launchers.compiling(launch, gpu) for launch in planned}
        return list(map(Launcher, planned))
    if gpu is None:
        from ..launch.interpreter import InterpretedLauncher

        return list(map(InterpretedLauncher, planned))
    with torch.cuda.device(gpu):
        return [launchers.for_gpu(launch, gpu) for launch in planned]


def _empty_on_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
