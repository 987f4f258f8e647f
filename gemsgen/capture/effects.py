"""Asks torch what a step does: whether it writes to its inputs, shares their memory, or draws random numbers.

The step is run on fake tensors, as eager would run it, and the schemas of the ATen ops that it calls give the
answers. Dynamo's examples cannot give them, because a tracer has its own versions of some functions. Its
dropout makes a copy in evaluation, where eager's returns the input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import flop_registry

from ..spec.aliases import is_in_place
from . import examples

Autocast = Mapping[str, torch.dtype]  # for each type of device on which autocast is on
DEVICE_TYPES = ("cpu", "cuda")


class Effects(NamedTuple):
    """An input is given by its position among the node's `all_input_nodes`."""

    ops: tuple[OpOverload, ...] | None  # the ATen ops that the step calls, or None if it could not be run
    writes: frozenset[int] = frozenset()
    aliases: frozenset[int] = frozenset()  # the inputs whose memory a result shares
    returns: int | None = None  # the input that is itself the result
    casts: tuple[tuple[int, torch.dtype], ...] = ()  # the inputs that it only converts, with the new dtypes
    draws: bool = False
    has_few_products: bool = False  # it is a matmul or a convolution that `few_products.py` accepts

    @property
    def is_matmul(self) -> bool:
        """Whether arithmetic decides its time, and not memory, as for a convolution or for attention."""
        return not self.has_few_products and any(
            op.overloadpacket in flop_registry or op._opname.endswith("_mm") or "attention" in op._opname
            for op in self.ops or ()
        )


_known: dict[tuple[Any, str], Effects | None] = {}  # most steps are alike in every layer of a model


def of(node: Node, autocast: Autocast, can_run: bool) -> Effects:
    """Unless the node `can_run`, its effects are inferred from its schema and from the examples."""
    inputs = node.all_input_nodes
    values = list(map(examples.of, inputs))
    is_plain = all(map(examples.is_plain, examples.tensors_in([examples.of(node), values])))
    if not (can_run and is_plain) or examples.depends_on_data(values):
        return _inferred(node)
    spelled = map_arg((node.args, node.kwargs), lambda each: (inputs.index(each), "input"))
    key = node.target, repr((spelled, examples.looks(values), autocast))
    if key not in _known:
        _known[key] = _observed(node, autocast)
    return _known[key] or _inferred(node)


def run(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Calls the node's function or method."""
    args, keywords = map_arg(node.args, value_of), map_arg(node.kwargs, value_of)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **keywords)
    return node.target(*args, **keywords)


def current_autocast() -> Autocast:
    return {each: torch.get_autocast_dtype(each) for each in DEVICE_TYPES if torch.is_autocast_enabled(each)}


@contextmanager
def under(autocast: Autocast) -> Iterator[None]:
    now = current_autocast()
    with ExitStack() as stack:
        for device in (each for each in DEVICE_TYPES if autocast.get(each) != now.get(each)):
            stack.enter_context(torch.autocast(device, autocast.get(device), device in autocast))
        yield


class _Observer(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._inputs = inputs
        self.ops: list[OpOverload] = []
        self.written: set[int] = set()  # storages
        # For each input, the dtypes of its casts, and None for any other use.
        self.uses: dict[int, set[Any]] = {}
        self.draws = False

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _by_name(op, args, kwargs or {})
        # This knows more than the schema says, for example that batch norm writes to its running statistics.
        facts = torch._C._SchemaInfo(op._schema)
        facts.add_argument_values({name: each for name, each in given.items() if type(each) is bool})
        self.written |= examples.storages([each for name, each in given.items() if facts.is_mutable(name)])
        self.draws |= torch.Tag.nondeterministic_seeded in op.tags
        if op.namespace != "prim":  # a fake tensor is asked for its device in that way
            self.ops.append(op)
            dtype = given.get("dtype") if op is torch.ops.aten._to_copy.default else None
            read = set(map(id, examples.tensors_in(list(given.values()))))
            for index in (index for index, each in enumerate(self._inputs) if id(each) in read):
                self.uses.setdefault(index, set()).add(dtype)
        return op(*args, **kwargs or {})


def _observed(node: Node, autocast: Autocast) -> Effects | None:
    nodes, mode = node.all_input_nodes, _fake_mode()
    assert mode.shape_env is not None
    with _disable_current_modes(), mode, mode.shape_env.ignore_fresh_unbacked_symbols(), torch.no_grad():
        inputs = [examples.stand_in(examples.of(each)) for each in nodes]
        memory = list(map(examples.storages, inputs))
        try:
            with under(autocast), _Observer(inputs) as seen:
                result = run(node, dict(zip(nodes, inputs, strict=True)).__getitem__)
        except Exception:
            return None
    return Effects(
        tuple(seen.ops),
        writes=frozenset(index for index, own in enumerate(memory) if own & seen.written),
        aliases=frozenset(index for index, own in enumerate(memory) if own & examples.storages(result)),
        returns=next((index for index, each in enumerate(inputs) if each is result and memory[index]), None),
        casts=tuple((index, *own) for index, own in seen.uses.items() if len(own) == 1 and None not in own),
        draws=seen.draws,
    )


def _inferred(node: Node) -> Effects:
    inputs, own = node.all_input_nodes, examples.storages(examples.of(node))
    aliases = frozenset(i for i, each in enumerate(inputs) if own & examples.storages(examples.of(each)))
    if isinstance(op := node.target, OpOverload) and examples.BY_AUTOGRAD in node.meta:
        given, written = _by_name(op, node.args, node.kwargs), list[Node]()
        map_arg([given.get(each.name) for each in op._schema.arguments if each.is_write], written.append)
        draws = torch.Tag.nondeterministic_seeded in op.tags
        return Effects((op,), frozenset(map(inputs.index, written)), aliases, draws=draws)

    def may_be_written(each: Node) -> bool:
        """A call without a result is made for its effects. Most other writes count up a version."""
        tensors = examples.tensors_in(examples.of(each) if examples.BY_DYNAMO in each.meta else ())
        is_changing = examples.of(node) is None or is_in_place(
            getattr(node.target, "__name__", "").lstrip("_")
        )
        return any(is_changing or t.is_inference() or t._version for t in tensors)

    return Effects(None, frozenset(i for i, each in enumerate(inputs) if may_be_written(each)), aliases)


def _by_name(op: OpOverload, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | dict(keywords)


@cache
def _fake_mode() -> FakeTensorMode:
    """A mode apart from Dynamo's, so that running a step adds no guard to the user's graph."""
    return FakeTensorMode(shape_env=ShapeEnv())
