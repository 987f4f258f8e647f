"""Spells out the casts before a matmul and the bias after it, so that the regions beside it can hold them.

A convolution and attention count as matmuls here. Inside a matmul, each cast is a pass of its own in both
directions, and so is the sum that gives the bias its gradient.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .. import editing, examples
from ..region import traffic, view_chain
from ..steps import EAGER_BYTES, Steps

# The gradients of the matmuls that share a cast are added up in the half, so each adds a rounding.
MOST_SHARING = 8
CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_ORIGINAL = (
    "gemsgen_original"  # the key of `meta` for the matmul, its own function, and the steps on its bias
)


def expose_casts(steps: Steps) -> bool:
    """Puts autocast's cast of each computed operand before its matmul."""
    casts: dict[tuple[Any, ...], Node] = {}
    computing, uses, spare = set(steps.computing), Counter[tuple[Any, ...]](), set[Node]()
    for node, found in steps.effects.items():
        inputs = node.all_input_nodes
        for index, dtype in found.casts if found.is_matmul else ():
            operand = inputs[index]
            if dtype != steps.autocast[node].get(examples.of(operand).device.type):
                continue
            *widened, source = _before_widening(steps, node, operand)
            if examples.of(source).dtype != dtype:
                if view_chain(steps, node, source)[-1] not in computing:
                    continue
                key = source, dtype, steps.stretch[node]
                if uses[key] % MOST_SHARING == 0:
                    casts[key] = editing.insert(node, source, "to", source, dtype)
                    casts[key].meta[EAGER_BYTES] = 0
                casts[key].meta[EAGER_BYTES] += traffic([source], [casts[key]])
                source, uses[key] = casts[key], uses[key] + 1
            node.replace_input_with(operand, source)
            spare.update(widened)
    editing.erase_unused(steps.graph, spare)
    return bool(casts or spare)


def _before_widening(steps: Steps, user: Node, node: Node) -> list[Node]:
    """Follows casts to a wider float back to their source, which has the same values."""
    if steps.effects[node].ops == (torch.ops.aten._to_copy.default,) and node in steps.computing:
        source = node.all_input_nodes[0]
        old, new = examples.of(source), examples.of(node)
        is_wider = old.is_floating_point() and old.itemsize == 2 and new.dtype is torch.float32
        if is_wider and steps.stretch[node] == steps.stretch[user]:
            return [node, source]
    return [node]


def expose_biases(steps: Steps) -> bool:
    """Adds the bias apart from its matmul, if only steps that a formula can compute read the sum."""
    computing, exposed = set(steps.computing), False
    for node in steps.effects:
        bias, without = _taken_apart(node)
        if not isinstance(bias, Node) or examples.of(bias).ndim != 1:
            continue
        if any(each.op.startswith("call") for each in steps.memory[bias]):  # it might come after the matmul
            continue
        result, readers = examples.of(node), steps.readers(node)
        if not (readers and computing.issuperset(readers)):
            continue
        if examples.why_no_kernel(list(map(examples.of, node.all_input_nodes))):
            continue
        # Eager reads the gradient once more for the bias, and after a convolution adds the bias in a pass.
        passes = examples.needs_gradient(bias) * result.requires_grad + 2 * (node.target in CONVOLUTIONS)
        original, product = node.target, _with_channels_last(steps, node)
        place = product.next
        node.target, node.args, node.kwargs = without
        added = []
        if examples.of(bias).dtype != result.dtype:
            added.append(bias := editing.insert(place, node, "to", bias, result.dtype))
        if node.target in CONVOLUTIONS and product is node:
            axes = examples.of(node.args[1]).ndim - 2
            added.append(bias := editing.insert(place, node, "reshape", bias, -1, *[1] * axes))
        total = editing.insert(place, node, torch.add, product, bias)
        product.replace_all_uses_with(total, lambda user, total=total: user is not total)  # type: ignore[misc]
        for each in added:
            each.meta[EAGER_BYTES] = 0
        total.meta[EAGER_BYTES] = passes * examples.byte_count(node)
        total.meta[_ORIGINAL], exposed = (node, original, added), True
    return exposed


def _with_channels_last(steps: Steps, matmul: Node) -> Node:
    """The view by which all steps read a convolution's result, if its last dimension is the channels.

    With the bias added there, a norm over the channels and the bias's gradient share their rows.
    """
    result, node = examples.of(matmul), matmul
    if matmul.target not in (F.conv2d, F.conv_transpose2d) or not examples.is_channels_last(result):
        return matmul
    while len(node.users) == 1 and (user := next(iter(node.users))) in steps.views:
        if steps.name_of(user) not in ("flatten", "permute", "reshape", "transpose", "view"):
            break
        node = user
    view = examples.of(node)
    is_last = view.dtype == result.dtype and examples.is_dense(view, tuple(range(view.ndim)))
    is_last &= node is not matmul and steps.stretch[node] == steps.stretch[matmul]
    return node if is_last and examples.are_equal(view.shape[-1], result.shape[1]) else matmul


def _taken_apart(node: Node) -> tuple[Any, Any]:
    """A matmul's bias, and the call that gives the product alone."""
    if node.op != "call_function" or len(node.args) < 2:
        return None, None
    if node.target is torch.addmm and len(node.args) == 3 and not node.kwargs:
        return node.args[0], (torch.mm, node.args[1:], {})
    if node.target is F.linear or node.target in CONVOLUTIONS:
        keywords = dict(node.kwargs)
        bias = node.args[2] if node.args[2:] else keywords.pop("bias", None)
        return bias, (node.target, (*node.args[:2], None, *node.args[3:]), keywords)
    return None, None


def restore_biases(nodes: Iterable[Node]) -> None:
    """Gives each bias that no op has taken back to its matmul, which adds it for nothing."""
    for total in [node for node in nodes if _ORIGINAL in node.meta]:
        product, product.target, added = total.meta[_ORIGINAL]
        bias, args = added[0].args[0] if added else total.args[1], product.args
        product.args = (bias, *args) if product.target is torch.addmm else (*args[:2], bias, *args[3:])
        total.replace_all_uses_with(total.all_input_nodes[0])
        editing.erase_unused(total.graph, {total, *added})
