"""Sums a scattered job's terms first along the dimensions in which neither its index nor its result moves.

In `x * w[index, None]`, each row of terms goes to one element of the gradient of `w`. Only the sums of the
rows then have to be sorted.
"""

from __future__ import annotations

from dataclasses import replace

from ...shapes import meta, strides
from ...shapes.meta import Meta
from ..core.jobs import Job
from ..core.memory import Memory

SUMS = "sums:"  # the key in `Job.loads` of the sums, which the job then scatters in the place of its values


def with_fewest(job: Job, memory: Memory) -> list[Job]:
    """The job for the sums, if there are any to take, and the job that scatters."""
    if not job.scatters:
        return [job]
    steering = job.index_loads
    steps = [strides.expanded(each.shape, each.strides, job.shape) for each in (job.view, *steering.values())]
    shape = tuple(size if any(own) else 1 for size, *own in zip(job.shape, *steps, strict=True))
    if shape == job.shape or job.terms is None:
        return [job]

    def narrowed(tensor: Meta) -> Meta:
        pairs = zip(tensor.shape, shape[len(shape) - len(tensor.shape) :], strict=True)
        return tensor._replace(shape=tuple(1 if size == 1 else own for own, size in pairs))

    name = f"sums {len(memory.statistics)}"
    sums = memory.statistics[name] = meta.contiguous(Meta(job.accumulator, shape, shape, name))
    loads = {key: narrowed(each) for key, each in steering.items()} | {SUMS: sums}
    return [
        replace(job, view=sums, dtype=sums.dtype, index=(), overlaps=False),
        replace(job, loads=loads, terms=narrowed(job.terms), view=narrowed(job.view)),
    ]
