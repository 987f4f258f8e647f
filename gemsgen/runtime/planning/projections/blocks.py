"""Plans a call that has projections: the blocks of rows, the jobs of each, and the tensors that they use."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...lang import python_function
from ...shapes import meta, strides, view_steps
from ...shapes.meta import Meta
from ..call import Call, is_projection
from ..core import jobs, pieces
from ..core.jobs import Job
from ..core.memory import Memory
from ..core.operands import Storage
from . import sweeps
from .matmuls import pitch, row_count

BLOCK_BYTES = 512 * 2**20  # the default for GEMSGEN_BLOCK_BYTES
_ROWS = 16  # a block has a multiple of this many rows where it can, which suits the matmul's tiles


class Block(NamedTuple):
    rows: dict[str, tuple[int, int]]  # where the block starts and stops in each projection and gradient
    jobs: list[Job]
    statistics: dict[str, Meta]  # those that its jobs write, each with the size of the block's part


class Blocks:
    """The blocks of a call and of its `Call.early`, in order. Tensors go by the names that jobs use."""

    def __init__(self, call: Call, arguments: Collection[str]) -> None:
        """`arguments` are the names of the tensor arguments that are in the device's memory."""
        self.projections = {**call.projections(), **(call.early or call).projections()}
        self.gradients: dict[str, Meta] = {}  # each has the name of its projection, and a dtype of its own
        self.whole: dict[str, Meta] = {}  # the results and the statistics
        self.fills: dict[str, Any] = {}  # what a tensor has to start as, if jobs do not just overwrite it
        self._statistics: set[str] = set()
        pending = self._jobs(call, arguments)
        if call.early:
            done = {job.target for job in pending}
            pending += [job for job in self._jobs(call.early, arguments) if job.target not in done]
        used = {each.name for each in (*call.saved, *_views(pending))}
        self.whole = {name: each for name, each in self.whole.items() if name in used}
        self.in_blocks = {n: each for n, each in (self.projections | self.gradients).items() if n in used}
        # The gradients that are written over their projections, so that a block can have twice the rows.
        self.in_place = {name for name in self.gradients if self._can_overwrite(name, pending)}
        self.blocks = list(self._blocks(pending))

    def _jobs(self, call: Call, arguments: Collection[str]) -> list[Job]:
        """Returns a call's jobs, and notes the tensors that they write."""
        # Several blocks may add to a result, so it is rounded only at the end.
        written = {
            index: _padded(each) if is_projection(each) else meta.as_computed(each)
            for index, each in enumerate(result.meta for result in call.results)
            if each is not None
        }
        loads = {
            name: view_steps.replayed(_padded(self.projections[each.name]), each.selection.steps)
            for name, each in call.tensors().items()
            if is_projection(each)
        }
        targets = {index: each._replace(name=result_name(call, index)) for index, each in written.items()}
        results = [result._replace(meta=written.get(index)) for index, result in enumerate(call.results)]
        names = [*arguments, *self.projections, *(each.name for each in (*targets.values(), *call.saved))]
        memory = Memory(dict.fromkeys(names, Storage()))
        found, halves = pieces.jobs_of(call.loading(loads)._replace(results=results), targets, memory)

        widened = {half.name: temporary for temporary, half in halves.items()}
        for index, target in targets.items():
            if is_projection(target):
                target = widened.get(target.name, target)
                self.gradients[target.name] = written[index]._replace(dtype=target.dtype)
            else:
                self.whole[target.name] = target
        self.whole |= memory.statistics
        self._statistics.update(memory.statistics)
        self.fills |= memory.fills
        return found

    def _can_overwrite(self, gradient: str, pending: Sequence[Job]) -> bool:
        """Whether a gradient can overwrite its projection in place.

        The gradient's jobs have to read the projection only where they write, and after all other jobs.
        """
        name, dtype = self.gradients[gradient].name, self.gradients[gradient].dtype
        reads = [(job, each) for job in pending for each in job.loads.values() if each.name == name]
        own = [(job, each) for job, each in reads if job.target == gradient]
        if not own or gradient in self.fills or dtype is not self.projections[name].dtype:
            return False
        body = own[0][0].call.body  # the jobs of the forward body come before all of this one's
        others = (job for job, _ in reads if job.target != gradient and job.call.body is body)
        return all(job.target in self._statistics for job in others) and all(
            _elements(each) == _elements(job.view) and job.shape == each.shape and not job.overlaps
            for job, each in own
        )

    def _blocks(self, pending: Sequence[Job]) -> Iterator[Block]:
        rows = self._row_edges(pending)
        edges = {name: [row * pitch(self.in_blocks[name]) for row in own] for name, own in rows.items()}
        for sweep in sweeps.of(pending, edges):
            for target, combine in sweep.accumulated.items():
                self.fills[target] = jobs.identity(combine, self.whole[target].dtype)
            written = {job.target for own in sweep.blocks for job in own}
            for index, own in enumerate(sweep.blocks):
                used = rows.keys() & {*written, *(each.name for each in _views(own))}
                held = {name: (rows[name][index], rows[name][index + 1]) for name in sorted(used)}
                statistics = {
                    job.target: self.whole[job.target] for job in own if job.target in self._statistics
                }
                for name in statistics.keys() & sweep.streamed.keys():
                    start, stop = sweep.streamed[name][index : index + 2]
                    statistics[name] = statistics[name]._replace(shape=(stop - start,), strides=(1,))
                yield Block(
                    {name: (start, stop) for name, (start, stop) in held.items() if start < stop},
                    [_moved(job, {name: edges[name][index] for name in used}) for job in own],
                    statistics,
                )

    def _row_edges(self, pending: Sequence[Job]) -> dict[str, list[int]]:
        """Cuts all that is computed in blocks into the same number of them, some of which may be empty."""
        total, periods = 0, defaultdict[int, set[int]](set)
        for name, each in self.in_blocks.items():
            copies = (name not in self.in_place) + sum(job.overlaps for job in pending if job.target == name)
            total += copies * row_count(each) * pitch(each) * each.dtype.itemsize
        for view in _views(pending):
            if whole := self.in_blocks.get(view.name):
                moving = (stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1)
                periods[row_count(whole)].update(abs(each) // pitch(whole) for each in moving)
        found = {
            count: row_edges(
                count, max(count * block_bytes() // total, 1), sorted(own - {0, 1}, reverse=True)
            )
            for count, own in periods.items()
        }
        most = max(map(len, found.values()), default=0)
        found = {count: edges + [count] * (most - len(edges)) for count, edges in found.items()}
        return {name: found[row_count(each)] for name, each in self.in_blocks.items()}


def block_bytes() -> int:
    """The most memory for one block of all a call's projections and their gradients."""
    text = os.environ.get("GEMSGEN_BLOCK_BYTES", "").strip() or str(BLOCK_BYTES)
    if not text.isdecimal():
        raise ValueError(f"GEMSGEN_BLOCK_BYTES must be a whole number of bytes, not {text!r}")
    return int(text)


def result_name(call: Call, index: int) -> str:
    """The name under which jobs write a result of a call, or of its `Call.early`."""
    return f"result {index} of {python_function(call.body).__name__}"


def row_edges(count: int, most: int, periods: Sequence[int]) -> list[int]:
    """Cuts `count` rows into even blocks of at most `most`, and returns where they start and end.

    `periods` has the distance in rows between the items of a dimension, such as the sequences of a batch,
    longest first. A block takes whole items or lies within one, so that one launch can do it.
    """
    if periods and periods[0] > most:
        items = ((first, min(periods[0], count - first)) for first in _starts(count, periods[0]))
        inside = (first + edge for first, size in items for edge in row_edges(size, most, periods[1:])[:-1])
        return [*inside, count]
    unit = periods[0] if periods else _ROWS if _ROWS <= most else 1
    blocks = -(-count // (most // unit * unit)) if count > most else 1
    return [*_starts(count, -(-count // (blocks * unit)) * unit), count]


def _starts(count: int, step: int) -> list[int]:
    """`range(0, count, step)`, which here ties a shortcut to the number of steps and not to `count`."""
    return [index * step for index in range(-(-count // step))]


def _views(own: Sequence[Job]) -> Iterator[Meta]:
    return (each for job in own for each in (job.view, *job.loads.values()))


def _elements(view: Meta) -> tuple[Any, ...]:
    return view.shape, view.strides, view.selection.offset


def _padded(projection: Meta) -> Meta:
    shape = (*projection.shape[:-1], pitch(projection))
    return projection._replace(strides=strides.dense(shape, reversed(range(len(shape))), floor=1))


def _moved(job: Job, starts: Mapping[str, int]) -> Job:
    """Counts a job's offsets from the start of the block, in the tensors that have only that in memory."""

    def moved(view: Meta) -> Meta:
        return view.selecting(offset=view.selection.offset - starts.get(view.name, 0))

    return replace(job, loads={name: moved(each) for name, each in job.loads.items()}, view=moved(job.view))
