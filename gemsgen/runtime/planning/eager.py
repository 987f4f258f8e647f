"""Runs a `Call` in eager PyTorch: where no kernel can run, and for derivatives that no kernel gives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from ..arithmetic import in_torch
from ..lang import parameter_names
from ..schedules.access import Unfinished
from ..shapes import meta, strides, subdimensions, view_steps
from ..shapes.meta import Meta
from ..shapes.origins import POSITIONS
from .call import ADDEND, Call, Load, Scalar, early_name, is_projection
from .core import dependencies, jobs


def compute(call: Call, tensors: Mapping[str, torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """The call's results, with their dtypes and shapes, by torch ops that autograd can follow."""
    known = dict(tensors)
    if projections := call.projections():
        from .projections import matmuls

        loaded = projections.keys() & {each.name for each in call.tensors().values()}
        known |= {name: matmuls.whole(projections[name], tensors) for name in loaded}
    statistics = {each.meta.name: i for i, each in enumerate(call.statistics, len(call.results)) if each.meta}
    starts = [0, *accumulate(each.value_count for each in call.computed)]
    idle = _idle_loads(call) if call.statistics or call.picks or any(r.pieces for r in call.results) else ()

    def finished(load: Load, terms: Sequence[torch.Tensor]) -> Any:
        """What the body gets when it reduces `terms` to a statistic, and loads that."""
        if (name := load.source.name) not in known:
            index = statistics[name]
            known[name] = _result(call, index, dict(enumerate(terms, starts[index])), device)
        return _argument(load, known, device)

    def argument(name: str) -> Any:
        given = call.inputs[name]
        if name in idle:  # torch runs the steps that Triton would drop, and a 1 suits any of those
            return in_torch.const(1, given.dtype)
        if addend := call.inputs.get(name + ADDEND):
            return [_argument(each, known, device) for each in (given, addend)]
        is_statistic = type(given) is Load and type(given.source) is Meta and given.source.name in statistics
        return Unfinished(partial(finished, given)) if is_statistic else _argument(given, known, device)

    with device:  # the body's constants have dimensions, so they have to be on its tensors' device
        arguments = list(map(argument, parameter_names(call.body)[1:]))
        returned = in_torch.body_in_torch(call.body)(None, *arguments)
    values = dict(enumerate(returned if isinstance(returned, tuple) else (returned,)))
    found = {i: _result(call, i, values, device) for i, each in enumerate(call.results) if each.meta}
    results: list[Any] = [found[index] for index in call.wanted()]
    for index, grad in found.items():
        if is_projection(projection := call.results[index].meta):
            gradients = matmuls.whole_gradients(call, projection, grad, tensors)
            results = matmuls.added(list(call.wanted().values()), results, gradients)
    if call.early:
        names = map(early_name, call.early.wanted().values())
        known |= zip(names, compute(call.early, tensors, device), strict=True)
    return results + [known.get(each.name, results[0].new_empty(0, dtype=each.dtype)) for each in call.saved]


def as_new(results: Sequence[torch.Tensor], call: Call, inputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Copies any result that has other strides than `call` gives it, or shares memory with another tensor."""
    taken, new = list(inputs), list[torch.Tensor]()
    for result, wanted in zip(results, call.metas().values(), strict=True):
        is_shared = any(result.untyped_storage() is each.untyped_storage() for each in taken + new)
        new.append(laid_out(result, wanted, copy=is_shared))
    return new


def laid_out(result: torch.Tensor, wanted: Meta, copy: bool = False) -> torch.Tensor:
    """The result with the strides of `wanted`."""
    if copy or result.stride() != wanted.strides:
        return result.new_empty_strided(wanted.shape, wanted.strides).copy_(result)
    return result


def _idle_loads(call: Call) -> set[str]:
    """The inputs that none of the call's results needs. Such a tensor may have any shape and any values."""
    values, loads = dependencies.of(call), call.tensors()
    needed = {name for name, each in loads.items() if not (each.takes_memory or each.origin is POSITIONS)}
    for each in sorted(reversed([*call.destinations()]), key=lambda each: each.result >= len(call.results)):
        target = call.computed[each.result].meta.name
        if each.result < len(call.results) or any(loads[name].name == target for name in needed):
            needed |= values[each.value].names & loads.keys()
    return loads.keys() - needed


def _argument(given: Any, tensors: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    """What the body gets for one of `Call.inputs`."""
    if type(given) is Scalar:
        return in_torch.const(given.value, given.dtype)
    if type(given) is not Load:
        return meta.computed_in(given) if type(given) is Meta else given
    source = given.source
    if type(source) is not Meta:
        return in_torch.const(source, given.conversions[0]).to(given.dtype)
    if source.origin is POSITIONS:
        viewed = subdimensions.offsets(source).to(device)
    elif not source.takes_memory:
        return tensors[source.name], source, given.dtype
    else:
        viewed = view_steps.in_torch(tensors[source.name].to(device), source.selection.steps)

    def converted(values: torch.Tensor) -> torch.Tensor:
        return (values if values.ndim else values[None]).to(given.conversions[0]).to(given.dtype)

    if not source.selection.picked:
        return converted(viewed)
    from ..arithmetic import picking

    return lambda index: converted(picking.taken(viewed, source.selection.picked, index))


def _result(call: Call, index: int, values: Mapping[int, Any], device: torch.device) -> torch.Tensor:
    """Builds one of `Call.computed` from the body's values."""
    wanted, combine = call.computed[index].meta, call.computed[index].combine
    if index >= len(call.results):
        wanted = meta.as_computed(wanted)
    pieces: list[tuple[Meta, Any, torch.Tensor]] = []
    is_reduced = bool(call.terms or call.computed[index].terms)
    for position, _, steps, terms in (each for each in call.destinations() if each.result == index):
        view, value = view_steps.replayed(wanted.selecting(steps=()), steps), values[position]
        if terms and call.computed[index].along:
            from . import eager_ordered

            return eager_ordered.computed(
                call.computed[index], value.to(device).expand(terms.shape or (1,))
            ).to(wanted.dtype)
        if terms is None:
            pieces.append((view, (), _expanded(value.to(device), view.shape)))
        elif strides.broadcasts(view.shape, terms.shape) and (combine == "sum" or 0 not in terms.shape):
            if view.selection.picked:
                pieces.append((view, value.index, _expanded(value.value.to(device), terms.shape)))
            else:
                pieces.append(
                    (view, (), _reduced(_expanded(value.to(device), terms.shape), view.shape, combine))
                )
    return _assembled(wanted, pieces, combine if is_reduced and combine != "stored" else "", device)


def _reduced(terms: torch.Tensor, shape: tuple[int, ...], combine: str) -> torch.Tensor:
    if combine == "checked" and (terms < 0).any():
        raise IndexError("an index of one_hot or gather is out of range")
    if combine == "stored":
        return terms
    if combine in ("sum", "sum_exp", "checked"):
        return (terms.exp() if combine == "sum_exp" else terms).sum_to_size(shape)
    for dim in strides.reduced_dims(shape, tuple(terms.shape)):
        terms = getattr(terms, combine)(dim, keepdim=True)
    return terms.reshape(shape)


def _expanded(value: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if value.shape == shape:
        return value
    return value.expand(shape) if shape else value[0].clone()  # a result should not be a view


def _assembled(
    wanted: Meta, pieces: Sequence[tuple[Meta, Any, torch.Tensor]], combine: str, device: torch.device
) -> torch.Tensor:
    """Builds a result from its views, each with any index and its values. With `combine` they may overlap."""
    if len(pieces) == 1 and all(type(step) is view_steps.Regroup for step in pieces[0][0].selection.steps):
        value = pieces[0][2].to(wanted.dtype)
        return value.reshape(wanted.shape) if pieces[0][0].selection.steps else value
    count = math.prod(wanted.shape)
    dtype = meta.compute_dtype(wanted.dtype)
    # One more element takes the values whose index is outside the result.
    flat = torch.full((count + 1,), jobs.identity(combine or "sum", dtype), dtype=dtype, device=device)
    if not pieces:  # as for a projection's weight, which is too large to number its elements for nothing
        return flat[:count].view(wanted.shape).to(wanted.dtype)
    places = torch.arange(count, device=device).view(wanted.shape)
    for view, index, value in pieces:
        own = view_steps.in_torch(places, view.selection.steps)
        if index:
            from ..arithmetic import picking

            own = _expanded(picking.taken(own, view.selection.picked, index, count), value.shape)
        arguments = 0, own.flatten(), value.flatten().to(dtype)
        if combine in ("amax", "amin", "prod"):
            flat = flat.scatter_reduce(*arguments, combine)
        else:
            flat = flat.index_add(*arguments) if combine else flat.index_copy(*arguments)
    return flat[:count].view(wanted.shape).to(wanted.dtype, copy=True)
