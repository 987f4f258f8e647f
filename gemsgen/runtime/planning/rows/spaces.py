"""The spaces of a launch of `schedules/rows.py`: the jobs of one shape, and how a tile lies in that shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...launch.arguments import Size
from ...schedules import row_passes
from ...schedules.access import ABSENT, Operand
from ...shapes.meta import Meta
from ..call import Call
from ..core import layout, operands
from ..core.jobs import Job, agree
from ..core.layout import Access, Device, Strided, power_of_two
from ..core.memory import Memory
from ..core.operands import Buffer, Output
from . import layout as row_layout, vectors


class Setting(NamedTuple):
    """What all the spaces of a launch share."""

    work: row_layout.Work
    device: Device
    batch: int  # the rows of one batch
    index_type: str
    statistics: Sequence[str]  # the name of each value that the launch holds, other than steady inputs


class Written(NamedTuple):
    """The operands by which a launch writes an output."""

    main: Operand
    edge: Operand | None  # for the space's `Edge`, if it has one


@dataclass(eq=False)
class SpacePlan:
    row_dims: tuple[int, ...]
    columns: int
    memory: Memory
    held: Sequence[str]  # the statistics that are in registers
    # The body runs once for each of these sets of loads. Jobs that disagree on a parameter need two.
    runs: list[tuple[Call, dict[str, Meta]]] = field(default_factory=list)
    positions: dict[Job, tuple[int, ...]] = field(default_factory=dict)  # of each job's values, over all runs
    outputs: dict[Job, Output] = field(default_factory=dict)

    @property
    def first(self) -> Job:
        return next(iter(self.positions))

    @property
    def column_dims(self) -> list[int]:
        """The dimensions that make up the columns, fastest first."""
        shape, lead = self.first.shape, self.first.lead_strides
        others = (dim for dim in reversed(range(len(shape))) if shape[dim] > 1 and dim not in self.row_dims)
        return sorted(others, key=lambda dim: lead[dim] or math.inf)

    def add(self, job: Job) -> None:
        fitting = (
            i for i, (call, loads) in enumerate(self.runs) if call is job.call and agree(loads, job.loads)
        )
        if (run := next(fitting, len(self.runs))) == len(self.runs):
            self.runs.append((job.call, {}))
        self.runs[run][1].update(job.loads)
        first = sum(len(call.runs) * call.run_length for call, _ in self.runs[:run])
        self.positions[job] = tuple(first + value for value in job.values)

    def write(self, jobs: Sequence[Job]) -> None:
        """Gives jobs of one pass their outputs. Of those that fill whole words together, one writes all."""
        own = [self.memory.output(job)._replace(values=(self.positions[job],)) for job in jobs]
        self.outputs |= {jobs[index]: output for index, output in operands.interleaved(own).items()}

    def inputs(self) -> dict[Buffer, Strided]:
        """The tensors that it reads from memory."""
        tensors = (
            tensor for _, loads in self.runs for tensor in loads.values() if tensor.name not in self.held
        )
        return {
            buffer: operands.strided(buffer, self.first.shape) for buffer in map(self.memory.input, tensors)
        }

    def tensors(self) -> list[Strided]:
        """Its outputs, and then its inputs."""
        written = (operands.strided(output.buffer, self.first.shape) for output in self.outputs.values())
        return [*written, *self.inputs().values()]

    def varies(self, tensor: Strided) -> tuple[bool, bool]:
        """Whether a tensor differs from row to row, and from column to column."""
        by_row, by_column = (
            any(tensor.strides[d] for d in dims) for dims in (self.row_dims, self.column_dims)
        )
        return by_row or bool(tensor.jumps), by_column or bool(tensor.jumps)

    def is_streamed(self, work: row_layout.Work) -> bool:
        tile = row_layout.tile(work)
        return tile.is_streamed and self.columns > (
            1 if work.is_later_pass or work.rows == 1 else tile.columns
        )

    def loaded_bytes(self, work: row_layout.Work, jobs: Sequence[Job] = ()) -> int:
        """What one step of a loop loads for some of the space's jobs, or by default for all."""
        rows, columns = row_layout.tile(work).rows, math.prod(self._tiles(work))
        read = {tensor.name for job in jobs or self.positions for tensor in job.loads.values()}
        changing = (
            t
            for buffer, t in self.inputs().items()
            if buffer.meta.name in read and buffer.meta.takes_memory and not self._is_steady(t, work)
        )
        return sum(tensor.itemsize * rows * (columns if self.varies(tensor)[1] else 1) for tensor in changing)

    def laid_out(self, setting: Setting) -> tuple[row_passes.Space, dict[Job, Written]]:
        """Returns the kernel's description of the space, and the operands for each of its outputs."""
        work, index, tensors = setting.work, setting.index_type, self.tensors()
        row_sizes, by_row = layout.merged_dims(self.first.shape, self.row_dims, tensors)
        column_sizes, by_column = layout.merged_dims(self.first.shape, self.column_dims, tensors)
        merged = [t._replace(strides=a + b) for t, a, b in zip(tensors, by_row, by_column, strict=True)]
        tile, is_streamed, (count, columns) = row_layout.tile(work), self.is_streamed(work), self._tiles(work)
        chosen = vectors.chosen(
            row_sizes, column_sizes, merged, work, setting.batch, tile if is_streamed else None
        )
        is_loaded = [False] * len(self.outputs) + [each.meta.takes_memory for each in self.inputs()]
        accesses = [chosen.access(*pair, tile, index) for pair in zip(merged, is_loaded, strict=True)]
        written, arguments, steady = self._operands(setting, accesses)
        unit, is_long, loaded = chosen.column_unit, is_streamed and work.rows > 1, self.loaded_bytes(work)
        space = row_passes.Space(
            BODY=self.first.call.body,
            arguments=arguments,
            steady=steady,
            columns=Size(index, self.columns),
            column_divisors=tuple(layout.divisor(size, index) for size in column_sizes[:-1]),
            row_divisors=tuple(layout.divisor(size, index) for size in row_sizes[:-1]),
            edge=ABSENT,
            ROWS=tile.rows,
            COLUMNS=columns,
            TILES=count,
            COLUMN_UNIT=unit,
            ROW_UNIT=chosen.row_unit,
            GROUP=1 if tile.rows > 1 else 8 if is_long and unit == 1 else unit,
            STAGES=row_layout.stages(work, setting.device, loaded, loaded) if is_streamed else 0,
        )
        at_edge: Sequence[Operand | None] = [None] * len(written)
        if lead := chosen.lead:
            at_edge, arguments, _ = self._operands(
                setting, [each._replace(column_align=1) for each in accesses]
            )
            plain = space._replace(arguments=arguments, steady=(), COLUMN_UNIT=1, GROUP=1)
            *steps, start = (Size(index, n) for n in (*lead.strides[:-1], lead.misalignment // lead.itemsize))
            edge = row_passes.Edge(plain._replace(COLUMNS=columns // unit), tuple(steps), start)
            space = space._replace(edge=edge)
        return space, dict(zip(self.outputs, map(Written, written, at_edge), strict=True))

    def _operands(
        self, setting: Setting, accesses: Sequence[Access]
    ) -> tuple[list[Operand], Any, tuple[Operand, ...]]:
        """The operands of the outputs, and then what `_arguments` returns. `accesses` are for `tensors`."""
        # A result should not push out of the cache what the rows' later passes will read again.
        hint = self.is_streamed(setting.work) and setting.work.passes > 1
        hinted = (each._replace(evict_first=hint) for each in accesses)
        read = dict(zip(self.inputs(), accesses[len(self.outputs) :], strict=True))
        return list(map(operands.output_operand, self.outputs.values(), hinted)), *self._arguments(
            setting, read
        )

    def _arguments(self, setting: Setting, accesses: dict[Buffer, Access]) -> tuple[Any, tuple[Operand, ...]]:
        """The arguments of the body's runs, and the inputs that are loaded before the loop."""
        inputs, steady, runs = self.inputs(), dict[Any, Operand](), []
        for call, loads in self.runs:
            given: dict[str, operands.Source] = {}
            for name, tensor in loads.items():
                if tensor.name in self.held:
                    given[name] = setting.statistics.index(tensor.name)
                elif not tensor.takes_memory or not self._is_steady(
                    inputs[self.memory.input(tensor)], setting.work
                ):
                    given[name] = (buffer := self.memory.input(tensor)), accesses[buffer]
                else:
                    key = (buffer := self.memory.input(tensor)), call.load(name).conversions
                    steady.setdefault(key, operands.input_operand(call, name, buffer, accesses[buffer]))
                    given[name] = len(setting.statistics) + list(steady).index(key)
            runs.append((call, given))
        return operands.body_arguments(*runs), tuple(steady.values())

    def _is_steady(self, tensor: Strided, work: row_layout.Work) -> bool:
        by_row, by_column = self.varies(tensor)
        if work.loads > 2 and by_column and row_layout.tile(work).rows == 1:
            return False  # there are no registers to spare
        return not by_row if row_layout.tile(work).loops else self.is_streamed(work) and not by_column

    def _tiles(self, work: row_layout.Work) -> tuple[int, int]:
        """How many tiles side by side a program has at once, and the columns of each."""
        tile = row_layout.tile(work)
        if self.is_streamed(work):
            return 1, tile.columns
        columns = min(tile.columns, power_of_two(self.columns))
        return -(-self.columns // columns), columns
