"""Makes one launch of many small ones: of weights' casts, the ops' random keys, counters and updates."""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from .. import editing, examples
from ..steps import IS_PURE
from . import memory

aten = torch.ops.aten
# A larger weight keeps the GPU busy by itself. The limit of a group bounds the casts that are held early.
LARGEST_WEIGHT, LARGEST_GROUP = 2**24, 2**27
_KEY = (-(2**63), 2**63 - 1)  # the bounds of `draw_key` in the runtime


def share_keys(graph: Graph) -> None:
    """The keys are also saved for the backward pass, so checkpointing need not draw them again."""
    groups: dict[torch.device, list[Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.randint.low):
        if node.args == (*_KEY, []):
            groups.setdefault(examples.of(node).device, []).append(node)
    for first, *others in groups.values():
        keys = editing.insert(first, first, aten.randint.low, *_KEY, [1 + len(others)], **first.kwargs)
        keys.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        for index, node in enumerate([first, *others]):
            node.replace_all_uses_with(editing.insert(node, node, aten.select.int, keys, 0, index))
            graph.erase_node(node)


def share_casts(graph: Graph, devices: Container[str]) -> None:
    groups: dict[Any, list[list[Node]]] = {}
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        source = node.all_input_nodes[0]
        old, new = examples.of(source), examples.of(node)
        if source.op != "placeholder" or examples.why_no_kernel([old, new]) or old.device.type not in devices:
            continue
        is_plain = old.device == new.device and examples.is_dense(old) and examples.have_same_layout(old, new)
        if is_plain and (old.dtype, new.itemsize) == (torch.float32, 2) and new.is_floating_point():
            if examples.byte_count(source) <= LARGEST_WEIGHT:
                own = groups.setdefault((old.device, new.dtype), [[]])
                if 2 * sum(map(examples.byte_count, [*own[-1], node])) > LARGEST_GROUP:
                    own.append([])
                own[-1].append(node)
    for group in (group for own in groups.values() for group in own if len(group) > 1):
        with graph.inserting_before(group[0]):
            sources = [node.args[0] for node in group]
            casts = graph.call_function(cast_all, (sources, examples.of(group[0]).dtype))
            casts.meta = editing.meta_like(group[0], tuple(map(examples.of, group))) | {IS_PURE: True}
            for index, node in enumerate(group):
                node.replace_all_uses_with(
                    graph.call_function(operator.getitem, (casts, index)), propagate_meta=True
                )
        editing.erase_unused(graph, group)


def share_counts(graph: Graph) -> None:
    """Each batch norm adds 1 to a counter of its own, which nothing in the graph reads."""
    counts = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.add_.Tensor)
        if node.args[1:] == (1,)
        and not (node.kwargs or node.users)
        and examples.of(node).dtype is torch.int64
        if node.args[0].op == "placeholder" and len(node.args[0].users) == 1
    ]
    if counts[1:]:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(aten._foreach_add_.Scalar, ([node.args[0] for node in counts], 1))
        editing.erase_unused(graph, counts)


def share_updates(graph: Graph) -> None:
    """An op gives new running statistics, which are each copied to their buffer as the pass ends."""
    groups: dict[Any, list[Node]] = {}
    owner_of, position = memory.owners(graph), {node: index for index, node in enumerate(graph.nodes)}
    readers = memory.readers(owner_of)
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
        old, new = examples.of(target), examples.of(source)
        # The copy can wait if no later step touches either tensor.
        later = [
            each
            for own in (target, source)
            for each in readers[owner_of[own]]
            if position[each] > position[node]
        ]
        if target.op == "placeholder" and not (later or node.users or examples.why_no_kernel([old, new])):
            if (
                old.ndim == 1
                and (old.dtype, old.device) == (new.dtype, new.device)
                and examples.have_same_layout(old, new)
            ):
                groups.setdefault((old.dtype, old.device), []).append(node)
    for group in (group for group in groups.values() if group[1:]):
        with graph.inserting_before(graph.output_node()):
            graph.call_function(
                aten._foreach_copy_.default, tuple([node.args[i] for node in group] for i in (0, 1))
            )
        editing.erase_unused(graph, group)


def share_blanks(graph: Graph) -> None:
    """An op's backward pass views a new tensor of one element for each input that it does not read."""
    blanks: dict[Any, Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.new_empty.default):
        if not node.args[1] and all(user.target is aten.expand.default for user in node.users):
            node.replace_all_uses_with(blanks.setdefault(examples.looks(examples.of(node)), node))
    graph.eliminate_dead_code()


def cast_all(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    results = [torch.empty_like(each, dtype=dtype) for each in tensors]
    torch._foreach_copy_(results, list(tensors))
    return results
