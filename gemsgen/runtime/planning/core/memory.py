"""Keeps track of the tensors that a call's jobs read and write. Each tensor goes by its name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...shapes import meta, strides
from ...shapes.meta import Meta
from ...shapes.strides import Ints
from . import operands
from .jobs import Job, Loads
from .operands import Buffer, Output, Storage


class Memory:
    def __init__(self, stored: Mapping[str, Storage]) -> None:
        """`stored` has the tensors that are in the device's memory before the first launch."""
        self.stored = dict(stored)
        self.statistics: dict[str, Meta] = {}  # a statistic is stored only if a launch asks for its buffer
        self.temporaries: list[Meta] = []  # what each call has to allocate for the launches
        self.fills: dict[str, Any] = {}  # the value of each tensor that has to be filled before the launches
        self.zeroed: list[Meta] = []  # the views that have to be set to zero before the launches
        # For each target, the jobs that overlap others, each with the temporary that holds its values.
        self.overlaps: dict[str, list[tuple[Job, Meta]]] = {}
        self.started: set[str] = set()  # the targets that some launch writes

    def temporary(self, dtype: torch.dtype, shape: Ints, order: Ints | None = None, name: str = "") -> Meta:
        order = strides.dense(shape, reversed(range(len(shape)))) if order is None else order
        name = name or f"temporary {len(self.temporaries)}"
        return self._allocate(Meta(meta.compute_dtype(dtype), shape, order, name))

    def buffer(self, tensor: Meta) -> Buffer:
        if tensor.name in self.statistics and tensor.name not in self.stored:
            self._allocate(self.statistics[tensor.name])
        return Buffer(tensor, self.stored.get(tensor.name))

    def inputs(self, loads: Loads) -> dict[str, Buffer]:
        return {name: self.input(each) for name, each in loads.items()}

    def input(self, tensor: Meta) -> Buffer:
        """Equal for two views of the same elements, so that a kernel loads those elements once."""
        return operands.in_words(self.buffer(tensor.selecting(steps=())))

    def output(self, job: Job) -> Output:
        """Where a launch writes a job's finished values. Call this once for a job."""
        self.started.add(job.target)
        view = job.view
        if job.overlaps and not job.follows:
            view = self.temporary(view.dtype, view.shape, strides.dense_like(view.shape, view.strides))
            self.overlaps.setdefault(job.target, []).append((job, view))
        return Output(self.buffer(view), job.dtype, (job.values,))

    def _allocate(self, tensor: Meta) -> Meta:
        self.stored[tensor.name] = Storage()
        self.temporaries.append(tensor)
        return tensor
