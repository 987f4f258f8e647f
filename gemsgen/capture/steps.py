"""Sorts a graph's nodes into views, steps that compute, and barriers that no region can cross."""

from __future__ import annotations

import inspect
import operator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..live.objects import library_paths
from ..spec.in_place import is_in_place
from ..translate.callees import has_function
from . import examples

_OPERATORS = "add and_ floordiv lshift mod mul or_ pow rshift sub truediv xor".split()
_IN_PLACE_OPERATORS = {
    getattr(operator, f"i{name.strip('_')}"): getattr(operator, name) for name in _OPERATORS
}
_WATCHING = ("backward", "register_hook", "retain_grad")  # methods that need a tensor's whole gradient
_UPDATING = ("batch_norm", "instance_norm")  # these write to their running statistics
_PRODUCTS = ("linear", "matmul")
_IGNORED = ("_stacklevel", "inplace")


class Call(NamedTuple):
    """A node as a call that changes nothing in place."""

    space: str  # "method", "operator", "torch", "F", or another of torch's modules
    name: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    is_in_place: bool = False  # the node itself writes the result to its first argument


def call_of(node: Node) -> Call | None:
    """Returns None for a node that is no call of one of torch's functions, methods or operators."""
    target, args, keywords = node.target, node.args, dict(node.kwargs)
    if node.op == "call_method" and isinstance(target, str):
        return Call("method", target.removesuffix("_"), args, keywords, is_in_place(target))
    if node.op != "call_function" or isinstance(target, str):
        return None
    if target is getattr or getattr(target, "__module__", "") == "_operator":
        plain = _IN_PLACE_OPERATORS.get(target, target)
        return Call(
            "operator", plain.__name__, args, keywords, plain is not target or target is operator.setitem
        )
    path = library_paths().get(id(getattr(target, "__code__", target)), "")
    if not path and inspect.isbuiltin(target) and torch.is_tensor(examples.of(node)):
        path = f"{target.__module__}.{target.__name__}"  # what a function such as `F.pad` calls
    space, _, name = path.replace("torch.nn.functional", "F").rpartition(".")
    if not path.startswith("torch"):
        return None
    is_changing = is_in_place(name)
    if inspect.isfunction(target) and "args" not in (signature := _signature(target)).parameters:
        given = signature.bind(*args, **keywords).arguments
        is_changing |= bool(given.get("inplace"))
        required = [key for key, each in signature.parameters.items() if each.default is each.empty]
        args = tuple(given[key] for key in required if key in given)
        keywords = {
            key: value
            for key, value in given.items()
            if key not in (*required, *_IGNORED) and repr(value) != repr(signature.parameters[key].default)
        }
    return Call(space, name.removesuffix("_"), args, keywords, is_changing)


_signature = cache(inspect.signature)


class Steps:
    """The facts about one graph that decide which nodes a region can hold."""

    def __init__(self, graph: Graph) -> None:
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.calls = {node: call for node in graph.nodes if (call := call_of(node))}
        self.views: set[Node] = set()  # the nodes that only give another look at their input's memory
        self.computing: list[Node] = []  # the nodes that a formula seems able to compute
        self.products: list[Node] = []  # the matmuls, which a formula can hold if it reduces them
        self.left_out: dict[Node, str] = {}  # why it cannot compute some others
        self.stretch: dict[Node, int] = {}  # how many barriers come before each node
        self.autocast: dict[Node, dict[str, torch.dtype]] = {}  # the devices on which it is on at each node
        self._temporary: set[Node] = set()  # the changes in place that nothing else can notice
        self._written: dict[int, int] = {}  # the position of the last other write to each storage
        self._barriers: set[Node] = set()
        self._follow(graph)
        for node in self.calls:
            if node not in self._barriers and any(True for _ in examples.tensors_in(examples.of(node))):
                self._sort(node)

    def is_watched(self, node: Node) -> bool:
        """Whether code outside the graph may see this very tensor, and so its whole gradient."""
        return examples.needs_gradient(node) and any(
            user.op == "output" or user in self._barriers or (user in self.views and self.is_watched(user))
            for user in node.users
        )

    def is_exposed(self, node: Node) -> bool:
        """Whether a barrier gets the node's memory, and so may change it."""
        memory = examples.memory_of(node)
        return any(memory & examples.memory_of(each) for b in self._barriers for each in b.all_input_nodes)

    def _follow(self, graph: Graph) -> None:
        """Goes through the nodes in order, for all that one of them can do to the later ones."""
        devices = ("cpu", "cuda")
        states = [
            {each: torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)}
        ]
        for node in graph.nodes:
            name = getattr(node.target, "__name__", "")
            if name == "_enter_autocast":
                states.append(_entered(states[-1], *node.args))
            elif name == "_exit_autocast" and states[1:]:
                states.pop()
            written = self._writes(node)
            if written and self._is_temporary(node):
                self._temporary.add(node)
            elif written or not self._is_pure(node):
                self._barriers.add(node)
                self._written |= {
                    key: self.position[node] for each in written for key in examples.memory_of(each)
                }
            self.stretch[node], self.autocast[node] = len(self._barriers), states[-1]

    def _writes(self, node: Node) -> list[Node]:
        call, schema = self.calls.get(node), getattr(node.target, "_schema", None)
        found: list[Node] = []
        torch.fx.map_arg(node.kwargs.get("out"), found.append)
        if call and call.is_in_place:
            torch.fx.map_arg(node.args[:1], found.append)
        elif call and call.name in _UPDATING:
            found += [each for each in examples.tensor_inputs(node)[1:] if not examples.needs_gradient(each)]
        elif (schema and schema.is_mutable) or is_in_place(getattr(node.target, "__name__", "")) and not call:
            found += node.all_input_nodes
        return [each for each in found if examples.memory_of(each)]

    def _is_temporary(self, node: Node) -> bool:
        """Whether the node writes to a new tensor that nothing else reads, as `out += identity` does."""
        call = self.calls.get(node)
        target = call.args[0] if call and call.is_in_place and call.name != "setitem" and call.args else None
        if not isinstance(target, Node) or target not in self.calls or len(target.users) > 1:
            return False
        return target in self._temporary or not _is_view(target)

    def _is_pure(self, node: Node) -> bool:
        if node.op in ("placeholder", "get_attr", "output") or node.meta.get("is_pure"):
            return True
        if call := self.calls.get(node):
            return call.name not in _WATCHING and examples.of(node) is not None
        is_number = isinstance(examples.of(node), (int, float, torch.Size, *examples.SYMBOLS))
        return is_number or node.target is torch._C._log_api_usage_once

    def _sort(self, node: Node) -> None:
        if reason := self._obstacle(node):
            self.left_out[node] = reason
        elif node not in self._temporary and _is_view(node):
            self.views.add(node)
        elif self.calls[node].name in _PRODUCTS:
            self.products.append(node)
            self.left_out[node] = "it is a matmul"
        elif not torch.is_tensor(examples.of(node)):
            self.left_out[node] = "it has several results"
        else:
            self.computing.append(node)

    def _obstacle(self, node: Node) -> str | None:
        call, inputs = self.calls[node], examples.tensor_inputs(node)
        if "._" in call.space or not (call.space == "operator" or has_function(call.name)):
            return "a formula has no such function"
        if call.space == "torch" and hasattr(torch.nn.functional, call.name) and _is_loss(call.name):
            return "its parameters are not those of the function in torch.nn.functional"
        values = [examples.of(each) for each in (node, *node.all_input_nodes)]
        if reason := examples.why_no_kernel(values):
            return reason
        if not inputs or len({tensor.device for tensor in examples.tensors_in(values)}) > 1:
            return "it makes a tensor, or moves one to another device"
        if not examples.element_count(node):
            return "it has no elements"
        last_writes = (
            self._written.get(key, 0) for each in (node, *inputs) for key in examples.memory_of(each)
        )
        if max(last_writes) > self.position[node]:
            return "one of its tensors is later changed in place"  # which a backward pass could not read
        if call.name == "gather" and examples.element_count(node) * 8 > examples.element_count(inputs[0]):
            return "it picks many elements of each row, and a kernel would go over the row for each"
        return None


def _entered(state: dict[str, torch.dtype], *args: Any) -> dict[str, torch.dtype]:
    """The state of autocast inside `torch.autocast(*args)`."""
    device, dtype, is_on = (args + (None, True)[len(args) - 1 :])[:3]
    others = {key: value for key, value in state.items() if key != device}
    return others | ({device: dtype or torch.get_autocast_dtype(device)} if is_on else {})


def _is_view(node: Node) -> bool:
    own = examples.memory_of(node)
    return any(own & examples.memory_of(each) for each in node.all_input_nodes)


def _is_loss(name: str) -> bool:
    return name.endswith("_loss") or name in ("binary_cross_entropy_with_logits", "kl_div")
