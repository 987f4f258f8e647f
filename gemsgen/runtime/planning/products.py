"""Computes a projection with torch's matmul, and takes its gradient back to the op's arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from ..shapes import meta, view_steps
from ..shapes.meta import Meta
from ..shapes.projections import Operand
from .call import Call

Tensors = Mapping[str, torch.Tensor]  # the op's arguments, by name
Gradients = list[tuple[Operand, torch.Tensor]]

ALIGNMENT = 8  # of a row, in elements. With any other, cuBLAS takes kernels that are several times slower.
# A float32 total for the weight's gradient would take more memory than all the rest. So only after this many
# blocks, when their rounding errors would start to show, does the sum of a half move on to one.
_MOST_ROUNDINGS = 8


def pitch(projection: Meta) -> int:
    """How far apart the rows of a block are."""
    return math.ceil(projection.shape[-1] / ALIGNMENT) * ALIGNMENT


def row_count(projection: Meta) -> int:
    return math.prod(projection.shape[:-1])


def whole(projection: Meta, tensors: Tensors) -> torch.Tensor:
    """All of a projection, by ops that autograd can follow."""
    operands = _operands(projection, tensors)
    with torch.autocast(operands[0].device.type, enabled=False):  # `bind` has chosen the dtype
        return F.linear(*operands)


def whole_gradients(call: Call, projection: Meta, grad: torch.Tensor, tensors: Tensors) -> Gradients:
    """The wanted gradients of a projection's operands, given all of its own, by such ops."""
    input, weight, *_ = _operands(projection, tensors)
    grad, input = (each.reshape(row_count(projection), each.shape[-1]) for each in (grad, input))
    rules = (lambda: grad @ weight, lambda: grad.T @ input, lambda: grad.sum(0))
    with torch.autocast(input.device.type, enabled=False):
        pairs = zip(projection.operands, rules, strict=False)
        return [(operand, rule()) for operand, rule in pairs if call.wants(operand)]


class InBlocks:
    """One call's work on a projection, a block of rows at a time. A block has `pitch` columns.

    Autocast does not touch these matmuls, as each is in place or has an `out`.
    """

    def __init__(self, projection: Meta, tensors: Tensors) -> None:
        self._projection, self._columns = projection, projection.shape[-1]
        input, self._weight, *self._bias = (each.detach() for each in _operands(projection, tensors))
        self._input = input.reshape(row_count(projection), input.shape[-1])
        if padding := pitch(projection) - self._columns:
            self._weight = F.pad(self._weight, (0, 0, 0, padding))
            self._bias = [F.pad(each, (0, padding)) for each in self._bias]
        self._grads: dict[int, torch.Tensor] = {}  # by the positions of the operands
        self._weight_total: torch.Tensor | None = None  # in float32, of the blocks before those in `_grads`
        self._blocks = 0

    def block(self, rows: slice) -> torch.Tensor:
        out = self._input.new_empty(rows.stop - rows.start, len(self._weight))
        if self._bias:
            return torch.addmm(self._bias[0], self._input[rows], self._weight.T, out=out)
        return torch.mm(self._input[rows], self._weight.T, out=out)

    def new_gradient(self, rows: slice, dtype: torch.dtype, of_zeros: bool) -> torch.Tensor:
        """Memory for the gradient of a block. The padding is zero in any case."""
        new = self._input.new_zeros if of_zeros else self._input.new_empty
        return self.as_gradient(new(rows.stop - rows.start, len(self._weight), dtype=dtype))

    def as_gradient(self, memory: torch.Tensor) -> torch.Tensor:
        memory[:, self._columns :].zero_()
        return memory

    def add_gradients(self, call: Call, rows: slice, grad: torch.Tensor) -> None:
        """Adds a block's share to the wanted gradients of the operands. Each block has to come once."""
        wants_input, wants_weight, *wants_bias = map(call.wants, self._projection.operands)
        grad = grad.to(self._input.dtype)
        if wants_input:
            if not self._blocks:
                self._grads[0] = self._input.new_empty(self._input.shape)
            torch.mm(grad, self._weight, out=self._grads[0][rows])
        if wants_weight:
            is_due = grad.dtype in meta.NARROW and self._blocks % _MOST_ROUNDINGS == 0
            if not self._blocks:
                self._grads[1] = torch.empty_like(self._weight)
            elif is_due:
                self._weight_total = self._total_with(self._grads[1])
            self._grads[1].addmm_(grad.T, self._input[rows], beta=0 if is_due or not self._blocks else 1)
        if any(wants_bias):
            self._grads[2] = grad.sum(0, dtype=meta.compute_dtype(grad.dtype)) + self._grads.get(2, 0)
        self._blocks += 1

    def gradients(self) -> Gradients:
        """The gradients that `add_gradients` has summed."""
        if self._weight_total is not None:
            self._grads[1] = self._total_with(self._grads[1])
        return [
            (self._projection.operands[position], grad[: self._columns] if position else grad)
            for position, grad in self._grads.items()
        ]

    def _total_with(self, part: torch.Tensor) -> torch.Tensor:
        return part.float() if self._weight_total is None else self._weight_total.add_(part)


def results(call: Call, direct: Mapping[int, torch.Tensor], gradients: Gradients) -> dict[int, torch.Tensor]:
    """Adds the gradients of operands to those results of a backward call that they belong to.

    `direct` has what the body gave each result, if it gave anything.
    """
    wanted = call.wanted()
    found = dict(direct)
    for operand, grad in gradients:
        index = next(index for index, each in wanted.items() if each.name == operand.source.name)
        grad = view_steps.undone(grad.reshape(operand.source.shape), wanted[index], operand.source.steps)
        found[index] = found[index] + grad if index in found else grad
    return {index: tensor.to(wanted[index].dtype) for index, tensor in found.items()}


def _operands(projection: Meta, tensors: Tensors) -> list[torch.Tensor]:
    found = []
    for source, casts, is_detached in projection.operands:
        tensor = view_steps.in_torch(tensors[source.name], source.steps)
        for dtype in casts:
            tensor = tensor.to(dtype)
        found.append(tensor.detach() if is_detached else tensor)
    return found
