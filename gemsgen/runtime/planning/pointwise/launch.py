"""Makes the launches of `schedules/pointwise.py`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...launch.arguments import Launch
from ...schedules import pointwise
from ...shapes import strides
from ...shapes.meta import Meta
from ...shapes.strides import Ints
from ..call import Call
from ..core import jobs, operands, runs
from ..core.jobs import Job, Loads
from ..core.memory import Memory
from ..core.operands import Buffer, Output
from . import layout


def planned(
    name: str,
    call: Call,
    shape: Ints,
    inputs: Mapping[str, Buffer],
    outputs: Sequence[Output],
    is_long: bool = False,
) -> Launch:
    """One launch over `shape`, to which the outputs broadcast. `is_long` is as for `layout.chosen`."""
    # The launch follows the memory order of the first output, so that output has to have the whole shape.
    outputs = sorted(operands.interleaved(outputs).values(), key=lambda output: _shape(output) != shape)
    chosen = layout.chosen(shape, operands.tensors_of(shape, inputs, outputs), call, is_long)
    schedule = pointwise.tiled if isinstance(chosen.grid, pointwise.Tiled) else pointwise.linear
    arguments = operands.first_arguments(call, shape, inputs, outputs, chosen.accesses)
    return chosen.launch(name, schedule, *arguments)


def by_shape(name: str, pending: Sequence[Job], memory: Memory) -> Iterator[Launch]:
    """The launches for jobs of one body. Jobs share a launch if they broadcast to the largest shape."""
    while pending:
        largest = max((job.shape for job in pending), key=lambda shape: (math.prod(shape), len(shape)))
        together = runs.in_one_call([job for job in pending if strides.broadcasts(job.shape, largest)])
        inputs = memory.inputs(jobs.loads_of(together))
        yield planned(name, together[0].call, largest, inputs, list(map(memory.output, together)))
        pending = [job for job in pending if not strides.broadcasts(job.shape, largest)]


def of_pass(name: str, body: Any, memory: Memory, target: Meta, loads: Loads, **constants: Any) -> Launch:
    """A launch of one of the bodies in `schedules/passes.py`."""
    inputs = {key: memory.buffer(each) for key, each in loads.items()}
    output = Output(memory.buffer(target), target.dtype)
    return planned(name, jobs.call_of(body, loads, **constants), target.shape, inputs, [output])


def _shape(output: Output) -> Ints:
    return output.buffer.meta.shape
