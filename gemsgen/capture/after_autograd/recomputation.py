"""Computes a cheap op's result again in the backward pass, where a matmul would have saved that result.

A matmul saves its input for the gradient of its weight. If an op made that input from tensors that are saved
anyway, one more launch can take the place of the memory. Before autograd, `either` offers both ways to get
the value. Here the joint graph shows which offers lower the peak, and the min-cut partitioner is told of
those offers.
"""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import flop_registry

from .. import editing, examples
from . import gradients, memory

MOST_TIME = 0.02  # that all recomputations may take, as a share of the step's
# About an H100's speeds, in a second. Only their ratios matter, and the ratios are alike on other GPUs.
FLOPS, BYTES, LAUNCHES = 7e14, 3e12, 2e5


@torch.library.custom_op("gemsgen::either", mutates_args=())
def _either(value: torch.Tensor, again: torch.Tensor, always: bool = False) -> torch.Tensor:
    """Gradients flow to `value`. With `always`, both passes take the elements from `again`."""
    return value.clone()


_either.register_fake(lambda value, again, always=False: torch.empty_like(value))
_either.register_autograd(lambda ctx, grad: (grad, None, None)[: len(ctx.needs_input_grad)])
either = torch.ops.gemsgen.either.default


class _Offer(NamedTuple):
    value: Node  # as the forward pass has it
    again: Node  # the same value, from an op that nothing uses yet

    @property
    def op(self) -> Node:
        return self.again.all_input_nodes[0] if self.again.target is operator.getitem else self.again


def take_results_of_ops(graph: Graph) -> None:
    """Drops the forward pass of the steps that were only traced for their gradients."""
    for node in graph.find_nodes(op="call_function", target=either):
        if any(node.args[2:]):
            for old in (node, node.args[0]):
                old.replace_all_uses_with(node.args[1])
            graph.erase_node(node)
    graph.eliminate_dead_code()


def choose(graph: Graph, share_of_step: float) -> None:
    """Takes some of the offers in a joint graph, and removes the others."""
    offers = []
    for node in graph.find_nodes(op="call_function", target=either):
        offers.append(_Offer(*node.args))
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    if offers:
        backward, owner_of = gradients.among(graph), memory.owners(graph)
        by_ops = [each for each in offers if memory.is_op(each.op) and each.value.op != "placeholder"]
        for offer in _chosen(by_ops, owner_of, backward, MOST_TIME / share_of_step):
            _take(offer, owner_of, backward)
    graph.eliminate_dead_code()


def _chosen(
    offers: list[_Offer], owner_of: dict[Node, Node], backward: set[Node], most_time: float
) -> list[_Offer]:
    """The offers that free the most bytes at the peak for their time."""
    spare = {node for each in offers for node in (each.again, each.op)}
    position = {node: index for index, node in enumerate(owner_of)}
    readers = {
        owner: [each for each in own if each not in spare and owner_of[each] is each and _has_elements(each)]
        for owner, own in memory.readers(owner_of).items()
    }
    held = np.zeros(len(position))  # the bytes that are allocated while each node runs
    for owner, own in readers.items():
        if own and owner.op != "placeholder" and torch.is_tensor(examples.of(owner)):
            held[position[owner] : position[own[-1]] + 1] += examples.byte_count(owner)
    time_left = most_time * sum(_time(node) for node in readers if node not in spare)
    kept = {node for node, own in readers.items() if node.op == "placeholder" or backward.intersection(own)}
    chosen, needed = list[_Offer](), set[Node]()
    for offer in sorted(offers, key=lambda each: _time(each.op) / max(examples.byte_count(each.value), 1)):
        value, sources = offer.value, {owner_of[each] for each in examples.tensor_inputs(offer.op)}
        if value not in kept or value in needed or _time(offer.op) > time_left:
            continue
        last_forward = max(position[each] for each in (value, *readers[value]) if each not in backward)
        first_backward = min(position[each] for each in readers[value] if each in backward)
        gain = examples.byte_count(value) - sum(map(examples.byte_count, sources - kept))
        is_dropped = any(each.value in sources for each in chosen)
        if gain > 0 and not is_dropped and last_forward < held.argmax() < first_backward:
            held[last_forward + 1 : first_backward] -= gain
            time_left -= _time(offer.op)
            needed |= sources
            chosen.append(offer)
    return chosen


def _take(offer: _Offer, owner_of: dict[Node, Node], backward: set[Node]) -> None:
    """Gives the backward pass a value of its own, and its own views of that value."""
    graph, copies = offer.value.graph, dict[Node, Node]()
    viewing = [node for node, owner in owner_of.items() if owner is offer.value]
    users = {user for node in viewing for user in node.users if user in backward}

    def own(node: Node) -> Node:
        if node not in copies and (node in viewing or node in (offer.again, offer.op)):
            original = offer.again if node is offer.value else node
            inputs = {each: own(each) for each in original.all_input_nodes}
            with graph.inserting_before(user):
                copies[node] = graph.node_copy(original, inputs.__getitem__)
            copies[node].meta = editing.meta_like(original, examples.of(original))
            copies[node].meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        return copies.get(node, node)

    for user in (node for node in owner_of if node in users):
        user.args, user.kwargs = map_arg(user.args, own), map_arg(user.kwargs, own)


def _has_elements(node: Node) -> bool:
    return node.op == "output" or examples.has_tensors(node)


def _time(node: Node) -> float:
    """A rough time for a node that is no view, in seconds."""
    if node.op != "call_function" or node.target is operator.getitem or not examples.has_tensors(node):
        return 0
    flops, count = 0, flop_registry.get(getattr(node.target, "overloadpacket", None))
    if count and not examples.depends_on_data([examples.of(each) for each in (node, *node.all_input_nodes)]):
        args, keywords, result = tree_map(_shape, map_arg((node.args, node.kwargs, node), examples.of))
        with suppress(AssertionError):  # torch 2.11 cannot count attention whose heads share their keys
            flops = count(*args, **keywords, out_val=result)
    moved = sum(map(examples.byte_count, (node, *node.all_input_nodes)))
    return max(flops / FLOPS, moved / BYTES, 1 / LAUNCHES)


def _shape(value: object) -> object:
    """A stand-in for a tensor, which has no memory and whose sizes are plain numbers."""
    if isinstance(value, torch.Tensor):
        return torch.empty(examples.seen(value.shape), device="meta")
    return examples.seen(value)
