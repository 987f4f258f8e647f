"""Takes a sum of a few picked elements, such as a convolution's taps, as a run of the body for each term.

The gradient of a gather of a few elements from each row is such a sum too, as it compares them with
positions.

The elements then move in vectors across the sums, and a later step gets the sum without a trip through
memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from ...shapes import strides, subdimensions, view_steps
from ...shapes.meta import Meta
from ...shapes.origins import POSITIONS
from ...shapes.view_steps import Slice, View
from . import runs
from .jobs import Job
from .memory import Memory

MOST_TERMS = 9


def unrolled(jobs: Sequence[Job], memory: Memory) -> list[Job]:
    found = [part for job in jobs for part in _by_tap(job)]
    for target in dict.fromkeys(job.target for job in found if _has_few_terms(job)):
        own = [job for job in found if job.target == target]
        parts = [_summed(job) if _has_few_terms(job) else job for job in own]
        is_one = all(
            job.view == own[0].view and job.combine == "sum" and not job.reduced_dims for job in parts
        )
        if is_one and len({job.shape for job in parts}) == 1:
            parts = [runs.added(parts)]
        found = [each for job in found for each in (parts if job is own[0] else [job] * (job not in own))]
        readers = [job for job in found if _reads(job, target)]
        if not parts[1:] and target not in memory.stored and len(readers) == 1:
            if reader := _with_sum(readers[0], parts[0], memory):
                found = [reader if job is readers[0] else job for job in found if job is not parts[0]]
    return found


def _has_few_terms(job: Job) -> bool:
    summed = job.reduced_dims
    return (
        job.combine == "sum"
        and any(each.selection.picked or each.origin is POSITIONS for each in job.loads.values())
        and 1 < math.prod(job.shape[dim] for dim in summed) <= MOST_TERMS
        and summed.isdisjoint(strides.moving_dims(job.shape, job.lead_strides)[:1])
    )


def _summed(job: Job) -> Job:
    cuts = product(*(_each_along(job, dim) for dim in sorted(job.reduced_dims)))
    return replace(runs.added([job.within(each) for each in cuts]), slices=job.slices)


def _by_tap(job: Job) -> list[Job]:
    """Cuts a long sum for each tap, as the gradient of a weight is, so that the taps share their loads."""
    for position in (each for each in job.tensors if each.origin is POSITIONS):
        dims = job.moving_dims(position)
        kept = [dim for dim in dims if dim not in job.reduced_dims]
        is_table = any(each.selection.picked for each in job.loads.values())
        is_long = math.prod(job.shape[dim] for dim in job.reduced_dims) > MOST_TERMS and job.combine == "sum"
        if is_table and is_long and len(dims) > len(kept) == 1 and job.shape[kept[0]] <= MOST_TERMS:
            parts = (job.within((each,)) for each in _each_along(job, kept[0]))
            return [replace(each, call=each.call._replace(), slices=job.slices) for each in parts]
    return [job]


def _each_along(job: Job, dim: int) -> list[Slice]:
    return [Slice(len(job.shape) - 1 - dim, start, 1) for start in range(job.shape[dim])]


def _reads(job: Job, target: str) -> dict[str, Meta]:
    return {name: each for name, each in job.loads.items() if each.name == target}


def _with_sum(reader: Job, summed: Job, memory: Memory) -> Job | None:
    """The job that takes the sum itself, or None if that would repeat work or cost the job its schedule."""
    read, *others = _reads(reader, summed.target).values()
    whole = memory.statistics[summed.target]
    is_plain = reader.combine in ("sum", "stored") and not (reader.reduced_dims or reader.index)
    if others or not is_plain or read.shape != reader.shape or read.selection.picked or summed.view != whole:
        return None
    # The steps have to tell all of the view, and the terms may have no further dimensions of size 1.
    if view_steps.replayed(whole, read.selection.steps) != read or summed.shape != whole.shape:
        return None
    try:
        loads = {
            key: view_steps.applied(each, View(whole.shape, read.selection.steps))
            for key, each in summed.loads.items()
        }
    except RuntimeError:  # random numbers have no such view
        return None
    if any(subdimensions.is_ragged(each) or each.selection.source for each in loads.values()):
        return None
    first, second = runs.in_one_call([replace(summed, loads=loads), reader])
    (name,) = _reads(second, summed.target)
    own = (
        run._replace(
            sources={key: first.values if each == name else each for key, each in run.sources.items()}
        )
        for run in second.call.runs
    )
    loads = {key: each for key, each in (*first.loads.items(), *second.loads.items()) if key != name}
    return replace(second, call=second.call._replace(runs=tuple(own)), loads=loads)
