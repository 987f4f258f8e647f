"""Makes the launch of `schedules/rows.py` for a group of jobs: its spaces, its passes and their operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..launch.arguments import Launch, Size
from ..schedules import row_passes, rows
from ..schedules.access import Operand
from ..schedules.combining import COMBINERS
from ..shapes import strides
from ..shapes.meta import Meta
from . import layout, operands, packing, row_layout
from .jobs import Job, Memory
from .layout import Access, Strided
from .operands import Buffer, Output
from .row_groups import Group, Role, lead_strides, size, summed_rows
from .sum_layout import power_of_two


@dataclass(eq=False)
class _Space:
    """The jobs that one run of a body can serve, and how a tile lies in their shape."""

    first: Job
    row_dims: tuple[int, ...]
    columns: int
    jobs: list[Job] = field(default_factory=list)
    loads: dict[str, Meta] = field(default_factory=dict)
    outputs: dict[Job, Output] = field(default_factory=dict)
    # These are set by `_Planner._lay_out`.
    column_dims: tuple[int, ...] = ()
    operands: dict[Job, Operand] = field(default_factory=dict)
    loaded_bytes: int = 0  # for one tile


def planned(
    name: str, group: Group, others: Sequence[Job], memory: Memory, processors: int
) -> tuple[Launch, list[Job]]:
    """Returns the launch, and the jobs that add up its partial sums. `others` are the jobs that come later."""
    return _Planner(group, others, memory).launch(name, processors)


class _Planner:
    def __init__(self, group: Group, others: Sequence[Job], memory: Memory) -> None:
        self._group, self._memory = group, memory
        members = group.members
        self._totals = [job for job, member in members.items() if member.role is Role.TOTAL]
        summed = (size(job.shape, summed_rows(job, members[job].row_dims)) for job in self._totals)
        self._batch = math.gcd(group.rows, *summed)
        self._is_later_pass = any(job.is_later_pass for job in members)
        whole = {
            t
            for job, member in members.items()
            for t in job.loads.values()
            if member.columns > 1 and t.shape == job.shape and not t.stream
        }
        self._tile = row_layout.tile(
            group.rows, group.columns, bool(group.across), self._is_later_pass, len(whole)
        )

        # The jobs of each statistic in registers. A result that is reduced along the rows is held there too.
        self._held = [[job for job in members if job.target == name] for name in group.held]
        self._held += [
            [job]
            for job, member in members.items()
            if member.role is Role.REDUCE and job.target not in group.held
        ]
        read_later = {tensor.name for job in others for tensor in job.loads.values()}
        stored = [job for job, member in members.items() if member.role is Role.STORE]
        stored += [jobs[0] for jobs in self._held if jobs[0].target in (*read_later, *memory.places)]

        self._spaces: list[_Space] = []
        self._space_of = {job: self._space_for(job) for job in members}
        for job in stored:
            self._space_of[job].outputs[job] = memory.output(job)
        needs = [layout.index_type(space.first.shape, self._strided(space)) for space in self._spaces]
        self._index = "i64" if "i64" in needs else "i32"

    def launch(self, name: str, processors: int) -> tuple[Launch, list[Job]]:
        levels = self._levels()
        has_weights = any(
            space.columns > 1 and any(t.strides) and not any(t.strides[d] for d in space.row_dims)
            for space in self._spaces
            for t in self._strided(space)
        )
        is_deep = max(levels.values()) + 1 >= row_layout.LOOP_PASSES
        self._loops = bool(self._totals) or (has_weights and is_deep and not self._tile.is_streamed)
        spaces = tuple(map(self._lay_out, self._spaces))
        order = sorted({(levels[job], self._spaces.index(space)) for job, space in self._space_of.items()})
        passes = [[job for job in self._spaces[index].jobs if levels[job] == level] for level, index in order]
        batches, tile = self._group.rows // self._batch, self._tile
        programs, stages = -(-self._batch // tile.rows), 0
        if self._loops:
            programs = row_layout.programs_with_totals(
                tile, self._batch, batches, processors, bool(self._totals)
            )
            stages = row_layout.stages(sum(space.loaded_bytes for space in self._spaces))
        totals = [self._total(job, passes, programs, spaces) for job in self._totals]
        arguments = (
            spaces,
            tuple(self._pass(passes, index) for index in range(len(passes))),
            tuple(map(self._statistic, self._held)),
            tuple(total for total, _ in totals),
            rows.Rows(Size(self._index, self._batch), Size(self._index, programs), stages),
        )
        name = f"{name}_partials" if self._is_later_pass else name
        launch = Launch(f"{name}_rows", rows.rows, arguments, tile.warps, batches * programs)
        return launch, [job for _, job in totals]

    def _space_for(self, job: Job) -> _Space:
        row_dims, columns, _ = self._group.members[job]
        for space in self._spaces:
            is_alike = (space.first.shape, space.row_dims) == (job.shape, row_dims)
            if is_alike and space.first.call.body is job.call.body and packing.agree(space.loads, job.loads):
                break
        else:
            self._spaces.append(space := _Space(job, row_dims, columns))
        space.jobs.append(job)
        space.loads |= job.loads
        return space

    def _is_streamed(self, space: _Space) -> bool:
        is_fixed = self._is_later_pass or self._group.rows == 1
        return self._tile.is_streamed and space.columns > (1 if is_fixed else self._tile.columns)

    def _is_online(self, job: Job) -> bool:
        return job.peak in self._group.held and self._is_streamed(self._space_of[job])

    def _levels(self) -> dict[Job, int]:
        """For each job, how many passes have to come before its own. Stores wait for a space's last pass."""
        levels: dict[Job, int] = {}
        finished: dict[str, int] = {}
        for job in self._group.members:
            awaited = {tensor.name for tensor in job.loads.values()} & set(self._group.held)
            levels[job] = max(
                (finished[name] + (name != job.peak or not self._is_online(job)) for name in awaited),
                default=0,
            )
            finished[job.target] = max(levels[job], finished.get(job.target, 0))
        for space in self._spaces:
            last = max(levels[job] for job in space.jobs)
            levels |= {job: last for job in space.jobs if self._group.members[job].role is not Role.REDUCE}
        return levels

    def _inputs(self, space: _Space) -> dict[str, Buffer]:
        return self._memory.inputs(
            {k: each for k, each in space.loads.items() if each.name not in self._group.held}
        )

    def _strided(self, space: _Space) -> list[Strided]:
        buffers = [*(output.buffer for output in space.outputs.values()), *self._inputs(space).values()]
        return [operands.strided(buffer, space.first.shape) for buffer in buffers]

    def _lay_out(self, space: _Space) -> row_passes.Space:
        """Merges the dimensions of a space, and makes its operands."""
        shape, index, tile, tensors = space.first.shape, self._index, self._tile, self._strided(space)
        paces = lead_strides(space.first)
        others = (dim for dim in reversed(range(len(shape))) if shape[dim] > 1 and dim not in space.row_dims)
        space.column_dims = tuple(sorted(others, key=lambda dim: paces[dim] or math.inf))
        row_sizes, by_row = _merged(shape, space.row_dims, tensors)
        column_sizes, by_column = _merged(shape, space.column_dims, tensors)
        tensors = [t._replace(strides=a + b) for t, a, b in zip(tensors, by_row, by_column, strict=True)]

        # Vectors lie along whichever axis is contiguous in memory, if no vector would cross a dimension's end.
        width = layout.vector_width(row_sizes + column_sizes, tensors) if tensors else 1
        width = min(width, row_layout.ACROSS_UNIT) if self._group.across else width
        row_unit = column_unit = 1
        if self._group.across and row_sizes[0] % width == self._batch % width == 0:
            row_unit = width
        elif not self._group.across and self._group.rows > 1 and column_sizes[0] % width == 0:
            column_unit = width

        def access(tensor: Strided) -> Access:
            slots = layout.stride_slots(tensor, index)
            # Triton gives a short row of weights a layout of its own, unless it takes it for a whole tile.
            if column_unit > 1 and tile.rows > 1 and not any(slots[: len(row_sizes)]) and any(slots):
                slots = (Size(index, 0), *slots[1:])
            along_rows = layout.alignment(tensor, 0, row_unit) if row_unit > 1 else 1
            along_columns = layout.alignment(tensor, len(row_sizes), column_unit) if column_unit > 1 else 1
            return Access(slots, False, along_rows, along_columns)

        for (job, output), tensor in zip(space.outputs.items(), tensors, strict=False):
            space.operands[job] = operands.output_operand(
                output, access(tensor)._replace(evict_first=row_layout.STORE_EVICT)
            )
        is_streamed, call = self._is_streamed(space), space.first.call
        columns = tile.columns if is_streamed else power_of_two(space.columns)
        held = {
            key: self._group.held.index(t.name)
            for key, t in space.loads.items()
            if t.name in self._group.held
        }
        read, steady = {}, list[Operand]()
        for (key, buffer), tensor in zip(
            self._inputs(space).items(), tensors[len(space.outputs) :], strict=True
        ):
            has_rows, has_columns = (
                any(tensor.strides[: len(row_sizes)]),
                any(tensor.strides[len(row_sizes) :]),
            )
            is_steady = not has_rows if self._loops else is_streamed and not has_columns
            if is_steady and not buffer.meta.stream and (row_layout.ACROSS_STEADY or not self._group.across):
                held[key] = len(self._held) + len(steady)
                steady.append(operands.input_operand(call, key, buffer, access(tensor)))
                continue
            if not buffer.meta.stream and all(buffer != other for other, _ in read.values()):
                space.loaded_bytes += tensor.itemsize * tile.rows * (columns if has_columns else 1)
            read[key] = buffer, access(tensor)
        return row_passes.Space(
            BODY=call.body,
            arguments=operands.body_arguments(call, read, held),
            steady=tuple(steady),
            columns=Size(index, space.columns),
            column_divisors=tuple(layout.divisor(each, index) for each in column_sizes[:-1]),
            row_divisors=tuple(layout.divisor(each, index) for each in row_sizes[:-1]),
            ROWS=tile.rows,
            COLUMNS=columns,
            COLUMN_UNIT=column_unit,
            ROW_UNIT=row_unit,
            GROUP=1
            if tile.rows > 1
            else 8
            if column_unit == 1 and is_streamed and self._group.rows > 1
            else column_unit,
            STAGES=row_layout.stages(space.loaded_bytes) if is_streamed else 0,
        )

    def _pass(self, passes: Sequence[Sequence[Job]], index: int) -> row_passes.Pass:
        jobs, members = passes[index], self._group.members
        space = self._space_of[jobs[0]]
        in_order = [job for each in passes for job in each]
        reductions = tuple(
            row_passes.Reduce(
                slot,
                job.values,
                COMBINERS[job.combine],
                job is min(held, key=in_order.index),
                self._is_online(job),
            )
            for job in jobs
            for slot, held in enumerate(self._held)
            if job in held
        )
        outputs = tuple(space.operands[job] for job in jobs if members[job].role is Role.STORE)
        earlier = sum(self._is_streamed(self._space_of[each[0]]) for each in passes[:index])
        return row_passes.Pass(outputs, reductions, self._spaces.index(space), earlier % 2 == 1)

    def _statistic(self, jobs: Sequence[Job]) -> rows.Statistic:
        job, space = jobs[0], self._space_of[jobs[0]]
        stores = (space.operands[job],) if job in space.operands else ()
        dtype = operands.triton_dtype(job.accumulator)
        return rows.Statistic(stores, self._spaces.index(space), dtype, COMBINERS[job.combine].CHECKS)

    def _total(
        self, job: Job, passes: Sequence[Sequence[Job]], programs: int, spaces: Sequence[row_passes.Space]
    ) -> tuple[rows.Total, Job]:
        """Returns where a job's partial sums go, and the job that finishes them."""
        space, shape = self._space_of[job], job.shape
        summed = summed_rows(job, space.row_dims)
        slower, faster = space.row_dims[len(summed) :][::-1], space.column_dims[::-1]
        parts = size(shape, summed) // self._batch * programs
        sizes = (*(shape[dim] for dim in slower), parts, *(shape[dim] for dim in faster))
        partials = self._memory.temporary(job.accumulator, sizes)
        own = strides.expanded(job.view.shape, job.view.strides, shape)
        paces = (*(own[dim] for dim in slower), 0, *(own[dim] for dim in faster))
        kept = tuple(n if pace else 1 for n, pace in zip(sizes, paces, strict=True))
        position = self._spaces.index(space)
        tensor = Strided((1, space.columns), partials.dtype.itemsize, 0)
        align = layout.alignment(tensor, 0, unit) if (unit := spaces[position].COLUMN_UNIT) > 1 else 1
        access = Access((1, Size(self._index, space.columns)), False, 1, align)
        operand = operands.output_operand(
            Output(self._memory.buffer(partials), partials.dtype, (job.values,)), access
        )
        index = next(index for index, jobs in enumerate(passes) if job in jobs)
        total = rows.Total(operand, index, position, operands.triton_dtype(partials.dtype))
        return total, job.finishing(partials, job.view._replace(shape=kept, strides=paces))


def _merged(
    shape: Sequence[int], dims: Sequence[int], tensors: Sequence[Strided]
) -> tuple[list[int], list[Any]]:
    """Merges the dimensions `dims`, in that order, and returns their sizes and each tensor's strides."""
    if not dims:
        return [1], [(0,)] * len(tensors)
    sizes = [shape[dim] for dim in dims]
    order = Strided(strides.dense(sizes, range(len(sizes))), 1, 0)
    along = [tensor._replace(strides=tuple(tensor.strides[dim] for dim in dims)) for tensor in tensors]
    sizes, (_, *merged) = layout.merged(sizes, [order, *along])
    return sizes, [tensor.strides for tensor in merged]
