"""The intermediate form: one interned, frozen DAG for what the host and the kernel compute.

Host nodes are Python values, worked out once a call: scalars, options, and the *type* (dtype, shape
and strides) of each tensor step. Device nodes are what the kernel computes for each element.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter
from typing import Any

from ..errors import Mistake, TooBig
from ..limits import MAX_BITS, MAX_NODES, MAX_WORK
from .dtypes import Kind


class Code(Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python, and every node's key needs it

    # On the host
    PARAMETER = auto()  # value: its name
    CONSTANT = auto()  # value: a number, a string, None or a DType
    PYTHON = auto()  # value: a template such as "{0} + {1}" for the args
    NOT = auto()
    AND = auto()  # the second arg is evaluated only if the first is true
    OR = auto()
    IS_SCALAR = auto()  # whether none of the args, which are parameters, is a tensor
    # On either side
    SELECT = auto()  # args: a host condition, and two arms of which one is evaluated
    # On the device
    LOAD = auto()  # args: the host node of a tensor argument, or of a view of one
    SCALAR = auto()  # args: a host value, and the compute type that it is passed in
    CONVERT = auto()  # args: a value, and a compute type; a half is not rounded
    CAST = auto()  # args: a value, and a host dtype that it is rounded to
    BITCAST = auto()  # args: a value, the host dtype that its bits are read as, and its own
    JOIN = auto()  # args: the host layout of a cat, and its parts; none is left in a Program
    PRIMITIVE = auto()  # value: the Primitive
    MARK = auto()  # its arg, unchanged; value: a Mark, or an op's own rule for its gradient


class Mark(Enum):
    """Where no gradient flows."""

    DETACH = auto()  # the formula says so
    OVERRIDDEN = auto()  # an argument whose gradient the op's `grad` gives instead


Bounds = tuple[Kind, Kind]  # the lowest and highest kind that a number or a dtype can be of
ANY: Bounds = (Kind.BOOL, Kind.COMPLEX)
BOOLEAN: Bounds = (Kind.BOOL, Kind.BOOL)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Equal nodes are the same object. `number` puts each node after its args."""

    number: int
    code: Code
    args: tuple[Node, ...]
    value: Any
    bounds: Bounds
    compute: Node | None  # the host type whose compute dtype a device value has; None for a load

    @property
    def on_device(self) -> bool:
        return self.compute is not None or self.code is Code.LOAD

    @property
    def is_constant(self) -> bool:
        return self.code is Code.CONSTANT


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._work = 0

    def __iter__(self) -> Iterator[Node]:
        """Each node after its args."""
        return iter(self._nodes.values())

    def count_work(self) -> None:
        """Inlining can come to the same few nodes exponentially often, so their number is no bound."""
        self._work += 1
        if self._work > MAX_WORK:
            raise TooBig(
                f"the formula has over {MAX_WORK:,} steps after inlining, with repeats; split the op"
            )

    def node(
        self,
        code: Code,
        *args: Node,
        value: Any = None,
        bounds: Bounds = ANY,
        compute: Node | None = None,
    ) -> Node:
        self.count_work()
        if type(value) is int and value.bit_length() > MAX_BITS:
            raise Mistake(f"this integer has over {MAX_BITS} bits; write it as a float")
        # In Python 1 == 1.0 == True and 0.0 == -0.0, but their reprs differ.
        key = (code, args, repr(value) if code is Code.CONSTANT else value, bounds, compute)
        if key not in self._nodes:
            if len(self._nodes) >= MAX_NODES:
                raise TooBig(f"the formula has over {MAX_NODES:,} steps after inlining; split the op")
            self._nodes[key] = Node(len(self._nodes), code, args, value, bounds, compute)
        return self._nodes[key]


@dataclass(frozen=True)
class Output:
    value: Node  # on the device
    type: Node  # on the host: the result that it is, or else a view of one, or None
    name: str = "out"
    piece_of: str = ""  # the name of that result, if the program's outputs are views


@dataclass(frozen=True)
class Check:
    """Either a host call that raises by itself, or a host condition on which to raise."""

    condition: Node
    call: Node | None = None
    exception: str = ""
    message: str = ""


@dataclass(frozen=True)
class Program:
    """One op, with every op that it calls inlined."""

    graph: Graph
    parameters: tuple[str, ...]
    outputs: tuple[Output, ...]
    results: Mapping[str, Node]  # the types of the tensors that a call gives
    # With `terms` each output's value has that type's shape, and is summed down to its own type's.
    terms: Node | None
    averages: Node | None  # whether each sum is divided by the number of its terms
    draws: Node | None  # if it has random numbers: a test of plain options, false where it needs none
    checks: tuple[Check, ...]
    given: frozenset[Node]  # operands that every call has, so that no condition need guard them
    names: Mapping[Node, str]  # the formula's own locals
    hints: Mapping[Node, str]  # names to use if a node needs one

    @property
    def returns(self) -> bool:
        """Whether the kernel leaves it to the schedule to sum its values, or to lay them side by side."""
        return self.terms is not None or bool(self.outputs[0].piece_of)


def rewritten(
    graph: Graph, roots: Iterable[Node], rule: Callable[[Node, list[Node]], Node | None]
) -> dict[Node, Node]:
    """What each device node becomes. `rule` is given its new args, and returns None to keep it."""
    new: dict[Node, Node] = {}
    for node in device_nodes(roots):
        args = [new.get(arg, arg) for arg in node.args]
        new[node] = rule(node, args) or graph.node(
            node.code, *args, value=node.value, bounds=node.bounds, compute=node.compute
        )
    return new


def argument_of(source: Node) -> str:
    """The parameter that a load reads, through any views."""
    while source.code is not Code.PARAMETER:
        source = source.args[0]
    return str(source.value)


def arms(node: Node) -> Iterator[Node]:
    """What a host node can turn out to be, through any conditionals."""
    seen, pending = set(), [node]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node.code is Code.SELECT:
                pending += node.args[1:]
            else:
                yield node


def reachable(roots: Iterable[Node], through: Callable[[Node], bool] | None = None) -> list[Node]:
    """`roots` and all that they depend on, each after its args. Only nodes that pass `through` count."""
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in seen and (through is None or through(node)):
            seen.add(node)
            pending.extend(node.args)
    return sorted(seen, key=lambda node: node.number)


def device_nodes(roots: Iterable[Node]) -> list[Node]:
    """Those of `reachable` that a kernel computes."""
    return reachable(roots, attrgetter("on_device"))
