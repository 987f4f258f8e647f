"""Allocates a call's results and starts its kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import launchers, outputs, private
from .call import Call
from .meta import Meta
from .program import Buffer, Place, Program

Run = Callable[[Sequence[Any], list[int]], Any]  # takes the arguments and the tensors' addresses


class Step:
    """The launches of one call, and the allocations that they need."""

    def __init__(
        self,
        name: str,
        call: Call,
        gpu: int | None,
        inputs: Mapping[str, Place],
        outs: Sequence[Buffer],
        overlaps: list[outputs.Overlap],
        addresses: int,
    ) -> None:
        """Without a `gpu` the kernels are interpreted. `addresses` counts the tensor arguments."""
        fresh = [] if outs else list(call.results.values())
        targets = [*outs, *(Buffer(result, Place(i)) for i, result in enumerate(fresh, addresses))]
        addresses += len(fresh)
        program = Program(name, call, inputs, targets, addresses)
        launches, scratch, self.zeroed = program.launches, program.scratch, program.zeroed
        self.name, self.outs, self.overlaps = name, len(outs), overlaps
        self.allocations = [(new.shape, new.strides, new.dtype) for new in fresh + scratch]
        self.count = len(fresh)
        self.gpu = gpu
        self.empty: Callable[..., torch.Tensor]
        self.launchers: list[launchers.Launcher]
        if self.gpu is None:
            from .interpreter import InterpretedLauncher

            self.empty = _empty_on_cpu
            self.launchers = [InterpretedLauncher(launch) for launch in launches]
        else:
            self.empty = private.empty_on_current_gpu
            with torch.cuda.device(self.gpu):
                total = addresses + len(scratch)
                self.launchers = [launchers.for_gpu(each, self.gpu, total) for each in launches]
        usual = self.gpu is not None and len(self.allocations) == len(fresh) == len(launches) == 1
        self.entry: Run = self.write if self.outs else self._run_usual() if usual else self.run

    def set_numbers(self, call: Call, tensors: dict[str, Any]) -> None:
        """`tensors` holds the values of the 0-dim CPU tensors that stand beside GPU tensors."""
        numbers = {name: scalar[0] for name, scalar in call.scalars.items() if scalar}
        for name, value in call.operands.items():
            numbers[name] = tensors.get(value.name) if type(value) is Meta else value
        for launcher in self.launchers:
            launcher.set_numbers(numbers)

    def run(self, arguments: Sequence[Any], addresses: list[int]) -> Any:
        if self.gpu is not None and private.current_device() != self.gpu:
            with torch.cuda.device(self.gpu):
                return self.run(arguments, addresses)
        tensors = []
        for shape, strides, dtype in self.allocations:
            tensor = self.empty(shape, strides, dtype)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
        for launcher in self.launchers:
            launcher.start(addresses)
        for position in self.zeroed:
            (arguments[-self.outs :] if self.outs else tensors)[position].zero_()
        return tensors[0] if self.count == 1 else tuple(tensors[: self.count])

    def _run_usual(self) -> Run:
        """`run` for one new tensor from one launch on a GPU, without its loops and look-ups."""
        ((shape, strides, dtype),), start = self.allocations, self.launchers[0].start
        empty, current_device, gpu = self.empty, private.current_device, self.gpu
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
        outputs.check_overlaps(self.name, self.overlaps, addresses)
        outs = tuple(arguments[-self.outs :])
        private.bump_versions(outs)  # autograd does not see a kernel's writes
        self.run(arguments, addresses)
        return outs[0] if len(outs) == 1 else outs


def _empty_on_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
