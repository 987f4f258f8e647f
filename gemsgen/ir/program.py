"""One op in the IR: its two kernels, and what the host does before it launches them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from . import projections
from .conditions import ALWAYS, Guard, Path, guards
from .graph import Code, Graph, Node, device_nodes
from .host_functions import DTYPE_OF, ISINSTANCE
from .types import Types

KEY = "_key"  # the hidden last parameter of an op that draws random numbers: their Philox key
AUTOCAST = "_autocast"  # and that of an op with a function that autocast covers: how autocast is set


def imaginary(parameter: str) -> str:
    """The name of the hidden parameter that holds the imaginary part of one of `Program.pairs`."""
    return f"_{parameter}_imag"


class Part(NamedTuple):
    """The terms of a reduction, or those that one part of a cat gives it, or one use of a statistic."""

    terms: Node  # their type
    view: Node | None = None  # the view of the statistic that they go to, or None if that is all of it
    cuts: tuple[Node, ...] = ()  # the views that select its place: those of a part of a cat, or a table
    when: Guard = ALWAYS
    # The derivative of the statistic by each term, where that is not 1. For "stored": whether a later part
    # replaces the term.
    slope: Node | None = None


class Reduction(NamedTuple):
    """The `value` of a REDUCE node."""

    combine: str  # see `runtime/schedules/combining.py`
    statistic: Node  # the type of its result
    parts: tuple[Part, ...]
    dims: Node | None = None
    peak: Node | None = None  # for "sum_exp" of `x - peak`: the statistic that is the maximum of `x`
    along: Node | None = None  # for a scan or a top-k: the positions along its dimension
    is_reversed: Node | None = None  # the condition that a scan starts at the end, or a top-k at the smallest


@dataclass(frozen=True)
class Piece:
    """One of the values that a kernel returns. It fills a whole result, or one part of a cat."""

    value: Node
    view: Node | None = None  # the view of the result that it fills, or None if it fills all of it
    when: Guard = ALWAYS  # the options under which the result has this piece
    terms: Node | None = None  # in an op with reductions: the value's type before it is reduced
    # The calls that can use the value. For a gradient, these also pass the argument, if that is optional.
    needed: Guard = field(default=ALWAYS, compare=False)


@dataclass(frozen=True)
class Result:
    """One tensor that a kernel computes: an output of the op, the gradient of an argument, or a statistic."""

    name: str
    type: Node  # for a gradient, the argument that it is the gradient of
    pieces: tuple[Piece, ...]  # empty for the gradient of an argument that no result depends on
    reduction: Reduction | None = None  # for a statistic
    when: Guard = ALWAYS  # the options under which a statistic, or the gradient of a projection, exists


@dataclass(frozen=True)
class Kernel:
    results: tuple[Result, ...]
    # For the gradients of an op without reductions: the type of all the values before they are summed.
    terms: Node | None = None
    statistics: tuple[Result, ...] = ()  # `statistics.py` adds these, once the kernel is simplified

    @property
    def has_cat(self) -> bool:
        """Whether a result of this forward kernel is a cat, even one of a single tensor."""
        return any(piece.view for result in self.results for piece in result.pieces)

    @property
    def reduces(self) -> bool:
        """Whether a statistic combines terms, and is not only a value that goes through memory."""
        return any(each.reduction and each.reduction.combine != "stored" for each in self.statistics)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for result in (*self.results, *self.statistics) for piece in result.pieces]

    @property
    def values(self) -> list[Node]:
        return [piece.value for piece in self.pieces]

    @property
    def result_values(self) -> list[Node]:
        """The values without those of the statistics."""
        return [piece.value for result in self.results for piece in result.pieces]

    @property
    def roots(self) -> list[tuple[Node, Guard]]:
        return [(piece.value, piece.needed) for piece in self.pieces]

    def rewritten(self, new: Mapping[Node, Node]) -> Kernel:
        def result(old: Result) -> Result:
            return replace(old, pieces=tuple(replace(piece, value=new[piece.value]) for piece in old.pieces))

        return replace(self, results=tuple(map(result, self.results)))


@dataclass(frozen=True)
class Gradient:
    """What the runtime has to know of one result of the backward kernel."""

    of: str  # the name of the parameter that it is the gradient of
    reads: tuple[str, ...]  # the parameters whose elements it needs
    fed_by: tuple[int, ...]  # the positions of the incoming gradients that can reach it
    lacking: str  # a derivative that it needs and that is not implemented, if there is one
    reaches: tuple[Guard, ...]  # for each result: the calls in which the parameter reaches the result
    depends_on_options: bool  # whether options have a say in `reaches`
    same_as: str = ""  # an earlier parameter whose gradient has the same values


@dataclass(frozen=True)
class Backward:
    grads: tuple[Node, ...]  # the parameters for the incoming gradients: one for each forward value
    kernel: Kernel  # it has a result for each of `gradients`, and then one for each projection
    gradients: tuple[Gradient, ...]
    # The forward results that it reads, by their positions, each with the parameter that holds it.
    saved_results: Mapping[int, Node] = field(default_factory=dict)
    saved: tuple[int, ...] = ()  # the positions of the forward statistics that are worth saving for it

    @property
    def parameters(self) -> tuple[Node, ...]:
        """What it takes besides the op's own arguments and the saved statistics."""
        return (*self.grads, *self.saved_results.values())


@dataclass(frozen=True)
class Check:
    """A check that `bind` makes where `path` holds. It runs `call`, which may raise, or else it raises."""

    path: Path
    call: Node | None = None
    exception: str = ""
    message: str = ""
    # The graph's size when the check was made, which orders it among the nodes.
    position: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Names:
    """The names that generated code can give to nodes."""

    own: dict[Node, str] = field(default_factory=dict)  # the formula's locals, which always get a variable
    hints: dict[Node, str] = field(default_factory=dict)  # used only if the node needs a variable anyway
    gradient_of: dict[Node, Node] = field(default_factory=dict)  # the forward node of each gradient
    statistics: dict[Node, Node] = field(default_factory=dict)  # the first REDUCE node of each statistic
    rounded: dict[Node, Node] = field(default_factory=dict)  # the first value that is rounded to each dtype
    # The sum that each of a gradient's terms goes to.
    terms_of: dict[Node, Node] = field(default_factory=dict)
    # For a step that a view was moved down through: the formula's name from before, and that view.
    inherited: dict[Node, str] = field(default_factory=dict)
    views: dict[Node, Node] = field(default_factory=dict)

    _positions: dict[Node, int] = field(default_factory=dict)

    def position(self, node: Node) -> int:
        """Returns a node's place in the formula's order: the number that it had before any rewrite."""
        return self._positions.get(node, node.number)

    def of(self, node: Node) -> str:
        return self.own.get(node) or self.inherited.get(node) or self.hints.get(node, "")

    def follow(self, new: Mapping[Node, Node]) -> None:
        """Carries names and positions over a rewrite. If several nodes become one, the first name wins."""
        for node, rewritten in new.items():
            self._positions[rewritten] = min(self.position(rewritten), self.position(node))
        for names in (self.own, self.inherited, self.hints):
            for node, name in list(names.items()):
                names.setdefault(new.get(node, node), name)
        for owners in (self.gradient_of, self.terms_of, self.views):
            for node, owner in list(owners.items()):
                owners.setdefault(new.get(node, node), owner)

    def follow_view(self, new: Mapping[Node, Node], view: Node) -> None:
        """Gives each step the name that it had before a view was moved down through it."""
        for node, viewed in new.items():
            if viewed is not node and node.code not in (Code.LOAD, Code.JOIN):
                self.views.setdefault(viewed, view)
                if name := self.own.get(node) or self.inherited.get(node):
                    self.inherited.setdefault(viewed, name)
                elif node in self.hints:
                    self.hints.setdefault(viewed, self.hints[node])


class Choice(NamedTuple):
    """An option that chooses between two computations. Each side is a program with a graph of its own."""

    condition: Node
    first: Program  # for the calls in which the condition holds
    second: Program


@dataclass(frozen=True)
class Program:
    """One op, with every op that it calls inlined."""

    graph: Graph
    types: Types
    parameters: tuple[Node, ...]
    checks: tuple[Check, ...]
    forward: Kernel
    backward: Backward | None  # None if no result can be a float
    # A host condition that is false where a call needs no random key; None if no call does.
    draws: Node | None
    names: Names
    pairs: tuple[str, ...] = ()  # the parameters that are passed as a real and an imaginary part
    # The steps that round halves as eager does: the op in whose formula each stands, and its position among
    # that formula's nodes. It is None for one of torch's own functions, which is a single step.
    rounded: tuple[tuple[str, int], ...] | None = None
    choice: Choice | None = None

    @property
    def is_row_wise(self) -> bool:
        """Whether the op reduces along dimensions, and not only all of a tensor."""
        reductions = filter(None, (result.reduction for result in self.forward.statistics))
        return any(each.dims or each.along for each in reductions)

    @property
    def projects(self) -> bool:
        return bool(projections.loaded_by(device_nodes(self.forward.values)))

    @property
    def most_saved(self) -> int:
        """The most statistics that a call saves for its backward pass."""
        if self.choice:
            return max(self.choice.first.most_saved, self.choice.second.most_saved)
        return len(self.backward.saved) if self.backward else 0

    @property
    def autocasts(self) -> bool:
        return self.parameters[-1].value == AUTOCAST

    def shaped_by(self) -> set[str]:
        """The parameters whose values, and not only their types, can decide what tensors a call computes."""
        results = (*self.forward.results, *self.forward.statistics)
        types = (
            each for result in results for each in (result.type, *(piece.view for piece in result.pieces))
        )
        pending = [(each, False) for each in types if each]
        needed = guards(
            (value, ALWAYS) for result in self.forward.results for value in (p.value for p in result.pieces)
        )
        reductions = (guard for node, guard in needed.items() if node.code is Code.REDUCE)
        pending += [(test, True) for guard in reductions for path in guard for test, _ in path]
        seen = set(pending)
        while pending:
            node, by_value = pending.pop()
            by_type = node.code in (Code.IS_NONE, Code.IS_SCALAR) or node.value in (ISINSTANCE, DTYPE_OF)
            by_value = by_value and not by_type and not self.types.can_be_tensor(node)
            by_value |= node.code is Code.CALL and node.value.reads_shapes
            found = {
                (arg, by_value or (node.code is Code.SELECT and i == 0)) for i, arg in enumerate(node.args)
            }
            pending += found - seen
            seen |= found
        return {node.value for node, by_value in seen if by_value and node.code is Code.PARAMETER}

    @cached_property
    def certain_nodes(self) -> set[Node]:
        """The host nodes that every call evaluates on its way to the types of its results."""
        needed = guards((result.type, ALWAYS) for result in self.forward.results)
        return {node for node, guard in needed.items() if guard == ALWAYS}
