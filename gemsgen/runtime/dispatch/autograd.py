"""Gradients: what a call saves, the launch of its backward kernel, and the rules for `torch.func`.

A backward kernel is an op too. Its own derivatives, and those of complex calls, come from
differentiating the formula in eager PyTorch.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import torch_private
from ..planning import packing
from ..planning.call import Backward, Call, Definition, Parameter, needs_library_op
from ..planning.plan import Plan
from ..shapes import meta, strides, view_steps
from . import batching

if TYPE_CHECKING:
    from .op import Op

Tensors = tuple[torch.Tensor, ...]
Optionals = Sequence[torch.Tensor | None]


def define_backward(forward: Definition, backward: Backward) -> Definition:
    """Its arguments: a gradient for each output, the op's own, `wide`, and a bit for each gradient wanted.

    `wide` says that other launches add to what several outputs feed, so that must not be rounded yet.
    """

    def bind(*values: Any) -> Call:
        *arguments, wide, wanted = values
        call = backward.bind(*arguments)
        assert call.terms is not None
        results, located = {}, packing.located(call).values()
        for position, (name, source) in enumerate(call.results.items()):
            if wanted >> position & 1:
                steps = [step for result, each in located if result == name for step in each]
                fed = not steps and strides.broadcasts(source.shape, call.terms.shape)
                order = call.terms.strides if fed else source.strides
                if any(map(view_steps.merges, steps)) or (steps and 0 in order):
                    order = meta.contiguous(source).strides
                unrounded = wide and len(backward.gradients[position].outputs) > 1
                results[name] = source._replace(
                    dtype=meta.compute_dtype(source.dtype) if unrounded else source.dtype,
                    strides=strides.dense_like(source.shape, order),
                )
        return call._replace(results=results)

    count = len(backward.owners) or forward.outputs
    grads = [Parameter(f"_grad{index}", ("Tensor", "None")) for index in range(count)]
    parameters = (*grads, *forward.parameters, Parameter("_wide", ("bool",)), Parameter("_wanted", ("int",)))
    name = f"_{forward.name}_backward"
    return Definition(
        name, parameters, bind, backward.in_eager, len(backward.gradients), forward.any_rank, is_backward=True
    )


class _Unsaved(NamedTuple):
    """A tensor argument of which the backward pass needs only this much."""

    shape: torch.Size
    dtype: torch.dtype


def save(ctx: Any, op: Op, arguments: Sequence[Any], results: Tensors, needs: Sequence[bool]) -> None:
    """Keeps the inputs that the needed gradients read, and no intermediate."""
    names = [parameter.name for parameter in op.definition.parameters]
    ctx.op, ctx.by_kernel = op, op.backward is not None and not any(map(_is_complex, arguments))
    read = names
    if ctx.by_kernel and all(type(result) is torch.Tensor for result in results):
        read = [name for each in op.gradients if needs[names.index(each.of)] for name in each.reads]
    ctx.arguments, ctx.saved_at, saved = list(arguments), [], []
    for index, value in enumerate(arguments):
        if isinstance(value, torch.Tensor):
            ctx.arguments[index] = _Unsaved(value.shape, value.dtype)
            if names[index] in read:
                ctx.saved_at.append(index)
                saved.append(value)
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
    if ctx.by_kernel and not torch_private.is_transformed():
        fed = {op.owners[i] if op.owners else i for each in op.gradients for i in each.outputs}
        ctx.mark_non_differentiable(*(result for index, result in enumerate(results) if index not in fed))


def gradients(ctx: Any, grads: Optionals, needs: Sequence[bool]) -> list[torch.Tensor | None]:
    """One for each of the op's arguments."""
    arguments = list(ctx.arguments)
    for index, tensor in zip(ctx.saved_at, ctx.saved_tensors, strict=True):
        arguments[index] = tensor
    found: list[torch.Tensor | None] = [None] * len(arguments)
    grads = [None if grad is None else _with_memory(grad) for grad in grads]
    if (like := next((grad for grad in grads if grad is not None), None)) is not None:
        arguments = [
            like.new_empty((), dtype=v.dtype).expand(v.shape) if type(v) is _Unsaved else v for v in arguments
        ]
        if ctx.by_kernel and ctx.op.owners:
            grads = _in_pieces(ctx.op, arguments, grads)
    # Outputs of different shapes are summed over different dimensions, so each shape takes a launch.
    pending = [grad for grad in grads if grad is not None]
    several = any(not _same_shape(grad, pending[0]) for grad in pending[1:])
    pull_back = partial(_by_kernel, wide=several) if ctx.by_kernel else _by_eager
    while pending:
        like = pending[0]
        pending = [grad for grad in pending if not _same_shape(grad, like)]
        group = [grad if grad is not None and _same_shape(grad, like) else None for grad in grads]
        for index, grad in pull_back(ctx.op, arguments, group, needs):
            earlier = found[index]
            found[index] = grad if earlier is None else earlier + grad
    if several:
        return [grad if grad is None else grad.to(v.dtype) for grad, v in zip(found, arguments, strict=True)]
    return found


def _in_pieces(op: Op, arguments: Sequence[Any], grads: Optionals) -> Optionals:
    """The views of the results' gradients that belong to the forward kernel's outputs."""
    pieces = Plan(op.definition, arguments).bind(arguments).pieces
    assert pieces is not None
    return [
        None if grad is None or view is None else view_steps.in_torch(grad, view.views)
        for grad, (_, view) in zip((grads[owner] for owner in op.owners), pieces.values(), strict=True)
    ]


def _by_kernel(
    op: Op, arguments: Sequence[Any], grads: Optionals, needs: Sequence[bool], wide: bool
) -> list[tuple[int, Any]]:
    assert op.backward is not None
    names = [parameter.name for parameter in op.definition.parameters]
    wanted = [
        (bit, each)
        for bit, each in enumerate(op.gradients)
        if needs[names.index(each.of)] and any(grads[index] is not None for index in each.outputs)
    ]
    if not wanted:
        return []
    for _, each in wanted:
        if each.lacking:
            raise NotImplementedError(
                f"{op.definition.name}(): the gradient of '{each.of}' needs the derivative of {each.lacking},"
                " which is not implemented; detach that tensor"
            )
    results = op.backward.run((*grads, *arguments, wide, sum(1 << bit for bit, _ in wanted)))
    indices = (names.index(each.of) for _, each in wanted)
    return list(zip(indices, results if len(wanted) > 1 else (results,), strict=True))


def _by_eager(
    op: Op, arguments: Sequence[Any], grads: Optionals, needs: Sequence[bool]
) -> list[tuple[int, Any]]:
    varying = [index for index, need in enumerate(needs) if need]
    # A saved tensor can still be wrapped for a transform that has ended. Any op unwraps it.
    arguments = [value.view_as(value) if isinstance(value, torch.Tensor) else value for value in arguments]

    def formula(*tensors: torch.Tensor) -> list[torch.Tensor]:
        values = list(arguments)
        for index, tensor in zip(varying, tensors, strict=True):
            values[index] = tensor
        plan = Plan(op.definition, values)
        results = plan.in_eager(plan.bind(values), values)
        return [result for result, grad in zip(results, grads, strict=True) if grad is not None]

    pull_back = torch.func.vjp(formula, *(arguments[index] for index in varying))[1]
    return list(zip(varying, pull_back([grad for grad in grads if grad is not None]), strict=True))


def _with_memory(grad: torch.Tensor) -> torch.Tensor:
    """Some of torch's ops give a sparse gradient, or zeros that are only a flag."""
    if grad.layout is not torch.strided:
        return grad.to_dense()
    return (
        torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        if torch_private.is_zero_flag(grad)
        else grad
    )


def _same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.ndim == b.ndim and a.shape == b.shape  # the ranks first, which spares a tracer a guard


def _is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)


class Recorded(torch.autograd.Function):
    """For plain autograd. It has no `setup_context`, with which `apply` takes several times as long."""

    @staticmethod
    def forward(ctx: Any, op: Op, *arguments: Any) -> Tensors:
        results = op.run_directly(arguments)
        save(ctx, op, arguments, results, ctx.needs_input_grad[1:])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients(ctx, grads, ctx.needs_input_grad[1:])


class Transformable(torch.autograd.Function):
    """For `torch.func` and forward-mode autograd."""

    @staticmethod
    def forward(op: Op, *arguments: Any) -> Tensors:
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        return op.registered.call(arguments) if needs_library_op(tensors) else op.run_directly(arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        op, *arguments = inputs
        save(ctx, op, arguments, output, [True] * len(arguments))
        ctx.save_for_forward(*(arguments[index] for index in ctx.saved_at))
        ctx.results = [_Unsaved(result.shape, result.dtype) for result in output]
        ctx.device = output[0].device

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients(ctx, grads, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """The transpose of the backward pass, which is linear in the gradients that it is given."""
        needs = [tangent is not None for tangent in tangents]
        given = [tangent for tangent in tangents if tangent is not None]
        inexact = [i for i, r in enumerate(ctx.results) if r.dtype.is_floating_point or r.dtype.is_complex]

        def backward(*seeds: torch.Tensor) -> list[torch.Tensor]:
            grads = [seeds[inexact.index(i)] if i in inexact else None for i in range(len(ctx.results))]
            found = zip(gradients(ctx, grads, needs), tangents, strict=True)
            return [torch.zeros_like(t) if grad is None else grad for grad, t in found if t is not None]

        # Any point would do but 0, which some gradients treat apart.
        ones = [
            torch.ones(ctx.results[i].shape, dtype=ctx.results[i].dtype, device=ctx.device) for i in inexact
        ]
        pushed = torch.func.vjp(backward, *ones)[1](given) if ones else ()
        return tuple(pushed[inexact.index(i)] if i in inexact else None for i in range(len(ctx.results)))

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], op: Op, *arguments: Any
    ) -> tuple[Tensors, tuple[int, ...]]:
        results = batching.mapped(op, arguments, in_dims[1:], info.batch_size)
        return results, (0,) * len(results)
