"""Lets one launch run a body several times on each tile, each time with other tensors.

The jobs of such a launch share a call with several `Run`s. Each run has its own inputs there, whose names are
those of the body's parameters with a prefix, so the planner treats them as it does any other inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..call import Run
from .jobs import Job, loads_of


def in_one_call(jobs: Sequence[Job]) -> list[Job]:
    """Gives jobs of one body and one shape the same call, which has the runs of each of their calls."""
    calls = list({id(job.call): job.call for job in jobs}.values())
    if not calls[1:]:
        return list(jobs)
    inputs, runs, places = dict(calls[0].inputs), list[Run](), {}
    for number, call in enumerate(calls):
        prefix, first = places[id(call)] = f"{number}:", len(runs) * call.run_length
        loaded = [name for job in jobs if job.call is call for name in job.loads]
        inputs |= {prefix + name: each for name, each in call.inputs.items()}
        runs += [_renamed(run, loaded, prefix, first) for run in call.runs]
    shared = calls[0]._replace(inputs=inputs, runs=tuple(runs))

    def moved(job: Job) -> Job:
        prefix, first = places[id(job.call)]
        loads = {prefix + name: each for name, each in job.loads.items()}
        return replace(job, call=shared, loads=loads, values=tuple(first + each for each in job.values))

    return list(map(moved, jobs))


def added(jobs: Sequence[Job]) -> Job:
    """The job that adds up the values of jobs with the same view, each of which has runs of its own."""
    first, *_ = together = in_one_call([replace(job, call=job.call._replace()) for job in jobs])
    loads = loads_of(together)
    return replace(first, loads=loads, values=tuple(each for job in together for each in job.values))


def _renamed(run: Run, loaded: Sequence[str], prefix: str, first: int) -> Run:
    """The run, after a prefix has been put before its inputs' names, and `first` values before its own."""
    sources = {name: name for name in loaded if ":" not in name} | dict(run.sources)
    return Run(
        {
            name: prefix + source if isinstance(source, str) else tuple(first + each for each in source)
            for name, source in sources.items()
        },
        tuple((prefix + name, length) for name, length in run.window),
    )
