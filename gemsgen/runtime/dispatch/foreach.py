"""NAME_foreach: an op on lists of tensors, with one launch for all the items that are alike.

An item is the arguments at one index of the lists. One that cannot share a launch is run as an ordinary call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch

from .. import torch_private
from ..planning.definition import AUTOCAST, Definition, naming_errors
from ..planning.lists import LENGTH, Columns, ItemGroup, is_capturing
from ..planning.plan import Plan, backend
from ..shapes import amp, strides, unknown
from . import routing
from .shortcuts import PLAIN

MAX_PLANS = 16  # for one op on one thread; the oldest are dropped first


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
        results: dict[int, Any] = {}
        if not torch.compiler.is_compiling() and count > 1 and not op.reads_shapes:
            with naming_errors(f"{op.name}_foreach"):
                results = self._shared(columns)
        for index in range(count) if len(results) < count else ():
            if index not in results:
                result = self._call(
                    **{n: column[index] for n, column in zip(arguments, columns, strict=True)}
                )
                results[index] = result if isinstance(result, tuple) else (result,)
        lists = tuple(
            [[results[index][n] for index in range(count)] for n in range(op.returned or op.results)]
        )
        return lists if len(lists) > 1 else lists[0]

    def _shared(self, columns: Columns) -> dict[int, Any]:
        """Runs the items that can share launches, and returns their results by their indices."""
        op = self._definition
        if torch_private.is_transformed() or torch_private.is_observed():
            return {}
        if any(torch_private.is_dtensor(column[0]) for column in columns):
            from . import distributed

            return distributed.over_lists(op, columns, self._shared)
        columns = [
            column if "Tensor" in parameter.types else _numbers(parameter, column)
            for parameter, column in zip(op.parameters, columns, strict=False)
        ]
        if op.parameters[-1].name == AUTOCAST:
            columns.append([None] * len(columns[0]))
            if torch_private.is_any_autocast_enabled():
                columns[-1] = [amp.state(*item) for item in zip(*columns, strict=True)]
        parts = _with_equal_numbers(columns)
        if len(parts) == 1:
            return self._planned(columns)()
        # Every part is checked before any is run, so that a bad item leaves the others as they were.
        runs = [self._planned([[column[index] for index in part] for column in columns]) for part in parts]
        return {part[i]: result for part, run in zip(parts, runs, strict=True) for i, result in run().items()}

    def _planned(self, columns: Columns) -> Callable[[], dict[int, Any]]:
        """Checks items that differ only in their tensors, and returns the function that launches them."""
        listed = [index for index, column in enumerate(columns) if isinstance(column[0], torch.Tensor)]
        tensors = list(chain.from_iterable(columns[index] for index in listed))
        if not tensors or not PLAIN.issuperset(map(type, tensors)):
            return dict
        key = (listed, len(columns[0]), torch.is_grad_enabled(), torch.get_default_dtype(), backend())
        # A graph goes on reading the tables of a plan, so it gets one that nothing else will change.
        known = [] if (is_captured := is_capturing()) else self._plans
        plan = next((plan for plan in known if plan.key == key and plan.fits(*tensors)), None)
        if plan is None:
            plan = _ListPlan(self._definition, key, columns, listed, tensors)
            self._plans = self._plans if is_captured else [plan, *known][:MAX_PLANS]
        calls = [(group, call) for group in plan.groups if (call := group.bind(columns))]
        return lambda: dict(chain.from_iterable(group.run(call, columns) for group, call in calls))


class _ListPlan:
    """Sorts the items into groups, once for all calls whose lists have the same dtypes and layouts."""

    def __init__(
        self,
        op: Definition,
        key: tuple[Any, ...],
        columns: Columns,
        listed: Sequence[int],
        tensors: Sequence[torch.Tensor],
    ) -> None:
        self.key, self.fits = key, torch_private.guard(tensors)
        members: dict[tuple[Any, ...] | None, list[int]] = {}
        for index, item in enumerate(zip(*(columns[position] for position in listed), strict=True)):
            members.setdefault(_kind(item), []).append(index)
        for index in members.pop(None, ()):  # so that a bad item is found before any other is updated
            arguments = [column[index] for column in columns]
            Plan(op, arguments).results(arguments)
        self.groups = [ItemGroup(op, kind, items, columns, listed) for kind, items in members.items() if kind]


def _numbers(parameter: Any, column: Sequence[Any]) -> Sequence[Any]:
    """Reads the numbers that are in CPU tensors."""

    def number(value: Any) -> Any:
        is_read = type(value) in PLAIN and not unknown.stays_on_device(value, value.device)
        return parameter.number_in(value) if is_read else value

    return [number(column[0])] * len(column) if _is_repeated(column) else list(map(number, column))


def _is_repeated(column: Sequence[Any]) -> bool:
    return len(set(map(id, column))) == 1


def _with_equal_numbers(columns: Columns) -> list[list[int]]:
    """Sorts the indices of the items by those of their arguments that are not tensors."""
    varying = [
        column for column in columns if not (PLAIN.issuperset(map(type, column)) or _is_repeated(column))
    ]
    parts: dict[tuple[str, ...], list[int]] = {}
    for index, values in enumerate(zip(*varying, strict=True)):
        key = tuple(["" if isinstance(value, torch.Tensor) else repr(value) for value in values])
        parts.setdefault(key, []).append(index)
    return list(parts.values()) or [list(range(len(columns[0])))]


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
        looks.append((tensor.dtype, (LENGTH,) if alike else (1,) if tensor.ndim else ()))
    usable = whole.numel() and strides.is_dense(tuple(whole.shape), whole.stride())
    return (whole.device, *looks) if usable else None
