"""Turns nodes into statements, and gathers those that need the same option under one `if`.

This serves the kernels and the host code alike, and knows nothing of how either is spelled.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..ir.conditions import Guard, Path, are_compatible, extended, for_arg, implies, is_within, loosened
from ..ir.graph import Code, Node
from ..ir.program import Check
from .terms import NO_VALUE, Brackets, Cases, Expression, Guarded, Template, Term, Tests, Variable
from .variables import Variables


@dataclass(eq=False)
class Statement:
    """An assignment or a check, which runs only where `path` holds."""

    path: Path
    tests: tuple[Variable | Expression, ...]  # the condition of each test of the path
    needs: list[Statement]  # the statements that have to come before this one
    target: Variable | None = None
    value: Term | None = None
    check: Check | None = None


@dataclass
class Branch:
    """An `if` statement. Either arm may be empty."""

    test: Variable | Expression
    then: list[Statement | Branch] = field(default_factory=list)
    otherwise: list[Statement | Branch] = field(default_factory=list)


Block = list[Statement | Branch]


class Sequencer:
    """Lists a function's statements, so that each variable is assigned when it is first needed."""

    def __init__(
        self,
        guards: Mapping[Node, Guard],
        chosen: Variables,
        is_leaf: Callable[[Node], bool],
        outer: Mapping[Node, Variable] | None = None,
    ) -> None:
        """`chosen` holds the nodes that get a variable, and `outer` an enclosing function's variables."""
        self._guards, self._chosen, self._is_leaf, self._outer = guards, chosen, is_leaf, outer or {}
        self._assigned: dict[Node, list[tuple[Path, list[Statement]]]] = defaultdict(list)
        self._last_check: list[Statement] = []
        self.variables: dict[Node, Variable] = {}
        self.statements: list[Statement] = []

    def term(
        self, node: Node, path: Path = (), needs: list[Statement] | None = None
    ) -> Variable | Expression:
        """Returns the node as a variable or an expression where `path` holds, and assigns what that needs.

        The statements that it reads are added to `needs`.
        """
        needs = [] if needs is None else needs
        if node in self._outer:
            return self._outer[node]
        if node not in self._chosen.nodes:
            return self._expression(node, path, needs)
        statements = next((found for own, found in self._assigned[node] if is_within(path, own)), None)
        if statements is None:
            # Assign it under a wider path of its guard, so that one statement serves its other uses too.
            widest = next((own for own in self._guards[node] if is_within(path, own)), path)
            statements = self._assign(self.variables.setdefault(node, Variable(node)), node, widest)
            self._assigned[node].append((widest, statements))
        needs += [each for each in statements if are_compatible(each.path, path)]
        return self.variables[node]

    def filled(
        self, template: Template | Term, path: Path = (), needs: list[Statement] | None = None
    ) -> Term:
        """Does what `term` does for each node of a template."""
        if isinstance(template, Node):
            return self.term(template, path, needs)
        if isinstance(template, Brackets):
            return replace(template, items=tuple(self.filled(each, path, needs) for each in template.items))
        if not isinstance(template, Guarded):
            return template
        guard, node = template.guard, template.value
        known = self._guards.get(node, ()) if isinstance(node, Node) and not node.is_literal else ()
        if any(is_within(path, own) for own in (*guard, *known * template.is_plain_if_known)):
            return self.filled(template.value, path, needs)
        cases: dict[Term, tuple[Tests, ...]] = {}
        for inner in (paths := tuple(each for own in guard for each in extended(path, own))):
            depths = range(len(path), len(inner))
            tests = tuple(
                (self.term(inner[depth][0], inner[:depth], needs), inner[depth][1]) for depth in depths
            )
            value = self.filled(template.value, inner, needs)
            cases[value] = (*cases.get(value, ()), tests)
        if len(cases) == 1 and implies((path,), guard):
            return next(iter(cases))
        return Cases(tuple(cases.items()), template.otherwise, paths)

    def check(self, check: Check) -> None:
        """Adds a check. No statement that is added later can be moved above it."""
        statement = self._statement(check.path, check.call)
        statement.check = check
        self._last_check = [statement]
        if isinstance(statement.value, Variable):  # the call was made when the variable was assigned
            self._last_check = self.statements.pop().needs

    def _assign(self, target: Variable, node: Node, path: Path) -> list[Statement]:
        if node not in self._chosen.branching:
            statement = self._statement(path, node, is_definition=node is target.node)
            statement.target = target
            return [statement]
        statements = []
        for position in (1, 2):
            arm = node.args[position]
            for inner in for_arg(node, position, (path,)):
                if arm in self._chosen.nodes:
                    statements.append(self._statement(inner, arm))
                    statements[-1].target = target
                else:
                    statements += self._assign(target, arm, inner)
        return statements

    def _statement(self, path: Path, node: Node | None, is_definition: bool = False) -> Statement:
        needs = list(self._last_check)
        tests = tuple(self.term(condition, path[:depth], needs) for depth, (condition, _) in enumerate(path))
        value = (self._expression if is_definition else self.term)(node, path, needs) if node else None
        self.statements.append(Statement(path, tests, needs, value=value))
        return self.statements[-1]

    def _expression(self, node: Node, path: Path, needs: list[Statement]) -> Variable | Expression:
        if self._is_leaf(node):
            return Expression(node)
        if node.code is Code.REDUCE:
            parts = zip(node.value.parts, node.args[1:], strict=True)
            terms = (
                Guarded(loosened(part.when), each, NO_VALUE, is_plain_if_known=True) for part, each in parts
            )
            return Expression(node, tuple(self.filled(each, path, needs) for each in terms))
        paths = [for_arg(node, position, (path,)) for position in range(len(node.args))]
        if not all(paths):  # the path has already decided this conditional
            taken = max(position for position, each in enumerate(paths) if each)
            return self.term(node.args[taken], path, needs)
        return Expression(
            node, tuple(self.term(arg, each[0], needs) for arg, each in zip(node.args, paths, strict=True))
        )


def arranged(statements: Sequence[Statement], depth: int = 0) -> Block:
    """Moves each statement up as far as its needs allow, so that it joins any earlier `if` on its condition.

    The block is built as runs of plain statements with one `if` after each. Run k is at place 2k, and
    the `if` after it at place 2k + 1.
    """
    runs: list[list[Statement]] = [[]]
    branches: list[list[Statement]] = []
    branch_places: dict[Node, list[int]] = defaultdict(list)
    places: dict[Statement, int] = {}
    for statement in statements:
        earliest = max((places.get(each, 0) for each in statement.needs), default=0)
        if len(statement.path) == depth:
            places[statement] = earliest + earliest % 2
            runs[places[statement] // 2].append(statement)
            continue
        same = branch_places[statement.path[depth][0]]
        if not same or same[-1] < earliest:
            same.append(2 * len(branches) + 1)
            branches.append([])
            runs.append([])
        places[statement] = same[bisect_left(same, earliest)]
        branches[places[statement] // 2].append(statement)
    block: Block = list(runs[0])
    for inside, run in zip(branches, runs[1:], strict=True):
        arms = ([each for each in inside if each.path[depth][1] is taken] for taken in (True, False))
        block += [Branch(inside[0].tests[depth], *(arranged(arm, depth + 1) for arm in arms)), *run]
    return block


def in_order(block: Block) -> Iterator[Statement]:
    for item in block:
        if isinstance(item, Branch):
            yield from in_order([*item.then, *item.otherwise])
        else:
            yield item
