"""Keeps what a step means in eager, where a tracer or a formula would read the step in another way."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ...runtime.planning.projections.blocks import block_bytes
from .. import editing, effects, examples
from ..calls import IN_PLACE_OPERATORS, Call, call_of
from ..steps import Steps


def drop_identities(steps: Steps) -> bool:
    """Removes each step that returns its input in eager and a copy in a tracer, as an idle dropout does.

    A later change in place has to reach the input, and the copy would cost a pass.
    """
    dropped = False
    for node, found in steps.effects.items():
        if found.returns is not None and not (found.ops or found.writes):
            source = node.all_input_nodes[found.returns]
            if examples.storages(examples.of(node)) != examples.storages(examples.of(source)):
                node.replace_all_uses_with(source)
                steps.graph.erase_node(node)
                dropped = True
    return dropped


def detach_in_place_of_no_grad(steps: Steps) -> bool:
    """Has each plain `no_grad` block detach its inputs, so that the block can share their region.

    Metrics are computed in such blocks, and a loss's projection has to take them along.
    """
    if all(examples.byte_count(each) <= block_bytes() for each in steps.products):
        return False
    switches = steps.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    nodes, changed = list(steps.graph.nodes), False
    for start, end in pairwise(switches):
        inside = nodes[steps.position[start] + 1 : steps.position[end]]
        sources = {each for node in inside for each in node.all_input_nodes} - {*inside}
        trained = [each for each in sources if examples.needs_gradient(each)]
        # A view that is made without gradients is special to autograd, if it leaves the block.
        escapes = any(
            steps.memory[n] - {*inside} and {*n.users} - {*inside} for n in inside if examples.has_tensors(n)
        )
        is_plain = steps.barriers.isdisjoint(inside) and all(
            torch.is_tensor(examples.of(each)) for each in trained
        )
        # Dynamo records only a change of the mode, so gradients were on before the block.
        if (start.args, end.args) == ((False,), (True,)) and trained and is_plain and not escapes:
            for source in sorted(trained, key=steps.position.__getitem__):
                detached = editing.insert(start, source, "detach", source)
                source.replace_all_uses_with(detached, inside.__contains__)
            steps.graph.erase_node(start)
            steps.graph.erase_node(end)
            changed = True
    return changed


def take_temporaries_out_of_place(steps: Steps) -> bool:
    """Turns `out += identity` into `out + identity` if `out` has no view, so that a region can hold it."""
    changed: dict[Node, int] = {}  # the new values, each with its `Steps.modes`
    for node in steps.calls:
        call = call_of(node)  # which has its arguments as they are now
        source = call.args[0] if call and call.is_in_place and call.args else None
        if call and isinstance(source, Node) and _changes_a_temporary(steps, node, source, changed):
            later = {each for each in source.users if steps.position[each] > steps.position[node]}
            if new := _respelled(steps, node, call):
                source.replace_all_uses_with(new, later.__contains__)
                changed |= dict.fromkeys((node, new), steps.modes[node])
    return bool(changed)


def _changes_a_temporary(steps: Steps, node: Node, source: Node, changed: Mapping[Node, int]) -> bool:
    """Whether a step writes only elements, to a new tensor that has its modes and that nothing else keeps."""
    found, tensor = steps.effects[node], examples.of(source)
    if not found.ops or found.writes != {0} or any(torch.Tag.inplace_view in op.tags for op in found.ops):
        return False
    if (
        not torch.is_tensor(tensor)
        or examples.why_no_kernel(tensor)
        or tensor.device.type not in steps.devices
    ):
        return False
    earlier = (each for each in source.users if steps.position[each] < steps.position[node])
    is_kept = any(
        each in steps.barriers or steps.effects[each].aliases for each in {*earlier} - changed.keys()
    )
    modes = changed[source] if source in changed else steps.modes[source]
    return not is_kept and modes == steps.modes[node] and (source in changed or _is_new(steps, source))


def _is_new(steps: Steps, node: Node) -> bool:
    """Whether no other node has a tensor's memory so far. The tensor can be one of a step's results."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if maker is node or torch.is_tensor(examples.of(maker)):
        return node in steps.calls and steps.effects[node].ops is not None and not steps.effects[node].aliases
    memory = examples.storages(examples.of(node))
    sharing = [
        each
        for each in maker.users
        if each.target is not node.target or examples.storages(examples.of(each)) & memory
    ]
    return sharing == [node] and _is_new(steps, maker)


def _respelled(steps: Steps, node: Node, call: Call) -> Node | None:
    """Gives a step in place its out-of-place form, unless that has another meaning. Returns the new value."""
    old, autocast = examples.of(call.args[0]), steps.autocast[node]
    # `bernoulli_()` takes a chance of a half, and `bernoulli()` its input. Dropout only has a flag.
    if steps.effects[node].draws and getattr(node.target, "__name__", "") != call.name:
        return None
    before = node.target, node.args, node.kwargs
    try:
        node.target, node.args, node.kwargs = _other_form(node, call)
        new = editing.example_now(node, autocast, old.requires_grad)
    except Exception:  # torch has no such form
        new = None
    # Autocast leaves a step in place alone, and may convert the operands of its other form.
    if not _can_stand_for(new, old) or effects.of(node, autocast, can_run=True).casts:
        node.target, node.args, node.kwargs = before
        return None
    node.meta[examples.BY_DYNAMO] = new
    # A step in place keeps the dtype of its tensor.
    return node if new.dtype == old.dtype else editing.insert_after(node, "to", old.dtype)


def _can_stand_for(new: Any, old: torch.Tensor) -> bool:
    if not torch.is_tensor(new) or examples.storages(new) & examples.storages(old):
        return False
    return new.requires_grad == old.requires_grad and examples.have_same_layout(new, old)


def _other_form(node: Node, call: Call) -> tuple[str | Callable[..., Any], Any, Any]:
    """The target, the arguments and the keywords of the step's form out of place."""
    if node.target is operator.setitem:
        tensor, key, value = call.args
        key = key if isinstance(key, tuple) else (key,)
        whole, new, *indices = map(examples.of, (tensor, value, *key))
        rank = whole.ndim - len(indices) + max(each.ndim for each in indices)
        if new.ndim > rank or any(each.dtype in (torch.bool, torch.uint8) for each in indices):
            raise TypeError("index_put neither drops leading sizes of 1 nor has a mask's gradient")
        return torch.index_put, (tensor, key, value), {}
    if call.namespace == "operator":
        return IN_PLACE_OPERATORS[node.target], call.args, call.keywords
    module = {"F": F, "torch": torch}.get(call.namespace)
    return call.name if call.namespace == "method" else getattr(module, call.name), call.args, call.keywords
