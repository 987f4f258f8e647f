"""A job: one piece of a result or of a statistic, with the tensors that the piece is computed from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...lang import parameter_names
from ...schedules import passes
from ...schedules.combining import COMBINERS
from ...shapes import meta, strides, view_steps
from ...shapes.meta import Meta
from ...shapes.strides import Ints
from ...shapes.view_steps import Slice, View
from ..call import Call, Load

Loads = Mapping[str, Meta]  # tensors, by the names of the body's parameters
Slices = tuple[Slice, ...]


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
        return strides.reduced_dims(self.view.shape, self.shape)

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

    def squeezed(self) -> Job:
        """The job without its dimensions of size 1, so that jobs which differ only in those share a shape."""
        kept = [dim - len(self.shape) for dim, size in enumerate(self.shape) if size != 1]

        def own(tensor: Meta) -> Meta:
            dims = [dim for dim in kept if dim >= -len(tensor.shape)]
            shape, steps = (tuple(each[dim] for dim in dims) for each in (tensor.shape, tensor.strides))
            return tensor._replace(shape=shape, strides=steps)

        loads = {key: own(each) for key, each in self.loads.items() if self._fits(each)}
        return replace(self, loads=loads, terms=self.terms and own(self.terms), view=own(self.view))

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


def finished_together(finishing: Sequence[Job]) -> list[Job]:
    """Gives up to four jobs from `Job.finishing` one call, so that they can share a launch."""
    names = parameter_names(passes.copy_four)[1:]
    loads = {name: job.loads["source"] for name, job in zip(names, finishing, strict=False)}
    call = call_of(passes.copy_four, loads, **dict.fromkeys(names[len(loads) :]))
    return [replace(job, call=call, loads=loads, values=(place,)) for place, job in enumerate(finishing)]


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
