"""Changes a graph's nodes, and keeps their examples true."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch.fx import Graph, GraphModule, Node

from . import effects, examples
from .effects import Autocast

_SOURCE = ("stack_trace", "nn_module_stack")  # the keys of `meta` that say where a step comes from


def insert(before: Node, like: Node, target: Any, /, *args: Any, **keywords: Any) -> Node:
    """Adds a call of a function, or of a method by its name. It comes from `like`'s line of source."""
    with before.graph.inserting_before(before):
        op = "call_method" if isinstance(target, str) else "call_function"
        node = before.graph.create_node(op, target, args, keywords)
    is_recorded = any(map(examples.needs_gradient, (like, *node.all_input_nodes)))
    node.meta = meta_like(like, example_now(node, {}, is_recorded, like))
    return node


def meta_like(node: Node, example: Any) -> dict[str, Any]:
    """The `meta` for a new node with this example, which comes from the same line of source."""
    key = examples.BY_DYNAMO if examples.BY_DYNAMO in node.meta else examples.BY_AUTOGRAD
    return {each: node.meta[each] for each in _SOURCE if each in node.meta} | {key: example}


def insert_after(node: Node, target: Any, /, *args: Any, **keywords: Any) -> Node:
    """Passes a node's value through a new call, on its way to all its users."""
    users = list(node.users)
    new = insert(node.next, node, target, node, *args, **keywords)
    node.replace_all_uses_with(new, users.__contains__)
    return new


def example_now(node: Node, autocast: Autocast, is_recorded: bool, *like: Node) -> Any:
    """Runs a node on the examples of its inputs, as its tracer did."""
    tensor: Any = next(examples.tensors_in(list(map(examples.of, (*node.all_input_nodes, *like)))))
    mode = tensor.fake_mode
    with mode, enable_python_dispatcher(), effects.under(autocast), torch.set_grad_enabled(is_recorded):
        with _disable_saved_tensors_hooks_during_tracing():  # a checkpoint round the call would count them
            return effects.run(node, examples.of)


def refresh(node: Node, autocast: Autocast) -> Any:
    """Gives a node of Dynamo's a new example after a change, and returns that."""
    node.meta[examples.BY_DYNAMO] = example_now(node, autocast, examples.needs_gradient(node))
    return examples.of(node)


def erase_unused(graph: Graph, nodes: Collection[Node]) -> None:
    for node in reversed(graph.nodes):
        if node in nodes and not node.users:
            graph.erase_node(node)


def function_of(
    nodes: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    changed: Callable[[Any], Any] = lambda arguments: arguments,
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Copies some nodes into a function that runs them in eager, with their arguments `changed`."""
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.args, copy.kwargs, copy.meta = changed(copy.args), changed(copy.kwargs), {}
    graph.output(tuple(copies[node] for node in outputs))
    module = cache(lambda: GraphModule(torch.nn.Module(), graph))  # most such functions are never called
    return lambda *values: module().forward(*values)


def put_arguments_first(graph: Graph) -> None:
    """In the graph of an inner function, Dynamo can leave a placeholder after a node that reads it."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):
        first.prepend(node)


def copy_of(graph: Graph) -> Graph:
    """A copy whose nodes keep the attributes that a tracer has given them."""
    put_arguments_first(graph)
    copy, nodes = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        nodes[node] = copy.node_copy(node, nodes.__getitem__)
        if hasattr(node, "_dynamo_source"):
            nodes[node]._dynamo_source = node._dynamo_source
    return copy
