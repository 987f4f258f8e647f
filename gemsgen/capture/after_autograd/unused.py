"""Takes out of a backward pass all that follows from the gradients of results which nobody used.

AOTAutograd would fill each such gradient with zeros. A language model returns its logits beside its loss, and
those zeros would be the largest tensor of the step. As in eager, an input that only the unused gradients
reach gets None.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import editing, examples
from . import gradients, memory


def positions_of_gradients(graph: Graph) -> list[int]:
    return list(map(graph.find_nodes(op="placeholder").index, gradients.incoming(graph)))


def can_leave_out(graph: Graph) -> bool:
    """Whether the shape of each incoming gradient follows from the graph's other arguments."""
    sizes = [size for node in gradients.incoming(graph) for size in examples.of(node).shape]
    needed = {symbol for size in sizes if type(size) is not int for symbol in size.node.expr.free_symbols}
    is_plain = all(examples.is_plain(examples.of(node)) for node in gradients.incoming(graph))
    return is_plain and needed <= _symbols(graph).keys() and not torch._dynamo.config.compiled_autograd


def leave_out(graph: Graph, positions: Sequence[int], is_linear: bool) -> None:
    """Removes the placeholders at `positions`. Unless `is_linear`, only their views are known to be zeros."""
    if not positions:
        return
    arguments = graph.find_nodes(op="placeholder")
    absent = [arguments[position] for position in positions]
    zero = gradients.among(graph, absent) - gradients.among(graph, {*gradients.incoming(graph)} - {*absent})
    owner_of = memory.owners(graph)
    zero = {node for node in zero if is_linear or owner_of[node] in absent}
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        others: list[Any] = [each for each in node.args if each not in zero]
        if node not in zero and not node.kwargs and len(others) == 1 and _are_alike(others[0], node):
            node.replace_all_uses_with(others[0])
    output = graph.output_node()
    output.args = ([None if each in zero else each for each in output.args[0]],)  # type: ignore[union-attr]
    for node in absent:
        # A view in another dtype, such as a complex one, needs elements that are next to each other.
        views = [examples.of(each) for each, owner in owner_of.items() if owner is node]
        is_dense = len({each.dtype for each in examples.tensors_in(views)}) > 1
        node.replace_all_uses_with(_zeros_like(node, arguments[-1].next, is_dense))
        graph.erase_node(node)
    graph.eliminate_dead_code()


def _are_alike(a: Any, b: Node) -> bool:
    one, other = examples.of(a), examples.of(b)
    return torch.is_tensor(one) and one.dtype == other.dtype and examples.are_equal(one.shape, other.shape)


def _symbols(graph: Graph) -> dict[Any, Node]:
    values = {node: examples.of(node) for node in graph.find_nodes(op="placeholder")}
    return {each.node.expr: node for node, each in values.items() if isinstance(each, torch.SymInt)}


def _zeros_like(node: Node, place: Node, is_dense: bool) -> Node:
    """Zeros for the steps that read an absent gradient together with another gradient."""
    like, symbols = examples.of(node), _symbols(node.graph)
    sizes: list[Any] = [size if type(size) is int else size.node.expr for size in like.shape]
    dtype, device = like.dtype, like.device

    def zeros(*values: int) -> torch.Tensor:
        known = dict(zip(symbols, values, strict=True))
        shape = [int(size.xreplace(known)) if hasattr(size, "xreplace") else size for size in sizes]
        return torch.zeros(shape if is_dense else (), dtype=dtype, device=device).expand(shape)

    with node.graph.inserting_before(place):
        new = node.graph.call_function(zeros, tuple(symbols.values()))
    new.meta = editing.meta_like(node, like)
    return new
