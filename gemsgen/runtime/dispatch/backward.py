"""Defines the op that runs another op's backward kernel."""

from __future__ import annotations

from itertools import chain
from typing import Any

from ..lang import parameter_names
from ..planning.call import Call, Result
from ..planning.definition import Definition, Parameter
from ..shapes import meta, strides, view_steps
from ..shapes.meta import Meta
from . import saving


def definition(forward: Definition) -> Definition:
    """The backward op of `forward`.

    It takes a gradient or None for each value of the forward body, then the op's own arguments, then any
    results and statistics that were saved, then `wide` and `wanted`. `wanted` has a bit for each gradient to
    return. `wide` says that the results of several launches will be added up, so a gradient that depends on
    several incoming ones must not be rounded yet.
    """
    grads = [Parameter(f"_grad{index}", ("Tensor", "None")) for index in range(len(owners(forward)))]
    results = [Parameter(f"_result{index}", ("Tensor",)) for index in forward.saves_results]
    statistics = [
        Parameter(f"_saved{index}", ("Tensor", "None")) for index in range(forward.saves) if forward.is_saving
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
            is_wanted = result.meta is not None and any(map(wants, result.meta.origin.inputs))
            wanted_results.append(result if is_wanted else result._replace(meta=None))
        # The op's `bind` passes on all the forward body's inputs, but the backward body takes only some.
        inputs = {name: call.inputs[name] for name in parameter_names(call.body)[1:]}
        return call._replace(inputs=inputs, results=wanted_results, checks=False)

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
    steps = [step for piece in result.pieces if type(piece) is Meta for step in piece.selection.steps]
    if steps:  # an unsaved argument has strides of 0, but its slices have the dimensions of their terms
        is_sliced = all(type(step) is view_steps.Slice for step in steps)
        follows = is_sliced and 0 in source.strides and len(source.shape) == len(terms.shape)
    else:
        follows = strides.broadcasts(source.shape, terms.shape)
    order = terms.strides if follows else source.strides
    if any(map(view_steps.merges, steps)) or ((steps or result.terms) and 0 in order):
        order = meta.contiguous(source).strides
    dtype = meta.compute_dtype(source.dtype) if unrounded else source.dtype
    return source._replace(dtype=dtype, strides=strides.dense_like(source.shape, order))


def result_count(op: Definition) -> int:
    """How many of the tensors that the op returns are results of its formula."""
    return op.results - op.early - (op.saves if op.is_saving else 0)


def owners(op: Definition) -> list[int]:
    """For each value of the forward kernel that goes to a result, the position of that result."""
    return [index for index, count in enumerate(op.pieces or [1] * result_count(op)) for _ in range(count)]
