"""Runs a call that has projections: a matmul for each block, and then the kernels that use it up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from ..launch.arguments import Launcher
from ..shapes.meta import Meta
from . import eager, products
from .blocks import Block, Blocks, result_name
from .call import Call, by_early_name
from .executable import launchers_of
from .jobs import Memory
from .launches import Launches
from .operands import Place
from .row_layout import Device


class _Kernels(NamedTuple):
    """The compiled launches for one block's jobs of the call, or else for those of its `Call.early`."""

    is_early: bool
    launchers: list[Launcher]
    scratch: list[Meta]


class Blockwise:
    """Does the job of `Executable` for a call with projections."""

    def __init__(
        self,
        name: str,
        call: Call,
        device: torch.device,
        inputs: Mapping[str, Place],
        indices: Mapping[str, int],
        addresses: int,
    ) -> None:
        """`indices` has the position of each tensor among the arguments, and `addresses` counts them."""
        self._name, self._call, self._device, self._indices = name, call, device, indices
        self._plan = plan = Blocks(call, inputs)
        owned = [*plan.whole, *plan.in_blocks]
        places = {**inputs, **{each: Place(position) for position, each in enumerate(owned, addresses)}}
        self._kernels = [self._compiled(block, places, addresses + len(owned)) for block in plan.blocks]

    def run(
        self, numbers: Sequence[Mapping[str, Any]], arguments: Sequence[Any], addresses: list[int]
    ) -> Any:
        """`numbers` has those of the call, and then any of its `Call.early`."""
        call, plan = self._call, self._plan
        tensors = {name: self._empty(each) for name, each in plan.whole.items()}
        for name in tensors.keys() & plan.fills.keys():
            tensors[name].fill_(plan.fills[name])
        addresses += [each.data_ptr() for each in tensors.values()]
        given = {name: arguments[index] for name, index in self._indices.items()}
        work = {name: products.InBlocks(each, given) for name, each in plan.projections.items()}
        for block, kernels in zip(plan.blocks, self._kernels, strict=True):
            self._run(block, kernels, work, addresses, numbers)

        gradients = [each for product in work.values() for each in product.gradients()]
        if call.early:
            tensors |= by_early_name(call.early, self._results(call.early, tensors, gradients))
        results = self._results(call, tensors, [] if call.early else gradients)
        results += [tensors[each.name] if each.name else self._empty(each) for each in call.saved]
        return tuple(results) if results[1:] else results[0]

    def _compiled(self, block: Block, places: Mapping[str, Place], addresses: int) -> list[_Kernels]:
        found, gpu = [], self._device.index
        for is_early, group in groupby(block.jobs, lambda job: job.call.body is not self._call.body):
            own, memory = list(group), Memory(places, addresses)
            targets = {job.target for job in own}
            memory.statistics = {name: each for name, each in block.statistics.items() if name in targets}
            name = f"_{self._name}_backward" if is_early else self._name
            device = Device() if gpu is None else Device.of(gpu)
            planned = Launches(name, memory, device, overwrites=not targets.isdisjoint(self._plan.in_place))
            planned.add(own)
            found.append(_Kernels(is_early, launchers_of(planned.launches, gpu), memory.scratch))
        return found

    def _run(
        self,
        block: Block,
        kernels: Sequence[_Kernels],
        work: Mapping[str, products.InBlocks],
        addresses: Sequence[int],
        numbers: Sequence[Mapping[str, Any]],
    ) -> None:
        plan = self._plan
        held = {name: work[name].block(rows) for name, rows in block.rows.items() if name in work}
        grads = {
            name: work[each.name].as_gradient(held[each.name])
            if name in plan.in_place and each.name in held
            else work[each.name].new_gradient(block.rows[name], each.dtype, name in plan.fills)
            for name, each in plan.gradients.items()
            if name in block.rows
        }
        held |= grads
        addresses = [*addresses, *(held[name].data_ptr() if name in held else 0 for name in plan.in_blocks)]
        for is_early, launchers, temporaries in kernels:
            scratch = list(map(self._empty, temporaries))
            own = [*addresses, *(each.data_ptr() for each in scratch)]
            for launcher in launchers:
                launcher.run(own, numbers[is_early])
        held.clear()  # before the gradients of the operands take their memory
        for name, grad in grads.items():
            product = work[plan.gradients[name].name]
            product.add_gradients(self._call.early or self._call, block.rows[name], grad)

    def _results(
        self, call: Call, tensors: Mapping[str, torch.Tensor], gradients: products.Gradients
    ) -> list[torch.Tensor]:
        """A call's results, with the dtypes and strides that it gives them. None counts as a view."""
        wanted = call.wanted()
        direct = {index: tensors[name] for index in wanted if (name := result_name(call, index)) in tensors}
        found = products.results(call, direct, gradients)
        return [
            eager.laid_out(found[index], each).detach() if index in found else self._empty(each).zero_()
            for index, each in wanted.items()
        ]

    def _empty(self, tensor: Meta) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.strides, dtype=tensor.dtype, device=self._device)
