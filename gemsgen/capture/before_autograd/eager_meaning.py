"""Keeps what a step means in eager, where a tracer or a formula would read the step in another way."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ...runtime.planning.projections.blocks import block_bytes
from .. import editing, effects, examples
from ..calls import IN_PLACE_OPERATORS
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
    """Turns `out += identity` into `out + identity` if nothing else reads `out`, so a region can hold it."""
    changed: set[Node] = set()
    for node, call in steps.calls.items():
        if call.is_in_place and _changes_a_temporary(steps, node, changed) and _respell(steps, node):
            changed.add(node)
    return bool(changed)


def _changes_a_temporary(steps: Steps, node: Node, changed: set[Node]) -> bool:
    """Whether a step writes only elements, to a new tensor that nothing else uses and that has its modes."""
    found, args, result = steps.effects[node], steps.calls[node].args, examples.of(node)
    if not found.ops or found.writes != {0} or any(torch.Tag.inplace_view in op.tags for op in found.ops):
        return False
    if (
        not torch.is_tensor(result)
        or examples.why_no_kernel(result)
        or result.device.type not in steps.devices
    ):
        return False
    source = args[0] if args else None
    if not isinstance(source, Node) or source not in steps.calls or steps.modes[source] != steps.modes[node]:
        return False
    is_new = steps.effects[source].ops is not None and not steps.effects[source].aliases
    return len(source.users) == 1 and (is_new or source in changed)


def _respell(steps: Steps, node: Node) -> bool:
    """Gives a step in place its out-of-place form, unless that form has another meaning."""
    call, old, autocast = steps.calls[node], examples.of(node), steps.autocast[node]
    # `bernoulli_()` takes a chance of a half, and `bernoulli()` its input. Dropout only has a flag.
    if steps.effects[node].draws and getattr(node.target, "__name__", "") != call.name:
        return False
    before = node.target, node.args, node.kwargs
    try:
        node.target = _other_form(node, call.namespace, call.name)
        node.args, node.kwargs = call.args, call.keywords
        new = editing.example_now(node, autocast, old.requires_grad)
    except Exception:  # torch has no such form
        new = None
    # Autocast leaves a step in place alone, and may convert the operands of its other form.
    if not _can_stand_for(new, old) or effects.of(node, autocast, can_run=True).casts:
        node.target, node.args, node.kwargs = before
        return False
    node.meta[examples.BY_DYNAMO] = new
    if new.dtype != old.dtype:  # a step in place keeps the dtype of its tensor
        editing.insert_after(node, "to", old.dtype)
    return True


def _can_stand_for(new: Any, old: torch.Tensor) -> bool:
    if not torch.is_tensor(new) or examples.storages(new) & examples.storages(old):
        return False
    return new.requires_grad == old.requires_grad and examples.have_same_layout(new, old)


def _other_form(node: Node, space: str, name: str) -> str | Callable[..., Any]:
    if space == "operator":
        return IN_PLACE_OPERATORS[node.target]
    return name if space == "method" else operator.attrgetter(name)({"F": F, "torch": torch}[space])
