"""Lets an op's backward pass add up the two gradients of a result, as that of a ResNet's block has."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from .. import examples
from . import in_place, memory


def absorb_sums(graph: Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        op = next(iter(total.users), total)
        if len(total.users) != 1 or total.kwargs or not memory.is_op(op) or op.args.count(total) != 1:
            continue
        # The op frees the addend, so it needs no more memory than after a sum in place.
        addend = next(filter(_can_be_freed, total.all_input_nodes), None)
        # The ops of an older package have no such variant.
        variant = getattr(op.target, "with_addend", lambda position: None)
        if addend and _has_plain_addends(total) and (target := variant(op.args.index(total))):
            (other,) = (each for each in total.all_input_nodes if each is not addend)
            op.replace_input_with(total, other)
            op.target, op.args = target, (addend, *op.args)
            graph.erase_node(total)


def _can_be_freed(node: Node) -> bool:
    return len(node.users) == 1 and in_place.is_known(node) and not memory.viewed_by(node)


def _has_plain_addends(total: Node) -> bool:
    result, addends = examples.of(total), list(map(examples.of, total.all_input_nodes))
    return len(addends) == 2 and all(examples.are_alike(each, result) for each in addends)
