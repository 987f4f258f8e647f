"""Splits a statistic of a `cat` of rows into one for each part, so that the part's rows can share a launch.

In `layer_norm(cat([token, patches], 1))`, no row needs a statistic of the other part.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from ...schedules import passes
from ...shapes import overlap, strides
from ...shapes.meta import Meta
from .jobs import Job, call_of
from .memory import Memory


def with_split_statistics(jobs: Sequence[Job], memory: Memory) -> list[Job]:
    """Renames each part that is written and read only as a whole. `memory` gets the new statistics."""
    found = list(jobs)
    for name in list(memory.statistics):
        views = list({_elements(job.view): job.view for job in found if job.target == name}.values())
        read = (each for job in found for each in job.loads.values() if each.name == name)
        is_apart = views[1:] and all(overlap.are_disjoint(a, b) for a, b in combinations(views, 2))
        is_apart = is_apart and not any(view.selection.picked for view in views)
        if is_apart and all(_elements(each) in map(_elements, views) for each in read):
            found = _split(found, views, memory)
        else:
            memory.statistics[name] = memory.statistics.pop(name)  # which keeps the statistics in order
    return found


def _split(jobs: Sequence[Job], views: Sequence[Meta], memory: Memory) -> list[Job]:
    name, elements = views[0].name, list(map(_elements, views))

    def moved(tensor: Meta) -> Meta:
        if tensor.name != name:
            return tensor
        dims = strides.moving_dims(tensor.shape, tensor.strides)
        dense = strides.dense(tensor.shape, dims)
        steps = tuple(dense[dim] if dim in dims else 0 for dim in range(len(dense)))
        return Meta(tensor.dtype, tensor.shape, steps, f"{name}, part {elements.index(_elements(tensor))}")

    def renamed(job: Job) -> Job:
        loads = {key: moved(each) for key, each in job.loads.items()}
        peak = next((loads[key].name for key, each in job.loads.items() if each.name == job.peak), "")
        return replace(job, loads=loads, view=moved(job.view), peak=peak)

    def copying(view: Meta) -> Job:
        loads = {"source": moved(view)}
        return Job(call_of(passes.copy, loads), loads, (0,), None, view, view.dtype)

    del memory.statistics[name]
    memory.statistics |= {part.name: part for part in map(moved, views)}
    return [*map(renamed, jobs), *(map(copying, views) if name in memory.stored else ())]


def _elements(view: Meta) -> tuple[object, ...]:
    """Equal for two views that have the same elements."""
    dims = strides.moving_dims(view.shape, view.strides)
    return (
        view.selection.offset,
        view.selection.picked,
        *((view.shape[dim], view.strides[dim]) for dim in dims),
    )
