"""Recuts the jobs of a formula that has views, so that few launches can do them with plain strides."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, groupby, product

from ...shapes import overlap, strides, subdimensions, view_steps
from ...shapes.meta import Meta
from ...shapes.view_steps import Expand, Permute, Regroup, Slice, View
from .jobs import ALONG, Job, Slices

# Along one dimension. Blocks that are shifted against each other never line up, and would need a cut each.
MOST_SLICES = 8


def squeezed(job: Job) -> Job:
    """The job without its dimensions of size 1, so that jobs which differ only in those share a shape."""
    kept = [dim - len(job.shape) for dim, size in enumerate(job.shape) if size != 1]

    def own(tensor: Meta) -> Meta:
        dims = [dim for dim in kept if dim >= -len(tensor.shape)]
        shape, steps = (tuple(each[dim] for dim in dims) for each in (tensor.shape, tensor.strides))
        return tensor._replace(shape=shape, strides=steps)

    loads = {key: own(each) for key, each in job.loads.items() if strides.broadcasts(each.shape, job.shape)}
    return replace(job, loads=loads, terms=job.terms and own(job.terms), view=own(job.view))


def cut_alike(jobs: Sequence[Job]) -> list[Job]:
    """Gives the jobs that fill a whole result the same views as its other jobs, so that they can be joined.

    A formula may reduce `x` whole and go on with the halves of `x`, or reduce a reshaped `x`. The gradient of
    `x` then has pieces that overlap.
    """
    return [job for _, own in groupby(jobs, lambda job: job.target) for job in _cut_alike(list(own))]


def without_ragged(jobs: Sequence[Job], statistics: Collection[str]) -> list[Job]:
    """Cuts the jobs so that no tensor has a ragged dimension.

    Results of one shape are cut alike, so that they still share launches: one result may overwrite what
    another reads. A statistic is cut only for its own terms, as it is fastest with its rows whole.
    """
    if not any(subdimensions.is_ragged(each) for job in jobs for each in job.tensors):
        return list(jobs)

    def kind(job: Job) -> object:
        return job.shape, job.target in statistics and job.target

    tensors: dict[object, list[Meta]] = {}
    for job in jobs:
        tensors.setdefault(kind(job), []).extend(job.tensors)
    for job in (each for each in jobs if ALONG in each.loads):
        cuts = (cut for own in even_slices(job.shape, tensors[kind(job)]) for cut in own)
        # A row has to stay whole.
        if any(job.loads[ALONG].shape[::-1][cut.tail : cut.tail + 1] > (1,) for cut in cuts):
            raise subdimensions.Uneven
    # A job that has only part of each row cannot find the row's peak while it sums.
    return [
        replace(job.within(slices), peak="" if slices else job.peak)
        for job in jobs
        for slices in even_slices(job.shape, tensors[kind(job)])
    ]


def even_slices(shape: tuple[int, ...], tensors: Iterable[Meta]) -> list[Slices]:
    """Cuts `shape`, to which all the tensors broadcast, into parts in which no tensor is ragged.

    `scale.repeat_interleave(16)[:40]` is two whole blocks and a remainder. Its parts are `[:32]` and `[32:]`.
    """
    tensors = [tensor for tensor in tensors if tensor.selection.subdimensions]
    along = (_slices_along(tail, size, tensors) for tail, size in enumerate(reversed(shape)))
    return list(product(*(slices for slices in along if len(slices) > 1)))


def with_plain_strides(jobs: Sequence[Job]) -> list[Job]:
    """Splits each dimension that has subdimensions in any tensor, in all the tensors alike."""
    split = subdimensions.Splits(each for job in jobs for each in (*job.loads.values(), job.view)).applied
    return [
        replace(
            job,
            loads={name: split(each) for name, each in job.loads.items()},
            terms=job.terms and split(job.terms),
            view=split(job.view),
        )
        for job in jobs
    ]


def _cut_alike(jobs: list[Job]) -> list[Job]:
    plain = [job for job in jobs if job.terms and job.terms.shape == job.view.shape]
    plain = [job for job in plain if job.combine == "sum" and not job.index]
    whole = [job for job in plain if all(type(step) in (Regroup, Permute) for step in _steps(job))]
    if not whole:
        return jobs
    parts = list({_steps(job): job for job in plain if job not in whole}.values())
    is_tiling = sum(math.prod(job.view.shape) for job in parts) == math.prod(whole[0].view.shape) and all(
        overlap.are_disjoint(a.view, b.view) for a, b in combinations(parts, 2)
    )
    models = parts if is_tiling else [max(whole, key=lambda job: len(_steps(job)))]
    if any(type(step) is Expand for model in models for step in _steps(model)):
        return jobs
    try:
        found = [moved for job in jobs for moved in (_moved(job, models) if job in whole else [job])]
    except RuntimeError:  # random numbers have no such view
        return jobs
    return jobs if any(each.selection.source for job in found for each in job.loads.values()) else found


def _moved(job: Job, models: Sequence[Job]) -> Iterator[Job]:
    """Moves a job to the view of each model, by giving that view to all that the job loads."""
    for model in models:
        own, wanted = _steps(job), _steps(model)
        while own and wanted and own[0] == wanted[0]:
            own, wanted = own[1:], wanted[1:]
        view = View(job.view.shape, (*map(view_steps.inverse, reversed(own)), *wanted))
        loads = {name: view_steps.applied(each, view) for name, each in job.loads.items()}
        yield replace(model, values=job.values, loads=loads)


def _steps(job: Job) -> tuple[view_steps.Step, ...]:
    return job.view.selection.steps


def _slices_along(tail: int, size: int, tensors: Iterable[Meta]) -> list[Slice]:
    """Cuts one dimension at each ragged place. A cut for one tensor can leave another tensor ragged."""
    spanning = [tensor for tensor in tensors if tail < len(tensor.shape) and tensor.shape[-1 - tail] == size]
    found: list[Slice] = []
    pending = [(0, size)]
    while pending:
        start, length = pending.pop()
        for tensor in spanning:
            if (even := subdimensions.even_length(tensor.dimensions[-1 - tail], start, length)) < length:
                pending += [(start + even, length - even), (start, even)]
                if len(found) + len(pending) > MOST_SLICES:
                    raise subdimensions.Uneven
                break
        else:
            found.append(Slice(tail, start, length))
    return found
