"""A planned call as a list of steps, which allocate tensors, start kernels and call torch's matmul.

A step does its work through `Frame.perform`. So the same steps either run a call, or record it as a shortcut.
"""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import torch_private
from ..launch import launchers
from ..launch.arguments import Launch, Launcher, Perform, TorchCall
from ..launch.compilation import DRY_RUN
from ..shapes import meta
from ..shapes.meta import Meta
from ..shapes.unknown import Unknown
from . import launches, out_arguments
from .call import Call, Load, Scalar
from .core import pieces
from .core.layout import Device
from .core.memory import Memory
from .core.operands import Buffer, Storage


class Frame(NamedTuple):
    """The state of one run. Tensors and their addresses go by name, and steps add to both."""

    tensors: dict[str, Any]
    addresses: dict[str, Any]
    numbers: Mapping[str, Any]  # as `numbers_of` gives them
    perform: Perform = operator.call

    def add(self, name: str, tensor: Any) -> None:
        self.tensors[name], self.addresses[name] = tensor, self.perform(torch.Tensor.data_ptr, tensor)


class Executable:
    """The steps of a call. `results` names the tensors that the call returns."""

    def __init__(self, gpu: int | None) -> None:
        """Without a `gpu` the kernels are interpreted."""
        self.gpu, self.device = gpu, Device() if gpu is None else Device.of(gpu)
        self.steps: list[Callable[[Frame], object]] = []
        self.launches: list[Launch] = []
        self.results: list[str] = []
        # What these functions gave when the call was planned.
        self.settings: dict[Callable[[], Any], Any] = {}

    def run(self, frame: Frame) -> Any:
        """Runs the steps on a frame that holds the arguments. The call's GPU has to be the current one."""
        for step in self.steps:
            step(frame)
        first, *others = (frame.tensors[name] for name in self.results)
        return (first, *others) if others else first

    def allocate(self, tensor: Meta, fill: Any = None) -> None:
        empty = _empty_on_cpu if self.gpu is None else torch_private.empty_on_current_gpu
        self.steps.append(
            lambda f: f.add(tensor.name, f.perform(empty, tensor.shape, tensor.strides, tensor.dtype))
        )
        if fill is not None:
            self.steps.append(
                lambda frame: frame.perform(torch.Tensor.fill_, frame.tensors[tensor.name], fill)
            )

    def free(self, name: str) -> None:
        """Gives a tensor's memory back before the call ends."""
        self.steps.append(lambda frame: frame.perform(torch.Tensor.set_, frame.tensors[name]))

    def start(self, planned: Sequence[Launch | TorchCall]) -> None:
        for step in planned:
            if isinstance(step, TorchCall):
                self.steps.append(partial(_call, step))
            else:
                launcher = launcher_of(step, self.gpu)
                self.launches.append(launcher.launch)
                self.steps.append(partial(_start, launcher))


def of_call(
    name: str,
    call: Call,
    gpu: int | None,
    inputs: Mapping[str, Storage],
    outs: Mapping[int, Buffer],
    overlaps: Sequence[out_arguments.Overlap],
    bumps: bool,
) -> Executable:
    """`inputs` has the tensor arguments on the kernels' device, and `outs` those that take results."""
    executable, written = Executable(gpu), [each.meta.name for each in outs.values()]
    targets = {index: outs.get(index) or Buffer(each, Storage()) for index, each in call.metas().items()}
    planned, memory, named = launches_for(name, call, inputs, targets, executable.device, outs.keys())
    executable.results = [each.name for each in named.values()]

    def take_outs(frame: Frame) -> None:
        out_arguments.check_overlaps(name, overlaps, frame.addresses)
        if bumps:  # autograd does not see a kernel's writes
            frame.perform(torch_private.bump_versions, tuple(frame.tensors[each] for each in written))
        for own, out in zip((named[index].name for index in outs), written, strict=True):
            frame.tensors[own], frame.addresses[own] = frame.tensors[out], frame.addresses[out]
            if own in memory.fills:
                frame.perform(torch.Tensor.fill_, frame.tensors[own], memory.fills[own])

    executable.steps += [take_outs] if outs else []
    new = [*(each for index, each in named.items() if index not in outs), *memory.temporaries]
    while call.frees and any(call.frees in step.tensors for step in planned):
        for tensor in [each for each in new if each.name in planned[0].tensors]:
            executable.allocate(new.pop(new.index(tensor)), memory.fills.get(tensor.name))
        executable.start([planned.pop(0)])
    if call.frees:  # what only the later launches write can then have its memory
        executable.free(call.frees)
    for tensor in new:
        executable.allocate(tensor, memory.fills.get(tensor.name))
    executable.start(planned)
    return executable


def launches_for(
    name: str,
    call: Call,
    inputs: Mapping[str, Storage],
    targets: Mapping[int, Buffer],
    device: Device,
    outs: Collection[int] = (),
) -> tuple[list[Launch | TorchCall], Memory, dict[int, Meta]]:
    """Returns a call's launches, the memory that they use, and the targets under the names that they use.

    `outs` has the positions of the targets that are arguments.
    """
    # A statistic that is returned keeps its name, by which loads find it.
    named = {
        index: each.meta if index < 0 and each.meta.name else each.meta._replace(name=f"result {index}")
        for index, each in targets.items()
    }
    memory = Memory(
        {**inputs, **{named[index].name: each.storage or Storage() for index, each in targets.items()}}
    )
    pending, halves = pieces.jobs_of(
        call, {index: each for index, each in named.items() if index >= 0}, memory
    )
    # A part of an argument that keeps its values needs no launch.
    pending = [
        job for job in pending if not any(job.copies(targets[i].meta.name, named[i].name) for i in outs)
    ]
    return launches.planned(name, pending, memory, device, bool(outs), halves), memory, named


def key_of(call: Call) -> tuple[Any, ...]:
    """The cache key of a call's launches: everything in the call but the values of its numbers."""
    key = [call.body, call.terms, call.saved, call.early and key_of(call.early), *call.computed]
    for given in call.inputs.values():
        if type(given) is Scalar:
            given = given.step, type(given.value) is Unknown
        elif type(given) is Load and type(given.source) is not Meta:
            given = meta.exact_dtype(given.source), given.step, given.rounded_as
        key.append(given)
    return tuple(key)


def numbers_of(call: Call, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the inputs that are passed as numbers. A number that only the GPU knows is a tensor.

    `tensors` holds the values of any 0-dim CPU tensors in a GPU call, by name. Any other tensor gets a zero,
    for the launches that do not read it. An input has one name in a call and in its `Call.early`.
    """
    numbers = numbers_of(call.early, tensors) if call.early else {}
    for name, given in call.inputs.items():
        if type(given) is Scalar:
            is_unknown = type(given.value) is Unknown
            numbers[name] = (
                given.value.value.to(meta.compute_dtype(given.dtype)) if is_unknown else given.value
            )
        elif type(given) is Load:
            numbers[name] = tensors.get(given.source.name, 0) if type(given.source) is Meta else given.source
    return numbers


def launcher_of(launch: Launch, gpu: int | None) -> Launcher:
    launch = launch.settled()
    if (noted := getattr(DRY_RUN, "noted", None)) is not None:
        noted[launch.kernel] = launchers.compiling(launch, gpu)
        return Launcher(launch)
    if gpu is None:
        from ..launch.interpreter import InterpretedLauncher

        return InterpretedLauncher(launch)
    with torch.cuda.device(gpu):
        return launchers.for_gpu(launch, gpu)


def _call(step: TorchCall, frame: Frame) -> None:
    frame.perform(step.function, *map(frame.tensors.__getitem__, step.tensors))


def _start(launcher: Launcher, frame: Frame) -> None:
    launcher.run(frame.addresses, frame.numbers, frame.perform)


def _empty_on_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """For the interpreter. Its floats start as NaNs, so that an element which no kernel writes shows."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    ctypes.memset(tensor.data_ptr(), 255, tensor.untyped_storage().nbytes())
    return tensor
