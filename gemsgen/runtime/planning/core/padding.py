"""Spares the gradient of a pad or a roll the sort of `scattered`, as its index is only a position."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

from ...schedules.indexing import BOUNDARIES
from ...shapes import strides, subdimensions
from ...shapes.meta import Meta
from ...shapes.origins import POSITIONS
from ...shapes.selection import Picked
from ...shapes.view_steps import Slice
from .jobs import Job
from .windows import MOST_RUNS


def without_sorting(job: Job, is_alone: bool) -> list[Job]:
    """Jobs that do the same as this one. `is_alone` says that no other job has its target."""
    names = [name for each in job.index if each.is_copy for name in each.names if name in job.loads]
    positions = [job.loads[name] for name in names]
    if (
        not job.scatters
        or len(names) < len(job.index)
        or not all(map(_is_plain, positions, job.view.selection.picked))
    ):
        return [job]
    if is_alone and _permutes(job, positions):
        return [replace(job, combine="stored")]
    if not all(subdimensions.has_one_stride(each.dimension) for each in job.view.selection.picked):
        return [job]
    parts = list(islice(_strided(replace(job, index=()), names), 2 * MOST_RUNS + 1))
    return [job] if len(parts) > 2 * MOST_RUNS else parts


def _is_plain(position: Meta, picked: Picked) -> bool:
    is_position = position.origin is POSITIONS and not position.selection.picked
    return is_position and not BOUNDARIES[picked.boundary].CHECKS


def _permutes(job: Job, positions: Sequence[Meta]) -> bool:
    """Whether the job rolls whole dimensions, and not the fastest, so that it can write by its index."""
    dims = job.moving_dims(job.view)
    for position, picked in zip(positions, job.view.selection.picked, strict=True):
        is_whole = math.prod(position.shape) == picked.size and strides.is_dense(
            position.shape, position.strides
        )
        is_slow = not picked.dimension.stretch and all(
            n == 1 or stride > 1 for n, stride in picked.dimension.parts
        )
        if not (is_whole and is_slow and picked.boundary == "circular"):
            return False
        dims += job.moving_dims(position)
    return sorted(dims) == [dim for dim, size in enumerate(job.shape) if size > 1]


def _strided(job: Job, names: Sequence[str]) -> Iterator[Job]:
    """Cuts the job into parts in which the positions of these names stand for plain strides."""
    if not names:
        yield replace(job, slices=())
        return
    position, picked, rank = job.loads[names[0]], job.view.selection.picked[0], len(job.shape)
    dims = sorted(job.moving_dims(position), key=job.shape.__getitem__)
    if dims[1:]:  # as for the taps of a convolution
        for start in range(job.shape[dims[0]]):
            yield from _strided(job.within((Slice(rank - 1 - dims[0], start, 1),)), names)
        return
    step, count = (position.strides[dims[0] - rank], job.shape[dims[0]]) if dims else (0, 1)
    for start, end, place, move in _stretches(position.selection.offset, step, count, picked):
        part = job.within(tuple(Slice(rank - 1 - dim, start, end - start) for dim in dims))
        view, jump = part.view, next((stride for n, stride in picked.dimension.parts if n != 1), 0)
        own = strides.expanded(view.shape, view.strides, part.shape)
        steps = tuple(stride + move * jump if dim in dims else stride for dim, stride in enumerate(own))
        view = view._replace(
            shape=tuple(n if s else 1 for n, s in zip(part.shape, steps, strict=True)), strides=steps
        )
        view = view.selecting(offset=view.selection.offset + place * jump, picked=view.selection.picked[1:])
        yield from _strided(replace(part, view=view), names[1:])


def _stretches(first: int, step: int, count: int, picked: Picked) -> Iterator[tuple[int, int, int, int]]:
    """Cuts `count` positions where they enter and leave the dimension.

    Yields the start and end of each stretch, the place that its start stands for, and the step from there.
    """
    size, boundary = picked.size, picked.boundary
    distances = (-first, size - first) if step > 0 else (first - size + 1, first + 1) if step else ()
    for start, end in pairwise(
        [0, *(min(max(-(-each // abs(step)), 0), count) for each in distances), count]
    ):
        place = first + start * step
        edge = 0 if place < 0 else size - 1
        if start < end and 0 <= place < size:
            yield start, end, place, step
        elif start < end and boundary == "circular":
            yield start, end, place % size, step
        elif start < end and boundary in ("replicate", "reflect"):
            yield (start, end, edge, 0) if boundary == "replicate" else (start, end, 2 * edge - place, -step)
