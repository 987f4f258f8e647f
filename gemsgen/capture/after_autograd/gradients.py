"""Tells the nodes of a backward pass from those of the forward pass."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from .. import examples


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
