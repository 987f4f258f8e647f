"""Runs convolutions of halves in channels-last, and keeps that layout from one of them to the next.

cuDNN computes them in channels-last whatever their inputs are, so for a contiguous input it would transpose
the input, the weight and the result, in both directions. Only a value whose strides no code can see is
changed.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .. import editing, examples
from ..region import TRANSPOSING, traffic
from ..steps import EAGER_BYTES, Steps

_LAST = torch.channels_last


def use_channels_last(steps: Steps) -> bool:
    nodes = list(steps.graph.nodes)
    if not any(_gains(steps, node) for node in nodes):
        return False
    seen = {each for node in nodes for each in _seen_by(steps, node)}
    changed: set[Node] = set()  # the nodes whose strides are not eager's
    converted: dict[tuple[Any, ...], Node] = {}
    for node in nodes:
        is_free, old = seen.isdisjoint(steps.memory[node]), examples.of(node)
        if _gains(steps, node):
            for operand in node.args[:2]:
                key = operand, old.dtype, steps.stretch[node]
                converted[key] = converted.get(key) or _converted(node, operand)
                node.replace_input_with(operand, converted[key])
        elif is_free and _is_needless(steps, node):
            changed.add(source := node.all_input_nodes[0])
            node.replace_all_uses_with(source)
            steps.graph.erase_node(node)
            continue
        elif changed.isdisjoint(_deciding_strides(steps, node)) or not examples.has_tensors(node):
            changed |= _kept_through_norm(node) if is_free else set()
            continue
        if node.target == "view":  # as nothing writes to its input, a copy will do where a view no longer can
            node.target, node.args, node.kwargs = "reshape", (*node.args, *node.kwargs.values()), {}
        new = editing.refresh(node, steps.autocast[node])
        # Some kernels keep channels-last where their examples do not, so an image always counts as changed.
        is_alike = torch.is_tensor(old) and old.ndim != 4 and examples.have_same_layout(new, old)
        if is_free and not is_alike:
            changed.add(node)
        elif not is_free and (not is_alike or _has_become_view(node)):
            _restore(node, old)
        changed |= _kept_through_norm(node) if is_free else set()
    return True


def _gains(steps: Steps, node: Node) -> bool:
    """Whether the node is a convolution whose layout should change. A grouped one has other kernels."""
    if node.target is not F.conv2d or len(node.args) < 2 or not steps.effects[node].ops:
        return False
    image, weight, result = map(examples.of, (*node.args[:2], node))
    if result.device.type not in steps.devices or result.itemsize != 2 or result.ndim != 4:
        return False
    is_done = examples.is_channels_last(image) and examples.is_channels_last(weight)
    return not is_done and examples.are_equal(image.shape[1], weight.shape[1])


def _deciding_strides(steps: Steps, node: Node) -> list[Node]:
    """The inputs that a node's strides follow from. `a.type_as(b)` or `a.add_(b)` can keep a's strides."""
    inputs = node.all_input_nodes
    return [inputs[index] for index in steps.effects[node].aliases] or inputs


def _seen_by(steps: Steps, node: Node) -> list[Node]:
    """The memory whose strides can matter to a node's meaning."""
    inputs, found = node.all_input_nodes, steps.effects[node]
    # The results of a step that makes several could not be given their strides back one by one.
    makes_several = isinstance(examples.of(node), tuple | list) and not found.aliases
    if _takes_any_layout(steps, node) and not (makes_several and examples.has_tensors(node)):
        inputs = [inputs[index] for index in found.writes]
    return [each for source in inputs for each in steps.memory[source]]


def _takes_any_layout(steps: Steps, node: Node) -> bool:
    call, ops = steps.calls.get(node), steps.effects[node].ops
    if call is None or ops is None or call.is_in_place or "out" in call.keywords:
        return False
    if not examples.has_tensors(node):
        return call.name in ("size", "numel") or node.args[1:] == ("shape",)
    if any(op.namespace != "aten" or "strided" in op.name() or op._overloadname == "dtype" for op in ops):
        return False
    return call.name == "view" or not call.name.startswith("view")


def _is_needless(steps: Steps, node: Node) -> bool:
    """Whether the node is a `contiguous()` that would take a value out of channels-last."""
    is_plain = node.target == "contiguous" and len(node.args) == 1 and not node.kwargs
    if not is_plain or steps.is_watched(node):
        return False
    source = node.all_input_nodes[0]
    is_kept = source in steps.memory and steps.is_written_after(source, node)
    has_same_gradient = examples.needs_gradient(source) == examples.needs_gradient(node)
    return examples.is_channels_last(examples.of(source)) and has_same_gradient and not is_kept


def _converted(convolution: Node, operand: Node) -> Node:
    if examples.is_channels_last(examples.of(operand)):
        return operand
    dtype = examples.of(convolution).dtype
    if examples.of(operand).dtype == dtype:
        new = editing.insert(convolution, operand, "contiguous", operand, memory_format=_LAST)
    else:  # autocast's cast can change the layout on its way
        new = editing.insert(convolution, operand, "to", operand, dtype, memory_format=_LAST)
    new.meta[EAGER_BYTES] = TRANSPOSING * traffic([operand], [new])
    return new


def _kept_through_norm(node: Node) -> set[Node]:
    """Torch's group and instance norms can give contiguous results. Returns any step that undoes that."""
    image = (
        examples.of(node.args[0]) if node.target in (F.group_norm, F.instance_norm) and node.args else None
    )
    if image is None or not examples.is_channels_last(image) or examples.is_channels_last(examples.of(node)):
        return set()
    new = editing.insert_after(node, "contiguous", memory_format=_LAST)
    new.meta[EAGER_BYTES] = TRANSPOSING * traffic([node], [new])
    return {new}


def _has_become_view(node: Node) -> bool:
    own = examples.storages(examples.of(node))
    return any(own & examples.storages(examples.of(each)) for each in node.all_input_nodes)


def _restore(node: Node, old: torch.Tensor) -> None:
    """Copies a node's value into new memory, with the strides that it has in eager."""
    order = examples.order_of(old)
    is_contiguous = examples.is_dense(old, tuple(range(old.ndim)))
    node = node if is_contiguous else editing.insert_after(node, "permute", order)
    node = editing.insert_after(node, "clone", memory_format=torch.contiguous_format)
    node.meta[EAGER_BYTES] = TRANSPOSING * traffic(node.all_input_nodes, [node])
    if not is_contiguous:
        editing.insert_after(node, "permute", sorted(range(old.ndim), key=order.__getitem__))
