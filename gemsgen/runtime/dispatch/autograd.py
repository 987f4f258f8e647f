"""An op's derivatives: what a call saves, and how its backward kernel is run.

The backward kernel is an op too, but one with no backward kernel of its own. Second derivatives, and the
gradients of complex calls, come from running the Triton body in eager PyTorch and differentiating that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from .. import torch_private
from ..lang import parameter_names
from ..planning.call import Call, Result
from ..planning.definition import Definition, Parameter
from ..planning.plan import Plan
from ..shapes import meta, strides, view_steps
from ..shapes.meta import Meta
from . import early, saving

Tensors = tuple[torch.Tensor, ...]
Optionals = Sequence[torch.Tensor | None]


class Unsaved(NamedTuple):
    """A tensor of which the backward pass needs only the shape and the dtype."""

    shape: torch.Size
    dtype: torch.dtype


def backward_definition(forward: Definition) -> Definition:
    """Defines the op that runs the backward kernel.

    It takes a gradient or None for each value of the forward body, then the op's own arguments, then any
    results and statistics that were saved, then `wide` and `wanted`. `wanted` has a bit for each gradient to
    return. `wide` says that the results of several launches will be added up, so a gradient that depends on
    several incoming ones must not be rounded yet.
    """
    grads = [Parameter(f"_grad{index}", ("Tensor", "None")) for index in range(len(_owners(forward)))]
    results = [Parameter(f"_result{index}", ("Tensor",)) for index in forward.saves_results]
    statistics = [
        Parameter(f"_saved{index}", ("Tensor", "None")) for index in forward.saves if forward.is_saving
    ]
    groups = (grads, forward.parameters, results, statistics)

    def bind(*values: Any) -> Call:
        rest = iter(values)
        incoming, arguments, saved_results, saved = ([next(rest) for _ in group] for group in groups)
        wide, wanted = rest
        own = forward.bind(*arguments)
        assert own.backward is not None
        call = own.backward(*incoming, *saved_results)
        call = saving.restored(forward, own, call, saved) if saved else call
        wanted_results = [
            result._replace(meta=_gradient_meta(result, call.terms, wide and len(gradient.fed_by) > 1))
            if wanted >> bit & 1
            else result._replace(meta=None)
            for bit, (result, gradient) in enumerate(zip(call.results, forward.gradients, strict=False))
        ]
        wants = call._replace(results=wanted_results).wants
        for result in call.results[len(forward.gradients) :]:  # the gradients of projections
            is_wanted = result.meta is not None and any(map(wants, result.meta.operands))
            wanted_results.append(result if is_wanted else result._replace(meta=None))
        # The op's `bind` passes on all the forward body's inputs, but the backward body takes only some.
        inputs = {name: call.inputs[name] for name in parameter_names(call.body)[1:]}
        return call._replace(inputs=inputs, results=wanted_results)

    return Definition(
        f"_{forward.name}_backward",
        (*chain(*groups), Parameter("_wide", ("bool",)), Parameter("_wanted", ("int",))),
        bind,
        results=len(forward.gradients),
        reads_shapes=forward.reads_shapes,
        projects=forward.projects,
        is_backward=True,
        shaped_by=forward.shaped_by,
        is_saving=forward.is_saving,
        variant=forward.variant,
    )


def _gradient_meta(result: Result, terms: Meta | None, unrounded: bool) -> Meta:
    """The tensor for the gradient of an argument: dense, and in the order in which the kernel writes it."""
    source = result.meta
    terms = terms or next(filter(None, result.terms), source)
    steps = [step for piece in result.pieces if type(piece) is Meta for step in piece.steps]
    order = terms.strides if not steps and strides.broadcasts(source.shape, terms.shape) else source.strides
    if any(map(view_steps.merges, steps)) or ((steps or result.terms) and 0 in order):
        order = meta.contiguous(source).strides
    dtype = meta.compute_dtype(source.dtype) if unrounded else source.dtype
    return source._replace(dtype=dtype, strides=strides.dense_like(source.shape, order))


def _result_count(op: Definition) -> int:
    """How many of the tensors that the op returns are results of its formula."""
    return op.results - op.early - (len(op.saves) if op.is_saving else 0)


def _owners(op: Definition) -> list[int]:
    """For each value of the forward kernel that goes to a result, the position of that result."""
    return [index for index, count in enumerate(op.pieces or [1] * _result_count(op)) for _ in range(count)]


class Autograd:
    """Saves inputs and computes derivatives, for the Functions in `routing.py` and for the library op."""

    def __init__(self, op: Definition, make: Callable[[Definition], Callable[..., Any]]) -> None:
        """`make` builds an op, and returns the function that runs it."""
        self._op = op
        self._run_backward = make(backward_definition(op)) if op.gradients else None
        self._run_scaling = make(early.scaling(op)) if op.early else None
        self._names = [parameter.name for parameter in op.parameters]
        self._owners = _owners(op)
        differentiable = {self._owners[value] for gradient in op.gradients for value in gradient.fed_by}
        self._constant_results = [index for index in range(op.results) if index not in differentiable]

    def save(
        self,
        ctx: Any,
        arguments: Sequence[Any],
        results: Tensors,
        needs: Sequence[bool],
        keeps_for_forward: bool = False,
    ) -> None:
        """Saves in `ctx` the inputs that the needed gradients read, and any results and statistics."""
        names = read = self._names
        ctx.autograd = self
        ctx.by_kernel = self._run_backward is not None and not any(map(_is_complex, arguments))
        if ctx.by_kernel and all(type(result) is torch.Tensor for result in results):
            read = [name for each in self._op.gradients if needs[names.index(each.of)] for name in each.reads]
        ctx.arguments, ctx.saved_at, saved = list(arguments), [], []
        for index, value in enumerate(arguments):
            if isinstance(value, torch.Tensor):
                ctx.arguments[index] = Unsaved(value.shape, value.dtype)
                if names[index] in read or "Tensor" not in self._op.parameters[index].types:
                    ctx.saved_at.append(index)
                    saved.append(value)
        if ctx.by_kernel:
            saved += [
                *(results[index] for index in self._op.saves_results),
                *results[_result_count(self._op) :],
            ]
        ctx.save_for_backward(*saved)
        if keeps_for_forward:
            ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        if ctx.by_kernel and not torch_private.is_transformed():
            ctx.mark_non_differentiable(*(results[index] for index in self._constant_results))

    def gradients(self, ctx: Any, grads: Optionals, needs: Sequence[bool]) -> list[torch.Tensor | None]:
        """A gradient or None for each of the op's arguments, given one for each of its results."""
        arguments, tensors = list(ctx.arguments), ctx.saved_tensors
        for index, tensor in zip(ctx.saved_at, tensors, strict=False):
            arguments[index] = tensor
        end = len(tensors) - (self._op.early if ctx.by_kernel else 0)
        saved = list(tensors[len(ctx.saved_at) : end])
        if torch.is_grad_enabled():  # a second derivative has to see how statistics follow from the inputs
            saved[len(self._op.saves_results) :] = [None] * (len(saved) - len(self._op.saves_results))
        grads = grads[: _result_count(self._op)]
        found: list[torch.Tensor | None] = [None] * len(arguments)
        grads = [None if grad is None else _with_memory(grad) for grad in grads]
        if (like := next((grad for grad in grads if grad is not None), None)) is not None:
            if not torch.is_grad_enabled() and (scaled := self._scaled(tensors[end:], grads)):
                return [scaled.get(name) for name in self._names]
            arguments = [
                like.new_empty((), dtype=v.dtype).expand(v.shape) if type(v) is Unsaved else v
                for v in arguments
            ]
            if ctx.by_kernel and self._op.pieces:
                grads = self._in_pieces(arguments, grads)
        if self._op.reduces and ctx.by_kernel and like is not None:
            gradients = dict(self._by_kernel(arguments, grads, needs, saved, wide=False))
            return [gradients.get(index) for index in range(len(arguments))]
        # Gradients of different shapes are summed over different dimensions, so each shape takes a launch.
        pending = [grad for grad in grads if grad is not None]
        several = any(not _same_shape(grad, pending[0]) for grad in pending[1:])
        pull_back = partial(self._by_kernel, saved=saved, wide=several) if ctx.by_kernel else self._by_eager
        while pending:
            like = pending[0]
            pending = [grad for grad in pending if not _same_shape(grad, like)]
            group = [grad if grad is not None and _same_shape(grad, like) else None for grad in grads]
            for index, grad in pull_back(arguments, group, needs):
                earlier = found[index]
                found[index] = grad if earlier is None else earlier + grad
        if several:
            return [
                grad if grad is None else grad.to(v.dtype) for grad, v in zip(found, arguments, strict=True)
            ]
        return found

    def tangents(
        self, ctx: Any, tangents: Optionals, results: Sequence[Unsaved], device: torch.device
    ) -> tuple[torch.Tensor | None, ...]:
        """Computes forward-mode derivatives by transposing the backward pass, which is linear in `grads`."""
        needs = [tangent is not None for tangent in tangents]
        given = [tangent for tangent in tangents if tangent is not None]
        inexact = [
            i for i, each in enumerate(results) if each.dtype.is_floating_point or each.dtype.is_complex
        ]

        def spread(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
            return tuple(tensors[inexact.index(i)] if i in inexact else None for i in range(len(results)))

        def backward(*seeds: torch.Tensor) -> list[torch.Tensor]:
            found = zip(self.gradients(ctx, spread(seeds), needs), tangents, strict=True)
            return [torch.zeros_like(t) if grad is None else grad for grad, t in found if t is not None]

        # A linear function has one derivative everywhere. Ones avoid gradients' special cases at zero.
        ones = [torch.ones(results[i].shape, dtype=results[i].dtype, device=device) for i in inexact]
        return spread(torch.func.vjp(backward, *ones)[1](given) if ones else ())

    def _scaled(self, made: Tensors, grads: Optionals) -> dict[str, torch.Tensor]:
        """Finishes any gradients that the forward pass has made: see `early.py`."""
        found = {}
        for gradient, tensor in zip(self._op.gradients, made, strict=False):
            if 0 not in tensor.shape and (factor := grads[gradient.fed_by[0]]) is not None:
                assert self._run_scaling is not None
                found[gradient.of] = self._run_scaling((tensor, factor))
        return found

    def _in_pieces(self, arguments: Sequence[Any], grads: Optionals) -> Optionals:
        """Splits the results' gradients into views, one for each value that the forward body returns."""
        found: list[torch.Tensor | None] = [None] * len(self._owners)
        for value, result, steps, _ in Plan(self._op, arguments).results(arguments).destinations():
            if result < len(grads) and (grad := grads[result]) is not None:
                found[value] = view_steps.in_torch(grad, steps)
        return found

    def _by_kernel(
        self, arguments: Sequence[Any], grads: Optionals, needs: Sequence[bool], saved: Optionals, wide: bool
    ) -> list[tuple[int, Any]]:
        """Runs the backward kernel, and returns each gradient that it gives with its argument's position."""
        assert self._run_backward is not None
        wanted = [
            (bit, each)
            for bit, each in enumerate(self._op.gradients)
            if needs[self._names.index(each.of)] and any(grads[index] is not None for index in each.fed_by)
        ]
        if not wanted:
            return []
        for _, each in wanted:
            if each.lacking:
                raise NotImplementedError(
                    f"{self._op.name}(): the gradient of '{each.of}' needs the derivative of {each.lacking},"
                    " which is not implemented; detach that tensor"
                )
        position = self._names.index
        names = [each.of for _, each in wanted]
        shared = {
            each.of: each.same_as
            for _, each in wanted
            if each.same_as in names
            and _are_alike(arguments[position(each.of)], arguments[position(each.same_as)])
        }
        own = {each.of: 1 << bit for bit, each in wanted if each.of not in shared}
        results = self._run_backward((*grads, *arguments, *saved, wide, sum(own.values())))
        found = dict(zip(own, results if len(own) > 1 else (results,), strict=True))
        return [(position(name), found[shared.get(name, name)]) for name in names]

    def _by_eager(
        self, arguments: Sequence[Any], grads: Optionals, needs: Sequence[bool]
    ) -> list[tuple[int, Any]]:
        """Does the job of `_by_kernel` by differentiating the forward body in eager PyTorch."""
        varying = [index for index, need in enumerate(needs) if need]
        # A saved tensor can still be wrapped for a transform that has ended. Any op unwraps it.
        arguments = [
            value.view_as(value) if isinstance(value, torch.Tensor) else value for value in arguments
        ]

        def formula(*tensors: torch.Tensor) -> list[torch.Tensor]:
            values = list(arguments)
            for index, tensor in zip(varying, tensors, strict=True):
                values[index] = tensor
            plan = Plan(self._op, values)
            results = plan.in_eager(plan.bind(values), values)
            return [result for result, grad in zip(results, grads, strict=False) if grad is not None]

        pull_back = torch.func.vjp(formula, *(arguments[index] for index in varying))[1]
        return list(zip(varying, pull_back([grad for grad in grads if grad is not None]), strict=True))


def _with_memory(grad: torch.Tensor) -> torch.Tensor:
    """A gradient that a kernel can read. Some of torch's ops give a sparse one, or zeros with no memory."""
    if grad.layout is not torch.strided:
        return grad.to_dense()
    if torch_private.is_zero_flag(grad):
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad


def _same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    # Comparing the ranks first keeps a tracer from guarding on sizes that cannot match anyway.
    return a.ndim == b.ndim and all(
        torch_private.guarded(m == n) for m, n in zip(a.shape, b.shape, strict=True)
    )


def _are_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and _same_shape(a, b)


def _is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)
