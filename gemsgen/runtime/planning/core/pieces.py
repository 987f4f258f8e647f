"""Breaks a `Call` into jobs, one for each piece of a result or of a statistic.

A result has several pieces if it comes from a `cat`, or if it is the gradient of an argument that the formula
reads in several ways, as it reads the two halves of `x.chunk(2)`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...shapes import meta, overlap, strides, view_steps
from ...shapes.meta import Meta
from ..call import Call
from . import dependencies, jobs
from .jobs import Job
from .memory import Memory


def jobs_of(call: Call, targets: Mapping[int, Meta], memory: Memory) -> tuple[list[Job], dict[Meta, Meta]]:
    """Returns a call's jobs, each after those that it reads. `targets` has a tensor for each wanted result.

    Overlapping pieces of a half are added up in a float32 temporary, so that the sum is rounded once. The
    second value gives, for each such temporary, the result that the temporary has to be copied to.
    """
    targets, halves = dict(targets), {}
    for index, statistic in enumerate(call.statistics, len(call.results)):
        if statistic.meta is not None:
            targets[index] = memory.statistics[statistic.meta.name] = meta.as_computed(statistic.meta)
    found = _pieces(call, targets, memory)
    for index, half in targets.items():
        if half.dtype in meta.NARROW and any(job.overlaps and job.target == half.name for job in found):
            order = strides.dense_like(half.shape, half.strides)
            targets[index] = memory.temporary(half.dtype, half.shape, order, f"unrounded {half.name}")
            halves[targets[index]] = half
    if halves:
        widened = {temporary.name: temporary.dtype for temporary in halves}
        found = [replace(j, dtype=widened.get(j.target, j.dtype)) for j in _pieces(call, targets, memory)]
    found = _needed(found, memory)
    if _have_subdimensions(found):
        from . import views

        found = views.with_plain_strides(found)
        found = [job.squeezed() for job in found] if call.statistics and not call.projections() else found
    if not call.projections() and any(
        job.view.selection.steps for job in found if job.target in memory.statistics
    ):
        from . import parts

        found = parts.with_split_statistics(found, memory)

    loaded = {each.name for job in found for each in job.loads.values()}
    for index, target in targets.items():
        written = sum(math.prod(j.view.shape) for j in found if j.target == target.name and not j.overlaps)
        if (target.name in loaded or target.name in memory.stored) and written != math.prod(target.shape):
            memory.buffer(target)
            memory.fills[target.name] = jobs.identity(call.computed[index].combine, target.dtype)
    return sorted(found, key=lambda job: job.target not in memory.statistics), halves


def can_replace(call: Call, result: int, argument: str) -> bool:
    """Whether a result can overwrite an argument, as each element is read only where it is written."""
    destinations = [each for each in call.destinations() if each.result < len(call.results)]
    shapes = {view_steps.replayed(call.results[each.result].meta, each.steps).shape for each in destinations}
    written = [each.steps for each in destinations if each.result == result]
    read = (source.selection.steps for source in call.tensors().values() if source.name == argument)
    return len(shapes) == 1 and all(steps in written for steps in read)


def _pieces(call: Call, targets: Mapping[int, Meta], memory: Memory) -> list[Job]:
    """A job for each piece that has something to write, in the order of the body's values."""
    loads = _indexed(call.tensors(), memory)
    has_spaces = call.statistics or any(result.terms for result in call.results)
    needs = dependencies.of(call) if has_spaces or call.projections() else None
    found = []
    for value, index, steps, terms in call.destinations():
        view, result = view_steps.replayed(targets[index], steps), call.computed[index]
        # A reduction has no terms if it is empty, or if this launch's incoming gradients do not reach it.
        has_terms = terms is None or (0 not in terms.shape and strides.broadcasts(view.shape, terms.shape))
        if has_terms and 0 not in view.shape:
            own = {name: each for name, each in loads.items() if not needs or name in needs[value].names}
            dtype = result.meta.dtype if index < len(call.results) else view.dtype
            terms, peak = terms and view_steps.like_eagers(terms, ()), result.peak.name if result.peak else ""
            found.append(Job(call, own, (value,), terms, view, dtype, result.combine, peak))
    have_two_views = len({(j.target, j.view.selection.steps) for j in found}) > len({j.target for j in found})
    if have_two_views or _have_subdimensions(found):
        from . import views

        found = views.without_ragged(views.cut_alike(found) if needs else found, memory.statistics)
    return _joined(found)


def _indexed(tensors: Mapping[str, Meta], memory: Memory) -> dict[str, Meta]:
    """The loads that a kernel indexes. Random numbers count even if their key is passed by value."""
    found = {}
    for name, tensor in tensors.items():
        if tensor.name in memory.statistics:
            found[name] = tensor._replace(dtype=memory.statistics[tensor.name].dtype)
        elif tensor.name in memory.stored or not tensor.takes_memory:
            found[name] = tensor
    return found


def _have_subdimensions(found: Sequence[Job]) -> bool:
    return any(each.selection.subdimensions for job in found for each in (job.view, *job.loads.values()))


def _joined(found: Sequence[Job]) -> list[Job]:
    """Makes one job of those whose values can be added in registers, and marks the others that overlap."""
    joined: list[Job] = []
    for job in found:
        earlier = [other for other in joined if other.target == job.target]
        for other in earlier if job.combine == "sum" else ():
            if _elements(other) == _elements(job) and jobs.agree(other.loads, job.loads):
                other.values, other.loads = other.values + job.values, {**other.loads, **job.loads}
                break
        else:
            is_apart = all(overlap.are_disjoint(o.view, job.view) for o in earlier if not o.overlaps)
            joined.append(replace(job, overlaps=not is_apart))
    return joined


def _elements(job: Job) -> tuple[object, ...]:
    view = job.view
    return view.shape, view.dimensions, view.selection.offset, job.terms and job.terms.shape


def _needed(found: Sequence[Job], memory: Memory) -> list[Job]:
    """Drops the jobs of the statistics that the call neither returns nor reads."""
    wanted = set(memory.stored)
    for job in sorted(reversed(found), key=lambda job: job.target in memory.statistics):
        if job.target in wanted:
            wanted.update(each.name for each in job.loads.values())
    return [job for job in found if job.target in wanted]
