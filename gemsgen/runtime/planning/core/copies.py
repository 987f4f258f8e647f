"""Gives a view that no strides can follow a launch of its own, which copies it to or from a temporary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...schedules import passes
from ...shapes import meta, subdimensions
from ...shapes.meta import Meta
from .jobs import Job, call_of
from .memory import Memory


def of_all_uneven(job: Job) -> Job:
    """The job with a copy of each tensor that has a dimension of several parts, or a ragged one."""

    def plain(tensor: Meta) -> Meta:
        is_even = all(map(subdimensions.has_one_stride, tensor.dimensions))
        return tensor if is_even else subdimensions.copied(tensor)

    return replace(job, view=plain(job.view), loads={name: plain(each) for name, each in job.loads.items()})


def made(jobs: Sequence[Job], memory: Memory) -> tuple[list[Job], list[Job]]:
    """The jobs with temporaries for their copies, and the jobs that copy. A temporary is a statistic."""
    temporaries: dict[tuple[Meta, bool], Meta] = {}
    copying: list[Job] = []

    def in_temporary(view: Meta, writer: Job | None) -> Meta:
        if (source := view.selection.source) is None:
            return view
        if (key := (source, bool(writer))) not in temporaries:
            whole = _with_picked_dims(source)
            name = f"copy {len(memory.statistics)}"
            temporary = temporaries[key] = meta.as_computed(meta.contiguous(whole))._replace(name=name)
            memory.statistics[name] = temporary
            if writer:
                loads, combine = (
                    {"source": temporary},
                    "sum" if writer.combine in ("sum_exp", "stored") else writer.combine,
                )
                job = Job(call_of(passes.copy, loads), loads, (0,), temporary, whole, writer.dtype, combine)
            else:
                loads = {"source": whole}
                job = Job(
                    call_of(passes.copy, loads), loads, (0,), temporary, temporary, temporary.dtype, "stored"
                )
            copying.append(moved(job))
        return view._replace(name=temporaries[key].name, dtype=temporaries[key].dtype, origin=None).selecting(
            source=None
        )

    def moved(job: Job) -> Job:
        view, loads = (
            in_temporary(job.view, job),
            {key: in_temporary(each, None) for key, each in job.loads.items()},
        )
        is_moved = view is not job.view
        return replace(
            job,
            view=view,
            loads=loads,
            dtype=view.dtype if is_moved else job.dtype,
            peak="" if is_moved else job.peak,
        )

    return list(map(moved, jobs)), copying


def _with_picked_dims(view: Meta) -> Meta:
    picked = view.selection.picked
    sizes, dimensions = (
        tuple(each.size for each in picked),
        (*(each.dimension for each in picked), *view.dimensions),
    )
    whole = view._replace(shape=sizes + view.shape, strides=(0,) * len(sizes) + view.strides)
    return whole.selecting(subdimensions=dimensions, picked=())
