"""Makes one launch of many small ones: of casts, random keys, counters, updates and writes to a cache."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...live import cache, portable
from .. import editing, examples
from ..steps import IS_PURE
from . import memory, running

aten = torch.ops.aten
# In elements. A larger weight keeps the GPU busy by itself, and a group's limit bounds the halves that are
# held for longer.
LARGEST_WEIGHT, LARGEST_GROUP = 2**22, 2**25
_HALVES = (torch.float16, torch.bfloat16)
_KEY = (-(2**63), 2**63 - 1)  # the bounds of `draw_key` in the runtime
_WRITE_CACHE = {
    "signature": "keys: Tensor, values: Tensor, dim: int, index: Tensor, key: Tensor, value: Tensor",
    "formula": "keys.index_copy_(dim, index, key), values.index_copy_(dim, index, value)",
    "mutates": ["keys", "values"],
}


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
    """Under autocast, weights are cast to halves as a pass starts, and their gradients back as it ends."""
    groups: dict[Any, list[list[Node]]] = {}
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        source = node.all_input_nodes[0]
        old, new = examples.of(source), examples.of(node)
        if examples.why_no_kernel([old, new]) or old.device.type not in devices:
            continue
        is_plain = old.device == new.device and examples.is_dense(old) and examples.have_same_layout(old, new)
        is_weight = source.op == "placeholder" and old.dtype is torch.float32 and new.dtype in _HALVES
        is_returned = [user.op for user in node.users] == ["output"]
        is_gradient = is_returned and old.dtype in _HALVES and new.dtype is torch.float32
        if is_plain and (is_weight or is_gradient) and examples.element_count(node) <= LARGEST_WEIGHT:
            own = groups.setdefault((old.device, old.dtype, new.dtype), [[]])
            if sum(map(examples.element_count, [*own[-1], node])) > LARGEST_GROUP:
                own.append([])
            own[-1].append(node)
    for group in (group for own in groups.values() for group in own if len(group) > 1):
        dtype = examples.of(group[0]).dtype
        with graph.inserting_before(group[0] if dtype in _HALVES else group[-1]):
            casts = graph.call_function(cast_all, ([node.args[0] for node in group], dtype))
            casts.meta = editing.meta_like(group[0], tuple(map(examples.of, group))) | {IS_PURE: True}
            for index, node in enumerate(group):
                node.replace_all_uses_with(
                    graph.call_function(operator.getitem, (casts, index)), propagate_meta=True
                )
        editing.erase_unused(graph, group)


def share_counts(graph: Graph) -> None:
    """Each batch norm adds 1 to a counter of its own, and so does each layer of a cache of keys."""
    is_last = _last_uses(graph)
    counts = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.add_.Tensor)
        if node.args[1:] == (1,) and not node.kwargs and examples.of(node).dtype is torch.int64
        if node.args[0].op == "placeholder" and is_last(node)
    ]
    if counts[1:]:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(aten._foreach_add_.Scalar, ([node.args[0] for node in counts], 1))
        editing.erase_unused(graph, counts)


def share_updates(graph: Graph) -> None:
    """An op gives new running statistics, which are each copied to their buffer as the pass ends."""
    groups: dict[Any, list[Node]] = {}
    is_last = _last_uses(graph)
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
        old, new = examples.of(target), examples.of(source)
        if target.op == "placeholder" and is_last(node) and examples.are_alike(old, new) and old.ndim == 1:
            groups.setdefault((old.dtype, old.device), []).append(node)
    for group in (group for group in groups.values() if group[1:]):
        with graph.inserting_before(graph.output_node()):
            graph.call_function(
                aten._foreach_copy_.default, tuple([node.args[i] for node in group] for i in (0, 1))
            )
        editing.erase_unused(graph, group)


def share_cache_writes(graph: Graph, devices: Container[str]) -> None:
    """A decoder's layer writes a token's keys and then its values to the same positions of two tensors."""
    if torch.are_deterministic_algorithms_enabled():  # torch's kernel then settles a repeated index
        return
    owner_of, pairs = memory.owners(graph), dict[Node, Node]()
    for node in graph.find_nodes(op="call_function", target=aten.index_copy_.default):
        if node not in pairs.values() and _can_write_together(node, node.next, owner_of, devices):
            pairs[node] = node.next
    if pairs:
        op = cache.compiled(portable.texts_of({"write_cache": _WRITE_CACHE})).write_cache
        # The op refuses tensors that overlap, before it writes, and no guard tests for that.
        write = running.site("write_cache", lambda arguments: op(*arguments), _write_in_turn)
    for first, second in pairs.items():
        with graph.inserting_before(first):
            both = graph.call_function(
                write, (first.args[0], second.args[0], *first.args[1:], second.args[3])
            )
            for index, node in enumerate((first, second)):
                item = graph.call_function(operator.getitem, (both, index))
                node.replace_all_uses_with(item, propagate_meta=True)
        editing.erase_unused(graph, (first, second))


def _write_in_turn(arguments: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    keys, values, dim, index, key, value = arguments
    return keys.index_copy_(dim, index, key), values.index_copy_(dim, index, value)


def _can_write_together(
    first: Node, second: Node, owner_of: Mapping[Node, Node], devices: Container[str]
) -> bool:
    if second.target is not first.target or first.args[1:3] != second.args[1:3]:
        return False
    written = {owner_of[first], owner_of[second]}
    read = [each for node in (first, second) for each in node.all_input_nodes[1:]]
    tensors = list(map(examples.of, (first, second, *read)))
    is_plain = not examples.why_no_kernel(tensors) and all(each.ndim for each in tensors)
    has_kernel = is_plain and tensors[0].device.type in devices and all(map(examples.element_count, read))
    return has_kernel and len(written - set(map(owner_of.get, read))) == 2


def _last_uses(graph: Graph) -> Callable[[Node], bool]:
    """A test of whether a step can wait until the pass ends, as no later step touches any of its tensors."""
    owner_of = memory.owners(graph)
    readers = memory.readers(owner_of)
    return lambda node: (
        not node.users and all(readers[owner_of[each]][-1] is node for each in node.all_input_nodes)
    )


def share_blanks(graph: Graph) -> None:
    """An op's backward pass views a new tensor of one element for each input that it does not read."""
    blanks: dict[Any, Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.new_empty.default):
        if not node.args[1] and all(user.target is aten.expand.default for user in node.users):
            like = examples.of(node)
            if (key := (like.dtype, like.device)) not in blanks:
                blanks[key] = editing.insert(
                    node, node, aten.empty.memory_format, [], dtype=key[0], device=key[1]
                )
            node.replace_all_uses_with(blanks[key])
    graph.eliminate_dead_code()


def cast_all(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    results = [torch.empty_like(each, dtype=dtype) for each in tensors]
    torch._foreach_copy_(results, list(tensors))
    return results
