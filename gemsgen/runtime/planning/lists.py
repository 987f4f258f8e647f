"""One launch for many items of a call of NAME_foreach.

A kernel cannot index its own parameters, so the items' addresses go to the device in a table, which is
uploaded again only when they change.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import accumulate, chain
from typing import Any

import torch

from .. import torch_private
from ..launch.arguments import Launch, Launcher
from . import executable, out_arguments
from .call import Call
from .core.layout import VECTOR_BYTES, Device
from .core.operands import Buffer, Storage
from .definition import Definition
from .plan import LOW_ADDRESS, Plan, checked, has_memory
from .pointwise import listed as listed_launch

Columns = Sequence[Sequence[Any]]  # for each parameter, the argument of each item
LENGTH = 64  # the length of the dummy tensors that `bind` is given in place of a group's real ones
_address = torch.Tensor.data_ptr
_read_by_graphs: list[torch.Tensor] = []  # each replay uploads these again, so they are never freed


class ItemGroup:
    """Items that share a launch. They have the same device and dtypes, and the same numbers on the host.

    Within an item, the tensors all have one dense layout, except those that have a single element.
    """

    def __init__(
        self, op: Definition, kind: tuple[Any, ...], items: list[int], columns: Columns, listed: Sequence[int]
    ) -> None:
        """`listed` are the positions of the columns of tensors. `kind` is a device and a look for each."""
        self.op, self.items = op, items
        self.device, *looks = kind
        self.listed = [position for position in listed if "Tensor" in op.parameters[position].types]
        self.numbers = [position for position in listed if position not in self.listed]
        self.stand_ins = {
            position: torch.empty(shape, dtype=dtype, device=self.device)
            for position, (dtype, shape) in zip(listed, looks, strict=True)
            if position in self.listed
        }
        whole = next(position for position, each in self.stand_ins.items() if each.numel() == LENGTH)
        self.layouts = [(tuple(columns[whole][i].shape), columns[whole][i].stride()) for i in items]
        self.counts = [columns[whole][i].numel() for i in items]
        self.targets = op.targets if op.returned else (None,) * op.results
        self.plan: Plan | None = None
        self.launchers: dict[tuple[Any, ...], tuple[Launcher, list[int], torch.Tensor]] = {}
        self.known: tuple[Any, ...] = ()  # the stream and the addresses that the next three were found for
        self.is_safe = self.is_aligned = False
        self.table: tuple[Launcher, torch.Tensor] | None = None

    def bind(self, columns: Columns) -> Call | None:
        """Binds the op to the dummy tensors, or returns None if one kernel cannot take the items."""
        first = self.items[0]
        arguments = [self.stand_ins.get(position, column[first]) for position, column in enumerate(columns)]
        plan = self.plan = self.plan or Plan(self.op, arguments)
        if self.numbers:  # the GPU works out the kernel's numbers for all the items at once
            vectors = {p: _stacked([columns[p][index] for index in self.items]) for p in self.numbers}
            outcomes = plan.outcomes([vectors.get(position, each) for position, each in enumerate(arguments)])
            if sum(outcome.result is not None for outcome in outcomes) > 1:
                return None
            ((call, _),) = checked(outcomes)
        else:
            call = plan.bind(arguments)
        for target, result in zip(self.targets, call.metas().values(), strict=True):
            if result.shape != (LENGTH,) or (target is not None and target not in plan.inputs):
                return None
            if target is not None:
                out_arguments.check(result, plan.metas[target], self.device, columns[target][first])
                if plan.metas[target].shape != result.shape:
                    return None
        return None if call.statistics or plan.obstacle(call, arguments) else call

    def run(self, call: Call, columns: Columns) -> Iterable[tuple[int, tuple[torch.Tensor, ...]]]:
        """Launches the group, and gives each item's index and results. It gives none if that is not safe."""
        assert self.plan is not None
        own = {position: [columns[position][index] for index in self.items] for position in self.listed}
        fresh = {
            index: [
                torch.empty_strided(*layout, dtype=result.dtype, device=self.device)
                for layout in self.layouts
            ]
            for (index, result), target in zip(call.metas().items(), self.targets, strict=True)
            if target is None
        }
        written = [
            fresh[index] if at is None else own[at]
            for index, at in zip(call.metas(), self.targets, strict=True)
        ]
        gpu = self.plan.gpu
        addresses = [list(map(_address, column)) for column in (*own.values(), *fresh.values())]
        if (known := (gpu is not None and torch_private.current_stream(gpu), addresses)) != self.known:
            self.known, self.table = known, None
            self.is_aligned = not any(address % VECTOR_BYTES for address in chain(*addresses))
            in_memory = min(chain(*addresses)) >= LOW_ADDRESS or all(map(has_memory, chain(*own.values())))
            self.is_safe = in_memory and not self._overlap(addresses)
        if not self.is_safe:
            return ()
        with nullcontext() if gpu is None else torch.cuda.device(gpu):
            launcher, firsts, owners = self._launcher(call)
            if self.table is None or self.table[0] is not launcher:
                rows = torch.tensor([self.counts, firsts, *addresses], device="cpu").T
                self.table = launcher, _uploaded(rows, self.device)
            torch_private.bump_versions(
                [tensor for at in self.targets if at is not None for tensor in own[at]]
            )
            numbers = executable.numbers_of(call, {})
            for name in numbers if self.numbers else ():
                if isinstance(numbers[name], torch.Tensor):  # the kernel reads one for each item
                    numbers[name] = numbers[name].expand(len(self.items)).contiguous()
            launcher.run({"table": self.table[1].data_ptr(), "owners": owners.data_ptr()}, numbers)
        return zip(self.items, zip(*written, strict=True), strict=True)

    def _overlap(self, addresses: Sequence[Sequence[int]]) -> bool:
        """Whether a tensor that is written shares memory with another tensor of the group."""
        spans = [
            (start, start + (count if dummy.numel() > 1 else 1) * dummy.itemsize, position in self.targets)
            for (position, dummy), starts in zip(self.stand_ins.items(), addresses, strict=False)
            for start, count in zip(starts, self.counts, strict=True)
        ]
        reach = written_reach = 0
        for start, end, is_written in sorted(spans):
            if start < (reach if is_written else written_reach):
                return True
            reach, written_reach = max(reach, end), max(written_reach, end * is_written)
        return False

    def _launcher(self, call: Call) -> tuple[Launcher, list[int], torch.Tensor]:
        """Returns the launcher, the first program of each item, and the item of each program."""
        assert self.plan is not None
        key = (self.is_aligned, self.known[0], *executable.key_of(call))
        if key not in self.launchers:
            launch = self._launch(call, self.plan)
            grid = launch.arguments[-1]
            blocks = [max(1, -(-(count // grid.WIDTH) // grid.ROWS)) for count in self.counts]
            with torch.device("cpu"):
                owners = torch.arange(len(blocks), dtype=torch.int32).repeat_interleave(torch.tensor(blocks))
            launcher = executable.launcher_of(launch._replace(programs=len(owners)), self.plan.gpu)
            self.launchers[key] = launcher, [0, *accumulate(blocks[:-1])], _uploaded(owners, self.device)
        return self.launchers[key]

    def _launch(self, call: Call, plan: Plan) -> Launch:
        """Plans a `linear` launch for the dummy tensors, and makes it a `listed` one."""
        columns = {plan.metas[position].name: column for column, position in enumerate(self.listed)}
        targets = {
            index: Buffer(result if at is None else plan.metas[at], Storage())
            for (index, result), at in zip(call.metas().items(), self.targets, strict=True)
        }
        stored = dict.fromkeys(columns, Storage())
        (launch,), _, named = executable.launches_for(self.op.name, call, stored, targets, Device())
        assert isinstance(launch, Launch)
        spare = itertools.count(len(columns))
        for target, at in zip(named.values(), self.targets, strict=True):
            columns[target.name] = next(spare) if at is None else self.listed.index(at)
        return listed_launch.of_linear(launch, columns, 2 + next(spare), self.is_aligned)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _stacked(numbers: list[torch.Tensor]) -> torch.Tensor:
    return numbers[0] if len(set(map(id, numbers))) == 1 else torch.stack(numbers)


def _uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a tensor to the device, through pinned memory so that the host does not wait for the GPU."""
    if device.type == "cpu":
        return tensor.contiguous()
    pinned = tensor.contiguous().pin_memory()
    if is_capturing():
        _read_by_graphs.append(pinned)
    return pinned.to(device, non_blocking=True)
