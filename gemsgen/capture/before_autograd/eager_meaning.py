"""Keeps what a step means in eager, where a tracer or a formula would read the step in another way."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch._dispatch.python import no_python_dispatcher
from torch.fx import Node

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


def take_temporaries_out_of_place(steps: Steps) -> bool:
    """Turns `out += identity` into `out + identity` if nothing else reads `out`, so a region can hold it."""
    changed: set[Node] = set()
    for node, call in steps.calls.items():
        source = call.args[0] if call.is_in_place and call.args else None
        if (
            isinstance(source, Node)
            and _is_temporary(steps, source, changed)
            and steps.modes[source] == steps.modes[node]
            and _respell(steps, node, source)
        ):
            changed.add(node)
    return bool(changed)


def _is_temporary(steps: Steps, node: Node, changed: set[Node]) -> bool:
    """Whether a node's value is a new tensor with one user."""
    is_new = node in steps.calls and steps.effects[node].ops is not None and not steps.effects[node].aliases
    return len(node.users) == 1 and (is_new or node in changed)


def _respell(steps: Steps, node: Node, source: Node) -> bool:
    """Gives a step in place its other form, unless that has another meaning."""
    found, call, old = steps.effects[node], steps.calls[node], examples.of(node)
    if not found.ops or found.writes != {0} or any(torch.Tag.inplace_view in op.tags for op in found.ops):
        return False
    if examples.why_no_kernel(old) or not torch.is_tensor(old) or old.device.type not in steps.devices:
        return False
    before, has_flag = (
        (node.target, node.args, node.kwargs),
        getattr(node.target, "__name__", "") == call.name,
    )
    if found.draws and not has_flag:  # `bernoulli_()` takes a chance of a half, and `bernoulli()` its input
        return False
    try:
        node.target, node.args, node.kwargs = (
            _other_form(node, call.space, call.name),
            call.args,
            call.keywords,
        )
        new = editing.example_now(node, steps.autocast[node], old.requires_grad)
        new = None if effects.of(node, steps.autocast[node], can_run=True).casts else new  # by autocast
    except Exception:  # torch has no such form
        new = None
    if (
        not torch.is_tensor(new)
        or new.requires_grad != old.requires_grad
        or examples.storages(new) & examples.storages(old)
        or not examples.have_same_layout(new, old)
    ):
        node.target, node.args, node.kwargs = before
        return False
    node.meta[examples.BY_DYNAMO] = new
    if new.dtype != old.dtype:  # a step in place keeps the dtype of its tensor
        editing.insert_after(node, "to", old.dtype)
    return True


def _other_form(node: Node, space: str, name: str) -> str | Callable[..., Any]:
    if space == "operator":
        return IN_PLACE_OPERATORS[node.target]
    return name if space == "method" else operator.attrgetter(name)({"F": F, "torch": torch}[space])


def keep_resampling_kernels(steps: Steps) -> None:
    """AOTAutograd would take `F.interpolate` apart into indexing, whose gradient needs a sort."""
    for node in steps.graph.find_nodes(op="call_function", target=F.interpolate):
        if len(ops := steps.effects[node].ops or ()) == 1 and "upsample" in ops[0].name():
            node.target = interpolate


def interpolate(*args: Any, **keywords: Any) -> torch.Tensor:
    """Only ATen's own way to work out the new sizes needs them as plain numbers."""
    try:
        with no_python_dispatcher():
            return F.interpolate(*args, **keywords)
    except RuntimeError:
        return F.interpolate(*args, **keywords)
