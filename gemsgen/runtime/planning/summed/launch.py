"""Makes a launch of `schedules/summed.py`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import compress

from ...launch.arguments import Launch
from ...schedules import summed
from ...schedules.combining import COMBINERS
from ...shapes import strides
from ...shapes.meta import Meta
from ...shapes.strides import Ints
from ..core import operands
from ..core.jobs import Job
from ..core.layout import Layout, Strided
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
    tensors = [_strided(terms, shape), *operands.tensors_of(shape, inputs, whole)]

    def laid_out(views: Sequence[Meta]) -> tuple[Layout, list[layout.Sums]]:
        written = [_strided(each, shape) for each in views]
        return layout.chosen(
            shape, tensors, written, first.is_later_pass, call, not whole, rereads is not None
        )

    # Partial sums are laid out as their output is, but without the output's gaps.
    dense = [
        Meta(view.dtype, view.shape, strides.dense_like(view.shape, view.strides), view.name)
        for view in (job.view for job in totals)
    ]
    views = [own if job.overlaps else job.view for job, own in zip(totals, dense, strict=True)]
    has_gaps = [view.strides != own.strides for view, own in zip(views, dense, strict=True)]
    chosen, sums = laid_out(views)
    if closes_gaps := any(each.parts > 1 for each in compress(sums, has_gaps)):
        chosen, sums = laid_out(dense)
    if rereads is not None and not first.is_later_pass:  # a launch starts where the last one left the cache
        chosen = chosen._replace(grid=chosen.grid._replace(REVERSED=rereads % 2 == 1))
    targets, later = [], []
    for job, own, each, is_gapped in zip(totals, dense, sums, has_gaps, strict=True):
        if each.parts > 1 or (is_gapped and closes_gaps):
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


def _strided(tensor: Meta, shape: Ints) -> Strided:
    return operands.strided(Buffer(tensor, Storage()), shape)
