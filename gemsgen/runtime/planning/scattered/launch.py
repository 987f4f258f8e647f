"""Makes the steps of `schedules/scattered.py` for a job that adds up its terms by their index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...launch.arguments import TYPES, Launch, Pointer, Size, TorchCall
from ...schedules import passes, scattered
from ...shapes import strides, subdimensions
from ...shapes.meta import Meta
from ...shapes.origins import POSITIONS
from ...shapes.selection import Dimension
from ...shapes.strides import Ints
from ..core import layout, operands, steering
from ..core.jobs import Job, call_of
from ..core.layout import WARP, Access, Strided, power_of_two
from ..core.memory import Memory
from ..core.operands import Buffer
from ..pointwise import launch as pointwise
from .entries import SUMS

CHUNK = 64
WARPS = 4
KEYS_AT_ONCE = 512  # that a program of `keyed` writes


def planned(name: str, job: Job, memory: Memory) -> list[Launch | TorchCall]:
    terms = _Terms(job, memory)
    rows, columns, entries, grid = terms.rows, terms.columns, terms.entries, terms.grid(WARPS)
    # Rows differ in their numbers of entries, and the warps of a program would wait for its longest row.
    warps = 1 if terms.has_many else WARPS
    # With few entries and short rows, to visit every row would cost more than to fill the result with zeros.
    is_sparse = rows > 4 * entries and columns < WARP
    zeroing = [pointwise.of_pass(f"{name}_zeros", passes.zeros, memory, terms.table, {})] if is_sparse else []
    keys, ordered = (memory.temporary(_key_dtype(rows), (entries,)) for _ in range(2))
    order = memory.temporary(torch.int64, (entries,))
    bounds_dtype = torch.int64 if terms.index == "i64" else torch.int32
    bounds = memory.temporary(bounds_dtype, (entries if is_sparse else rows + 1,))
    partials = memory.temporary(job.accumulator, (entries // CHUNK, columns))
    in_order = scattered.Sorted(
        _pointer(ordered), _pointer(order), _pointer(bounds), _pointer(partials), is_sparse
    )

    def launch(
        schedule: Any, count: int, grid: scattered.Scattered, *own: object, warps: int = WARPS
    ) -> Launch:
        programs = max(1, -(-count // grid.ROWS)) * -(-grid.columns.value // grid.COLUMNS)
        body = terms.body(of_index=schedule is scattered.keyed)
        return Launch(f"{name}_{schedule.__name__}", schedule, (*body, *own, grid), warps, programs)

    first_column = grid._replace(
        columns=Size(terms.index, 1), ROWS=KEYS_AT_ONCE, COLUMNS=1, UNIT=1, POSITIONS=job.values
    )
    result = terms.result, Size(terms.index, rows), terms.divisors(terms.row_sizes)
    return [
        *zeroing,
        launch(scattered.keyed, entries, first_column, terms.key, _pointer(keys)),
        TorchCall(partial(_sort, is_sparse), tuple(each.name for each in (keys, ordered, order, bounds))),
        launch(
            scattered.chunked, entries // CHUNK, grid._replace(AT_ONCE=4 if terms.is_light else 2), in_order
        ),
        launch(
            scattered.scattered,
            entries if is_sparse else rows,
            terms.grid(warps),
            in_order,
            *result,
            warps=warps,
        ),
    ]


class _Terms:
    """A job's tensors. Its terms have entries and columns, and its result has rows and the same columns."""

    def __init__(self, job: Job, memory: Memory) -> None:
        self._job, shape = job, job.shape
        own = strides.expanded(job.view.shape, job.view.strides, shape)
        view = job.view._replace(
            shape=tuple(n if s else 1 for n, s in zip(shape, own, strict=True)), strides=own
        )
        column_dims, entry_dims = _columns_and_entries(job, view)
        output = memory.output(replace(job, view=subdimensions.table(view)))
        table = self.table = output.buffer.meta
        picked = len(table.shape) - len(shape)
        row_dims = [
            d for d in strides.fastest_first(table.shape, table.strides) if d - picked not in column_dims
        ]
        key, inputs = Buffer(_key(view, table.shape, row_dims), None), memory.inputs(job.loads)

        # The key comes first among the tensors, then the result, and then the inputs.
        written = operands.strided(output.buffer, table.shape)
        tensors = [operands.strided(each, shape) for each in (key, *inputs.values())]
        tensors.insert(1, written._replace(strides=written.strides[picked:]))
        self.row_sizes, (by_row,) = layout.merged_dims(table.shape, row_dims, [written])
        self._entry_sizes, by_entry = layout.merged_dims(shape, entry_dims, tensors)
        self._column_sizes, by_column = layout.merged_dims(shape, column_dims, tensors)
        self.rows, self.entries, self.columns = map(
            math.prod, (self.row_sizes, self._entry_sizes, self._column_sizes)
        )
        is_long = "i64" in (layout.index_type(shape, tensors), layout.index_type(table.shape, [written]))
        self.index = "i64" if is_long else "i32"
        widest = max(
            t.itemsize for t, steps in zip(tensors, by_column, strict=True) if any(steps) or not column_dims
        )
        self._is_dense = by_column[1][0] == 1  # whether the result's columns are next to each other
        self._unit = (
            layout.unit_of(layout.VECTOR_BYTES // widest, self._column_sizes[0]) if self._is_dense else 1
        )
        self._varying = [name for name, steps in zip(inputs, by_column[2:], strict=True) if any(steps)]
        # With several loads for each term, a thread has registers for only a few terms.
        self.is_light = len(self._varying) <= 2
        self.has_many = self.is_light and self.entries > 2 * self.rows  # so a row has several in flight

        key_access, _, *accesses = map(self._access, tensors, by_entry, by_column)
        self._given = dict(zip(inputs, zip(inputs.values(), accesses, strict=True), strict=True))
        self.key = operands.position_operand(key, key_access)
        self.result = operands.output_operand(output, self._access(written, by_row, by_column[1]))

    def body(self, of_index: bool) -> tuple[Any, Any]:
        """The body that gives the entries' index, or else their terms, and the arguments of that body."""
        call, given = self._job.call, self._given
        if SUMS in given and not of_index:
            call, given = call_of(passes.copy, {"source": self._job.loads[SUMS]}), {"source": given[SUMS]}
        return call.body, operands.body_arguments((call, given))

    def grid(self, warps: int) -> scattered.Scattered:
        job, area = self._job, warps * WARP * self._unit
        area *= 2 if self.is_light and self.columns >= 2 * area else 1
        at_once = 2 if not self.has_many else 8 if self.entries > 4 * CHUNK * self.rows else 4
        columns = min(power_of_two(self.columns), area if self._is_dense else WARPS)
        return scattered.Scattered(
            entries=Size(self.index, self.entries),
            columns=Size(self.index, self.columns),
            entry_divisors=self.divisors(self._entry_sizes),
            column_divisors=self.divisors(self._column_sizes),
            POSITIONS=(0,) if SUMS in self._given else job.values,
            DTYPE=operands.triton_dtype(job.accumulator),
            ROWS=area // columns,
            COLUMNS=columns,
            UNIT=self._unit,
            AT_ONCE=at_once,
            CHUNK=CHUNK,
            CHECKS=not steering.loads(job.call, job.values, job.loads).keys().isdisjoint(self._varying),
        )

    def divisors(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        return tuple(layout.divisor(size, self.index) for size in sizes[:-1])

    def _access(self, tensor: Strided, leading: Ints, steps: Ints) -> Access:
        tensor = tensor._replace(strides=leading + steps)
        align = layout.alignment(tensor, len(leading), self._unit)
        return Access(layout.stride_slots(tensor, self.index), False, 1, align)


def _columns_and_entries(job: Job, view: Meta) -> tuple[list[int], list[int]]:
    """Along the columns, the result moves and the index does not. The fastest dimensions come first."""
    moving = [strides.expanded(each.shape, each.strides, job.shape) for each in job.index_loads.values()]
    columns = [
        dim for dim in strides.fastest_first(view.shape, view.strides) if not any(s[dim] for s in moving)
    ]
    return columns, [
        dim for dim in reversed(range(len(job.shape))) if dim not in columns and job.shape[dim] > 1
    ]


def _key(view: Meta, table: Ints, row_dims: list[int]) -> Meta:
    """A view of the numbers of the rows, which is picked from as the result is."""
    steps = iter(strides.dense(table, row_dims))
    picked = []
    for each in view.selection.picked:  # whose subdimensions lead the table, slowest first
        parts = [(size, stride and next(steps)) for size, stride in reversed(each.dimension.parts)]
        picked.append(each._replace(dimension=Dimension(tuple(parts[::-1]), each.dimension.stretch)))
    return Meta(torch.int64, view.shape, tuple(steps), "keys", origin=POSITIONS).selecting(
        picked=tuple(picked)
    )


def _key_dtype(rows: int) -> torch.dtype:
    """A radix sort takes a pass for each byte."""
    return next(each for each in (torch.int16, torch.int32, torch.int64) if rows < torch.iinfo(each).max)


def _pointer(tensor: Meta) -> Pointer:
    return Pointer("*" + TYPES[tensor.dtype], tensor.name)


def _sort(
    is_sparse: bool, keys: torch.Tensor, ordered: torch.Tensor, order: torch.Tensor, bounds: torch.Tensor
) -> None:
    """Fills in the tensors of `Sorted`."""
    torch.sort(keys, stable=True, out=(ordered, order))
    sought = ordered if is_sparse else torch.arange(len(bounds), dtype=keys.dtype, device=keys.device)
    torch.searchsorted(ordered, sought, right=is_sparse, out_int32=bounds.dtype is torch.int32, out=bounds)
