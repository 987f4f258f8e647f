"""Gathers the pieces of a gradient that overlap, so that one launch writes each element once.

In `x[1:] - x[:-1]`, most elements of `x` get a term from both slices. Each slice's job is stretched over all
of `x`: its loads are shifted along, and a *window* masks the elements that are outside the slice. The body
then runs once for each slice, and the values are added in registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch

from ...shapes import strides
from ...shapes.meta import Meta
from ...shapes.origins import POSITIONS
from ..call import Load
from . import layout, runs
from .jobs import Job

MOST_RUNS = 32


class _Span(NamedTuple):
    """How a job's dimension runs along one of the target's."""

    dim: int = 0
    length: int = 1
    step: int = 0  # along the job's dimension, for each element of the target's


def gathered(jobs: Sequence[Job], target: Meta) -> list[Job]:
    """Joins the jobs of one target into one, as far as they are boxes of that target and reduce nothing."""
    plain = [job for job in jobs if job.combine == "sum" and not (job.index or job.reduced_dims)]
    plain = [job for job in plain if job.call.body is plain[0].call.body]  # a copy's job has another body
    whole, left, stretched = _split(target, plain), MOST_RUNS, {}
    for job in sorted(plain, key=lambda job: -math.prod(job.shape)):
        if len(job.call.runs) <= left and (own := _stretched(job, whole)):
            stretched[job], left = own, left - len(job.call.runs)
    if len(stretched) < 2:
        return list(jobs)
    return [
        runs.added([stretched[job] for job in jobs if job in stretched]),
        *(j for j in jobs if j not in stretched),
    ]


def _split(target: Meta, jobs: Sequence[Job]) -> Meta:
    """The target, with its dimensions split at the strides of the jobs' views where those divide evenly."""
    wanted = {
        abs(job.view.strides[dim])
        for job in jobs
        for dim in strides.moving_dims(job.view.shape, job.view.strides)
    }
    parts = []
    for size, stride in zip(target.shape, target.strides, strict=True):
        ends = [
            size * stride,
            *sorted((each for each in wanted if stride < each < size * stride), reverse=True),
            stride,
        ]
        is_even = not any(longer % shorter for longer, shorter in pairwise(ends))
        parts += [(a // b, b) for a, b in pairwise(ends)] if is_even else [(size, stride)]
    return target._replace(shape=tuple(n for n, _ in parts), strides=tuple(s for _, s in parts))


def _spans(job: Job, whole: Meta) -> list[_Span] | None:
    own, found = strides.expanded(job.view.shape, job.view.strides, job.shape), [_Span()] * len(whole.shape)
    places = {whole.strides[dim]: dim for dim in strides.moving_dims(whole.shape, whole.strides)}
    for dim in strides.moving_dims(job.shape, own):
        left, step = job.shape[dim], 1 if own[dim] > 0 else -1
        while left > 1:
            if (place := places.pop(own[dim] * step, None)) is None or left % (
                length := min(left, whole.shape[place])
            ):
                return None
            found[place], left, step = _Span(dim, length, step), left // length, step * length
    return found


def _stretched(job: Job, whole: Meta) -> Job | None:
    """The job over all of its target, or None if its view is no box of that."""
    if (spans := _spans(job, whole)) is None:
        return None

    def moved(tensor: Meta) -> tuple[int, list[int]]:
        """The offset of a tensor's element at the box's first corner, and the strides from there."""
        own = strides.expanded(tensor.shape, tensor.strides, job.shape)
        steps = [span.step and own[span.dim] * span.step for span in spans]
        back = sum(step * (span.length - 1) for step, span in zip(steps, spans, strict=True) if span.step < 0)
        return tensor.selection.offset - back, steps

    corner = moved(job.view)[0]
    starts = [corner // stride % size for size, stride in zip(whole.shape, whole.strides, strict=True)]
    if any(start + span.length > size for start, span, size in zip(starts, spans, whole.shape, strict=True)):
        return None

    def over_whole(tensor: Meta, offset: int, steps: Sequence[int]) -> Meta:
        shape = tuple(size if step else 1 for size, step in zip(whole.shape, steps, strict=True))
        offset -= sum(start * step for start, step in zip(starts, steps, strict=True))
        return tensor._replace(shape=shape, strides=tuple(steps)).selecting(offset=offset)

    loads = {name: over_whole(each, *moved(each)) for name, each in job.loads.items() if each in job.tensors}
    window = []
    for dim, (span, size) in enumerate(zip(spans, whole.shape, strict=True)):
        if span.length != size:
            position = Meta(
                torch.int32 if size < layout.INT32_LIMIT else torch.int64, (), (), "", origin=POSITIONS
            )
            loads[name := f"window:{dim}"] = over_whole(
                position, 0, [int(each == dim) for each in range(len(spans))]
            )
            window.append((name, span.length))
    call = job.call._replace(
        inputs={**job.call.inputs, **{name: Load(loads[name]) for name, _ in window}},
        runs=tuple(run._replace(window=tuple(window)) for run in job.call.runs),
    )
    terms = job.terms and job.terms._replace(shape=whole.shape, strides=whole.strides)
    return replace(job, call=call, loads=loads, terms=terms, view=whole, slices=())
