"""Has the later jobs of a backward call load a gradient that a launch has written: see `Reread`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...shapes.meta import Meta
from ..call import Call, Load, Reread
from . import dependencies
from .jobs import Job
from .memory import Memory


def after(written: Job, pending: Sequence[Job], memory: Memory) -> list[Job]:
    """The pending jobs, once a launch has stored each of the values of `written`."""
    is_final = written.target not in memory.overlaps and all(job.target != written.target for job in pending)
    if not (is_final and (name := _parameter_for(written))):
        return list(pending)
    loading = written.call._replace(inputs={**written.call.inputs, name: Load(written.view)})
    call = written.call._replace()  # so that no other job shares a run of the body with those that reread

    def can_reread(job: Job) -> bool:
        has_its_loads = all(job.loads.get(key) == each for key, each in written.loads.items())
        is_alike = (job.shape, job.view.strides) == (written.shape, written.view.strides)
        return has_its_loads and is_alike and job.call is written.call

    def rereading(job: Job) -> Job:
        spared = _names(job, job.call) - _names(job, loading)
        loads = {key: each for key, each in job.loads.items() if key not in spared}
        return replace(job, call=call, loads=loads | {name: written.view}) if spared else job

    return [rereading(job) if can_reread(job) else job for job in pending]


def _names(job: Job, call: Call) -> set[str]:
    """The inputs of a call that the job's values need."""
    return {name for value in job.values for name in dependencies.of(call)[value].names}


def _parameter_for(job: Job) -> str | None:
    """The body's parameter that can take what the job writes, if the job's dtype holds that exactly."""
    call = job.call
    results = [call.computed[each.result].meta for each in call.destinations() if (each.value,) == job.values]
    for name, given in call.inputs.items() if results and len(call.runs) == 1 else ():
        if type(given) is Reread and type(given.argument) is Meta and given.incoming:
            if (given.argument.name, given.incoming.dtype) == (results[0].name, job.view.dtype):
                return name
    return None
