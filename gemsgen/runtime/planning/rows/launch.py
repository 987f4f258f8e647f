"""Makes the launch of `schedules/rows.py` for a group of jobs: its passes, its statistics and its totals."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...launch.arguments import Launch, Size
from ...schedules import row_passes, rows
from ...schedules.combining import COMBINERS
from ...shapes import strides, varying
from ..core import layout, operands
from ..core.jobs import Job
from ..core.layout import Access, Device, Strided
from ..core.memory import Memory
from ..core.operands import Output
from . import layout as row_layout
from .groups import Duty, RowGroup, size, summed_rows
from .spaces import Setting, SpacePlan, Written


def planned(
    name: str, group: RowGroup, others: Sequence[Job], memory: Memory, device: Device
) -> tuple[Launch, list[Job]]:
    """Returns the launch, and the jobs that add up its partial sums. The `others` come later."""
    return _Planner(group, others, memory).launch(name, device)


class _Planner:
    def __init__(self, group: RowGroup, others: Sequence[Job], memory: Memory) -> None:
        self._group, self._memory = group, memory
        self._spaces: list[SpacePlan] = []
        self._space_of = {job: self._space_for(job) for job in group.members}
        self._totals = self._with_duty(Duty.TOTAL)
        # The jobs of each statistic in registers. A result that is reduced along the rows is held there too.
        # The first job writes the terms of all, so it has to be the one that writes to the statistic itself.
        by_overlap = sorted(group.members, key=lambda job: job.overlaps)
        self._held = [[job for job in by_overlap if job.target == name] for name in group.held]
        self._held += [[job] for job in self._with_duty(Duty.REDUCE) if job.target not in group.held]
        stored = {*memory.stored, *(tensor.name for job in others for tensor in job.loads.values())}
        for space in self._spaces:
            space.write([job for job in self._with_duty(Duty.STORE) if job in space.positions])
        for job in (jobs[0] for jobs in self._held if jobs[0].target in stored):
            self._space_of[job].write([job])

        is_later_pass = any(job.is_later_pass for job in group.members)
        loaded = {tensor.name for job in group.members for tensor in job.loads.values()}
        reads_statistics = any(name in memory.statistics for name in loaded.difference(group.held))
        self._work = row_layout.Work(
            group.rows, group.columns, bool(group.across), is_later_pass, reads_statistics
        )
        self._passes = self._in_passes()
        wide = [space for space in self._spaces if space.columns > 1]
        directions = {
            (b.meta.name, space.varies(t))
            for space in wide
            for b, t in space.inputs().items()
            if b.meta.takes_memory
        }
        itemsizes = [t.itemsize for space in wide for t in space.tensors() if space.varies(t)[1]]
        itemsizes += [job.accumulator.itemsize for job in (*self._totals, *(jobs[0] for jobs in self._held))]
        self._work = self._work._replace(
            loads=sum(how == (True, True) for _, how in directions),
            passes=sum(self._space_of[jobs[0]] in wide for jobs in self._passes),
            picks=any(t.jumps for space in wide for t in space.tensors()),
            has_weights=any(how == (False, True) for _, how in directions),
            has_totals=bool(self._totals),
            stores=any(self._space_of[job] in wide for job in self._with_duty(Duty.STORE)),
            is_heavy=any(job.call.is_heavy for job in group.members),
            itemsize=max([4, *itemsizes]),
        )
        summed = (size(job.shape, summed_rows(job, group.members[job].row_dims)) for job in self._totals)
        self._batch = varying.applied(math.gcd, group.rows, *summed)
        needs = [layout.index_type(space.first.shape, space.tensors()) for space in self._spaces]
        self._index = "i64" if "i64" in needs else "i32"

    def launch(self, name: str, device: Device) -> tuple[Launch, list[Job]]:
        """Takes the first tile that is not too large, and no more programs than can run at once."""
        name = f"{name}_partials_rows" if self._work.is_later_pass else f"{name}_rows"
        tiles, usage = row_layout.tiles(self._work), None
        for attempt in range(len(tiles)) if tiles[1:] or tiles[0].loops else ():
            self._work = self._work._replace(attempt=attempt)
            self._passes = self._in_passes()
            usage = device.usage(self._launch(name, device, None, Memory({}))[0])
            if not (usage and row_layout.is_too_large(tiles[attempt], usage)):
                break
        return self._launch(name, device, usage.resident if usage else None, self._memory)

    def _launch(
        self, name: str, device: Device, resident: int | None, memory: Memory
    ) -> tuple[Launch, list[Job]]:
        """`memory` gets the temporaries for partial sums."""
        work, index, tile = self._work, self._index, row_layout.tile(self._work)
        setting = Setting(work, device, self._batch, index, [jobs[0].target for jobs in self._held])
        spaces, written = zip(*(space.laid_out(setting) for space in self._spaces), strict=True)
        outputs = {job: own for each in written for job, own in each.items()}
        batches = work.rows // self._batch
        programs = row_layout.programs(work, batches, device.processors, resident)
        loaded = sum(space.loaded_bytes(work) for space in self._spaces)
        stages = row_layout.stages(work, device, loaded, self._buffer_bytes()) if tile.loops else 0
        totals = [self._total(job, programs, spaces, memory) for job in self._totals]
        arguments = (
            spaces,
            tuple(self._pass(position, outputs) for position in range(len(self._passes))),
            tuple(self._statistic(jobs[0], outputs) for jobs in self._held),
            tuple(total._replace(TILE=i) for total, _ in totals for i in range(spaces[total.SPACE].TILES)),
            rows.Rows(Size(index, self._batch), Size(index, programs), stages),
        )
        launch = Launch(name, rows.rows, arguments, tile.warps, batches * programs, tile.registers)
        return launch, [job for _, job in totals]

    def _buffer_bytes(self) -> int:
        """What the passes over one tile load. After each store, they load again what they still need."""
        merged: dict[tuple[int, SpacePlan], list[Job]] = {}
        stores = 0
        for jobs in self._passes:
            merged.setdefault((stores, self._space_of[jobs[0]]), []).extend(jobs)
            stores += any(self._group.members[job].duty is Duty.STORE for job in jobs)
        return sum(space.loaded_bytes(self._work, jobs) for (_, space), jobs in merged.items())

    def _with_duty(self, duty: Duty) -> list[Job]:
        return [job for job, member in self._group.members.items() if member.duty is duty]

    def _space_for(self, job: Job) -> SpacePlan:
        row_dims, columns, _ = self._group.members[job]
        for space in self._spaces:
            is_alike = (space.first.shape, space.row_dims) == (job.shape, row_dims)
            if is_alike and space.first.call.body is job.call.body:
                break
        else:
            self._spaces.append(space := SpacePlan(row_dims, columns, self._memory, self._group.held))
        space.add(job)
        return space

    def _position(self, job: Job) -> int:
        return self._spaces.index(self._space_of[job])

    def _is_online(self, job: Job) -> bool:
        return job.peak in self._group.held and self._space_of[job].is_streamed(self._work)

    def _in_passes(self) -> list[list[Job]]:
        """Puts each job in the first pass that has its statistics.

        Stores and totals wait for their space's last pass, as Triton merges no loads across a store.
        """
        levels: dict[Job, int] = {}
        finished: dict[str, int] = {}
        for job in self._group.members:
            awaited = {tensor.name for tensor in job.loads.values()} & set(self._group.held)
            after = (finished[name] + (name != job.peak or not self._is_online(job)) for name in awaited)
            levels[job] = max(after, default=0)
            finished[job.target] = max(levels[job], finished.get(job.target, 0))
        levels |= {
            job: max(map(levels.__getitem__, self._space_of[job].positions))
            for job in self._with_duty(Duty.STORE) + self._totals
        }
        places = {job: (level, self._position(job)) for job, level in levels.items()}
        return [[job for job in places if places[job] == place] for place in sorted(set(places.values()))]

    def _pass(self, position: int, outputs: Mapping[Job, Written]) -> row_passes.Pass:
        jobs, in_order = self._passes[position], [job for each in self._passes for job in each]
        reductions = tuple(
            row_passes.Reduce(
                STATISTIC=slot,
                POSITIONS=self._space_of[job].positions[job],
                COMBINER=COMBINERS[job.combine],
                IS_FIRST=job is min(held, key=in_order.index),
                ONLINE=self._is_online(job),
            )
            for job in jobs
            for slot, held in enumerate(self._held)
            if job in held
        )
        written = [outputs[job] for job in self._with_duty(Duty.STORE) if job in jobs and job in outputs]
        stores = tuple(each.main for each in written), tuple(each.edge for each in written if each.edge)
        earlier = sum(self._space_of[each[0]].is_streamed(self._work) for each in self._passes[:position])
        space = self._position(jobs[0])
        later = (self._position(each[0]) for each in self._passes[position + 1 :])
        return row_passes.Pass(
            *stores, reductions, space, REVERSED=earlier % 2 == 1, CHECKS=space not in later
        )

    def _statistic(self, job: Job, outputs: Mapping[Job, Written]) -> rows.Statistic:
        stores, dtype = (outputs[job].main,) if job in outputs else (), operands.triton_dtype(job.accumulator)
        return rows.Statistic(stores, self._position(job), dtype, COMBINERS[job.combine].CHECKS)

    def _total(
        self, job: Job, programs: int, spaces: Sequence[row_passes.Space], memory: Memory
    ) -> tuple[rows.Total, Job]:
        """Returns where a job's partial sums go, and the job that finishes them."""
        space, shape = self._space_of[job], job.shape
        summed = summed_rows(job, space.row_dims)
        slower, faster = space.row_dims[len(summed) :][::-1], space.column_dims[::-1]
        parts = size(shape, summed) // self._batch * programs
        sizes = (*(shape[dim] for dim in slower), parts, *(shape[dim] for dim in faster))
        partials = memory.temporary(job.accumulator, sizes)
        own = strides.expanded(job.view.shape, job.view.strides, shape)
        view_strides = (*(own[dim] for dim in slower), 0, *(own[dim] for dim in faster))
        view = job.view._replace(
            shape=tuple(n if stride else 1 for n, stride in zip(sizes, view_strides, strict=True)),
            strides=view_strides,
        )

        unit = spaces[self._position(job)].COLUMN_UNIT
        align = (
            layout.alignment(Strided((1, space.columns), partials.dtype.itemsize, 0), 0, unit)
            if unit > 1
            else 1
        )
        output = Output(memory.buffer(partials), partials.dtype, (space.positions[job],))
        operand = operands.output_operand(
            output, Access((1, Size(self._index, space.columns)), False, 1, align)
        )
        position = next(position for position, jobs in enumerate(self._passes) if job in jobs)
        total = rows.Total(operand, position, self._position(job), 0, operands.triton_dtype(partials.dtype))
        return total, job.finishing(partials, view)
