"""Puts a call of an op in the place of each region of a graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..errors import GemsgenError, warn
from . import checking, editing, examples
from .after_autograd import recomputation
from .options import Options
from .region import Region
from .steps import IS_PURE, Steps

Tensors = tuple[torch.Tensor, ...]


class Replacement(NamedTuple):
    region: Region
    op: Callable[..., Any]
    arguments: Sequence[Any]  # nodes and numbers
    tails: Sequence[Replacement] = ()  # each can compute one of the outputs again, for the backward pass
    is_forward_only: bool = False  # autograd takes the gradients from the region's own steps


def rewrite(steps: Steps, replacements: Sequence[Replacement], options: Options) -> None:
    # All calls are added first, as each keeps a copy of nodes that other replacements will change.
    graph, new, spare, calls = steps.graph, dict[Node, Node](), dict[Node, Node](), dict[Node, Node]()
    for each in replacements:
        place = each.region.computing[-1]
        new |= _results(each, place, _call_of(each, options))
        calls |= dict.fromkeys(each.region.draws, new[each.region.outputs[0]].all_input_nodes[0])
        for tail in each.tails:
            spare |= _results(tail, place, _unrecorded(_call_of(tail, options)))
    for old, node in new.items():
        if old in spare:
            with graph.inserting_after(spare[old]):
                node = graph.call_function(recomputation.either, (node, spare[old]))
            node.meta = editing.meta_like(old, examples.of(old))
        old.replace_all_uses_with(node)
    editing.erase_unused(graph, {node for each in replacements for node in each.region.nodes})
    _reorder(graph, {calls.get(a, a): calls.get(b, b) for a, b in steps.draw_before.items()})


def _results(replacement: Replacement, place: Node, function: Callable[..., Tensors]) -> dict[Node, Node]:
    """Adds a call before `place`, and returns the new node for each of the region's outputs."""
    graph, region = place.graph, replacement.region
    with graph.inserting_before(place):
        call = graph.call_function(function, (tuple(replacement.arguments), tuple(region.inputs)))
        new = {old: graph.call_function(operator.getitem, (call, i)) for i, old in enumerate(region.outputs)}
    for old, node in new.items():
        node.meta = editing.meta_like(old, examples.of(old))
    call.meta = editing.meta_like(place, tuple(map(examples.of, new))) | {IS_PURE: True}
    return new


def _call_of(replacement: Replacement, options: Options) -> Callable[..., Tensors]:
    """What the graph calls. If the op refuses a call, this runs the region's own steps.

    With the option `check`, the op's first call on real tensors is compared with those steps.
    """
    region, op = replacement.region, replacement.op
    in_eager = editing.function_of(region.nodes, region.inputs, region.outputs)
    needs_gradient = list(map(examples.needs_gradient, region.outputs))
    checks = options.check and not region.draws
    pending = [checking.Check(region, op, replacement.arguments, in_eager)] if checks else []

    def call(arguments: Sequence[Any], inputs: Sequence[Any]) -> Tensors:
        if pending and checking.are_real(inputs):
            pending[0].run(inputs)
            pending.clear()
        try:
            with torch.no_grad() if replacement.is_forward_only else nullcontext():
                results = op(*arguments)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            own = in_eager(*inputs)
            if options.strict:
                raise GemsgenError(f"the package's op raised, and 'strict' is set: {error}") from error
            warn(f"a region ran in eager PyTorch, as its op raised: {error}")
            return own
        results = results if isinstance(results, tuple) else (results,)
        if replacement.is_forward_only:  # the steps are traced for their gradients, and then drop out
            both = zip(in_eager(*inputs), results, strict=True)
            return tuple([recomputation.either(own, result, True) for own, result in both])
        # To autograd, every result of an op depends on all of its inputs.
        pairs = zip(results, needs_gradient, strict=True)
        return tuple([each.detach() if each.requires_grad and not needs else each for each, needs in pairs])

    call.__name__ = call.__qualname__ = op.__name__
    return call


def _unrecorded(function: Callable[..., Tensors]) -> Callable[..., Tensors]:
    def again(arguments: Sequence[Any], inputs: Sequence[Any]) -> Tensors:
        with torch.no_grad():
            return function(arguments, inputs)

    return again


def _reorder(graph: Graph, draw_before: Mapping[Node, Node]) -> None:
    """A region's call stands where its last step did. This delays whatever needed a result sooner."""
    placed: dict[Node, None] = {}
    waiting: list[Node] = []

    def is_ready(node: Node) -> bool:
        needed = [*node.all_input_nodes, *filter(None, [draw_before.get(node)])]
        return all(map(placed.__contains__, needed))

    for node in graph.nodes:
        waiting.append(node)
        while ready := next(filter(is_ready, waiting), None):
            waiting.remove(ready)
            placed[ready] = None
    assert not waiting, "two regions need each other's results"
    for before, node in zip(placed, list(placed)[1:], strict=False):
        before.append(node)
