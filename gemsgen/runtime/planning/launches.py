"""Turns the `Call` that an op's `bind` function returns into kernel launches.

The statistics come first, the largest first. A launch of `rows` takes one if it can, together with all the
jobs that can follow in the same rows. Any other job goes to `summed` or to a pointwise schedule.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..launch.arguments import Launch
from ..schedules import passes, pointwise, summed
from ..schedules.combining import COMBINERS
from ..shapes import strides
from ..shapes.meta import Meta
from . import jobs, layout, operands, packing, row_groups, row_launch, sum_layout
from .call import Call
from .jobs import Job, Memory
from .operands import Buffer, Output, Place, Shape
from .packing import Loads
from .row_layout import Device

Inputs = Mapping[str, Buffer]  # by the names of the body's parameters


def of_call(
    name: str,
    call: Call,
    places: Mapping[str, Place],
    targets: Mapping[int, Buffer],
    addresses: int,
    device: Device,
    overwrites: bool = False,
) -> Launches:
    """`places` locates the tensor arguments on the kernel's device, and `targets` what the call returns.

    `addresses` is the length of the call's list of addresses before any temporaries are added.
    """
    # A statistic that is returned keeps its name, by which loads find it.
    named = {i: t.meta if i < 0 else t.meta._replace(name=f"result {i}") for i, t in targets.items()}
    memory = Memory({**places, **{named[i].name: t.place for i, t in targets.items()}}, addresses)
    pending, halves = jobs.of_call(call, {i: t for i, t in named.items() if i >= 0}, memory)
    planned = Launches(name, memory, device, overwrites)
    planned.add(pending)
    for temporary, half in halves.items():
        planned.add_rounding(temporary, half)
    return planned


class Launches:
    """The launches that do some jobs, in order. `memory` gets the temporaries that they need."""

    def __init__(self, name: str, memory: Memory, device: Device, overwrites: bool = False) -> None:
        """`overwrites` says that a job's target may be an argument."""
        self.launches: list[Launch] = []
        self.memory = memory
        self._rereads = 0  # counts the launches of `summed` whose inputs a later one reads again
        self._name, self._device, self._overwrites = name, device, overwrites

    def add(self, pending: Sequence[Job]) -> None:
        self._pending = list(pending)
        while self._pending:
            self._launch_next(uses_rows=bool(pending[0].call.statistics))
            self._combine_overlaps()

    def add_rounding(self, temporary: Meta, half: Meta) -> None:
        self._pass(f"{self._name}_round", passes.copy, half, {"source": temporary})

    def _launch_next(self, uses_rows: bool) -> None:
        unfinished = {job.target for job in self._pending}
        ready = [job for job in self._pending if unfinished.isdisjoint(t.name for t in job.loads.values())]
        urgent = [job for job in ready if job.target in self.memory.statistics]
        first = max(urgent, key=lambda job: math.prod(job.shape)) if urgent else ready[0]
        if uses_rows and (urgent or first.is_later_pass):
            if group := row_groups.grown(first, self._pending, self.memory, self._overwrites):
                self._pending = [
                    group.started.get(job, job) for job in self._pending if job not in group.members
                ]
                launch, later = row_launch.planned(
                    self._name, group, self._pending, self.memory, self._device
                )
                self.launches.append(launch)
                self._pending += later
                return
        # A result may overwrite an argument, so it then waits until no statistic has to read that.
        together, loads = [], dict(first.loads)
        for job in urgent if urgent and self._overwrites else ready:
            if job is first or (_can_share(first, job) and packing.agree(loads, job.loads)):
                together.append(job)
                loads |= job.loads
        self._pending = [job for job in self._pending if job not in together]
        if first.terms is None:
            self._by_shape(first.call, self.memory.inputs(loads), list(map(self.memory.output, together)))
        else:
            self._reductions(first, self.memory.inputs(loads), together)

    def _combine_overlaps(self) -> None:
        """Adds the overlapping pieces to each target whose other pieces have all been written."""
        unfinished = {job.target for job in self._pending}
        for target in [each for each in self.memory.overlaps if each not in unfinished]:
            for total, addend, combine in self.memory.overlaps.pop(target):
                loads = {"total": total, "addend": addend}
                self._pass(
                    f"{self._name}_overlap", passes.combine, total, loads, PAIR=COMBINERS[combine].PAIR
                )

    def _pass(self, name: str, body: Any, target: Meta, loads: Loads, **constants: Any) -> None:
        """Adds a launch of one of the bodies in `schedules/passes.py`."""
        inputs = {key: self.memory.buffer(each) for key, each in loads.items()}
        output = Output(self.memory.buffer(target), target.dtype)
        self._pointwise(name, jobs.reading(body, loads, **constants), target.shape, inputs, [output])

    def _by_shape(self, call: Call, inputs: Inputs, outputs: Sequence[Output]) -> None:
        """Adds pointwise launches. Outputs share one if they broadcast to the largest of them."""
        while outputs:
            largest = max(map(_shape, outputs), key=lambda shape: (math.prod(shape), len(shape)))
            together = [output for output in outputs if strides.broadcasts(_shape(output), largest)]
            self._pointwise(self._name, call, largest, inputs, together)
            outputs = [output for output in outputs if output not in together]

    def _pointwise(
        self,
        name: str,
        call: Call,
        shape: Shape,
        inputs: Inputs,
        outputs: Sequence[Output],
        long: bool = False,
    ) -> None:
        # The launch follows the first buffer's memory order, so that has to be an output of the whole shape.
        outputs = sorted(operands.interleaved(outputs), key=lambda output: _shape(output) != shape)
        chosen = layout.pointwise(shape, _strided(shape, inputs, outputs), call, long)
        schedule = pointwise.tiled if isinstance(chosen.space, pointwise.Tiled) else pointwise.linear
        self._add(name, schedule, _arguments(call, shape, inputs, outputs, chosen.accesses), chosen)

    def _reductions(self, first: Job, inputs: Inputs, together: Sequence[Job]) -> None:
        """Adds the launches for jobs whose terms have one shape. Those with a smaller view reduce them."""
        dims = {job: packing.summed_dims(job.view.shape, job.shape) for job in together}
        pending = [job for job in together if dims[job] or _acts_on_terms(job)]
        whole = [self.memory.output(job) for job in together if job not in pending]
        if whole and not pending:
            self._pointwise(self._name, first.call, first.shape, inputs, whole, long=True)
        while pending:
            # Sums with no summed dimension in common, such as row sums and column sums, take a launch each.
            common, totals = dims[pending[0]], [pending[0]]
            for job in pending[1:]:
                if common & dims[job]:
                    common = common & dims[job]
                    totals.append(job)
            self._summed(first, inputs, whole, totals)
            pending, whole = [job for job in pending if job not in totals], []

    def _summed(self, first: Job, inputs: Inputs, whole: Sequence[Output], totals: Sequence[Job]) -> None:
        """Adds one launch of `summed`, and a later job for each of `totals` that gets only partial sums.

        The same launch writes the outputs in `whole`, which need no summing.
        """
        call, terms = first.call, first.terms
        assert terms is not None
        tensors = [
            operands.strided(Buffer(terms, Place(0)), terms.shape),
            *_strided(terms.shape, inputs, whole),
        ]
        # Partial sums are laid out as their output is, but without its gaps.
        dense = [job.view._replace(strides=_gapless(job.view), offset=0) for job in totals]
        dense_tensors = [operands.strided(Buffer(each, Place(0)), terms.shape) for each in dense]
        names = {buffer.meta.name for buffer in inputs.values()} - self.memory.statistics.keys()
        is_read_again = any(tensor.name in names for job in self._pending for tensor in job.loads.values())
        chosen, sums = sum_layout.summing(
            terms.shape, tensors, dense_tensors, first.is_later_pass, call, not whole, is_read_again
        )
        if (
            is_read_again and not first.is_later_pass
        ):  # the next launch starts where this one leaves the cache
            chosen = chosen._replace(space=chosen.space._replace(REVERSED=self._rereads % 2 == 1))
            self._rereads += 1
        targets = []
        for job, own, each in zip(totals, dense, sums, strict=True):
            if each.parts > 1 or not (job.overlaps or strides.is_dense(own.shape, job.view.strides)):
                order = (math.prod(own.shape), *own.strides)
                partials = self.memory.temporary(job.accumulator, (each.parts, *own.shape), order)
                output = Output(self.memory.buffer(partials), job.accumulator, (job.values,))
                self._pending.append(job.finishing(partials, job.view))
            else:
                output = self.memory.output(job)
            operand, accumulator = operands.output_operand(output, each.access), job.accumulator
            targets.append(
                summed.Total(
                    operand, COMBINERS[job.combine], operands.triton_dtype(accumulator), each.over_columns
                )
            )
        arguments = _arguments(call, terms.shape, inputs, whole, chosen.accesses[1:])
        name = f"{self._name}_partials" if first.is_later_pass else self._name
        self._add(name, summed.summed, (*arguments, tuple(targets)), chosen)

    def _add(self, name: str, schedule: Any, arguments: tuple[Any, ...], chosen: layout.Layout) -> None:
        arguments = (*arguments, chosen.space)
        self.launches.append(
            Launch(f"{name}_{schedule.__name__}", schedule, arguments, chosen.warps, chosen.programs)
        )


def _can_share(first: Job, job: Job) -> bool:
    """Whether the launches for `first` can do `job` too. A pointwise one stores its values as they are."""
    is_plain = job.combine == "sum" or bool(packing.summed_dims(job.view.shape, job.shape))
    has_same_terms = (job.terms and job.shape) == (first.terms and first.shape)
    return job.call is first.call and job.region == first.region and has_same_terms and is_plain


def _acts_on_terms(job: Job) -> bool:
    """Whether its reduction has work to do even on a single term, which a pointwise launch would skip."""
    combiner = COMBINERS[job.combine]
    return bool(combiner.EXPONENTIATES or combiner.CHECKS)


def _read_by(shape: Shape, inputs: Inputs) -> dict[str, Buffer]:
    """The inputs that broadcast to a launch's shape. The others cannot affect its outputs."""
    return {key: each for key, each in inputs.items() if strides.broadcasts(each.meta.shape, shape)}


def _strided(shape: Shape, inputs: Inputs, outputs: Sequence[Output]) -> list[layout.Strided]:
    """The tensors of a launch: its outputs, and then the inputs that it reads."""
    buffers = [*(output.buffer for output in outputs), *_read_by(shape, inputs).values()]
    return [operands.strided(buffer, shape) for buffer in buffers]


def _arguments(
    call: Call, shape: Shape, inputs: Inputs, outputs: Sequence[Output], accesses: Sequence[layout.Access]
) -> tuple[Any, ...]:
    """The three arguments that these schedules start with. `accesses` are in the order of `_strided`."""
    pairs = zip(_read_by(shape, inputs).items(), accesses[len(outputs) :], strict=True)
    read = {key: (buffer, access) for (key, buffer), access in pairs}
    written = tuple(map(operands.output_operand, outputs, accesses))
    return call.body, operands.body_arguments((call, read)), written


def _shape(output: Output) -> Shape:
    return output.buffer.meta.shape


def _gapless(tensor: Meta) -> Shape:
    return strides.dense_like(tensor.shape, tensor.strides)
