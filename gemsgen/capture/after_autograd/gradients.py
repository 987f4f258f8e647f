"""The gradients that enter and leave a backward pass, and the nodes between them."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import editing, examples
from . import memory


def incoming(graph: Graph) -> list[Node]:
    """The placeholders for the gradients of the results, which AOTAutograd calls tangents."""
    named = (node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents"))
    return [node for node in named if "token" not in node.name and torch.is_tensor(examples.of(node))]


def among(graph: Graph, sources: Iterable[Node] | None = None) -> set[Node]:
    """The nodes whose tensors depend on the `sources`, which are the incoming gradients by default."""
    found = set(incoming(graph) if sources is None else sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes) and examples.has_tensors(node):
            found.add(node)
    return found


def keep_apart(backward: Graph) -> None:
    """Copies a gradient that overlaps another view of its memory. Autograd could make a `.grad` of both."""
    output, owner_of = backward.output_node(), memory.owners(backward)
    spans: dict[Node, list[range]] = {}  # by owner, the bytes that the gradients so far have
    for node in output.all_input_nodes:
        grad = examples.of(node)
        if not torch.is_tensor(grad) or examples.why_no_kernel(grad) or not examples.is_dense(grad):
            continue
        start = examples.seen(grad.storage_offset()) * grad.itemsize
        span, others = range(start, start + examples.byte_count(node)), spans.setdefault(owner_of[node], [])
        if any(each.start < span.stop and span.start < each.stop for each in others):
            output.replace_input_with(node, editing.insert(output, node, torch.ops.aten.clone.default, node))
        else:
            others.append(span)


def lay_out_as_parameters(joint: Graph, first: int, weights: Container[int], devices: Container[str]) -> None:
    """Makes a contiguous weight's gradient contiguous here, where an op can do that faster than autograd.

    The joint graph's outputs end in a gradient or None for each of its inputs, from the `first` on.
    `weights` has the positions of the parameters among those inputs.
    """
    output = joint.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for index, source in zip(range(first, len(results)), joint.find_nodes(op="placeholder"), strict=False):
        grad, weight = examples.of(results[index]), examples.of(source)
        if torch.is_tensor(grad) and torch.is_tensor(weight) and not examples.why_no_kernel([grad, weight]):
            is_turned = examples.is_channels_last(grad) and not examples.have_same_layout(grad, weight)
            if (
                index - first in weights
                and is_turned
                and grad.device.type in devices
                and weight.is_contiguous()
            ):
                clone, layout = torch.ops.aten.clone.default, torch.contiguous_format
                node = results[index]
                results[index] = editing.insert(node.next, node, clone, node, memory_format=layout)
    output.args = (results,)
