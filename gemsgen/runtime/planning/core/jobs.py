"""A job: one piece of a result or of a statistic, with the tensors that the piece is computed from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...schedules import passes
from ...schedules.combining import COMBINERS
from ...shapes import meta, strides, subdimensions, view_steps
from ...shapes.meta import Meta
from ...shapes.strides import Ints
from ...shapes.view_steps import Slice, View
from ..call import Call, Load
from . import dependencies
from .dependencies import Dependencies

Loads = Mapping[str, Meta]  # tensors, by the names of the body's parameters
Slices = tuple[Slice, ...]

ALONG = "along:"  # the key of `Result.along` in `Job.loads`, so that it is treated as any load is


@dataclass(eq=False)
class Job:
    call: Call  # gives the body, and those of the body's inputs that are not tensors
    loads: Loads
    values: tuple[int, ...]  # the positions of the body's values that are added up to give a term
    terms: Meta | None  # the shape of those values, if they may have to be reduced to the shape of `view`
    view: Meta  # the piece that the job writes
    dtype: torch.dtype  # the result's own, which may differ from the dtype of an `out=` tensor
    combine: str = "sum"
    peak: str = ""  # the name of `Result.peak`
    overlaps: bool = False  # an earlier job writes some of the same elements, so the two have to be combined
    is_later_pass: bool = False  # the terms are an earlier launch's partial results
    slices: Slices = ()  # if the job is cut from a larger one: a slice for each dimension that is cut
    index: tuple[Dependencies, ...] = ()  # what the index of each picked dimension of `view` is computed from
    is_reversed: bool = False  # as in `Result`

    @property
    def target(self) -> str:
        """The name of the tensor that the job writes."""
        return self.view.name

    @property
    def shape(self) -> Ints:
        """The shape over which the body runs."""
        return (self.terms or self.view).shape

    @property
    def reduced_dims(self) -> set[int]:
        return set() if self.index else strides.reduced_dims(self.view.shape, self.shape)

    @property
    def index_loads(self) -> dict[str, Meta]:
        """The loads that the indices of the view are computed from."""
        return {name: self.loads[name] for each in self.index for name in each.names if name in self.loads}

    @property
    def scatters(self) -> bool:
        """Whether it adds up the terms that have the same index."""
        return bool(self.index) and self.combine == "sum"

    @property
    def needs_own_launch(self) -> bool:
        """Whether the passes over a row cannot do it."""
        return self.scatters or self.follows or ALONG in self.loads or len(self.call.runs) > 1

    @property
    def follows(self) -> bool:
        """Whether it replaces elements that an earlier job writes."""
        return self.overlaps and self.combine == "stored"

    @property
    def lead_strides(self) -> Ints:
        """The unsigned strides of the order in which the most bytes move. A launch follows that order."""

        def steps(tensor: Meta) -> Ints:
            if tensor.selection.picked:
                from . import steering

                indices = self.index_loads | steering.loads(self.call, self.values, self.loads)
                return steering.strides_of(tensor, indices, self.shape)
            return tuple(map(abs, strides.expanded(tensor.shape, tensor.strides, self.shape)))

        # For each fastest dimension: the bytes and the strides of the tensors that have it.
        orders: dict[Ints, list[tuple[int, Ints]]] = {}
        for tensor in (*self.tensors[1:], self.view):
            dims = strides.moving_dims(self.shape, own := steps(tensor))
            moved = math.prod(self.shape[dim] for dim in dims) * tensor.dtype.itemsize
            orders.setdefault(tuple(dims[:1]), []).append((moved if tensor.takes_memory else 0, own))
        most = max(orders.values(), key=lambda alike: sum(moved for moved, _ in alike))
        return max(most, key=lambda each: each[0])[1]

    def moving_dims(self, tensor: Meta) -> list[int]:
        """The dimensions of the job's shape along which one of its tensors moves."""
        return strides.moving_dims(self.shape, strides.expanded(tensor.shape, tensor.strides, self.shape))

    def lies_across(self, row_dims: Ints) -> bool:
        """Whether neighbours in memory are in different rows, if these dimensions make up the rows."""
        moving = strides.moving_dims(self.shape, self.lead_strides)
        return any(dim not in row_dims for dim in moving) and moving[0] in row_dims

    @property
    def tensors(self) -> list[Meta]:
        """The view and the loads. A load that does not broadcast to the job's shape is for another job."""
        return [self.view, *(each for each in self.loads.values() if self._fits(each))]

    @property
    def accumulator(self) -> torch.dtype:
        """The dtype in which the terms are combined."""
        if not self.dtype.is_floating_point:
            return torch.int64
        is_double = self.terms is not None and self.terms.dtype is torch.float64
        return torch.float64 if is_double else meta.compute_dtype(self.dtype)

    @property
    def written(self) -> int:
        """How many of its target's elements it is sure to write."""
        if self.index and not self.scatters:
            is_roll = all(each.boundary == "circular" for each in self.view.selection.picked)
            return math.prod(self.shape) if is_roll else 0
        return math.prod(subdimensions.table(self.view).shape)

    def writing(self, other: Meta) -> Job:
        """The job for another target with the same strides."""
        return replace(self, view=self.view._replace(name=other.name, dtype=other.dtype), dtype=other.dtype)

    def copies(self, source: str, target: str) -> bool:
        """Whether it only copies elements of that tensor to the same places in its target."""
        is_reduced = self.terms and self.combine != "stored"
        if self.target != target or self.index or is_reduced or len(self.call.runs) > 1:
            return False
        values = [dependencies.of(self.call)[each] for each in self.values]
        loads = [self.loads.get(name) for each in values for name in each.names]
        read = [each and (each.name, each.selection.steps) for each in loads]
        return read == [(source, self.view.selection.steps)] and all(each.is_copy for each in values)

    def within(self, slices: Slices) -> Job:
        """The part of the job that lies in these slices of its shape."""
        cut = View(self.shape, slices)
        return replace(
            self,
            loads={
                key: view_steps.applied(each, cut) for key, each in self.loads.items() if self._fits(each)
            },
            terms=self.terms and view_steps.like_eagers(self.terms, slices),
            view=view_steps.applied(self.view, cut),
            slices=(*self.slices, *slices),
        )

    def finishing(self, partials: Meta, view: Meta) -> Job:
        """The job that combines this job's partial results, and writes them to `view`."""
        loads = {"source": partials}
        return replace(
            self,
            call=call_of(passes.copy, loads),
            loads=loads,
            values=(0,),
            terms=partials,
            view=view,
            combine="sum" if self.combine == "sum_exp" else self.combine,
            peak="",
            is_later_pass=True,
        )

    def _fits(self, load: Meta) -> bool:
        return strides.broadcasts(load.shape, self.shape)


def call_of(body: Any, loads: Loads, **constants: Any) -> Call:
    """A `Call` for one of the bodies in `schedules/passes.py`."""
    return Call(body, {name: Load(each) for name, each in loads.items()} | constants, [])


def loads_of(jobs: Iterable[Job]) -> dict[str, Meta]:
    return {name: each for job in jobs for name, each in job.loads.items()}


def agree(a: Loads, b: Loads) -> bool:
    """Whether one run of a body can serve both sets of loads: no parameter gets two different tensors."""
    return all(a[name] == b[name] for name in a.keys() & b.keys())


def identity(combine: str, dtype: torch.dtype) -> Any:
    """The result of a reduction that has no terms."""
    combiner = COMBINERS[combine]
    if dtype.is_floating_point or dtype.is_complex:
        return combiner.IDENTITY
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return max(low, min(high, combiner.INTEGER_IDENTITY))
