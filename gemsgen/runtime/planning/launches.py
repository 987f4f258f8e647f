"""Hands each job to a schedule, and puts the launches in order.

The statistics come first, the largest first. A launch of `rows` takes a statistic if it can, together with
all the jobs that can follow in the same rows. Any other job goes to `scattered`, to `summed` or to a
pointwise schedule.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..launch.arguments import Launch, TorchCall
from ..schedules import passes
from ..schedules.combining import COMBINERS
from ..shapes.meta import Meta
from .call import Reread
from .core import jobs, runs
from .core.jobs import Job
from .core.layout import Device
from .core.memory import Memory
from .pointwise import launch as pointwise
from .summed import launch as summed

MOST_FINISHED = 4  # sums whose partial results one launch adds up; the running totals of each take registers


def planned(
    name: str,
    pending: Sequence[Job],
    memory: Memory,
    device: Device,
    overwrites: bool = False,
    halves: Mapping[Meta, Meta] = {},
) -> list[Launch | TorchCall]:
    """The launches that do the jobs. `memory` gets the temporaries that the launches need.

    `overwrites` says that a job's target may be an argument. `halves` are as `pieces.jobs_of` returns them.
    """
    zeroing = [pointwise.of_pass(f"{name}_zeros", passes.zeros, memory, each, {}) for each in memory.zeroed]
    launches = [*zeroing, *_Scheduler(name, pending, memory, device, overwrites).run()]
    for temporary, half in halves.items():
        launches.append(pointwise.of_pass(f"{name}_round", passes.copy, memory, half, {"source": temporary}))
    return launches


class _Scheduler:
    def __init__(
        self, name: str, pending: Sequence[Job], memory: Memory, device: Device, overwrites: bool
    ) -> None:
        self._name, self._memory, self._device, self._overwrites = name, memory, device, overwrites
        self._pending, self._launches = list(pending), list[Launch | TorchCall]()
        self._has_statistics = any(job.call.statistics for job in pending)
        self._rereads = 0  # counts the launches of `summed` whose inputs a later launch reads again

    def run(self) -> list[Launch | TorchCall]:
        while self._pending:
            self._launch_next()
            self._combine_overlaps()
        return self._launches

    def _launch_next(self) -> None:
        memory, unfinished = self._memory, {job.target for job in self._pending}
        ready = [job for job in self._pending if unfinished.isdisjoint(t.name for t in job.loads.values())]
        firsts = {job.target: job for job in reversed(self._pending)}
        ready = [job for job in ready if not job.follows or firsts[job.target] is job]
        urgent = [job for job in ready if job.target in memory.statistics]
        first = max(urgent, key=lambda job: math.prod(job.shape)) if urgent else ready[0]
        if self._has_statistics and (urgent or first.is_later_pass) and self._took_rows(first):
            return
        if jobs.ALONG in first.loads:
            return self._along_rows(first)
        if first.scatters:
            from .scattered import launch as scattered

            self._pending.remove(first)
            self._launches += scattered.planned(self._name, first, memory)
            return
        # A result may overwrite an argument, so the result then waits until no statistic reads the argument.
        together = _sharing(first, urgent if urgent and self._overwrites else ready)
        self._pending = [job for job in self._pending if job not in together]
        if first.terms is None:
            self._launches += pointwise.by_shape(self._name, together, memory)
        else:
            place, together = together.index(first), runs.in_one_call(together)
            self._reduce(together[place], together)

    def _took_rows(self, first: Job) -> bool:
        """Adds a launch of `rows` for the job and for all that can join it, unless its rows do not suit."""
        from .rows import groups, launch as rows

        if group := groups.grown(first, self._pending, self._memory, self._overwrites):
            self._pending = [group.started.get(job, job) for job in self._pending if job not in group.members]
            self._add(*rows.planned(self._name, group, self._pending, self._memory, self._device))
        return group is not None

    def _along_rows(self, first: Job) -> None:
        """Adds the launches for a scan or a top-k."""
        from .ordered import launch as ordered

        if first.combine == "topk":
            self._pending.remove(first)
            return self._add(ordered.ranked(self._name, first, self._memory))
        following = [] if self._overwrites else ordered.followers(first, self._pending)
        self._pending = [job for job in self._pending if job is not first and job not in following]
        is_read = any(each.name == first.target for job in self._pending for each in job.loads.values())
        is_stored = is_read or first.target in self._memory.stored
        self._launches += ordered.scanned(self._name, first, following, is_stored, self._memory, self._device)

    def _reduce(self, first: Job, together: Sequence[Job]) -> None:
        """Adds the launches for jobs whose terms have one shape. A job with a smaller view reduces them."""
        inputs = self._memory.inputs(jobs.loads_of(together))
        pending = [job for job in together if job.reduced_dims or _acts_on_terms(job)]
        written = [job for job in together if job not in pending]
        whole = list(map(self._memory.output, written))
        if whole and not pending:
            self._add(pointwise.planned(self._name, first.call, first.shape, inputs, whole, is_long=True))
        names = {buffer.meta.name for buffer in inputs.values()} - self._memory.statistics.keys()
        is_read_again = any(tensor.name in names for job in self._pending for tensor in job.loads.values())
        while pending:
            # Sums with no reduced dimension in common, such as row sums and column sums, take a launch each.
            common, totals = pending[0].reduced_dims, [pending[0]]
            for job in pending[1:]:
                if common & job.reduced_dims:
                    common = common & job.reduced_dims
                    totals.append(job)
            rereads = self._rereads if is_read_again else None
            self._add(*summed.planned(self._name, first, inputs, whole, totals, self._memory, rereads))
            self._rereads += is_read_again and not first.is_later_pass
            pending, whole = [job for job in pending if job not in totals], []
        for job in written if Reread in map(type, first.call.inputs.values()) else ():
            from .core import rereading

            self._pending = rereading.after(job, self._pending, self._memory)

    def _combine_overlaps(self) -> None:
        """Adds the overlapping pieces to each target whose other pieces have all been written."""
        memory, unfinished = self._memory, {job.target for job in self._pending}
        for target in [each for each in memory.overlaps if each not in unfinished]:
            for job, addend in memory.overlaps.pop(target):
                name, loads = f"{self._name}_overlap", {"total": job.view, "addend": addend}
                pair = COMBINERS[job.combine].PAIR
                self._add(pointwise.of_pass(name, passes.combine, memory, job.view, loads, PAIR=pair))

    def _add(self, launch: Launch, later: Sequence[Job] = ()) -> None:
        """`later` are the jobs that finish the launch's partial results."""
        self._launches.append(launch)
        self._pending += later


def _sharing(first: Job, ready: Sequence[Job]) -> list[Job]:
    """The jobs that the launches for `first` can do."""
    alike = [job for job in ready if job is first or _is_alike(first, job)]
    if first.is_later_pass:
        return [first, *(job for job in alike if job.is_later_pass and job is not first)][:MOST_FINISHED]
    together, loads = [], {id(first.call): dict(first.loads)}
    for job in alike:
        own = loads.setdefault(id(job.call), {})
        if job.call.body is first.call.body and job.slices == first.slices and jobs.agree(own, job.loads):
            together.append(job)
            own |= job.loads
    return together


def _is_alike(first: Job, job: Job) -> bool:
    """Whether one schedule suits both jobs. A pointwise launch stores values as they are."""
    is_plain = (job.combine in ("sum", "stored") and not job.scatters) or bool(job.reduced_dims)
    is_plain &= jobs.ALONG not in job.loads
    return is_plain and (job.terms and job.shape) == (first.terms and first.shape)


def _acts_on_terms(job: Job) -> bool:
    """Whether a job's reduction has work to do even on a single term, which a pointwise launch would skip."""
    combiner = COMBINERS[job.combine]
    return bool(combiner.EXPONENTIATES or combiner.CHECKS)
