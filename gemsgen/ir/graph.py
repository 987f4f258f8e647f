"""The IR's graph: one DAG for what the host and the kernel compute, in which equal nodes are one object.

Host nodes are Python values, worked out once a call: scalars, options, and the *type* (dtype, shape and
strides) of each tensor step. Device nodes are what the kernel computes for each element.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple

from ..errors import Mistake, TooBig
from ..limits import MAX_BITS, MAX_NODES, MAX_WORK
from .dtypes import Kind
from .host_functions import LINEAR, OF_POSITIONS


class Code(Enum):
    """What a node does. The comments say what its `args` and its `value` are."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and slows down every look-up of a node

    # On the host
    PARAMETER = auto()  # value: its name
    CONSTANT = auto()  # value: a number, a string, None, a DType, or one of Python's number types
    CALL = auto()  # value: a Function of `host_functions.py`
    OPERATOR = auto()  # value: an Operator of `scalars.py`, for one arg or two
    ATTRIBUTE = auto()  # value: its name
    INDEX = auto()  # args: a tuple, and an index
    SLICE = auto()  # args: a tuple, and a start, a stop and a step
    TUPLE = auto()
    NOT = auto()
    AND = auto()  # the second arg is evaluated only if the first is true
    OR = auto()
    IS_NONE = auto()
    IS_SCALAR = auto()  # whether none of the args, which are parameters, is a tensor
    # On either side
    SELECT = auto()  # args: a host condition, and two arms of which one is evaluated
    # On the device
    # args: a tensor argument or a view of one. `conversions.py` adds the type to load it as, and as the value
    # any role that it is rounded for.
    LOAD = auto()
    SCALAR = auto()  # args: a host value, and the type that it is passed in
    CONVERT = auto()  # args: a value and a type; value: a Conversion. A half is not rounded.
    CAST = auto()  # args: a value, and a host dtype that it is rounded to
    # Rounds a half where eager does, although the formula has no cast: see `translate/halves.py`. args: as
    # for CAST; value: None for the result of a step, or the role of an operand
    ROUND = auto()
    BITCAST = auto()  # args: a value, the host dtype that its bits are read as, and its own dtype
    JOIN = auto()  # a cat or stack. args: its host layout, and its parts; value: whether they have one shape
    PRIMITIVE = auto()  # value: the Primitive
    MARK = auto()  # passes its arg on; value: a Mark, or the Override that holds an op's `grad` formulas
    # Reads the result of a reduction. args: its statistic or a view of that, and the terms of each of its
    # parts; value: the Reduction
    REDUCE = auto()
    # Picks elements by index. args: a LOAD or a REDUCE of a table, and an index for each picked dimension;
    # value: whether an index outside the table stops the kernel
    TAKE = auto()
    # A value that is written by index. args: the value, and an index for each picked dimension
    PLACE = auto()


class Mark(Enum):
    """Why no gradient flows through a MARK node."""

    DETACH = auto()  # the formula calls `detach`
    NO_DERIVATIVE = auto()  # autograd takes the result of this function for a constant
    OVERRIDDEN = auto()  # it is an argument whose gradient comes from the op's `grad` formula instead


class Conversion(NamedTuple):
    """The types between which a CONVERT node converts."""

    operand: Node
    step: Node


Bounds = tuple[Kind, Kind]  # the lowest and highest kind that a number or a dtype can be of
ANY: Bounds = (Kind.BOOL, Kind.COMPLEX)
BOOLEAN: Bounds = (Kind.BOOL, Kind.BOOL)
INTEGER: Bounds = (Kind.INTEGRAL, Kind.INTEGRAL)
FLOAT: Bounds = (Kind.FLOATING, Kind.FLOATING)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value of the graph. Equal nodes are the same object, and a node's `number` is above its args'."""

    number: int
    code: Code
    args: tuple[Node, ...]
    value: Any
    bounds: Bounds
    # The host type whose dtype a device node has. It is None for a host node, and for a load that is still in
    # the dtype that it is stored in.
    compute: Node | None

    @property
    def on_device(self) -> bool:
        return self.compute is not None or self.code is Code.LOAD

    @property
    def is_constant(self) -> bool:
        return self.code is Code.CONSTANT

    @property
    def is_literal(self) -> bool:
        """Whether the node is a constant number on the device, which a kernel's source can spell out."""
        return self.code is Code.SCALAR and self.args[0].is_constant


class Graph:
    """Makes and owns the nodes of one op. Asking twice for the same node gives the same object."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._work = 0

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[Node]:
        """Each node after its args."""
        return iter(self._nodes.values())

    def count_work(self) -> None:
        """Counts one step against `MAX_WORK`. Repeats count, as inlining can revisit the same few nodes."""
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

    def with_args(self, node: Node, args: Sequence[Node]) -> Node:
        """The same step on other args."""
        if tuple(args) == node.args:
            return node
        return self.node(node.code, *args, value=node.value, bounds=node.bounds, compute=node.compute)


def rewritten(
    graph: Graph, roots: Iterable[Node], rule: Callable[[Node, list[Node]], Node | None]
) -> dict[Node, Node]:
    """Rebuilds the device nodes under `roots`, args first, and maps each old node to its new one.

    `rule` is given a node and its new args. It returns a replacement, or None to keep the same step.
    """
    new: dict[Node, Node] = {}
    for node in device_nodes(roots):
        args = [new.get(arg, arg) for arg in node.args]
        new[node] = rule(node, args) or graph.with_args(node, args)
    return new


def either(a: Node, b: Node) -> Bounds:
    """Returns the bounds of a value that may be `a` or `b`."""
    return min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])


def base_of(source: Node) -> Node:
    """What a load reads, through any views: a parameter, a projection, or positions."""
    while source.code is not Code.PARAMETER and source.value not in (*OF_POSITIONS, LINEAR):
        source = source.args[1 if source.code is Code.SELECT else 0]
    return source


def argument_of(source: Node) -> str:
    """The name of the parameter or the projection that a load reads. It is "" for positions."""
    base = base_of(source)
    if base.value is LINEAR:
        return f"projection {base.args[-1].value}"
    return str(base.value) if base.code is Code.PARAMETER else ""


def arms(node: Node) -> Iterator[Node]:
    """Yields the nodes that a value can turn out to be, looking through any nested conditionals."""
    if node.code is not Code.SELECT:
        yield node
        return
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


def dependents(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """`sources`, and all among `nodes` that depend on them. Each of `nodes` has to follow its args."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def device_nodes(roots: Iterable[Node]) -> list[Node]:
    """Returns the nodes that a kernel computes for `roots`, each after its args."""
    return reachable(roots, attrgetter("on_device"))


def unreduced(roots: Iterable[Node]) -> list[Node]:
    """The same, without the reductions and what only their terms need."""
    return reachable(roots, lambda node: node.on_device and node.code is not Code.REDUCE)


def passed_on(node: Node) -> Node:
    """Looks through conversions and gradient marks to the node that computes the value."""
    while node.code in (Code.CONVERT, Code.MARK):
        node = node.args[0]
    return node
