"""NAME_foreach: an op on lists of tensors, with one launch for all the items that have the same dtypes.

A kernel cannot index its own parameters, so the addresses go to the device in a table, which is
uploaded again only when they change. An item is the arguments at one index of the lists.
One that cannot share a launch is run as an ordinary call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch

from .. import torch_private
from ..launch.arguments import Launch, Pointer
from ..launch.launchers import Launcher
from ..planning import executable, out_arguments
from ..planning.call import Call
from ..planning.definition import Definition, naming_errors
from ..planning.launches import Launches
from ..planning.layout import VECTOR_BYTES
from ..planning.operands import Buffer, Place
from ..planning.plan import Plan, backend
from ..planning.row_layout import Device
from ..schedules import pointwise
from ..schedules.access import Operand
from ..shapes import strides
from . import routing

MAX_PLANS = 16  # for one op on one thread; the oldest are dropped first
_LENGTH = 64  # the length of the dummy tensors that `bind` is given in place of a group's real ones
_address = torch.Tensor.data_ptr


class Foreach(threading.local):
    def __init__(self, definition: Definition, call: Callable[..., Any]) -> None:
        self._definition, self._call = definition, call
        self._plans: list[_ListPlan] = []

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """Returns a list of results, or a tuple of lists. An argument that is no list goes to every item."""
        op = self._definition
        lengths = {name: len(value) for name, value in arguments.items() if isinstance(value, (list, tuple))}
        if len(set(lengths.values())) != 1:
            found = ", ".join(f"'{name}' has {length}" for name, length in lengths.items()) or "there is none"
            raise (ValueError if lengths else TypeError)(
                f"{op.name}_foreach(): expected lists of tensors, all of one length, but {found}"
            )
        count = max(lengths.values())
        columns = [value if name in lengths else [value] * count for name, value in arguments.items()]
        results: list[Any] = [None] * count
        shared = not torch.compiler.is_compiling() and count > 1 and not op.reads_shapes
        for index in self._together(columns, results) if shared else range(count):
            result = self._call(
                **{name: column[index] for name, column in zip(arguments, columns, strict=True)}
            )
            results[index] = result if isinstance(result, tuple) else (result,)
        lists = tuple([[each[position] for each in results] for position in range(op.returned or op.results)])
        return lists if len(lists) > 1 else lists[0]

    def _together(self, columns: Sequence[Sequence[Any]], results: list[Any]) -> Sequence[int]:
        """Runs the items that can share launches, and returns the indices of the others."""
        listed = [index for index, column in enumerate(columns) if isinstance(column[0], torch.Tensor)]
        tensors = list(chain.from_iterable(columns[index] for index in listed))
        varying = (
            any(value is not column[0] for value in column)
            for i, column in enumerate(columns)
            if i not in listed
        )
        if not tensors or not routing.PLAIN.issuperset(map(type, tensors)) or any(varying):
            return range(len(results))
        if torch_private.is_observed() or torch_private.is_transformed() or _is_captured(tensors[0]):
            return range(len(results))
        key = (listed, len(results), torch.is_grad_enabled(), torch.get_default_dtype(), backend())
        plan = next((plan for plan in self._plans if plan.key == key and plan.fits(*tensors)), None)
        if plan is None:
            with naming_errors(f"{self._definition.name}_foreach"):
                plan = _ListPlan(self._definition, key, columns, listed, tensors)
            self._plans = [plan, *self._plans][:MAX_PLANS]
        with naming_errors(f"{self._definition.name}_foreach"):
            bound = [(group, group.bind(columns)) for group in plan.groups]
        rest = list(plan.apart)
        for group, call in bound:
            rest += () if call and group.run(call, columns, results) else group.items
        return sorted(rest)


class _ListPlan:
    """Sorts the items into groups, once for all calls whose lists have the same dtypes and layouts."""

    def __init__(
        self,
        op: Definition,
        key: tuple[Any, ...],
        columns: Sequence[Sequence[Any]],
        listed: Sequence[int],
        tensors: Sequence[torch.Tensor],
    ) -> None:
        self.key, self.fits = key, torch_private.guard(tensors)
        self.apart: list[int] = []
        members: dict[tuple[Any, ...], list[int]] = {}
        for index, item in enumerate(zip(*(columns[position] for position in listed), strict=True)):
            kind = _kind(item)
            (self.apart if kind is None else members.setdefault(kind, [])).append(index)
        for index in self.apart:  # so that a bad item is found before any other is updated
            arguments = [column[index] for column in columns]
            Plan(op, arguments).bind(arguments)
        self.groups = [_Group(op, kind, items, columns, listed) for kind, items in members.items()]


class _Group:
    """Items that share a launch. They have the same device and dtypes.

    Within an item, the tensors all have one dense layout, except those that have a single element.
    """

    def __init__(
        self,
        op: Definition,
        kind: tuple[Any, ...],
        items: list[int],
        columns: Sequence[Sequence[Any]],
        listed: Sequence[int],
    ) -> None:
        self.op, self.items, self.listed = op, items, listed
        self.device, *looks = kind
        self.stand_ins = {
            position: torch.empty(shape, dtype=dtype, device=self.device)
            for position, (dtype, shape) in zip(listed, looks, strict=True)
        }
        whole = next(position for position, each in self.stand_ins.items() if each.numel() == _LENGTH)
        self.layouts = [(tuple(columns[whole][i].shape), columns[whole][i].stride()) for i in items]
        self.counts = np.array([columns[whole][i].numel() for i in items])
        self.targets = op.targets if op.returned else (None,) * op.results
        self.plan: Plan | None = None
        self.launchers: dict[tuple[Any, ...], tuple[Launcher, np.ndarray, torch.Tensor]] = {}
        self.known: tuple[Any, ...] = ()  # the stream and the addresses that `rows` and `table` were made for
        self.rows: np.ndarray | None = None
        self.table: tuple[Launcher, torch.Tensor] | None = None

    def bind(self, columns: Sequence[Sequence[Any]]) -> Call | None:
        """Binds the op to the dummy tensors, or returns None if one kernel cannot take the items."""
        arguments = [self.stand_ins.get(position, column[0]) for position, column in enumerate(columns)]
        plan = self.plan = self.plan or Plan(self.op, arguments)
        call = plan.bind(arguments)
        for target, result in zip(self.targets, call.metas().values(), strict=True):
            if result.shape != (_LENGTH,) or (target is not None and target not in plan.inputs):
                return None
            if target is not None:
                out_arguments.check(result, plan.metas[target], self.device, columns[target][self.items[0]])
                if plan.metas[target].shape != result.shape:
                    return None
        return None if call.statistics or plan.obstacle(call, arguments) else call

    def run(self, call: Call, columns: Sequence[Sequence[Any]], results: list[Any]) -> bool:
        """Launches the group. Does nothing and returns False if a written tensor overlaps any other."""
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
            self.rows = rows if self._is_safe(rows := np.array(addresses)) else None
        if self.rows is None:
            return False
        with nullcontext() if gpu is None else torch.cuda.device(gpu):
            launcher, firsts, owners = self._launcher(call, aligned=not (self.rows % VECTOR_BYTES).any())
            if self.table is None or self.table[0] is not launcher:
                self.table = launcher, _uploaded(np.vstack([self.counts, firsts, self.rows]).T, self.device)
            torch_private.bump_versions(
                [tensor for at in self.targets if at is not None for tensor in own[at]]
            )
            launcher.set_numbers(executable.numbers_of(call, {}))
            launcher.start([self.table[1].data_ptr(), owners.data_ptr()])
        for index, each in zip(self.items, zip(*written, strict=True), strict=True):
            results[index] = each
        return True

    def _is_safe(self, addresses: np.ndarray) -> bool:
        """Whether no tensor that is written shares memory with another tensor of the group."""
        sizes = [np.where(t.numel() > 1, self.counts, 1) * t.itemsize for t in self.stand_ins.values()]
        starts = addresses[: len(sizes)].ravel()
        writes = np.repeat([position in self.targets for position in self.listed], len(self.items))
        order = np.argsort(starts, kind="stable")
        starts, ends, writes = starts[order], (starts + np.concatenate(sizes))[order], writes[order]
        reach, written_reach = (np.maximum.accumulate(ends * mask)[:-1] for mask in (1, writes))
        return not (np.where(writes[1:], reach, written_reach) > starts[1:]).any()

    def _launcher(self, call: Call, aligned: bool) -> tuple[Launcher, np.ndarray, torch.Tensor]:
        """Returns the launcher, the first program of each item, and the item of each program."""
        assert self.plan is not None
        key = (aligned, self.known[0], *executable.key_of(call))
        if key not in self.launchers:
            launch = _listed(self._launch(call, self.plan), len(self.known[1]), aligned)
            space = launch.arguments[-1]
            blocks = np.maximum(1, -(-(self.counts // space.WIDTH) // space.ROWS))
            owners = _uploaded(np.repeat(np.arange(len(blocks), dtype=np.int32), blocks), self.device)
            (launcher,) = executable.launchers_of([launch._replace(programs=len(owners))], self.plan.gpu, 2)
            self.launchers[key] = launcher, blocks.cumsum() - blocks, owners
        return self.launchers[key]

    def _launch(self, call: Call, plan: Plan) -> Launch:
        """Plans a launch for the dummy tensors. An operand's position is its address column in the table."""
        places = {plan.metas[index].name: Place(plan.positions[index]) for index in plan.inputs}
        spare = iter(range(len(plan.positions), len(plan.positions) + len(call.results)))
        targets = {
            index: Buffer(result, Place(next(spare)))
            if at is None
            else Buffer(plan.metas[at], Place(plan.positions[at]))
            for (index, result), at in zip(call.metas().items(), self.targets, strict=True)
        }
        (launch,) = Launches(self.op.name, call, places, targets, 0, Device()).launches
        return launch


def _kind(item: Sequence[torch.Tensor]) -> tuple[Any, ...] | None:
    """The key that groups items: the device, and each dummy tensor's dtype and shape.

    Returns None for an item that has to run by itself.
    """
    if routing.is_needed(item) or any(t.layout is not torch.strided or t.is_nested for t in item):
        return None
    whole = max(item, key=lambda tensor: (tensor.numel(), tensor.ndim))
    looks = []
    for tensor in item:
        alike = tensor.shape == whole.shape and (tensor.stride() == whole.stride() or whole.numel() == 1)
        single = tensor.numel() == 1 and tensor.ndim <= whole.ndim
        if tensor.device != whole.device or tensor.is_neg() or tensor.is_inference() or not (alike or single):
            return None
        looks.append((tensor.dtype, (_LENGTH,) if alike else (1,) if tensor.ndim else ()))
    usable = whole.numel() and strides.is_dense(tuple(whole.shape), whole.stride())
    return (whole.device, *looks) if usable else None


def _listed(launch: Launch, columns: int, aligned: bool) -> Launch:
    """Turns a `linear` launch into a `listed` one, which reads its tensors' addresses from the table."""
    body, arguments, outputs, linear = launch.arguments
    width = linear.WIDTH if aligned else 1

    def relocated(operand: Any) -> Any:
        if type(operand) is not Operand or type(operand.data) is not Pointer:
            return operand
        align = operand.column_align if aligned else 1
        return operand._replace(
            data=Pointer(operand.data.type, 0), listed=operand.data.position, column_align=align
        )

    rows = linear.ROWS * linear.WIDTH // width
    space = pointwise.Listed(Pointer("*i64", 0), Pointer("*i32", 1), columns + 2, rows, width)
    name = f"{launch.name.rpartition('_')[0]}_listed"
    operands = (tuple(map(relocated, each)) for each in (arguments, outputs))
    return Launch(name, pointwise.listed, (body, *operands, space), launch.warps, 0)


def _uploaded(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copies an array to the device, through pinned memory so that the host does not wait for the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _is_captured(tensor: torch.Tensor) -> bool:
    """Whether a CUDA graph is being captured. It would replay the table's upload from reused memory."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
