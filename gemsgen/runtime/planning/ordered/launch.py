"""Makes the launches of `schedules/ordered.py`, and chooses their tiles by rule."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...launch.arguments import TYPES, Launch, Pointer, Size
from ...schedules import ordered
from ...schedules.combining import COMBINERS
from ...shapes import subdimensions
from ...shapes.meta import Meta
from ..core import jobs, layout, operands
from ..core.jobs import ALONG, Job
from ..core.layout import WARP, Access, Device, Strided, power_of_two
from ..core.memory import Memory
from ..core.operands import Buffer

FEWEST_STEPS = 4  # of a part of a row
PROGRAMS_EACH = 8  # for a multiprocessor, if rows are cut into parts
# With a vector of rows for each of this many threads, a thread can take its rows one term at a time.
BUSY_THREADS = 2**16
STAGES = 3


@dataclass
class _Rows:
    """A job's dimensions as rows and columns, with the tensors' strides along those."""

    row_sizes: list[int]
    column_sizes: list[int]
    tensors: list[Strided]
    index: str
    row_unit: int
    column_unit: int
    is_across: bool  # neighbours in memory are in different rows

    @property
    def count(self) -> int:
        return math.prod(self.row_sizes)

    @property
    def width(self) -> int:
        return math.prod(self.column_sizes)

    def grid(self, job: Job, rows: int, columns: int) -> ordered.Ordered:
        return ordered.Ordered(
            rows=Size(self.index, self.count),
            columns=Size(self.index, self.width),
            row_divisors=tuple(layout.divisor(size, self.index) for size in self.row_sizes[:-1]),
            column_divisors=tuple(layout.divisor(size, self.index) for size in self.column_sizes[:-1]),
            POSITION=job.values[0],
            ROWS=rows,
            COLUMNS=columns,
            ROW_UNIT=self.row_unit,
            COLUMN_UNIT=self.column_unit,
        )

    def accesses(self) -> list[Access]:
        first = len(self.row_sizes)
        return [
            Access(
                layout.stride_slots(each, self.index),
                False,
                layout.alignment(each, 0, self.row_unit),
                layout.alignment(each, first, self.column_unit),
            )
            for each in self.tensors
        ]


def _laid_out(job: Job, buffers: Sequence[Buffer]) -> _Rows:
    shape, columns = job.shape, job.moving_dims(job.loads[ALONG])
    lead = job.lead_strides
    others = (dim for dim in reversed(range(len(shape))) if shape[dim] > 1 and dim not in columns)
    rows = sorted(others, key=lambda dim: lead[dim] or math.inf)
    tensors = [operands.strided(each, shape) for each in buffers]
    (row_sizes, by_row), (column_sizes, by_column) = (
        layout.merged_dims(shape, dims, tensors) for dims in (rows, columns)
    )
    merged = [each._replace(strides=a + b) for each, a, b in zip(tensors, by_row, by_column, strict=True)]
    width, is_across = layout.vector_width(shape, tensors), job.lies_across(tuple(rows))
    units = (
        (layout.unit_of(width, row_sizes[0]), 1) if is_across else (1, layout.unit_of(width, column_sizes[0]))
    )
    return _Rows(row_sizes, column_sizes, merged, layout.index_type(shape, tensors), *units, is_across)


def _inputs(together: Sequence[Job], memory: Memory) -> dict[str, Buffer]:
    loads = jobs.loads_of(together).items()
    return memory.inputs(
        {name: each for name, each in loads if name != ALONG and each.name != together[0].target}
    )


def _arguments(
    job: Job, inputs: Mapping[str, Buffer], accesses: Sequence[Access], held: Sequence[str] = ()
) -> Any:
    read: dict[str, operands.Source] = dict(
        zip(inputs, zip(inputs.values(), accesses, strict=True), strict=True)
    )
    return operands.body_arguments((job.call, read | dict.fromkeys(held, 0)))


def followers(scan: Job, pending: Sequence[Job]) -> list[Job]:
    """The jobs that need each element of the scan just where the scan's launch has it in registers."""
    found, unfinished = list[Job](), {job.target for job in pending}

    def is_held(tensor: Meta) -> bool:
        return tensor.selecting(steps=()) == scan.view.selecting(steps=())

    for job in pending:
        awaited = [each for each in job.loads.values() if each.name in unfinished]
        is_plain = job.combine == "sum" and not (job.reduced_dims or job.index) and job.shape == scan.shape
        if is_plain and awaited and all(map(is_held, awaited)) and job.call is scan.call:
            found += [job] * jobs.agree(jobs.loads_of([scan, *found]), job.loads)
    return found


def scanned(
    name: str, job: Job, following: Sequence[Job], is_stored: bool, memory: Memory, device: Device
) -> list[Launch]:
    """`is_stored` says that the scan itself is written, and not only what the `following` jobs make of it."""
    written = [memory.output(each) for each in (*following, *[job] * is_stored)]
    inputs = _inputs([job, *following], memory)
    rows = _laid_out(job, [*(each.buffer for each in written), *inputs.values()])
    accesses = rows.accesses()
    held = [key for key, each in jobs.loads_of(following).items() if each.name == job.target]
    arguments = _arguments(job, inputs, accesses[len(written) :], held)
    stores = tuple(map(operands.output_operand, written, accesses))

    if not rows.is_across:
        columns = min(power_of_two(rows.width), 4096)
        height, warps = max(1, 1024 // columns), 4 if columns < 2048 else 8
    elif rows.count >= BUSY_THREADS * rows.row_unit:
        height, columns, warps = 4 * WARP * rows.row_unit, 1, 4
    else:
        height = min(power_of_two(rows.count), 8 * rows.row_unit)
        columns, warps = 4 * WARP * 8 // height, 4
    tiles, steps = -(-rows.count // height), -(-rows.width // columns)
    wanted = (
        min(steps // FEWEST_STEPS, PROGRAMS_EACH * device.processors // tiles)
        if tiles < device.processors
        else 1
    )
    steps_each = -(-steps // max(wanted, 1))
    parts = -(-steps // steps_each)
    totals: Pointer | int = 0
    if parts > 1:
        temporary = memory.temporary(job.accumulator, (rows.count, parts))
        totals = Pointer("*" + TYPES[temporary.dtype], temporary.name)
    # The tiles of all stages but one wait in shared memory, beside one through which threads exchange values.
    loaded = sum(each.meta.dtype.itemsize for each in inputs.values() if each.meta.takes_memory)
    room = device.shared_bytes // (height * columns) - 2 * job.accumulator.itemsize
    stages = min(STAGES, 1 + max(room, 0) // max(loaded * (2 if following else 1), 1))
    scan = ordered.Scan(
        parts=Size(rows.index, parts),
        steps=Size(rows.index, steps_each),
        totals=totals,
        COMBINER=COMBINERS[job.combine],
        DTYPE=operands.triton_dtype(job.accumulator),
        REVERSED=job.is_reversed,
        STAGES=stages if steps > 1 else 1,
    )

    def launch(label: str, scan: ordered.Scan) -> Launch:
        own = job.call.body, arguments, stores[: len(following)], stores[len(following) :], scan
        return Launch(
            f"{name}_{label}", ordered.scanned, (*own, rows.grid(job, height, columns)), warps, tiles * parts
        )

    return [
        *([launch("partials_scanned", scan._replace(ONLY_TOTALS=True))] if totals else []),
        launch("scanned", scan),
    ]


def ranked(name: str, job: Job, memory: Memory) -> Launch:
    (picked,), inputs = job.view.selection.picked, _inputs([job], memory)
    output = memory.output(replace(job, view=job.view.selecting(picked=())))
    rows = _laid_out(job, [output.buffer, *inputs.values()])
    access, *accesses = rows.accesses()
    slots = (
        *access.strides[: len(rows.row_sizes)],
        Size(rows.index, subdimensions.table(job.view).strides[0]),
    )
    result = operands.output_operand(output, Access(slots, False, 1, 1))
    columns = power_of_two(rows.width)
    height, warps = max(1, 512 // columns), min(16, max(1, columns // 512))
    options = Size("i32", picked.size), power_of_two(max(picked.size, 1)), not job.is_reversed
    arguments = (
        job.call.body,
        _arguments(job, inputs, accesses),
        result,
        *options,
        rows.grid(job, height, columns),
    )
    return Launch(f"{name}_ranked", ordered.ranked, arguments, warps, -(-rows.count // height))
