"""Which nodes of a graph of ATen ops share their memory, and for how long that memory is needed."""

from __future__ import annotations

import operator

from torch._ops import OpOverload
from torch.fx import Graph, Node

from .. import examples


def viewed_by(node: Node) -> Node | None:
    """The input whose memory a node's value has, if there is one."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, Node):
        return None
    if node.target is operator.getitem:
        return source if viewed_by(source) else None
    if not isinstance(node.target, OpOverload):
        return None
    is_declared = any(each.alias_info for each in node.target._schema.returns)
    # The schemas of a few views, such as `_unsafe_view`, say nothing, and only the examples show it.
    is_shared = is_declared or examples.storages(examples.of(node)) & examples.storages(examples.of(source))
    return source if is_shared else None


def owners(graph: Graph) -> dict[Node, Node]:
    """Maps each node to the node that allocates its memory. Only a view has an owner other than itself."""
    found: dict[Node, Node] = {}
    for node in graph.nodes:
        source = viewed_by(node)
        found[node] = found[source] if source else node
    return found


def readers(owner_of: dict[Node, Node]) -> dict[Node, list[Node]]:
    """For each owner, the nodes that get its memory, in the graph's order."""
    found: dict[Node, list[Node]] = {owner: [] for owner in owner_of.values()}
    for node in owner_of:
        for owner in {owner_of[each] for each in node.all_input_nodes}:
            found[owner].append(node)
    return found


def is_op(node: Node) -> bool:
    """Whether the node calls the library op of a generated package."""
    return isinstance(node.target, OpOverload) and node.target.namespace.startswith("gemsgen_")
