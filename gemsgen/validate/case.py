"""The description of one call that an op is validated on, and the tensors that it stands for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..package.manifest import Entry
from . import row_values, samples
from .eager_formula import Broken
from .oracle import Oracle
from .row_values import Indices
from .samples import EXPANDED, LARGE, LAYOUTS, SHAPED

SPECIAL, KINKS = "special values", "kinks"
GRADIENT = "gradient"  # the `Case.form` that checks gradients
FORMS = ("out=", "out= strided", "out= resized", "_out", "in place", "foreach")

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Case:
    """A description of one call. A dtype in a tensor's place stands for a tensor, which `build` makes."""

    arguments: Mapping[str, Any]
    layout: str = "contiguous"
    form: str = ""
    nonzero: frozenset[str] = field(default_factory=frozenset)
    shapes: Shapes | None = None  # the tensors' shapes, if the op cannot take the layout's own
    values: str = ""  # a key of `row_values.PATTERNS`, for other values than the layout's own
    indices: Mapping[str, Indices] = field(default_factory=dict)  # the tensors that hold indices
    overflows: bool = True  # whether the special values include the largest floats

    def build(self, op: Entry, device: torch.device) -> dict[str, Any]:
        built = dict(self.arguments)
        for position, name in enumerate(tensor_names(op, built)):
            dtype, domain = built[name], op.domain.get(name)
            if self.layout in (SPECIAL, KINKS):
                values = samples.special_values if self.layout == SPECIAL else samples.kinks
                pool = values(dtype, domain)
                view, storage = self._special(pool if self.overflows else samples.addable(pool), position)
                if self.shapes:
                    view = samples.dense(*self.shapes[name])
                    spread = torch.arange(view.extent) * (2 * position + 41) % len(storage)
                    storage = storage[spread]
            else:
                if self.shapes:
                    view = (SHAPED | EXPANDED).get(self.layout, SHAPED["in order"])(
                        self.shapes[name], position
                    )
                else:
                    views = (LAYOUTS | LARGE)[self.layout]
                    view = views[position % len(views)]
                storage = samples.random_values(dtype, domain, view.extent, position)
            if name in self.indices:
                storage = self.indices[name].drawn(dtype, view, len(storage), position)
            elif self.values:
                storage = row_values.patterned(self.values, view, storage, domain, position)
            if name in self.nonzero and name not in self.indices:
                storage = storage.masked_fill(storage == 0, 1)
            built[name] = samples.laid_out(view, storage, device)
        return built

    @staticmethod
    def _special(values: torch.Tensor, position: int) -> tuple[samples.View, torch.Tensor]:
        """Lays out the values in a square, so that the op's first two tensors meet in every pair of them."""
        size = 40
        index = torch.arange(size * size)
        shuffled = torch.randperm(size * size, generator=torch.Generator().manual_seed(position))
        order = (index // size, index % size, shuffled)[min(position, 2)]
        return samples.dense(size, size), values[order % len(values)]

    def describe(self) -> str:
        shown = (f"{name}={str(value).removeprefix('torch.')}" for name, value in self.arguments.items())
        shapes = ", ".join(map(str, self.shapes.values())) if self.shapes else ""
        return "; ".join(filter(None, [", ".join(shown), shapes, self.layout, self.values, self.form]))


def tensor_names(op: Entry, arguments: Mapping[str, Any]) -> list[str]:
    """The parameters whose arguments stand for tensors."""
    return [p.name for p in op.parameters if p.can_be_tensor and isinstance(arguments[p.name], torch.dtype)]


def is_defined(oracle: Oracle, case: Case) -> bool:
    """False if an op that indexes must not get the case, as an index may be out of range or write twice."""
    if not oracle.is_indexing:
        return True
    try:
        return not oracle.writes_twice(case.build(oracle.op, torch.device("cpu")))
    except Exception as error:
        return isinstance(error, Broken)


def error_of(oracle: Oracle, case: Case) -> Exception | None:
    """What eager raises for a case. The case runs on the CPU, where an index out of range does no harm."""
    try:
        oracle.expected(case.build(oracle.op, torch.device("cpu")))
    except Exception as error:
        return error
    return None
