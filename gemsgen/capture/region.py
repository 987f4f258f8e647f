"""A set of steps that one op can compute, and the bytes that this saves."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from functools import cached_property

import torch
from torch.fx import Node

from . import examples
from .steps import EAGER_BYTES, Steps

# The views that take a part of a tensor. In eager, the gradient of each part is padded to the whole.
_CUTTING = ("chunk", "narrow", "select", "split", "tensor_split", "unbind")
# How many times eager goes over the tensors of a function that it runs as several kernels.
_PASSES: dict[str, float] = {"cosine_similarity": 3, "cross_entropy": 2, "normalize": 2}
_PASSES |= dict.fromkeys(("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"), 1.5)
_PASSES |= {"conv1d": 8, "cumsum": 2, "getitem": 2, "linear": 1.2, "topk": 32}  # which are slower than a copy

# The same for the ops of a backward pass that ATen runs slower than a copy: sums of columns, and
# transpositions.
TRANSPOSING = 1.6
_SLOW: dict[object, float] = {torch.ops.aten.sum.dim_IntList: 2, torch.ops.aten.clone.default: TRANSPOSING}


class Region:
    """Views cost nothing, so they belong to no region. Each region repeats those that it needs."""

    def __init__(self, steps: Steps, computing: Iterable[Node]) -> None:
        whole = {each for node in computing for each in steps.together.get(node, [node])}
        self.steps, self.computing = steps, sorted(whole, key=steps.position.__getitem__)

    @cached_property
    def nodes(self) -> list[Node]:
        """Its steps, with the views between them, and those that cut its inputs."""
        found = set(self.computing)
        for chain in (
            view_chain(self.steps, node, each) for node in found.copy() for each in node.all_input_nodes
        ):
            *views, source = chain
            cuts = [index for index, view in enumerate(views) if self._cuts(view)]
            found.update(views if source in self.computing else views[: max(cuts, default=-1) + 1])
        return sorted(found, key=self.steps.position.__getitem__)

    @cached_property
    def inputs(self) -> list[Node]:
        """The nodes outside it that it reads: tensors and numbers."""
        own = set(self.nodes)
        return list(
            dict.fromkeys(each for node in self.nodes for each in node.all_input_nodes if each not in own)
        )

    @cached_property
    def outputs(self) -> list[Node]:
        own = set(self.nodes)

        def is_needed(node: Node) -> bool:
            return any(
                user not in own or (user in self.steps.views and is_needed(user)) for user in node.users
            )

        return list(filter(is_needed, self.computing))

    @cached_property
    def eager_bytes(self) -> int:
        return sum(eager_bytes(self.steps, node) for node in self.computing)

    @cached_property
    def saved_bytes(self) -> int:
        return self.eager_bytes - traffic(self.inputs, self.outputs)

    @cached_property
    def draws(self) -> list[Node]:
        """The steps that draw random numbers."""
        return [node for node in self.computing if self.steps.effects[node].draws]

    @cached_property
    def updated(self) -> list[Node]:
        """The inputs that it changes in place."""
        return [each for node in self.computing for each in self.steps.written_by(node)]

    @cached_property
    def has_free_gradient(self) -> bool:
        """Whether autograd's own backward pass reads only its results, where an op's reads its inputs.

        That is so for sums and copies, which pass their gradient on, and for a ReLU that ends the region.
        """
        names = {node: self.steps.name_of(node) for node in self.nodes}
        return all(
            name in ("add", "clone", "contiguous", "reshape", "to")
            or (name == "relu" and node in self.outputs)
            for node, name in names.items()
        )

    @cached_property
    def written(self) -> list[Node]:
        """The steps that the model's source has, without those that the backend has spelled out."""
        return [node for node in self.computing if EAGER_BYTES not in node.meta]

    def tail(self, output: Node) -> Region:
        """The steps that give one of its outputs from its inputs and its other outputs."""
        found, pending = set(), [output]
        while pending:
            found.add(node := pending.pop())
            sources = (view_chain(self.steps, node, each)[-1] for each in examples.tensor_inputs(node))
            pending += {*self.computing}.intersection(sources) - {*self.outputs, *found}
        tail = Region(self.steps, found)
        tail.outputs = [output]
        return tail

    def _cuts(self, view: Node) -> bool:
        call = self.steps.calls[view]
        is_smaller = examples.element_count(view) < examples.element_count(view.all_input_nodes[0])
        return call.name in _CUTTING or (call.name == "getitem" and is_smaller)


def view_chain(steps: Steps, user: Node, node: Node) -> list[Node]:
    """The views that lead from an argument of `user` back to the node that it is a view of, and that node."""
    chain = [node]
    while chain[-1] in steps.views and steps.stretch[chain[-1]] == steps.stretch[user]:
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def eager_bytes(steps: Steps, node: Node) -> int:
    """The bytes that eager moves for one step, forward and backward."""
    if EAGER_BYTES in node.meta:
        return int(node.meta[EAGER_BYTES])
    if node in steps.together and node.target is operator.getitem:
        return 0
    passes = _SLOW.get(node.target) or _PASSES.get(steps.name_of(node), 1)
    return int(passes * traffic(examples.tensor_inputs(node), [node]))


def traffic(inputs: Collection[Node], outputs: Collection[Node]) -> int:
    """The bytes that one kernel moves, with those of a backward kernel if its results need gradients.

    That one reads the inputs and the incoming gradients, and writes the outgoing gradients.
    """
    tensors = [*inputs, *outputs]
    if any(map(examples.needs_gradient, outputs)):
        tensors += [*inputs, *filter(examples.needs_gradient, tensors)]
    return sum(map(examples.byte_count, tensors))
