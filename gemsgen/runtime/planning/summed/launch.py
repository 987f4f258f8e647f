"""Makes a launch of `schedules/summed.py`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...launch.arguments import Launch
from ...schedules import summed
from ...schedules.combining import COMBINERS
from ...shapes import strides
from ...shapes.meta import Meta
from ..core import operands
from ..core.jobs import Job
from ..core.memory import Memory
from ..core.operands import Buffer, Output, Storage
from . import layout


def planned(
    name: str,
    first: Job,
    inputs: Mapping[str, Buffer],
    whole: Sequence[Output],
    totals: Sequence[Job],
    memory: Memory,
    rereads: int | None,
) -> tuple[Launch, list[Job]]:
    """Returns the launch, and a later job for each of `totals` that gets only partial sums.

    The launch also writes the outputs in `whole`, which need no summing. `rereads` is None if no later launch
    reads the same inputs. Otherwise it counts the earlier launches whose inputs were read again.
    """
    call, terms, shape = first.call, first.terms, first.shape
    assert terms is not None
    # Partial sums are laid out as their output is, but without the output's gaps.
    dense = [
        Meta(view.dtype, view.shape, strides.dense_like(view.shape, view.strides), view.name)
        for view in (job.view for job in totals)
    ]
    order, *written = (operands.strided(Buffer(each, Storage()), shape) for each in (terms, *dense))
    tensors = [order, *operands.tensors_of(shape, inputs, whole)]
    chosen, sums = layout.chosen(
        shape, tensors, written, first.is_later_pass, call, not whole, rereads is not None
    )
    if rereads is not None and not first.is_later_pass:  # a launch starts where the last one left the cache
        chosen = chosen._replace(grid=chosen.grid._replace(REVERSED=rereads % 2 == 1))
    targets, later = [], []
    for job, own, each in zip(totals, dense, sums, strict=True):
        if each.parts > 1 or not (job.overlaps or strides.is_dense(own.shape, job.view.strides)):
            parts_first = (each.parts, *own.shape), (math.prod(own.shape), *own.strides)
            partials = memory.temporary(job.accumulator, *parts_first)
            output = Output(memory.buffer(partials), job.accumulator, (job.values,))
            later.append(job.finishing(partials, job.view))
        else:
            output = memory.output(job)
        operand, dtype = operands.output_operand(output, each.access), operands.triton_dtype(job.accumulator)
        targets.append(summed.Total(operand, COMBINERS[job.combine], dtype, each.over_columns))
    arguments = operands.first_arguments(call, shape, inputs, whole, chosen.accesses[1:])
    name = f"{name}_partials" if first.is_later_pass else name
    return chosen.launch(name, summed.summed, *arguments, tuple(targets)), later
