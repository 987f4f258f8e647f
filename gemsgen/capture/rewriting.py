"""Puts a call of an op in the place of each region of a graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from ..errors import warn
from . import examples
from .region import Region


class Replacement(NamedTuple):
    region: Region
    op: Callable[..., Any]
    arguments: Sequence[Any]  # nodes and numbers


def rewrite(module: GraphModule, replacements: Iterable[Replacement]) -> None:
    graph, replacements = module.graph, list(replacements)
    # Each function is made first, as it keeps a copy of nodes that other replacements will change.
    functions = [(_call_of(each), each.region.inputs, each.region.outputs) for each in replacements]
    new: dict[Node, Node] = {}
    for (region, _, arguments), (function, inputs, outputs) in zip(replacements, functions, strict=True):
        with graph.inserting_before(region.computing[-1]):
            call = graph.call_function(function, (tuple(arguments), tuple(inputs)))
            new |= {old: graph.call_function(operator.getitem, (call, i)) for i, old in enumerate(outputs)}
    for old, node in new.items():
        old.replace_all_uses_with(node)
    erase_unused(graph, {node for each in replacements for node in each.region.nodes})
    _reorder(graph)
    module.recompile()


def erase_unused(graph: Graph, nodes: Collection[Node]) -> None:
    for node in reversed(graph.nodes):
        if node in nodes and not node.users:
            graph.erase_node(node)


def function_of(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Copies some nodes of a graph into a function, which runs them in eager."""
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output(tuple(copies[node] for node in outputs))
    return lambda *values: Interpreter(torch.nn.Module(), graph=graph).run(*values)


def _call_of(replacement: Replacement) -> Callable[..., tuple[torch.Tensor, ...]]:
    """What the graph calls. If the op refuses a later call's sizes, this runs the region's own steps."""
    region, op, _ = replacement
    in_eager = function_of(region.nodes, region.inputs, region.outputs)
    needs_gradient = list(map(examples.needs_gradient, region.outputs))

    def call(arguments: Sequence[Any], inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        try:
            results = op(*arguments)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            own = in_eager(*inputs)
            warn(f"a region ran in eager PyTorch, as its op raised: {error}")
            return own
        if not isinstance(results, tuple):
            return (results,)
        # To autograd, every result of an op depends on all of its inputs.
        return tuple(
            each if needs else each.detach() for each, needs in zip(results, needs_gradient, strict=True)
        )

    call.__name__ = call.__qualname__ = op.__name__
    return call


def _reorder(graph: Graph) -> None:
    """A region's call stands where its last step did. This delays whatever needed a result sooner."""
    placed: dict[Node, None] = {}
    waiting: list[Node] = []
    for node in graph.nodes:
        waiting.append(node)
        while ready := next(
            (each for each in waiting if all(map(placed.__contains__, each.all_input_nodes))), None
        ):
            waiting.remove(ready)
            placed[ready] = None
    for before, node in zip(placed, list(placed)[1:], strict=False):
        before.append(node)
