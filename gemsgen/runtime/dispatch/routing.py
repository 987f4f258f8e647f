"""Calls that PyTorch's machinery has to see: by way of an autograd.Function, or of a library op.

Through a library op `torch.func.jvp` gives zeros and `torch.func.grad` raises, and a Function with a
`jvp` breaks the graph of `torch.compile`. So both are needed. Each ends in the same launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import torch_private
from ..planning import out_arguments
from ..planning.call import naming, needs_library_op
from ..planning.plan import Plan
from . import autograd

if TYPE_CHECKING:
    from .op import Op

Tensors = tuple[torch.Tensor, ...]


def is_needed(tensors: Sequence[torch.Tensor]) -> bool:
    """For a call on plain tensors."""
    return needs_library_op(tensors) or torch_private.is_transformed() or _is_recorded(tensors)


def call(op: Op, arguments: Sequence[Any], outs: Tensors, in_place: bool) -> Any:
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    with naming(op.definition.name):
        arguments = [p.admit(v) for p, v in zip(op.definition.parameters, arguments, strict=True)]
    if op.definition.takes_numbers and not any(
        isinstance(value, torch.Tensor) for value in (*arguments, *outs)
    ):
        return op.run((torch.tensor(arguments[0], device="cpu"), *arguments[1:]))
    arguments = _kept_from_writes(op, arguments, outs, in_place)
    if torch_private.is_transformed():
        # Dynamo gives up on a function under a transform, and would then try each that it calls.
        results = torch.compiler.disable(_transformed)(op, arguments)
    elif needs_library_op(tensors):
        results = op.registered.call(arguments)
    else:
        if any(tensor.layout is not torch.strided for tensor in tensors):
            with naming(op.definition.name):
                Plan(op.definition, arguments)  # raises
        results = autograd.Recorded.apply(op, *arguments)
    return _deliver(op, results, outs, in_place)


def traced(op: Op, arguments: Sequence[Any], outs: Tensors, in_place: bool) -> Any:
    """`call`, in what Dynamo can trace."""
    if torch_private.is_transformed():
        return torch.compiler.disable(call)(op, arguments, outs, in_place)
    results = op.registered.call(_kept_from_writes(op, arguments, outs, in_place))
    return _deliver(op, results, outs, in_place)


def _transformed(op: Op, arguments: Sequence[Any]) -> Any:
    return autograd.Transformable.apply(op, *arguments)


def _is_recorded(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(v, torch.Tensor) and v.requires_grad for v in values)


def _kept_from_writes(op: Op, arguments: Sequence[Any], outs: Tensors, in_place: bool) -> Sequence[Any]:
    """The backward pass needs the old values of a tensor that is about to change."""
    if not outs or not _is_recorded([*arguments, *outs]):
        return arguments
    if not in_place:
        raise RuntimeError(
            f"{op.definition.name}(): out= does not support autograd, but an argument requires grad"
        )
    for out in outs:
        old = out.clone()
        arguments = [old if value is out else value for value in arguments]
    return arguments


def _deliver(op: Op, results: Tensors, outs: Tensors, in_place: bool) -> Any:
    if outs:
        places = [i for i in range(len(results)) if not in_place or op.definition.targets[i] is not None]
        written = out_arguments.copy_into(op.definition.name, [results[i] for i in places], outs, in_place)
        results = tuple([written[places.index(i)] if i in places else r for i, r in enumerate(results)])
    return results[0] if len(results) == 1 else results
