"""Makes the steps of `schedules/scattered.py` for a job that adds up its terms by their index."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import torch

from ...launch.arguments import TYPES, Launch, Pointer, Size, TorchCall
from ...schedules import passes, scattered
from ...shapes import strides, subdimensions
from ...shapes.meta import Meta
from ...shapes.origins import POSITIONS
from ...shapes.selection import Dimension
from ...shapes.strides import Ints
from ..core import dependencies, layout, operands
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
    shape, view = job.shape, job.view
    own = strides.expanded(view.shape, view.strides, shape)
    view = view._replace(
        shape=tuple(n if step else 1 for n, step in zip(shape, own, strict=True)), strides=own
    )
    column_dims, entry_dims = _columns_and_entries(job, view)
    output = memory.output(replace(job, view=subdimensions.table(view)))
    table, picked = output.buffer.meta, len(output.buffer.meta.shape) - len(shape)
    row_dims = [
        dim for dim in strides.fastest_first(table.shape, table.strides) if dim - picked not in column_dims
    ]
    rows, columns, entries = (
        math.prod(sizes[dim] for dim in dims)
        for sizes, dims in ((table.shape, row_dims), (shape, column_dims), (shape, entry_dims))
    )
    key, inputs = Buffer(_key(view, table.shape, row_dims), None), memory.inputs(job.loads)

    # The key comes first among the tensors, then the result, and then the inputs.
    written = operands.strided(output.buffer, table.shape)
    tensors = [operands.strided(each, shape) for each in (key, *inputs.values())]
    tensors.insert(1, written._replace(strides=written.strides[picked:]))
    row_sizes, (by_row,) = layout.merged_dims(table.shape, row_dims, [written])
    entry_sizes, by_entry = layout.merged_dims(shape, entry_dims, tensors)
    column_sizes, by_column = layout.merged_dims(shape, column_dims, tensors)
    is_long = "i64" in (layout.index_type(shape, tensors), layout.index_type(table.shape, [written]))
    index = "i64" if is_long else "i32"
    widest = max(
        each.itemsize for each, steps in zip(tensors, by_column, strict=True) if any(steps) or not column_dims
    )
    unit = layout.unit_of(layout.VECTOR_BYTES // widest, column_sizes[0]) if by_column[1][0] == 1 else 1

    def access(tensor: Strided, leading: Ints, steps: Ints) -> Access:
        tensor = tensor._replace(strides=leading + steps)
        return Access(
            layout.stride_slots(tensor, index), False, 1, layout.alignment(tensor, len(leading), unit)
        )

    key_access, _, *accesses = map(access, tensors, by_entry, by_column)
    given = dict(zip(inputs, zip(inputs.values(), accesses, strict=True), strict=True))
    of_index = of_terms = job.call.body, operands.body_arguments((job.call, given))
    if SUMS in given:
        copy = call_of(passes.copy, {"source": job.loads[SUMS]})
        of_terms = copy.body, operands.body_arguments((copy, {"source": given[SUMS]}))
    result = operands.output_operand(output, access(written, by_row, by_column[1]))

    # With few entries and short rows, to visit every row would cost more than to fill the result with zeros.
    is_sparse = rows > 4 * entries and columns < WARP
    zeroing = [pointwise.of_pass(f"{name}_zeros", passes.zeros, memory, table, {})] if is_sparse else []
    keys, ordered = (memory.temporary(_key_dtype(rows), (entries,)) for _ in range(2))
    order = memory.temporary(torch.int64, (entries,))
    bounds = memory.temporary(torch.int64 if is_long else torch.int32, (entries if is_sparse else rows + 1,))
    partials = memory.temporary(job.accumulator, (entries // CHUNK, columns))
    in_order = scattered.Sorted(
        _pointer(ordered), _pointer(order), _pointer(bounds), _pointer(partials), is_sparse
    )

    # With several loads for each term, a thread has registers for only a few terms.
    is_light = sum(any(steps) for steps in by_column[2:]) <= 2
    at_once = 2 if not is_light or entries <= 2 * rows else 16 if entries > 4 * CHUNK * rows else 4
    area = (
        WARPS * WARP * unit * (2 if is_light and at_once == 2 and columns >= 2 * WARPS * WARP * unit else 1)
    )
    tile_columns = min(power_of_two(columns), area if by_column[1][0] == 1 else WARPS)
    steering = {key for value in job.values for key in dependencies.of(job.call)[value].steering}
    grid = scattered.Scattered(
        entries=Size(index, entries),
        columns=Size(index, columns),
        entry_divisors=tuple(layout.divisor(size, index) for size in entry_sizes[:-1]),
        column_divisors=tuple(layout.divisor(size, index) for size in column_sizes[:-1]),
        POSITIONS=(0,) if SUMS in given else job.values,
        DTYPE=operands.triton_dtype(job.accumulator),
        ROWS=area // tile_columns,
        COLUMNS=tile_columns,
        UNIT=unit,
        AT_ONCE=at_once,
        CHUNK=CHUNK,
        CHECKS=any(any(steps) for key, steps in zip(inputs, by_column[2:], strict=True) if key in steering),
    )

    def launch(schedule: object, count: int, grid: scattered.Scattered, *own: object) -> Launch:
        programs = max(1, -(-count // grid.ROWS)) * -(-grid.columns.value // grid.COLUMNS)
        label = f"{name}_{schedule.__name__}"  # type: ignore[attr-defined]
        body = of_index if schedule is scattered.keyed else of_terms
        return Launch(label, schedule, (*body, *own, grid), WARPS, programs)

    first_column = grid._replace(
        columns=Size(index, 1), ROWS=KEYS_AT_ONCE, COLUMNS=1, UNIT=1, POSITIONS=job.values
    )
    row_divisors = tuple(layout.divisor(size, index) for size in row_sizes[:-1])
    return [
        *zeroing,
        launch(
            scattered.keyed, entries, first_column, operands.position_operand(key, key_access), _pointer(keys)
        ),
        TorchCall(partial(_sort, is_sparse), tuple(each.name for each in (keys, ordered, order, bounds))),
        launch(scattered.chunked, entries // CHUNK, grid._replace(AT_ONCE=4 if is_light else 2), in_order),
        launch(
            scattered.scattered,
            entries if is_sparse else rows,
            grid,
            in_order,
            result,
            Size(index, rows),
            row_divisors,
        ),
    ]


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
