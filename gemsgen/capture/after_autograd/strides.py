"""Gives a tensor the strides that it was traced with, wherever code can depend on them.

A few kernels, such as `roll` on a channels-last image, give other strides than their tracers expect. The
tracer then drops a `contiguous()` that the real tensor needs, and takes a copy for a view.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import OperatorBase
from torch.fx import Graph, Node

from .. import editing, examples
from . import in_place, memory


def keep_traced(graph: Graph, result_count: int | None) -> None:
    """The first `result_count` outputs go to the graph's caller. None means that all outputs do."""
    outputs: Any = graph.output_node().args[0]
    seen = [each for node in graph.nodes if _reads_strides(node) for each in node.all_input_nodes]
    seen += [each for each in outputs[:result_count] if isinstance(each, Node)]
    owner_of = memory.owners(graph)
    for owner in dict.fromkeys(owner_of[each] for each in seen):
        if in_place.is_known(owner) and _has_an_order(value := examples.of(owner)):
            with graph.inserting_after(owner):
                new = graph.call_function(_in_order, (owner, examples.order_of(value)))
            new.meta = editing.meta_like(owner, value)
            owner.replace_all_uses_with(new, (set(owner.users) - {new}).__contains__)


def _reads_strides(node: Node) -> bool:
    """ATen's other ops and the regions' ops take any strides."""
    if not isinstance(node.target, OperatorBase) or memory.is_op(node):
        return False
    return not node.target.name().startswith("aten::") or "as_strided" in node.target.name()


def _has_an_order(value: Any) -> bool:
    is_plain = torch.is_tensor(value) and examples.is_plain(value) and not examples.depends_on_data(value)
    return is_plain and value.ndim > 1 and examples.is_dense(value)


def _in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """The tensor, or a copy that is no view, with its dimensions in this order in memory."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
