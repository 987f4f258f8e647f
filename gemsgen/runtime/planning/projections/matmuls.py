"""Computes a projection with torch's matmul, and takes its gradient back to the op's arguments."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F

from ...shapes import meta, view_steps
from ...shapes.meta import Meta
from ...shapes.origins import Matmul, MatmulInput
from ..call import Call

Tensors = Mapping[str, torch.Tensor]  # the op's arguments, by name
Gradients = list[tuple[MatmulInput, torch.Tensor]]

ALIGNMENT = 8  # of a row, in elements. With any other, cuBLAS takes kernels that are several times slower.
# A float32 total for the weight's gradient would take more memory than all the rest. So the sum of a half
# moves on to float32 only after this many blocks, when their rounding errors would start to show.
_MOST_ROUNDINGS = 8


def pitch(projection: Meta) -> int:
    """How far apart the rows of a block are."""
    return -(-projection.shape[-1] // ALIGNMENT) * ALIGNMENT


def row_count(projection: Meta) -> int:
    return math.prod(projection.shape[:-1])


def inputs_of(projection: Meta) -> tuple[MatmulInput, ...]:
    assert isinstance(projection.origin, Matmul)
    return projection.origin.inputs


def arguments_of(projection: Meta, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    return tuple(tensors[each.tensor.name] for each in inputs_of(projection))


def whole(projection: Meta, tensors: Tensors) -> torch.Tensor:
    """All of a projection, by ops that autograd can follow."""
    inputs = _prepared(projection, arguments_of(projection, tensors))
    with torch.autocast(inputs[0].device.type, enabled=False):  # `bind` has chosen the dtype
        return F.linear(*inputs)


def whole_gradients(call: Call, projection: Meta, grad: torch.Tensor, tensors: Tensors) -> Gradients:
    """The wanted gradients of a matmul's inputs, given the whole gradient of the projection, by such ops."""
    input, weight, *_ = _prepared(projection, arguments_of(projection, tensors))
    grad, input = (each.reshape(row_count(projection), each.shape[-1]) for each in (grad, input))
    rules = (lambda: grad @ weight, lambda: grad.T @ input, lambda: grad.sum(0))
    with torch.autocast(input.device.type, enabled=False):
        pairs = zip(inputs_of(projection), rules, strict=False)
        return [(each, rule()) for each, rule in pairs if call.wants(each)]


class InBlocks:
    """One call's work on a projection, a block of rows at a time. A block has `pitch` columns.

    Autocast does not touch these matmuls, as each is in place or has an `out`.
    """

    def __init__(self, projection: Meta, arguments: Sequence[torch.Tensor], wanted: Sequence[bool]) -> None:
        """`wanted` says, for each of the matmul's inputs, whether the call computes its gradient."""
        self._projection, self._columns, self._wanted = projection, projection.shape[-1], wanted
        input, self._weight, *self._bias = (each.detach() for each in _prepared(projection, arguments))
        self._input, self.device = input.reshape(row_count(projection), input.shape[-1]), input.device
        if padding := pitch(projection) - self._columns:
            self._weight = F.pad(self._weight, (0, 0, 0, padding))
            self._bias = [F.pad(each, (0, padding)) for each in self._bias]
        self._block: torch.Tensor | None = None
        self._block_gradients: list[tuple[slice, torch.Tensor]] = []
        self._grads: dict[int, torch.Tensor] = {}  # by the positions of the matmul's inputs
        self._weight_total: torch.Tensor | None = None  # in float32, of the blocks before those in `_grads`
        self._added = 0  # counts the blocks in the gradients

    def compute(self, start: int, stop: int) -> int:
        """Computes these rows of the projection, and returns their address."""
        self._block = self._input.new_empty(stop - start, len(self._weight))
        if self._bias:
            torch.addmm(self._bias[0], self._input[start:stop], self._weight.T, out=self._block)
        else:
            torch.mm(self._input[start:stop], self._weight.T, out=self._block)
        return self._block.data_ptr()

    def begin_gradient(
        self, start: int, stop: int, dtype: torch.dtype, in_place: bool, of_zeros: bool
    ) -> int:
        """Returns the address for the gradient of these rows. The padding is zero in any case."""
        new = self._input.new_zeros if of_zeros else self._input.new_empty
        grad = self._block if in_place else new(stop - start, len(self._weight), dtype=dtype)
        assert grad is not None
        grad[:, self._columns :].zero_()
        self._block_gradients.append((slice(start, stop), grad))
        return grad.data_ptr()

    def drop_block(self) -> None:
        self._block = None

    def add_gradients(self) -> None:
        """Adds the current block's share to the wanted gradients of the matmul's inputs."""
        wants_input, wants_weight, *wants_bias = self._wanted
        while self._block_gradients:
            rows, grad = self._block_gradients.pop()
            grad = grad.to(self._input.dtype)
            if wants_input:
                if not self._added:
                    self._grads[0] = self._input.new_empty(self._input.shape)
                torch.mm(grad, self._weight, out=self._grads[0][rows])
            if wants_weight:
                is_due = grad.dtype in meta.NARROW and self._added % _MOST_ROUNDINGS == 0
                if not self._added:
                    self._grads[1] = torch.empty_like(self._weight)
                elif is_due:
                    self._weight_total = self._total_with(self._grads[1])
                self._grads[1].addmm_(grad.T, self._input[rows], beta=0 if is_due or not self._added else 1)
            if any(wants_bias):
                self._grads[2] = grad.sum(0, dtype=meta.compute_dtype(grad.dtype)) + self._grads.get(2, 0)
            self._added += 1

    def gradients(self) -> Gradients:
        """The gradients that `add_gradients` has summed."""
        if self._weight_total is not None:
            self._grads[1] = self._total_with(self._grads[1])
        return [
            (inputs_of(self._projection)[position], grad[: self._columns] if position else grad)
            for position, grad in self._grads.items()
        ]

    def _total_with(self, part: torch.Tensor) -> torch.Tensor:
        return part.float() if self._weight_total is None else self._weight_total.add_(part)


def added(
    wanted: Sequence[Meta], direct: Iterable[torch.Tensor | None], gradients: Gradients
) -> list[torch.Tensor | None]:
    """Adds the gradients of the matmuls' inputs to the results of a backward call that they belong to.

    `direct` has what the body gave each of the wanted results, or None if the body gave it nothing.
    """
    found = list(direct)
    for (tensor, *_), grad in gradients:
        index = [each.name for each in wanted].index(tensor.name)
        grad = view_steps.undone(grad.reshape(tensor.shape), wanted[index], tensor.selection.steps)
        found[index] = grad if (earlier := found[index]) is None else earlier + grad
    return [None if each is None else each.to(like.dtype) for each, like in zip(found, wanted, strict=True)]


def _prepared(projection: Meta, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    found = []
    for (view, casts, is_detached), argument in zip(inputs_of(projection), arguments, strict=True):
        tensor = view_steps.in_torch(argument, view.selection.steps)
        for dtype in casts:
            tensor = tensor.to(dtype)
        found.append(tensor.detach() if is_detached else tensor)
    return found
