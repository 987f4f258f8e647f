"""An op's derivatives: what a call saves, and how its backward kernel is run.

The backward kernel is an op too, but one with no backward kernel of its own. Second derivatives, and the
gradients of complex calls, come from running the Triton body in eager PyTorch and differentiating that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from .. import torch_private
from ..planning.definition import Definition
from ..planning.plan import Plan
from . import backward
from .edges import Edges, Links

Tensors = tuple[torch.Tensor, ...]
Optionals = Sequence[torch.Tensor | None]
Pick = Callable[[tuple[Any, ...]], tuple[Any, ...]]


def _picking(positions: Sequence[int]) -> Pick:
    """A function that returns those items of a tuple. It is several times as fast as a loop."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Unsaved(NamedTuple):
    """A tensor of which the backward pass needs only the shape and the dtype."""

    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Saving:
    """What a call keeps for its backward pass. That does not depend on its sizes or its numbers."""

    autograd: Autograd
    links: Links
    by_kernel: bool  # whether the backward kernel will compute its gradients
    saved: Pick  # from the arguments and then the results: the tensors that are saved
    others: Pick  # from the arguments: those that are no tensors
    unsaved_at: Sequence[int]  # the positions of the tensor arguments that are not saved
    constant: Sequence[int]  # those of the results that have no gradient
    arguments: Pick  # from the saved tensors and then `ctx.others`: all the arguments again
    results: Pick  # from the saved tensors: the results and statistics that the backward kernel reads

    def save(self, ctx: Any, arguments: tuple[Any, ...], results: Tensors) -> Tensors:
        """Returns the tensors that it has saved in `ctx`."""
        ctx.saving, ctx.others = self, self.others(arguments)
        for index in self.unsaved_at:
            ctx.others += (Unsaved(arguments[index].shape, arguments[index].dtype),)
        ctx.save_for_backward(*(saved := self.saved(arguments + results)))
        ctx.set_materialize_grads(False)
        if self.constant:
            ctx.mark_non_differentiable(*[results[index] for index in self.constant])
        return saved


class Autograd:
    """Computes derivatives, for the Functions in `routing.py` and for the library op."""

    def __init__(self, op: Definition, make: Callable[[Definition], Callable[..., Any]]) -> None:
        """`make` builds an op, and returns the function that runs it."""
        self._op = op
        self._run_backward = make(backward.definition(op)) if op.gradients else None
        if op.early:
            from . import early

            self._run_scaling = [make(early.scaling(op, widens)) for widens in (False, True)]
        if op.pieces:
            from .pieces import Pieces

            self._pieces = Pieces(op, len(backward.owners(op)))
        self._names = [parameter.name for parameter in op.parameters]
        self.edges, self._result_count = Edges(op), backward.result_count(op)
        place = self._names.index
        # The positions of each pair of arguments that have the same gradient if they are alike.
        self._twins = [(place(each.of), place(each.same_as)) for each in op.gradients if each.same_as]
        self._wanted = lru_cache(maxsize=64)(self._find_wanted)

    def saving(self, arguments: Sequence[Any], links: Links, results: Tensors = ()) -> Saving:
        """Chooses the inputs that the gradients of the linked arguments read, and any results and statistics.

        By default the results are plain tensors.
        """
        op, names, read = self._op, self._names, self._names
        tensors = [index for index, value in enumerate(arguments) if isinstance(value, torch.Tensor)]
        linked = frozenset().union(*links)
        by_kernel = self._run_backward is not None and not any(map(_is_complex, arguments))
        if by_kernel and all(type(result) in torch_private.PLAIN_OR_TRACED for result in results):
            read = [name for each in op.gradients if names.index(each.of) in linked for name in each.reads]
        saved = [i for i in tensors if names[i] in read or "Tensor" not in op.parameters[i].types]
        kept = [*op.saves_results, *range(self._result_count, op.results)] if by_kernel else []
        can_mark = op.gradients and not torch_private.is_transformed()
        constant = [index for index, each in enumerate(links) if can_mark and not each]
        unsaved, count = [index for index in tensors if index not in saved], len(arguments)
        others = [index for index in range(count) if index not in tensors]
        stored = [*saved, *(count + index for index in kept)]
        return Saving(
            self,
            links,
            by_kernel,
            saved=_picking(stored),
            others=_picking(others),
            unsaved_at=unsaved,
            constant=constant,
            arguments=_picking([[*stored, *others, *unsaved].index(index) for index in range(count)]),
            results=_picking(range(len(saved), len(stored) - op.early)),
        )

    def gradients(self, ctx: Any, grads: Optionals, needs: Sequence[bool]) -> Optionals:
        """A gradient or None for each of the op's arguments, given one for each of its results."""
        op, saving, tensors = self._op, ctx.saving, ctx.saved_tensors
        arguments, saved = saving.arguments((*tensors, *ctx.others)), saving.results(tensors)
        grads, given = [*grads[: self._result_count]], None
        for index, grad in enumerate(grads):
            if grad is not None:
                given = grads[index] = _with_memory(grad)
        if given is None:
            return [None] * len(arguments)
        if self.edges.depend_on_options:
            fed = [each for each, grad in zip(saving.links, grads, strict=False) if grad is not None]
            needs = [need and any(index in each for each in fed) for index, need in enumerate(needs)]
        if torch.is_grad_enabled():  # a second derivative has to see how statistics follow from the inputs
            saved = [each if place < len(op.saves_results) else None for place, each in enumerate(saved)]
        elif op.early and saving.by_kernel and (scaled := self._scaled(arguments, tensors, grads)):
            return [scaled.get(name) for name in self._names]
        if saving.unsaved_at:
            results = () if torch.is_grad_enabled() else saved[: len(op.saves_results)]
            arguments = [_stand_in(v, given, results) if type(v) is Unsaved else v for v in arguments]
        if not saving.by_kernel:
            return _by_shape(partial(self._by_eager, arguments, needs), arguments, grads)
        if op.pieces:
            grads = self._pieces.of(arguments, grads)
        if op.has_spaces or op.pieces or len(grads) == 1:
            return self._by_kernel(arguments, needs, saved, grads)
        return _by_shape(partial(self._by_kernel, arguments, needs, saved), arguments, grads)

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

        def pulled_back(*seeds: torch.Tensor) -> list[torch.Tensor]:
            found = zip(self.gradients(ctx, spread(seeds), needs), tangents, strict=True)
            return [torch.zeros_like(t) if grad is None else grad for grad, t in found if t is not None]

        # A linear function has one derivative everywhere. Ones avoid gradients' special cases at zero.
        ones = [torch.ones(results[i].shape, dtype=results[i].dtype, device=device) for i in inexact]
        return spread(torch.func.vjp(pulled_back, *ones)[1](given) if ones else ())

    def _scaled(self, arguments: Sequence[Any], saved: Tensors, grads: Optionals) -> dict[str, torch.Tensor]:
        """Finishes any gradients that the forward pass has made: see `early.py`."""
        found = {}
        for gradient, tensor in zip(self._op.gradients, saved[-self._op.early :], strict=False):
            if 0 not in tensor.shape and (factor := grads[gradient.fed_by[0]]) is not None:
                widens = arguments[self._names.index(gradient.of)].dtype is not tensor.dtype
                found[gradient.of] = self._run_scaling[widens]((tensor, factor))
        return found

    def _by_kernel(
        self,
        arguments: Sequence[Any],
        needs: Sequence[bool],
        saved: Optionals,
        grads: Optionals,
        wide: bool = False,
    ) -> Optionals:
        """Runs the backward kernel, and returns a gradient or None for each argument."""
        key = [*needs]
        for grad in grads:
            key.append(grad is not None)
        for a, b in self._twins:
            key.append(needs[a] and needs[b] and _are_alike(arguments[a], arguments[b]))
        bits, spread = self._wanted(*key)
        assert self._run_backward is not None
        results = self._run_backward((*grads, *arguments, *saved, wide, bits)) if bits else ()
        return spread((None, results) if isinstance(results, torch.Tensor) else (None, *results))

    def _find_wanted(self, *key: bool) -> tuple[int, Pick]:
        """Chooses the gradients that are needed, that the incoming ones reach, and that no twin has already.

        `key` has a flag for each argument, then for each incoming gradient, and then for each pair of twins.
        Returns their bits, and what picks the arguments' gradients from None and the kernel's results.
        """
        count, end = len(self._names), len(key) - len(self._twins)
        needs, has_grad, alike = key[:count], key[count:end], key[end:]
        twins = dict(compress(self._twins, alike))
        bits, sources = 0, [0] * count
        for bit, each in enumerate(self._op.gradients):
            position = self._names.index(each.of)
            if not (needs[position] and any(has_grad[index] for index in each.fed_by)):
                continue
            if each.lacking:
                raise NotImplementedError(
                    f"{self._op.name}(): the gradient of '{each.of}' needs the derivative of"
                    f" {each.lacking}, which is not implemented; detach that tensor"
                )
            if position in twins:
                sources[position] = sources[twins[position]]
            else:
                bits += 1 << bit
                sources[position] = bits.bit_count()
        return bits, _picking(sources)

    def _by_eager(
        self, arguments: Sequence[Any], needs: Sequence[bool], grads: Optionals, wide: bool
    ) -> Optionals:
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
        found = dict(zip(varying, pull_back([grad for grad in grads if grad is not None]), strict=True))
        return [found.get(index) for index in range(len(arguments))]


def _by_shape(pull_back: Callable[..., Optionals], arguments: Sequence[Any], grads: Optionals) -> Optionals:
    """Gradients of different shapes are summed over different dimensions, so each shape takes a launch."""
    pending = [grad for grad in grads if grad is not None]
    if all(_same_shape(grad, pending[0]) for grad in pending[1:]):
        return pull_back(grads, False)
    found: list[torch.Tensor | None] = [None] * len(arguments)
    while pending:
        like = pending[0]
        pending = [grad for grad in pending if not _same_shape(grad, like)]
        group = [grad if grad is not None and _same_shape(grad, like) else None for grad in grads]
        for index, grad in enumerate(pull_back(group, True)):
            earlier = found[index]
            found[index] = grad if earlier is None else earlier if grad is None else earlier + grad
    return [grad if grad is None else grad.to(v.dtype) for grad, v in zip(found, arguments, strict=True)]


def _with_memory(grad: torch.Tensor) -> torch.Tensor:
    """A gradient that a kernel can read. Some of torch's ops give a sparse one, or zeros with no memory."""
    if grad.layout is not torch.strided:
        return grad.to_dense()
    if torch_private.is_zero_flag(grad):
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad


def _stand_in(unsaved: Unsaved, like: torch.Tensor, results: Sequence[torch.Tensor]) -> torch.Tensor:
    """A tensor that no kernel reads. A saved result also tells the gradients their order in memory."""
    for result in results:
        if result.dtype == unsaved.dtype and _same_shape(result, unsaved):
            return result
    return like.new_empty((), dtype=unsaved.dtype).expand(unsaved.shape)


def _same_shape(a: torch.Tensor, b: torch.Tensor | Unsaved) -> bool:
    if (
        type(a) is torch.Tensor
        and type(b) in (torch.Tensor, Unsaved)
        and not torch.compiler.is_dynamo_compiling()
    ):
        return a.shape == b.shape
    # Comparing the ranks first keeps a tracer from guarding on sizes that cannot match anyway.
    return a.ndim == len(b.shape) and all(
        torch_private.guarded(m == n) for m, n in zip(a.shape, b.shape, strict=True)
    )


def _are_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and _same_shape(a, b)


def _is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)
