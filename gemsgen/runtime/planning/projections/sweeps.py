"""Orders the jobs of a call that has projections, so that each needs only a block of their rows at a time.

A *sweep* goes through the blocks once. A tensor is *streamed* in it if each block has its own stretch of that
tensor's memory. Projections and their gradients always are, and so is a statistic with a value for each row.
In each block, a job does those of its elements that lie in the block's stretches.

A job that needs a sum over all the blocks waits for a later sweep, which computes the projection again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from ...shapes import strides, view_steps
from ...shapes.meta import Meta
from ...shapes.view_steps import Slice
from ..core.jobs import ALONG, Job, Slices

Edges = Sequence[int]  # where each block starts, and then where the last one ends
Parts = list[list[Slices]]  # the parts of one job that lie in each block


class Sweep(NamedTuple):
    blocks: list[list[Job]]
    streamed: dict[str, Edges]  # by name, in elements
    # The targets to which several blocks add. Each has to start as the identity of this way to combine.
    accumulated: dict[str, str]


def of(jobs: Sequence[Job], streamed: Mapping[str, Edges]) -> Iterator[Sweep]:
    """Yields the sweeps for jobs that each come after those they read. `streamed` has the projections.

    Jobs that need no projection run between the sweeps, which is a sweep of one block with nothing streamed.
    """
    pending: dict[str, list[Job]] = {}
    for job in jobs:
        pending.setdefault(job.target, []).append(job)
    while pending:
        whole: list[Job] = []
        for target, own in list(pending.items()):
            if target not in streamed and _loaded_by(own).isdisjoint({*streamed, *pending}):
                whole += pending.pop(target)
        yield Sweep([whole], {}, {}) if whole else _in_blocks(pending, streamed)


def _in_blocks(pending: dict[str, list[Job]], projections: Mapping[str, Edges]) -> Sweep:
    """Takes from `pending` all the targets that one sweep can compute."""
    count = len(next(iter(projections.values()))) - 1
    sweep, unfinished = Sweep([[] for _ in range(count)], dict(projections), {}), set(pending)
    for target, own in list(pending.items()):
        touched = _loaded_by(own)
        if not touched.isdisjoint(unfinished - sweep.streamed.keys()):
            continue
        parts = [each for job in own if (each := _parts(job, sweep.streamed, count))]
        if len(parts) < len(own):
            continue
        blocks = [
            [job.within(part) for job, each in zip(own, parts, strict=True) for part in each[index]]
            for index in range(count)
        ]
        is_spread = any(map(_is_spread, own, parts))
        if target in projections:
            if is_spread:
                continue
        elif not is_spread and (edges := _edges(blocks)):
            sweep.streamed[target] = edges
        elif touched.isdisjoint(projections):  # it takes fewer launches after the sweep
            continue
        elif is_spread or any(job.overlaps for job in own):
            sweep.accumulated[target] = own[0].combine
            blocks = [[replace(job, overlaps=True) for job in block] for block in blocks]
        for block, added in zip(sweep.blocks, blocks, strict=True):
            block += added
        del pending[target]
    if len(pending) == len(unfinished):
        raise NotImplementedError(
            "the formula combines different rows of a projection, so that cannot be computed in blocks;"
            " view the rows before they are projected, or let GEMSGEN_BLOCK_BYTES hold all of it"
        )
    return sweep


def _loaded_by(jobs: Sequence[Job]) -> set[str]:
    return {each.name for job in jobs for each in job.loads.values()}


def _parts(job: Job, streamed: Mapping[str, Edges], count: int) -> Parts | None:
    """The parts that a job does in each block, or None if its tensors disagree on them."""
    tensors = [each for each in (job.view, *job.loads.values()) if each.name in streamed]
    if any(each.selection.picked or ALONG in job.loads for each in tensors):  # which reach into other blocks
        return None
    first, *others = [
        [list(_lying_in(each, start, stop)) for start, stop in pairwise(streamed[each.name])]
        for each in tensors
    ] or [[[()], *([] for _ in range(count - 1))]]
    return first if all(each == first for each in others) else None


def _lying_in(tensor: Meta, start: int, stop: int) -> Iterator[Slices]:
    """The parts of a view whose elements have offsets from `start` up to `stop`."""
    lowest, highest = _extent(tensor)
    if start <= lowest and highest < stop:
        yield ()
    elif lowest < stop and highest >= start and start < stop:
        moving = (dim for dim, size in enumerate(tensor.shape) if size > 1)
        dim = max(moving, key=lambda dim: abs(tensor.strides[dim]))
        tail, size, stride = len(tensor.shape) - 1 - dim, tensor.shape[dim], abs(tensor.strides[dim])
        # An item of that dimension reaches from `lowest + i * stride` to `last + i * stride`.
        last = highest - (size - 1) * stride
        item, end = max(-((last - start) // stride), 0), min(-((lowest - stop) // stride), size)
        # The items that lie wholly inside make one slice. Any other item is cut further by itself.
        inside, inside_end = max(-((lowest - start) // stride), 0), min(-((last - stop) // stride), size)
        while item < end:
            after = inside_end if inside <= item < inside_end else item + 1
            cut = Slice(tail, item if tensor.strides[dim] > 0 else size - after, after - item)
            yield from ((cut, *rest) for rest in _lying_in(view_steps.stepped(tensor, cut), start, stop))
            item = after


def _extent(tensor: Meta) -> tuple[int, int]:
    """The lowest and the highest offset of a view's elements."""
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return (
        tensor.selection.offset + sum(each for each in reaches if each < 0),
        tensor.selection.offset + sum(each for each in reaches if each > 0),
    )


def _is_spread(job: Job, parts: Parts) -> bool:
    """Whether the terms of one element of its target lie in several parts."""
    own = strides.expanded(job.view.shape, job.view.strides, job.shape)
    return bool(job.index) or any(not own[-1 - cut.tail] for block in parts for part in block for cut in part)


def _edges(blocks: Sequence[Sequence[Job]]) -> list[int] | None:
    """Cuts a target into a stretch for each block, if each block writes further on than the one before."""
    edges = [0]
    for block in blocks:
        extents = [_extent(job.view) for job in block]
        if any(lowest < edges[-1] for lowest, _ in extents):
            return None
        edges.append(max((highest + 1 for _, highest in extents), default=edges[-1]))
    return edges
