"""Finds the jobs that one launch of `schedules/rows.py` can do together.

The launch has one row for each element of a statistic, in the order of that statistic's memory. A job can
join if some of its dimensions make up exactly those rows, and it needs the statistics of no other row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from ...shapes import strides
from ...shapes.meta import Meta
from ...shapes.strides import Ints
from ..core.jobs import Job
from ..core.memory import Memory
from . import layout

FEWEST_SUMMED_ROWS = 32  # a sum over fewer of the rows would have partial sums nearly as large as its terms
SHORTEST_STRETCH = 32  # a wide row whose elements lie together in shorter stretches is slow to stream
MOST_SINGLES = 2**16  # rows of one element each; more of those need the vectors of a pointwise launch

Dims = tuple[int, ...]


class Duty(Enum):
    """What the launch does with a job's values."""

    STORE = auto()  # writes them element by element
    REDUCE = auto()  # reduces them along each row
    TOTAL = auto()  # sums them down the rows


class Member(NamedTuple):
    row_dims: Dims  # of the job's shape, fastest first; the others are the columns
    columns: int
    duty: Duty


@dataclass
class RowGroup:
    rows: int
    members: dict[Job, Member] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)  # the statistics that stay in registers, in order
    # Jobs that the launch only starts, each with the job that then has to finish it.
    started: dict[Job, Job] = field(default_factory=dict)
    across: bool | None = None  # whether neighbours in memory are in different rows; None if no job says

    @property
    def columns(self) -> int:
        return max((member.columns for member in self.members.values()), default=1)

    def add(self, members: dict[Job, Member]) -> None:
        self.members |= members
        for job, member in members.items():
            if self.across is None and member.columns > 1:
                self.across = job.lies_across(member.row_dims)


def grown(first: Job, pending: Sequence[Job], memory: Memory, overwrites: bool) -> RowGroup | None:
    """The group for the rows of `first`, or None if that job is better spread over more programs.

    `overwrites` says that the call's results may be written to its arguments.
    """
    group = RowGroup(math.prod(first.view.shape))
    anchor = _member(first, group, set(), memory)
    if anchor is None:
        return None
    group.across = first.lies_across(anchor.row_dims) if anchor.columns > 1 else None
    unfinished = {job.target for job in pending}
    while statistic := _next_statistic(group, pending, unfinished, memory):
        group.add(statistic)
        group.held.append(next(iter(statistic)).target)
    for job in pending:
        if job.target in memory.statistics and job not in group.members and job.combine != "stored":
            _reduce_rows_first(job, group, unfinished, memory)
    # If one job of a shape needs another launch, that reads the inputs anyway, and can do the others too.
    written = {job.target for job in pending if _is_written_out(job, group, memory)}
    results = [
        job
        for job in pending
        if (job.target in written or job.target not in memory.statistics)
        and written.isdisjoint(each.name for each in job.loads.values())
    ]
    for shape in dict.fromkeys(job.shape for job in results):
        found = {job: _member(job, group, unfinished, memory) for job in results if job.shape == shape}
        members = {job: member for job, member in found.items() if member}
        if len(members) == len(found) and _can_take(group, members, pending, overwrites):
            group.add(members)
    has_many_singles = group.columns == 1 and group.rows > MOST_SINGLES
    # Only a pointwise launch has tiles for tensors that lie in different orders.
    is_pointwise = has_many_singles and (len(group.members) == 1 or any(map(_transposes, group.members)))
    return group if group.members and not is_pointwise else None


def summed_rows(job: Job, row_dims: Dims) -> Dims:
    """The fastest of the row dimensions, as far as a job sums over all of them."""
    summed = job.reduced_dims
    return row_dims[: next((i for i, dim in enumerate(row_dims) if dim not in summed), len(row_dims))]


def size(shape: Ints, dims: Sequence[int]) -> int:
    return math.prod(shape[dim] for dim in dims)


def _transposes(job: Job) -> bool:
    whole = (each for each in job.tensors if math.prod(each.shape) == math.prod(job.shape))
    return len({tuple(job.moving_dims(each)[:1]) for each in whole}) > 1


def _is_written_out(job: Job, group: RowGroup, memory: Memory) -> bool:
    """Whether the job only stores a value that the rows' statistics go into, for later launches to read."""
    is_stored = job.target in memory.statistics and job.combine == "stored" and not job.index
    return is_stored and any(each.name in group.held for each in job.loads.values())


def _next_statistic(
    group: RowGroup, pending: Sequence[Job], unfinished: set[str], memory: Memory
) -> dict[Job, Member]:
    """The jobs of one more statistic that the group can hold in registers, if there is one."""
    for name, statistic in memory.statistics.items():
        if name not in group.held and name not in memory.started and math.prod(statistic.shape) == group.rows:
            found = {job: _member(job, group, unfinished, memory) for job in pending if job.target == name}
            members = {job: member for job, member in found.items() if member}
            if members and len(members) == len(found) and all(job.combine != "stored" for job in members):
                return members
    return {}


def _reduce_rows_first(job: Job, group: RowGroup, unfinished: set[str], memory: Memory) -> None:
    """Lets the launch start a reduction over several of its rows, if that reads what the rows' passes do."""
    read = next((tensor for tensor in job.loads.values() if tensor.name in group.held), None)
    row_dims = read and _row_dims(read, job.shape, group.rows)
    if not row_dims:
        return
    shape = tuple(n if dim in row_dims else 1 for dim, n in enumerate(job.shape))
    by_row = Meta(job.accumulator, shape, strides.dense(shape, row_dims), job.target)
    member = _member(replace(job, view=by_row), group, unfinished, memory)
    if member and member.columns > 1 and strides.broadcasts(job.view.shape, shape):
        partials = memory.temporary(by_row.dtype, by_row.shape, by_row.strides)
        group.add({replace(job, view=partials, dtype=partials.dtype, overlaps=False): member})
        group.started[job] = job.finishing(partials, job.view)


def _member(job: Job, group: RowGroup, unfinished: set[str], memory: Memory) -> Member | None:
    """How the job would take part in the group, or None if it cannot."""
    awaited = [tensor for tensor in job.loads.values() if tensor.name in unfinished]
    is_statistic = job.target in memory.statistics and not _is_written_out(job, group, memory)
    if job.needs_own_launch or any(each.selection.picked for each in awaited):
        return None
    if is_statistic and job.combine == "stored":
        return None
    tied = [*awaited, *([job.view] if is_statistic or job.is_later_pass else [])]
    alike = [member.row_dims for other, member in group.members.items() if other.shape == job.shape]
    choices = {_row_dims(tensor, job.shape, group.rows) for tensor in tied} or set(alike[:1])
    if any(tensor.name not in group.held for tensor in awaited) or len(choices) != 1:
        return None
    if (row_dims := choices.pop()) is None:
        return None
    columns = math.prod(job.shape) // group.rows
    across = job.lies_across(row_dims)
    if columns > 1 and (group.across == (not across) or not layout.suits(group.rows, columns, across)):
        return None
    if columns > layout.WIDEST and not across and _stretch(job, row_dims) < SHORTEST_STRETCH:
        return None
    summed = job.reduced_dims
    if is_statistic or (summed and summed.isdisjoint(row_dims) and size(job.shape, [*summed]) == columns):
        return Member(row_dims, columns, Duty.REDUCE)
    if not summed:
        return Member(row_dims, columns, Duty.STORE)
    is_long = size(job.shape, summed_rows(job, row_dims)) >= min(FEWEST_SUMMED_ROWS, max(group.rows, 2))
    return Member(row_dims, columns, Duty.TOTAL) if is_long and columns > 1 else None


def _can_take(group: RowGroup, members: dict[Job, Member], pending: Sequence[Job], overwrites: bool) -> bool:
    together = {**group.members, **members}
    if overwrites:  # then each element has to be read by the program that writes it, and by no later launch
        spaces = {(job.shape, member.row_dims) for job, member in together.items()}
        return len(spaces) == 1 and len(together) == len(pending) and not group.started
    sums = sum(member.columns for member in together.values() if member.duty is Duty.TOTAL)
    widest = max(member.columns for member in together.values())
    is_fixed = any(job.is_later_pass for job in together)
    return not sums or (layout.can_total(widest, bool(group.across), sums) and not is_fixed)


def _row_dims(tensor: Meta, shape: Ints, rows: int) -> Dims | None:
    """The dimensions of `shape` along which a tensor of `rows` elements is read in order, if it is."""
    own = strides.expanded(tensor.shape, tensor.strides, shape)
    dims = strides.moving_dims(shape, own)
    in_order = strides.dense(shape, dims)
    is_whole = size(shape, dims) == rows and all(own[dim] == in_order[dim] for dim in dims)
    return tuple(dims) if is_whole else None


def _stretch(job: Job, row_dims: Dims) -> int:
    """How many elements of a row lie in memory before the next row's begin."""
    own = job.lead_strides
    step = min((own[dim] for dim in row_dims if own[dim]), default=math.inf)
    return size(job.shape, [dim for dim, stride in enumerate(own) if dim not in row_dims and stride < step])
