"""Makes sure that the results of a checkpointed function are saved, and not computed again.

The min-cut partitioner cannot be told to save a view, or one of the several results of an op. If each layer
ends in such a value, the backward pass starts by computing all the layers again, and checkpointing saves no
memory.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, GraphModule

from .. import editing, examples
from . import gradients

_CHECKPOINT = "ac_graph_id"  # the key of `meta` under which a node has the number of its checkpoint


def mark_results(joint: Graph) -> None:
    """Passes each checkpoint's result through a function that the partitioner does not know or repeat."""
    backward = gradients.among(joint)
    for node in [each for each in joint.nodes if _CHECKPOINT in each.meta and each not in backward]:
        users = [user for user in node.users if user.op != "output" and examples.has_tensors(user)]
        outside = [user for user in users if user.meta.get(_CHECKPOINT) != node.meta[_CHECKPOINT]]
        if torch.is_tensor(examples.of(node)) and not backward.issuperset(outside):
            with joint.inserting_after(node):
                mark = joint.call_function(_saved, (node,))
            mark.meta = editing.meta_like(node, examples.of(node))
            for user in outside:
                user.replace_input_with(node, mark)


def remove_marks(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=_saved):
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)
    module.recompile()


def _saved(value: torch.Tensor) -> torch.Tensor:
    return value
