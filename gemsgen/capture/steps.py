"""Sorts a graph's nodes into views, steps that compute, and barriers that no region can cross."""

from __future__ import annotations

import inspect
import operator
from collections import Counter
from collections.abc import Container
from typing import Any

import torch
from torch._functorch.autograd_function import autograd_function_apply
from torch._ops import OpOverload
from torch.fx import Graph, Node

from ..translate.callees import has_function
from . import effects, examples, few_products
from .calls import call_of
from .effects import Autocast, Effects

# The calls whose first argument is the graph of an inner function: a forward pass, or a checkpointed one.
FUNCTION = autograd_function_apply
CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
# Keys of the `meta` of a node that the backend has added.
IS_PURE = "gemsgen_is_pure"  # its function is the backend's own, and only computes
EAGER_BYTES = "gemsgen_eager_bytes"  # it spells out a part of another step, for which eager moves these bytes
_WATCHING = ("backward", "register_hook", "retain_grad")  # methods that need a tensor's whole gradient
_PRODUCTS = ("linear", "matmul")


class Steps:
    """The facts about one graph that decide which nodes a region can hold."""

    def __init__(self, graph: Graph, autocast: Autocast, devices: Container[str]) -> None:
        """`autocast` is the state in which the graph starts. Kernels can run on those types of `devices`."""
        self.graph, self.devices = graph, devices
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.calls = {node: call for node in graph.nodes if (call := call_of(node))}
        self.effects: dict[Node, Effects] = {}
        self.memory: dict[Node, frozenset[Node]] = {}  # the nodes that made the memory of each node's value
        self.stretch: dict[Node, int] = {}  # how many barriers come before each node, but for private ones
        self.modes: dict[Node, int] = {}  # how many of those barriers can change a mode, such as grad mode
        self.autocast: dict[Node, Autocast] = {}
        self.draw_before: dict[Node, Node] = {}  # for a step that draws random numbers, the last one that did
        self.barriers: set[Node] = set()
        # The barriers that write only to arguments of the graph which no step but a barrier reads, as a batch
        # norm does to its running statistics. A region can hold such a step.
        self.updating: set[Node] = set()
        self.views: set[Node] = set()  # the nodes that only give another look at their input's memory
        self.computing: list[Node] = []  # the nodes that a formula seems able to compute
        # A step with several results is computed together with the nodes that take those apart.
        self.together: dict[Node, list[Node]] = {}
        self.products: list[Node] = []  # the matmuls, which a formula can hold if it reduces them
        self.left_out: dict[Node, str] = {}  # why it cannot compute the other nodes that move bytes
        self._last_write: dict[Node, int] = {}  # its position, by the node that made the memory
        self._has_tangents = any("dual_level" in self.name_of(node) for node in graph.nodes)
        self._follow(autocast)
        self._count_barriers()
        for node in graph.nodes:
            if node.op.startswith("call") and node.target not in (CHECKPOINT, FUNCTION):
                self._sort(node)

    def again(self) -> Steps:
        """The facts about the same graph, after it has been changed."""
        return Steps(self.graph, next(iter(self.autocast.values())), self.devices)

    def is_small_linear(self, node: Node) -> bool:
        """Whether the step is a linear with so few products that a formula spells it as sums."""
        return self.name_of(node) == "linear" and self.effects[node].has_few_products

    def name_of(self, node: Node) -> str:
        is_named = node in self.calls and not inspect.isfunction(node.target)
        return self.calls[node].name if is_named else getattr(node.target, "__name__", "").partition(".")[0]

    def has_own_gradients(self) -> bool:
        """Whether a user has written the backward pass of one of the steps, which can then do anything."""
        return any(
            found.ops is None or any(op.namespace != "aten" for op in found.ops)
            for node, found in self.effects.items()
            if examples.needs_gradient(node) and node.target not in (CHECKPOINT, operator.getitem)
        )

    def is_watched(self, node: Node) -> bool:
        """Whether a barrier gets this very tensor, and so may see its whole gradient."""
        return any(
            (user in self.barriers and user not in self.updating)
            or (user in self.views and self.is_watched(user))
            for user in node.users
        )

    def is_written_after(self, node: Node, step: Node) -> bool:
        return any(self._last_write.get(each, -1) > self.position[step] for each in self.memory[node])

    def written_by(self, node: Node) -> list[Node]:
        return [node.all_input_nodes[index] for index in sorted(self.effects[node].writes)]

    def readers(self, node: Node) -> list[Node]:
        """The steps that use the elements of a node's value, as it is or through views."""
        users = (user for user in node.users if not _is_size(user))
        return [each for user in users for each in (self.readers(user) if user in self.views else [user])]

    def _follow(self, autocast: Autocast) -> None:
        """Goes through the nodes in order, for all that one of them can do to the later ones."""
        states, arguments, modes, last_draw = [autocast], dict[int, Node](), 0, None
        for node in self.graph.nodes:
            name = getattr(node.target, "__name__", "")
            if name == "_enter_autocast":
                states.append(_entered(states[-1], *node.args))
            elif name == "_exit_autocast" and states[1:]:
                states.pop()
            inputs = node.all_input_nodes
            found = self.effects[node] = self._effects_of(node, states[-1])
            shared = [each for index in found.aliases for each in self.memory[inputs[index]]]
            if node.op == "placeholder":  # two arguments can be views of one tensor
                shared = [arguments.setdefault(each, node) for each in examples.storages(examples.of(node))]
            self.memory[node] = frozenset(shared or [node])
            for index in found.writes:
                self._last_write |= dict.fromkeys(self.memory[inputs[index]], self.position[node])
            if found.writes or not self._is_pure(node):
                self.barriers.add(node)
                modes += not (examples.tensor_inputs(node) or examples.has_tensors(node))
            if found.draws:
                self.draw_before |= {node: last_draw} if last_draw else {}
                last_draw = node
            self.modes[node], self.autocast[node] = modes, states[-1]

    def _count_barriers(self) -> None:
        """A barrier is private if no other step touches what it writes to. A region can reach across it."""
        sharers, count = Counter(each for own in self.memory.values() for each in own), 0
        for node in self.graph.nodes:
            found, written = self.effects[node], self.written_by(node)
            users = {user for each in written for user in each.users}
            # The result of `count.add_(1)` is the argument again.
            most = 1 + bool(found.aliases and not node.users)
            is_plain = (
                bool(written and found.ops)
                and self._is_pure(node)
                and not found.draws
                and all(
                    each.op == "placeholder" and not examples.needs_gradient(each) and sharers[each] == most
                    for each in written
                )
            )
            if is_plain and node.users and users <= self.barriers:
                self.updating.add(node)
            count += node in self.barriers and not (is_plain and users == {node})
            self.stretch[node] = count

    def _effects_of(self, node: Node, autocast: Autocast) -> Effects:
        call = self.calls.get(node)
        if not node.op.startswith("call") or _is_size(node):
            return Effects(())
        is_torchs = call or node.meta.get(IS_PURE) or isinstance(node.target, OpOverload)
        has_tensor = examples.has_tensors(node) or (call and call.is_in_place)
        is_dynamos = examples.BY_DYNAMO in node.meta or node.target is operator.setitem  # that has no value
        found = effects.of(node, autocast, bool(is_torchs and has_tensor and is_dynamos))
        if call and found.is_matmul and few_products.accepts(node, call):
            return found._replace(has_few_products=True)
        # `requires_grad_` and its kin change a tensor without calling an ATen op.
        is_changing = call and call.is_in_place and not found.writes and found.returns is not None
        return found._replace(writes=found.aliases) if is_changing else found

    def _is_pure(self, node: Node) -> bool:
        if not node.op.startswith("call") or node.meta.get(IS_PURE) or _is_size(node):
            return True
        if call := self.calls.get(node):
            return call.name not in _WATCHING and examples.of(node) is not None
        is_known = isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "gemsgen")
        is_functional = (is_known or examples.BY_AUTOGRAD in node.meta) and examples.has_tensors(node)
        return is_functional or node.target is torch._C._log_api_usage_once

    def _sort(self, node: Node) -> None:
        found = self.effects[node]
        if node in self.together or not (examples.has_tensors(node) or (found.writes and found.ops)):
            return
        reason = self._obstacle(node)
        if found.aliases and not found.writes:
            is_item = isinstance(examples.of(source := node.all_input_nodes[0]), tuple | list)
            if not reason and (source in self.views or not is_item):
                self.views.add(node)
        elif found.is_matmul:
            self.left_out[node] = "it is a matmul"
            self.products += [node] if not reason and self.calls[node].name in _PRODUCTS else []
        elif reason:
            self.left_out[node] = reason
        elif torch.is_tensor(examples.of(node)):
            self.computing.append(node)
        elif all(each.target is operator.getitem and type(each.args[1]) is int for each in node.users):
            self.computing.append(node)
            self.together |= dict.fromkeys(group := [node, *node.users], group)
        else:
            self.left_out[node] = "its several results are used as a whole"

    def _obstacle(self, node: Node) -> str | None:
        call, inputs = self.calls.get(node), examples.tensor_inputs(node)
        if (
            not call
            or "._" in call.namespace
            or not (call.namespace == "operator" or has_function(call.name))
        ):
            return "a formula has no such function"
        if call.namespace == "torch" and hasattr(torch.nn.functional, call.name) and _is_loss(call.name):
            return "its parameters are not those of the function in torch.nn.functional"
        values = [examples.of(each) for each in (node, *node.all_input_nodes)]
        if reason := examples.why_no_kernel(values):
            return reason
        if self._has_tangents:
            return "its graph uses forward-mode autograd"
        if node in self.barriers and node not in self.updating:
            return "it changes a tensor that other steps can see"
        device, *others = {tensor.device for tensor in examples.tensors_in(values)}
        if not inputs or others:
            return "it makes a tensor, or moves one to another device"
        if device.type not in self.devices:
            return f"no kernel can run on the {device.type} device"
        if not examples.element_count(node):
            return "it has no elements"
        if any(self.is_written_after(each, node) for each in {node, *inputs} - {*self.written_by(node)}):
            return "one of its tensors is later changed in place"  # which a backward pass could not read
        return None


def _is_size(node: Node) -> bool:
    """Whether the node only works out a number or a shape, without reading any tensor's elements."""
    value = examples.of(node)
    is_number = isinstance(value, (int, float, torch.Size, *examples.SYMBOLS))
    return is_number and not examples.depends_on_data(value)


def _entered(state: Autocast, *args: Any) -> Autocast:
    """The state of autocast inside `torch.autocast(*args)`."""
    device, dtype, is_on = (args + (None, True)[len(args) - 1 :])[:3]
    others = {key: value for key, value in state.items() if key != device}
    dtype = dtype or state.get(device) or torch.get_autocast_dtype(device)
    return others | ({device: dtype} if is_on else {})


def _is_loss(name: str) -> bool:
    return name.endswith("_loss") or name in ("binary_cross_entropy_with_logits", "kl_div")
