"""Lets a step write over its first input, where nothing needs that input any more.

AOTAutograd turns every change in place into a step that makes a new tensor, and copies the new values of the
graph's inputs back at the end. So a cache of keys would be copied twice for each token that is added to it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from .. import editing, examples
from ..steps import IS_PURE
from . import matmuls, memory

aten = torch.ops.aten
_BATCH_NORM = aten._native_batch_norm_legit_functional.default  # its results 3 and 4 are the new statistics


def reuse_memory(graph: Graph) -> None:
    owner_of = memory.owners(graph)
    readers, position = memory.readers(owner_of), {node: index for index, node in enumerate(graph.nodes)}

    views = {node for node, owner in owner_of.items() if owner is not node}

    def can_overwrite(node: Node, old: Any, new: Node) -> bool:
        """Whether `node` can write the value `new` over its input `old`."""
        if not isinstance(old, Node) or not _has_room_for(examples.of(old), examples.of(new)):
            return False
        owner, own = owner_of[old], readers[owner_of[old]]
        sharing = [each for each in _leaves(node) if owner_of[each] is owner]
        later = [each for each in own if position[each] > position[node] and not _reads_size(each)]
        if len(sharing) > 1 or not all(map(is_known, (each for each in own if each.op != "output"))):
            return False
        is_returned = any(each.op == "output" for each in readers[new])
        # A later call would change what the backward pass of this one has saved.
        if owner.op == "placeholder":
            return not is_returned and [_is_copy(each, old, new) for each in later] == [True]
        # Autograd does not let a caller change a result in place that is a view.
        return not later and is_known(owner) and not (is_returned and old in views)

    for node in list(graph.nodes):
        if node.target is _BATCH_NORM:
            items = {user.args[1]: user for user in node.users}
            if all(i in items and can_overwrite(node, node.args[i], items[i]) for i in (3, 4)):
                node.target = aten._native_batch_norm_legit.default
                for index in (3, 4):
                    _erase_copies(items[index], node.args[index])
                    items[index].replace_all_uses_with(node.args[index])
                    graph.erase_node(items[index])
        elif (form := _form_in_place(node.target)) and can_overwrite(node, node.args[0], node):
            node.target = form
            views |= {node} if node.args[0] in views else set()
            _erase_copies(node, node.args[0])


def save_old_values(forward: GraphModule, result_count: int) -> None:
    """Saves a copy of an input that the forward pass overwrites, if the backward pass reads that input.

    The partitioner takes an input for a constant, and may compute a step again from it.
    """
    graph, output = forward.graph, forward.graph.output_node()
    owner_of, outputs = memory.owners(graph), list[Any](output.args[0])  # type: ignore[arg-type]
    changed = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}

    @cache
    def old(node: Node) -> Node:
        if node.op == "placeholder":
            start = graph.find_nodes(op="placeholder")[-1].next
            return editing.insert(start, node, aten.clone.default, node)
        source = old(node.all_input_nodes[0])
        return editing.insert(output, node, node.target, source, *node.args[1:], **node.kwargs)

    saved = [old(each) if owner_of[each] in changed else each for each in outputs[result_count:]]
    output.args = ((*outputs[:result_count], *saved),)
    forward.recompile()


def spare_running_statistics(graph: Graph) -> None:
    """In training, batch norm's gradient does not read them. Saved, they could not be updated in place."""
    for node in graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        if node.args[7] is True:
            node.args = (*node.args[:3], None, None, *node.args[5:])


@cache
def _form_in_place(op: Any) -> Callable[..., Any] | None:
    """The function that takes the same arguments, and writes its result to the first argument."""
    if op in _OWN_FORMS or not isinstance(op, OpOverload) or op.namespace != "aten" or op.is_view:
        return _OWN_FORMS.get(op)

    def parameters(each: OpOverload) -> list[Any]:
        return [(p.name, str(p.type), p.kwarg_only, p.default_value) for p in each._schema.arguments]

    packet = getattr(aten, f"{op._opname}_", None)
    forms = (getattr(packet, name) for name in (packet.overloads() if packet else ()))
    # A random step could draw other numbers in its other form.
    unfit = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}
    return next((f for f in forms if parameters(f) == parameters(op) and unfit.isdisjoint(f.tags)), None)


def _assigning(view: OpOverload) -> Callable[..., torch.Tensor]:
    def assign(whole: torch.Tensor, part: torch.Tensor, *args: Any, **keywords: Any) -> torch.Tensor:
        view(whole, *args, **keywords).copy_(part)
        return whole

    return assign


_OWN_FORMS: dict[Any, Callable[..., Any]] = {
    matmuls.add_product: matmuls.add_product_,
    aten.slice_scatter.default: _assigning(aten.slice.Tensor),
    aten.select_scatter.default: _assigning(aten.select.int),
}


def _has_room_for(old: Any, new: Any) -> bool:
    return (
        examples.are_alike(old, new)
        and examples.is_dense(old)
        and examples.are_equal(old.storage_offset(), 0)
    )


def _leaves(node: Node) -> list[Node]:
    """A node's inputs, each as often as it is passed."""
    found: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), found.append)
    return found


def is_known(node: Node) -> bool:
    """Whether a node's results are its own, and it has finished with its inputs when it returns."""
    if node.target is operator.getitem:
        return is_known(node.all_input_nodes[0])
    is_atens = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return is_atens or memory.is_op(node) or IS_PURE in node.meta or node.target in _OWN_FORMS.values()


def _reads_size(node: Node) -> bool:
    return node.target in (aten.sym_size.int, aten.sym_numel.default)


def _is_copy(node: Node, old: Any, new: Node) -> bool:
    return node.target is aten.copy_.default and node.args[:2] == (old, new) and not node.users


def _erase_copies(new: Node, old: Any) -> None:
    for user in [each for each in new.users if _is_copy(each, old, new)]:
        new.graph.erase_node(user)
