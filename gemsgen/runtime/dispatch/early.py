"""The variant of an op with projections that computes a loss's gradients during its forward pass.

A backward pass would have to compute each projection again. But if the loss is one number, its gradients are
known up to a factor, so each block can give its share while it is still in memory. That takes three matmuls
for a block, and not four. The backward pass then only scales them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..planning.call import Call, Load, Result, early_name
from ..planning.definition import Definition, Parameter
from ..planning.projections.matmuls import inputs_of
from ..schedules import passes
from ..shapes import meta
from ..shapes.meta import Meta
from .saving import NOTHING

_ONE = "the gradient of the loss"


def definition(op: Definition, bind_backward: Callable[..., Call]) -> Definition:
    """Adds to the variant of `saving.py`. `bind_backward` is that of the plain op's backward pass.

    It takes one more argument, from `wanted`. It also returns each gradient, or else an empty tensor.
    """
    values = {value for gradient in op.gradients for value in gradient.fed_by}
    lacking = sum(1 << bit for bit, gradient in enumerate(op.gradients) if gradient.lacking)

    def gradients(call: Call, arguments: Sequence[Any], bits: int) -> Call | None:
        if len(values) != 1 or op.pieces or op.saves_results or bits & lacking or not call.projections():
            return None
        if (loss := call.results[min(values)].meta).shape or not loss.dtype.is_floating_point:
            return None
        grads = [Meta(loss.dtype, (), (), _ONE) if i in values else None for i in range(len(call.results))]
        backward = bind_backward(*grads, *arguments, False, bits)
        # In float16 the gradients would underflow, as the factor is what a loss scaler sets to prevent that.
        if any(r.meta and (r.meta.dtype is torch.float16 or 0 in r.meta.shape) for r in backward.results):
            return None
        ones = {
            key: Load(1.0, backward.inputs[key].dtype)
            for key, t in backward.tensors().items()
            if t.name == _ONE
        }
        halves = _used_as_halves(call)
        results = [
            each._replace(meta=each.meta._replace(dtype=halves[each.meta.name]))
            if each.meta and each.meta.name in halves
            else each
            for each in backward.results
        ]
        return backward._replace(inputs={**backward.inputs, **ones}, results=results)

    def bind(*arguments: Any) -> Call:
        call = op.bind(*arguments[:-1])
        early = gradients(call, arguments[:-1], arguments[-1]) if arguments[-1] else None
        made = early.metas() if early else {}
        saved = (
            made[bit]._replace(name=early_name(made[bit])) if bit in made else NOTHING
            for bit in range(len(op.gradients))
        )
        return call._replace(saved=(*call.saved, *saved), early=early)

    parameters = (*op.parameters, Parameter("_early", ("int",)))
    return op._replace(
        parameters=parameters, bind=bind, results=op.results + len(op.gradients), early=len(op.gradients)
    )


def _used_as_halves(call: Call) -> dict[str, torch.dtype]:
    """The float32 arguments that only one matmul reads, in a half, as it reads a weight under autocast.

    The matmul makes such a gradient in that half, so it stays there until it is scaled.
    """
    inputs = [each for projection in call.projections().values() for each in inputs_of(projection)]
    names = [each.name for each in (*(each.tensor for each in inputs), *call.tensors().values())]
    return {
        each.tensor.name: each.dtype
        for each in inputs
        if (each.tensor.dtype, each.dtype) == (torch.float32, torch.bfloat16)
        and names.count(each.tensor.name) == 1
    }


def wanted(op: Definition, arguments: Sequence[Any]) -> int:
    """The variant's last argument, which has a bit for each gradient that a backward pass will ask for."""
    names, bits = [parameter.name for parameter in op.parameters], 0
    for bit, gradient in enumerate(op.gradients):
        argument = arguments[names.index(gradient.of)]
        if gradient.fed_by and isinstance(argument, torch.Tensor) and argument.requires_grad:
            bits += 1 << bit
    return bits


def scaling(op: Definition, widens: bool) -> Definition:
    """Defines the op that scales a gradient. Torch's `mul` would first round the factor to a half."""

    def bind(gradient: Meta, factor: Meta) -> Call:
        out = meta.promote(gradient._replace(dtype=torch.float32) if widens else gradient)
        return Call(passes.scale, {"source": Load(gradient, out), "factor": Load(factor, out)}, [Result(out)])

    parameters = [Parameter(name, ("Tensor",)) for name in ("gradient", "factor")]
    return Definition(f"_{op.name}_{'widen' if widens else 'scale'}", parameters, bind)
