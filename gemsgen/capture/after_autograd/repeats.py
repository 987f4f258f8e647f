"""Merges the calls of a graph that are sure to give the same values."""

from __future__ import annotations

import operator

import torch
from torch._functorch.compile_utils import fx_graph_cse
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from .. import examples

_KEY = "gemsgen_position"  # a keyword that makes a call differ from all others


def merged(graph: Graph) -> Graph:
    """A call whose memory the graph returns is left alone, so that two results never come to share it."""
    returned = examples.storages(list(map(examples.of, graph.output_node().all_input_nodes)))
    for index, node in enumerate(graph.nodes):
        is_returned = not returned.isdisjoint(examples.storages(examples.of(node)))
        if node.op == "call_function" and (is_returned or not _can_merge(node)):
            node.update_kwarg(_KEY, index)
    graph = fx_graph_cse(graph)
    for node in graph.nodes:
        if _KEY in node.kwargs:
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != _KEY}
    return graph


def _can_merge(node: Node) -> bool:
    """Torch's pass knows only some of the ops that draw random numbers, and takes -0.0 for 0.0."""
    if not isinstance(op := node.target, OpOverload):
        return op is operator.getitem or not examples.has_tensors(node)
    numbers = (
        each for each in pytree.tree_leaves((node.args, node.kwargs)) if type(each) in (float, complex)
    )
    has_negative_zero = any(repr(part) == "-0.0" for each in numbers for part in (each.real, each.imag))
    return op.namespace == "aten" and not (torch.Tag.nondeterministic_seeded in op.tags or has_negative_zero)
