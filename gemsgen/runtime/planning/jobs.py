"""Breaks a `Call` into jobs, and keeps track of the memory that they read and write.

A job is one piece of a result or of a statistic, with the tensors that it needs. `launches.py` puts jobs into
launches, and can add further ones, such as the sum of a launch's partial sums.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..schedules import passes
from ..schedules.combining import COMBINERS
from ..shapes import meta, strides, subdimensions
from ..shapes.meta import Meta
from . import operands, packing
from .call import Call, Load
from .operands import BY_VALUE, Buffer, Output, Place, Shape
from .packing import Loads
from .regions import Region


@dataclass(eq=False)
class Job:
    call: Call  # gives the body, and those of its inputs that are not tensors
    loads: Loads
    values: tuple[int, ...]  # the positions of the body's values that are added up to give a term
    terms: Meta | None  # the shape of those values, if they may have to be reduced to that of `view`
    target: str  # the name of the tensor that it writes
    view: Meta  # of that tensor
    dtype: torch.dtype  # the result's own, which may differ from that of an `out=` tensor
    combine: str = "sum"
    overlaps: bool = False
    peak: str = ""  # the name of `Result.peak`
    is_later_pass: bool = False  # its terms are an earlier launch's partial results
    region: Region = ()  # as in `packing.Piece`

    @property
    def shape(self) -> Shape:
        return (self.terms or self.view).shape

    @property
    def accumulator(self) -> torch.dtype:
        """The dtype in which its terms are combined."""
        if not self.dtype.is_floating_point:
            return torch.int64
        is_double = self.terms is not None and self.terms.dtype is torch.float64
        return torch.float64 if is_double else meta.compute_dtype(self.dtype)

    def finishing(self, partials: Meta, view: Meta) -> Job:
        """The job that combines this one's partial results, and writes them to `view`."""
        combine = "sum" if self.combine == "sum_exp" else self.combine
        loads = {"source": partials}
        return replace(
            self,
            call=reading(passes.copy, loads),
            loads=loads,
            values=(0,),
            terms=partials,
            view=view,
            combine=combine,
            peak="",
            is_later_pass=True,
        )


class Memory:
    """Where each tensor of a call is, by name. A statistic gets memory only once a launch asks for it."""

    def __init__(self, places: Mapping[str, Place], addresses: int) -> None:
        """`addresses` is the length of the call's list of addresses before any temporaries are added."""
        self.places = dict(places)
        self.statistics: dict[str, Meta] = {}
        self.scratch: list[Meta] = []  # temporaries, allocated for each call; their addresses come last
        self.fills: dict[
            int, Any
        ] = {}  # the address of each tensor that has to be filled first, and with what
        # For each target, the pieces that overlap others: a view, the temporary that holds its values, and
        # how the two are combined.
        self.overlaps: dict[str, list[tuple[Meta, Meta, str]]] = {}
        self.started: set[str] = set()  # the targets that some launch writes
        self._addresses = addresses

    def place(self, name: str) -> Place:
        if name in self.statistics and name not in self.places:
            self._allocate(self.statistics[name])
        return self.places.get(name, BY_VALUE)

    def temporary(self, dtype: torch.dtype, shape: Shape, order: Shape | None = None) -> Meta:
        order = strides.dense(shape, reversed(range(len(shape)))) if order is None else order
        return self._allocate(Meta(meta.compute_dtype(dtype), shape, order, f"scratch {len(self.scratch)}"))

    def buffer(self, tensor: Meta) -> Buffer:
        return Buffer(tensor, self.place(tensor.name))

    def inputs(self, loads: Loads) -> dict[str, Buffer]:
        return {name: operands.in_words(self.buffer(each)) for name, each in loads.items()}

    def output(self, job: Job) -> Output:
        """Where a launch writes a job's finished values. Call this once for a job."""
        self.started.add(job.target)
        view = job.view
        if job.overlaps:
            view = self.temporary(view.dtype, view.shape, strides.dense_like(view.shape, view.strides))
            self.overlaps.setdefault(job.target, []).append((job.view, view, job.combine))
        return Output(self.buffer(view), job.dtype, (job.values,))

    def _allocate(self, tensor: Meta) -> Meta:
        self.places[tensor.name] = Place(self._addresses + len(self.scratch))
        self.scratch.append(tensor)
        return tensor


def reading(body: Any, loads: Loads, **constants: Any) -> Call:
    """A `Call` for one of the bodies in `schedules/passes.py`."""
    return Call(body, {name: Load(each) for name, each in loads.items()} | constants, [])


def of_call(call: Call, targets: Mapping[int, Meta], memory: Memory) -> tuple[list[Job], dict[Meta, Meta]]:
    """Returns a call's jobs, each after those that it reads. `targets` has a tensor for each wanted result.

    Overlapping pieces of a half are added up in a float32 temporary, so that the sum is rounded once. The
    second value gives, for each such temporary, the result that it has to be copied to.
    """
    targets = dict(targets)
    dtypes = {index: call.results[index].meta.dtype for index in targets}
    for index, statistic in enumerate(call.statistics, len(call.results)):
        if statistic.meta is not None:
            dtypes[index] = meta.compute_dtype(statistic.meta.dtype)
            targets[index] = memory.statistics[statistic.meta.name] = statistic.meta._replace(
                dtype=dtypes[index]
            )
    loads = _tensors_among(call.loads(), memory)
    pieces = packing.pieces(call, targets, loads)
    halves = {}
    for index in dict.fromkeys(p.result for p in pieces if p.overlaps and p.view.dtype in meta.NARROW):
        half = targets[index]
        targets[index] = memory.temporary(
            half.dtype, half.shape, strides.dense_like(half.shape, half.strides)
        )
        halves[targets[index]], dtypes[index] = half, targets[index].dtype
    if halves:
        pieces = packing.pieces(call, targets, loads)
    pieces = _needed(call, pieces, targets, memory)

    split = subdimensions.Splits(t for piece in pieces for t in (*piece.loads.values(), piece.view)).applied
    pieces = [piece._replace(view=split(piece.view)) for piece in pieces]
    read = {each.name for piece in pieces for each in piece.loads.values()}
    for index, target in targets.items():
        is_used = target.name in read or target.name in memory.places
        if is_used and not packing.is_covered(index, target, pieces):
            position = memory.place(target.name).position
            memory.fills[position] = identity(call.computed[index].combine, target.dtype)

    def job(piece: packing.Piece) -> Job:
        result = call.computed[piece.result]
        return Job(
            call=call,
            loads={name: split(each) for name, each in piece.loads.items()},
            values=piece.values,
            terms=piece.terms and split(piece.terms._replace(subdimensions=())),
            target=piece.view.name,
            view=piece.view,
            dtype=dtypes[piece.result],
            combine=result.combine,
            overlaps=piece.overlaps,
            # A region has only part of each row, and so cannot find the peak while it sums.
            peak=result.peak.name if result.peak and not piece.region else "",
            region=piece.region,
        )

    return [job(piece) for piece in sorted(pieces, key=lambda p: p.result < len(call.results))], halves


def identity(combine: str, dtype: torch.dtype) -> Any:
    """The result of a reduction that has no terms."""
    combiner = COMBINERS[combine]
    if dtype.is_floating_point or dtype.is_complex:
        return combiner.IDENTITY
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return max(low, min(high, combiner.INTEGER_IDENTITY))


def _tensors_among(loads: Mapping[str, Load], memory: Memory) -> dict[str, Meta]:
    """The loads that a kernel indexes, which random numbers are even if their key is passed by value."""
    found = {}
    for name, load in loads.items():
        if type(source := load.source) is Meta:
            if source.name in memory.statistics:
                found[name] = source._replace(dtype=memory.statistics[source.name].dtype)
            elif source.name in memory.places or source.stream:
                found[name] = source
    return found


def _needed(
    call: Call, pieces: Sequence[packing.Piece], targets: Mapping[int, Meta], memory: Memory
) -> list[packing.Piece]:
    """Drops the pieces of statistics that the call neither returns nor reads."""
    wanted = set(memory.places)
    for index in (*range(len(call.results)), *reversed(range(len(call.results), len(call.computed)))):
        if index in targets and targets[index].name in wanted:
            wanted.update(each.name for p in pieces if p.result == index for each in p.loads.values())
    return [piece for piece in pieces if piece.view.name in wanted]
