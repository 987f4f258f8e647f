"""The names of the function that is being read, and the statements that reading it has produced so far."""

from __future__ import annotations

import ast
import itertools
import keyword
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...errors import Mistake, Origin, TooBig, Unsupported
from ...limits import MAX_WORK
from ..contexts import within
from ..in_place import changed_name
from ..listing import Listing, Located, Source
from ..syntax import BARE_CONSTANTS, NAMESPACES
from .constants import UNKNOWN, folded
from .meanings import Function, Lookup, Meaning

T = TypeVar("T")
N = TypeVar("N", bound=Located)


@dataclass
class Frame:
    """One call of a function, or the top level of a formula."""

    source: Source
    offset: int  # of the source in the listing
    outer: Lookup
    function: Function | None = None
    own: frozenset[str] = frozenset()  # the function's locals, which hide the outer names even while unset
    names: dict[str, Meaning] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # the formula's name for each of its locals

    def lookup(self, name: str) -> Meaning | None:
        if name not in self.names and name in self.own:
            raise Mistake(f"{name} is read before it is assigned")
        return self.names[name] if name in self.names else self.outer(name)

    def placed(self, new: N, old: Located) -> N:
        """Gives a new node the position that a node of this frame's source has in the listing."""
        new.lineno, new.col_offset = old.lineno + self.offset, old.col_offset
        new.end_lineno, new.end_col_offset = (old.end_lineno or old.lineno) + self.offset, old.end_col_offset
        return new


@dataclass(frozen=True)
class PythonSource:
    """The text that a formula was read from, for the validator to run as Python."""

    statements: Sequence[ast.stmt]
    target: str  # the `function` or `Class.method` among them, or "" if the statements are the formula
    read: Collection[ast.AST]  # the statements and expressions that the reader has taken
    attributes: Mapping[tuple[str, ...], str]  # for each path after `self`, the parameter that it became


class Draft:
    """The formula that is being written."""

    def __init__(self, origin: Origin) -> None:
        self.listing = Listing(origin)
        self.statements: list[ast.stmt] = []
        self.taken: set[str] = set()
        self.written_as: dict[str, str] = {}  # the source's name for each variable that has another
        self.is_number: dict[str, bool] = {}  # whether all that a variable has been given are Python numbers
        self.conditions = 0  # how many conditions that only a call can decide are round the current place
        self.has_update = False  # the statement being read has already changed a tensor in place
        self.in_use: set[str] = set()  # the variables that this statement has read so far
        # Gives the value that an expression has in the call that is being compiled, if there is such a call.
        self.ask: Callable[[ast.expr], Any] = lambda _: UNKNOWN
        self.has_call = False  # the draft is for a decorated function's call, which gets lists and tuples
        self.asks_conditions = False  # every condition is settled by asking, so only one arm is read
        self.asks_identities = False  # so is whether two values are one tensor, which then gets one variable
        self.has_open_identity = False  # such a question had no answer, so a cast may still return its tensor
        self._constants: dict[str, Any] = {}  # the variables that hold the same number in every call
        # For each block that is being read: the statements before it, and the context of a `with`.
        self._enclosing: list[tuple[list[ast.stmt], str]] = []
        self.attributes: dict[tuple[str, ...], str] = {}  # as in `PythonSource`
        self._read: set[ast.AST] = set()
        self._work = 0

    def settled(self, node: ast.expr) -> Any:
        """The Python value of an expression at this place, or UNKNOWN."""
        value = folded(node, self._constants)
        return self.ask(node) if value is UNKNOWN and not self.conditions else value

    def so_far(self, *last: ast.stmt) -> list[ast.stmt]:
        """All the statements before this place, and then `last`, inside the contexts that hold here."""
        statements = [*self.statements, *last]
        for before, context in reversed(self._enclosing):
            statements = [*before, *([within(context, statements)] if context else statements)]
        return statements

    def fresh(self, *wishes: str) -> str:
        """Takes the first of these names that is free, or else the last with a number."""
        names = [_usable(wish) for wish in wishes]
        numbered = (f"{names[-1]}_{number}" for number in itertools.count(2))
        reserved = (*NAMESPACES, *BARE_CONSTANTS, "out")
        name = next(n for n in itertools.chain(names, numbered) if n not in self.taken and n not in reserved)
        self.taken.add(name)
        self.written_as[name] = wishes[-1]
        return name

    def note_assignment(self, name: str, value: ast.expr) -> None:
        plain = (ast.BinOp, ast.UnaryOp, ast.Constant, ast.operator, ast.unaryop, ast.expr_context)
        nodes = (node for node in ast.walk(value) if not isinstance(node, plain))
        is_number = all(isinstance(node, ast.Name) and self.is_number.get(node.id) for node in nodes)
        self.is_number[name] = is_number and self.is_number.get(name, True)
        self._constants[name] = UNKNOWN if self.conditions else folded(value, self._constants)

    def conditional(self, read: Callable[[], T]) -> tuple[list[ast.stmt], T]:
        """Reads one arm of a condition, and returns its statements apart from the others."""
        self.conditions += 1
        found = self.nested(read)
        self.conditions -= 1
        return found

    def nested(self, read: Callable[[], T], context: str = "") -> tuple[list[ast.stmt], T]:
        """Reads a block, and returns its statements apart from the others."""
        self._enclosing.append((self.statements, context))
        self.statements = []
        result = read()
        inner, self.statements = self.statements, self._enclosing.pop()[0]
        return inner, result

    def refusal(self, message: str) -> Mistake:
        """The mistake for a kind of statement or expression that no formula can have."""
        return Mistake(message) if self.conditions else Unsupported(message)

    def source(self, statements: Sequence[ast.stmt], target: str = "") -> PythonSource:
        return PythonSource(statements, target, self._read, self.attributes)

    def note_read(self, node: ast.AST) -> None:
        self._read.add(node)
        self._work += 1
        if self._work > MAX_WORK:
            raise TooBig(f"the formula has over {MAX_WORK:,} steps after inlining; split the op")


def _usable(wish: str) -> str:
    name = "".join(each if each.isalnum() else "_" for each in wish).strip("_")
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"value_{name}".strip("_")


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yields the nodes under the roots, but not those inside a nested function."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for root in nodes for node in ast.walk(root) if isinstance(node, ast.Name)}


def assigned_names(roots: Iterable[ast.AST]) -> set[str]:
    nodes = list(own_nodes(roots))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return names | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


def changed_names(roots: Iterable[ast.AST]) -> set[str]:
    """The names whose tensors are changed in place."""
    return {name for node in own_nodes(roots) if (name := changed_name(node))}


def parameters_of(node: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
    """All of a function's parameters, in the order in which it declares them."""
    given = node.args
    return list(filter(None, [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]))


def defaults_of(node: ast.FunctionDef | ast.Lambda) -> dict[str, ast.expr]:
    given = node.args
    pairs = [
        *zip([*given.posonlyargs, *given.args][::-1], given.defaults[::-1], strict=False),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    return {parameter.arg: default for parameter, default in pairs if default}


def body_of(node: ast.FunctionDef | ast.Lambda) -> list[ast.stmt]:
    if isinstance(node, ast.Lambda):
        return [ast.copy_location(ast.Return(node.body), node.body)]
    return node.body
