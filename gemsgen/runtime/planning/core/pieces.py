"""Breaks a `Call` into jobs, one for each piece of a result or of a statistic.

A result has several pieces if it comes from a `cat`, or if it is the gradient of an argument that the formula
reads in several ways, as it reads the two halves of `x.chunk(2)`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...shapes import meta, overlap, strides, subdimensions, view_steps
from ...shapes.meta import Meta
from ...shapes.origins import POSITIONS
from ..call import Call, Destination
from . import dependencies, jobs
from .jobs import Job
from .memory import Memory


def jobs_of(call: Call, targets: Mapping[int, Meta], memory: Memory) -> tuple[list[Job], dict[Meta, Meta]]:
    """Returns a call's jobs, each after those that it reads. `targets` has a tensor for each wanted result.

    Overlapping pieces of a half are added up in a float32 temporary, so that the sum is rounded once. The
    second value gives, for each such temporary, the result that the temporary has to be copied to.
    """
    targets = dict(targets)
    for index, statistic in enumerate(call.statistics, len(call.results)):
        if statistic.meta is not None:
            targets[index] = memory.statistics[statistic.meta.name] = meta.as_computed(statistic.meta)
    picks = call.picks
    found = _with_plain_strides(_needed(_pieces(call, targets, memory, picks), memory), call, memory, picks)
    combines = {job.target: job.combine for job in found}
    combines |= {each.name: call.computed[index].combine for index, each in targets.items()}
    written = list(dict.fromkeys((*targets.values(), *memory.statistics.values())))
    found = [job for target in written for job in _of_target(found, target, call, picks)]
    wide = {half.name: _unrounded(half, memory) for half in written if _is_rounded_twice(half, found)}
    found = [job.writing(wide[job.target]) if job.target in wide else job for job in found]
    if not call.projections():
        found = _in_steps(found, memory)
    loaded = {each.name for job in found for each in job.loads.values()}
    for target in (wide.get(each.name, each) for each in written):
        if target.name in loaded or target.name in memory.stored:
            own = [job for job in found if job.target == target.name]
            value = jobs.identity(combines.get(target.name, "sum"), target.dtype)
            _complete(target, own, value, call, memory)
    halves = {wide[half.name]: half for half in written if half.name in wide}
    return sorted(found, key=lambda job: job.target not in memory.statistics), halves


def _is_rounded_twice(target: Meta, found: Sequence[Job]) -> bool:
    adding = (job for job in found if job.overlaps and not job.follows)
    return target.dtype in meta.NARROW and any(job.target == target.name for job in adding)


def _unrounded(half: Meta, memory: Memory) -> Meta:
    return memory.temporary(half.dtype, half.shape, half.strides, f"unrounded {half.name}")


def _in_steps(found: list[Job], memory: Memory) -> list[Job]:
    """Splits the jobs that are quicker in two steps."""
    if _have_two_views([job for job in found if job.target in memory.statistics]):
        from . import parts

        found = parts.with_split_statistics(found, memory)
    if any(job.scatters for job in found):
        from ..scattered import entries

        found = [each for job in found for each in entries.with_fewest(job, memory)]
    return found


def _complete(target: Meta, own: Sequence[Job], value: Any, call: Call, memory: Memory) -> None:
    """Sees to it that the elements which none of the target's jobs writes get the value."""
    if sum(job.written for job in own if not job.overlaps) == math.prod(target.shape):
        return
    memory.buffer(target)
    if value == 0 and any(job.view.selection.steps for job in own) and not call.projections():
        from . import margins

        if found := margins.of(target, own):
            memory.zeroed.extend(found)
            return
    memory.fills[target.name] = value


def can_replace(call: Call, result: int, argument: str) -> bool:
    """Whether a result can overwrite an argument, as each element is read only where it is written."""
    values, loads = dependencies.of(call), call.tensors()

    def reads(each: Destination) -> list[tuple[view_steps.Step, ...]]:
        own = (loads[name] for name in values[each.value].names & loads.keys())
        return [load.selection.steps for load in own if load.name == argument]

    def keeps(each: Destination, target: int) -> bool:
        return each.result == target and values[each.value].is_copy and reads(each) == [each.steps]

    if statistic := next((key for key, own in _copied(call).items() if own == result), None):
        return all(keeps(each, statistic) for each in call.destinations() if reads(each))
    destinations = [each for each in call.destinations() if each.result < len(call.results)]
    changing = (each for each in destinations if not keeps(each, result))
    shapes = {view_steps.replayed(call.results[each.result].meta, each.steps).shape for each in changing}
    written = [each.steps for each in destinations if each.result == result]
    read = (source.selection.steps for source in loads.values() if source.name == argument)
    return len(shapes) <= 1 and all(steps in written for steps in read)


def _copied(call: Call) -> dict[int, int]:
    if not any(each.picks for each in call.statistics):
        return {}
    from . import index_writes

    return index_writes.copied(call)


def _pieces(call: Call, targets: Mapping[int, Meta], memory: Memory, picks: bool) -> list[Job]:
    """A job for each piece that has something to write, in the order of the body's values."""
    loads, copied = _indexed(call.tensors(), memory), _copied(call)
    needs = dependencies.of(call) if _has_spaces(call) or picks else None
    found = []
    destinations = (each for each in call.destinations() if each.result not in copied.values())
    for value, index, steps, terms in destinations:
        result, index = call.computed[index], copied.get(index, index)
        view = _without_idle_picks(view_steps.replayed(targets[index], steps))
        # A reduction has no terms if it is empty, or if this launch's incoming gradients do not reach it.
        has_terms = terms is None or (0 not in terms.shape and strides.broadcasts(view.shape, terms.shape))
        if has_terms and 0 not in (*view.shape, *(each.size for each in view.selection.picked)):
            own = {name: each for name, each in loads.items() if not needs or name in needs[value].names}
            dtype = call.results[index].meta.dtype if index < len(call.results) else view.dtype
            terms, peak = terms and view_steps.like_eagers(terms, ()), result.peak.name if result.peak else ""
            own |= {jobs.ALONG: result.along} if result.along else {}
            job = Job(
                call, own, (value,), terms, view, dtype, result.combine, peak, is_reversed=result.is_reversed
            )
            found.append(replace(job, index=needs[value].index if needs and view.selection.picked else ()))
    return found


def _with_plain_strides(found: Sequence[Job], call: Call, memory: Memory, picks: bool) -> list[Job]:
    """Joins and recuts the jobs, until each of their tensors has one stride for each dimension."""
    if not (_have_two_views(found) or _have_subdimensions(found) or picks):
        return _in_runs(found, memory)
    from . import copies, views

    def recut(own: Sequence[Job]) -> list[Job]:
        own = views.cut_alike(own) if _has_spaces(call) and not copying else own
        own = _in_runs(views.without_ragged(own, memory.statistics), memory)
        if not _have_subdimensions(own):
            return own
        is_squeezed = call.statistics and not call.projections()
        return [views.squeezed(job) if is_squeezed else job for job in views.with_plain_strides(own)]

    found, copying = copies.made(found, memory)
    try:
        found = recut(found)
    except subdimensions.Uneven:
        found, more = copies.made(list(map(copies.of_all_uneven, found)), memory)
        copying += more
        found = recut(found)
    return [*found, *(part for job in copying for part in recut([job]))]


def _has_spaces(call: Call) -> bool:
    """Whether the body's values may have shapes of their own, and so need only some of its loads."""
    return bool(call.statistics or any(result.terms for result in call.results) or call.projections())


def _of_target(found: Sequence[Job], target: Meta, call: Call, picks: bool) -> list[Job]:
    """The target's jobs. Those that overlap are gathered into one where they can be, and marked where not."""
    given = own = [job for job in found if job.target == target.name]
    if picks:
        from . import padding

        own = [part for job in given for part in padding.without_sorting(job, is_alone=not given[1:])]
    have_overlap = _have_two_views(own) and any(job.overlaps for job in _marked(own))
    if own[1:] and (own != given or have_overlap) and not call.projections():
        from . import windows

        own = windows.gathered(own, target)
    return _marked(own)


def _indexed(tensors: Mapping[str, Meta], memory: Memory) -> dict[str, Meta]:
    """The loads that a kernel indexes. Random numbers count even if their key is passed by value."""
    found = {}
    for name, tensor in tensors.items():
        if tensor.name in memory.statistics:
            found[name] = tensor._replace(dtype=memory.statistics[tensor.name].dtype)
        elif tensor.name in memory.stored or not tensor.takes_memory:
            found[name] = _without_idle_picks(tensor)
    return found


def _without_idle_picks(view: Meta) -> Meta:
    """A tensor that is broadcast along its picked dimensions needs only an index that may be out of range."""
    picked = view.selection.picked
    is_idle = not any(stride for each in picked for _, stride in each.dimension.parts)
    is_inside = all(each.boundary in ("replicate", "reflect", "circular") for each in picked)
    return view.selecting(picked=()) if picked and is_idle and is_inside else view


def _have_two_views(found: Sequence[Job]) -> bool:
    """Whether a target is written through different views. Under `vmap` any target can have one view."""
    return len({(job.target, job.view.selection.steps) for job in found}) > len({job.target for job in found})


def _have_subdimensions(found: Sequence[Job]) -> bool:
    return any(each.selection.subdimensions for job in found for each in (job.view, *job.loads.values()))


def _in_runs(found: Sequence[Job], memory: Memory) -> list[Job]:
    """Joins the jobs, and takes each sum of a few picked elements as a run of the body for each term."""
    loads = (each for job in found for each in job.loads.values())
    if not any(each.selection.picked or each.origin is POSITIONS for each in loads):
        return _joined(found)
    from . import few_terms

    return few_terms.unrolled(_joined(found), memory)


def _joined(found: Sequence[Job]) -> list[Job]:
    """Makes one job of those whose values can be added in registers."""
    joined: list[Job] = []
    for job in found:
        for other in joined if job.combine == "sum" else ():
            if _elements(other) == _elements(job) and jobs.agree(other.loads, job.loads):
                other.values, other.loads = other.values + job.values, {**other.loads, **job.loads}
                break
        else:
            joined.append(replace(job))
    return joined


def _marked(found: Sequence[Job]) -> list[Job]:
    """Marks each of one target's jobs that overlaps an earlier one."""
    marked: list[Job] = []
    for job in found:
        is_apart = all(overlap.are_disjoint(other.view, job.view) for other in marked if not other.overlaps)
        marked.append(replace(job, overlaps=not is_apart))
    return marked


def _elements(job: Job) -> tuple[object, ...]:
    view = job.view
    index = view.selection.picked, [each.names for each in job.index]
    return view.name, view.shape, view.dimensions, view.selection.offset, index, job.terms and job.terms.shape


def _needed(found: Sequence[Job], memory: Memory) -> list[Job]:
    """Drops the jobs of the statistics that the call neither returns nor reads."""
    wanted = set(memory.stored)
    for job in sorted(reversed(found), key=lambda job: job.target in memory.statistics):
        if job.target in wanted:
            wanted.update(each.name for each in job.loads.values())
    return [job for job in found if job.target in wanted]
