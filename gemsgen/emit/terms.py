"""The expressions of generated code, before their variables have names.

A *template* is an expression over nodes of the IR. `Sequencer.term` turns a template into a *term*, in which
each node has become a variable or an inline step. `Speller.text` then writes the term.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..ir.conditions import ALWAYS, Guard, Path, both, essential
from ..ir.graph import Node
from . import text
from .text import Text


@dataclass(eq=False)
class Variable:
    node: Node
    name: str = ""  # given once all the statements are in place


@dataclass(frozen=True)
class Expression:
    node: Node
    args: tuple[Term, ...] = ()  # none for a leaf, such as a parameter


@dataclass(frozen=True)
class Brackets:
    """A call, a tuple, a list or a dictionary. It is a template if its items are, and otherwise a term."""

    opening: str  # as in "Load(" or "["
    items: tuple[Template | Term, ...]
    labels: tuple[str, ...]  # the text before each item, as in "terms=" or ""
    closing: str


@dataclass(frozen=True)
class Guarded:
    """The template for a value that only some calls have."""

    guard: Guard
    value: Template
    otherwise: Text = Text("None")
    is_plain_if_known: bool = False  # the value is a node, and needs no test if it is computed anyway


@dataclass(frozen=True)
class Cases:
    """The term for a `Guarded`. Each case is a value, and the conditions of which one has to hold for it."""

    cases: tuple[tuple[Term, tuple[Tests, ...]], ...]
    otherwise: Text
    paths: Guard = field(compare=False)  # the conditions again, each with the tests that lead to the term


Template = Node | Text | Brackets | Guarded
Term = Variable | Expression | Text | Brackets | Cases
Tests = tuple[tuple[Variable | Expression, bool], ...]  # conditions, each with the value that it has to have

TRUE, FALSE = Text("True"), Text("False")
NO_VALUE = Text("()")  # what a body gives for a value that a call leaves out; Triton 3.6 cannot return None


def call(function: str, *args: Template, **keywords: Template) -> Brackets:
    labels = (*[""] * len(args), *(f"{key}=" for key in keywords))
    return Brackets(f"{function}(", (*args, *keywords.values()), labels, ")")


def sequence(brackets: str, items: Sequence[Template]) -> Brackets:
    """A tuple or a list, for `brackets` of "()" or "[]"."""
    return Brackets(brackets[0], tuple(items), ("",) * len(items), brackets[1])


def dictionary(entries: dict[str, Template], opening: str = "{") -> Brackets:
    return Brackets(opening, tuple(entries.values()), tuple(f"{text.quoted(key)}: " for key in entries), "}")


def truth(guard: Guard) -> Guarded:
    """The template for whether a guard holds."""
    return Guarded(guard, TRUE, FALSE)


def nodes_in(template: Template | Term, guard: Guard = ALWAYS) -> Iterator[tuple[Node, Guard]]:
    """Yields each node that a template evaluates, with the guard under which it does."""
    if isinstance(template, Node) and guard:
        yield template, guard
    elif isinstance(template, Brackets):
        for item in template.items:
            yield from nodes_in(item, guard)
    elif isinstance(template, Guarded):
        for path in (inner := both(guard, template.guard)):
            yield from ((condition, (path[:depth],)) for depth, (condition, _) in enumerate(path))
        yield from nodes_in(template.value, inner)


def walk(term: Template | Term) -> Iterator[Template | Term]:
    """Yields a term and all the terms inside it, but for the conditions of its cases."""
    pending = [term]
    while pending:
        yield (term := pending.pop())
        if isinstance(term, Cases):
            pending += (value for value, _ in term.cases)
        elif isinstance(term, Expression | Brackets):
            pending += reversed(term.args if isinstance(term, Expression) else term.items)


def paths_tested(term: Term) -> list[Path]:
    """The conditions of all the cases inside a term."""
    return [path for each in walk(term) if isinstance(each, Cases) for path in each.paths]


class Speller:
    """Writes terms. A subclass knows how a kernel or the host spells a step and a test."""

    def step(self, term: Expression) -> Text:
        raise NotImplementedError

    def conjunction(self, tests: Tests) -> Text:
        raise NotImplementedError

    def text(self, term: Template | Term) -> Text:
        match term:
            case Variable():
                return Text(term.name)
            case Expression():
                return self.step(term)
            case Brackets(opening="(", items=items):
                return text.tuple_of(list(map(self.text, items)))
            case Brackets():
                labelled = zip(term.labels, map(self.text, term.items), strict=True)
                return text.bracketed(
                    term.opening, (v.affixed(k) if k else v for k, v in labelled), term.closing
                )
            case Cases():
                return self._cases(term)
        assert isinstance(term, Text)
        return term

    def condition(self, tests: Tests) -> Text:
        """Joins the tests with `and`, but for any that follows from another, as `p != 2` from `p == 1`."""
        path = tuple((term.node, wanted) for term, wanted in tests)
        return self.conjunction(tuple(tests[position] for position in essential(path)))

    def _cases(self, term: Cases) -> Text:
        """Writes `a if ... else b if ... else None`, which gives the first case whose condition holds."""
        result = term.otherwise
        for value, conditions in reversed(term.cases):
            test = self._any_of(conditions)
            result = (
                test if (value, result) == (TRUE, FALSE) else text.conditional(test, self.text(value), result)
            )
        return result

    def _any_of(self, conditions: Sequence[Tests]) -> Text:
        """Writes the `or` of the conditions. `a or (not a and b)` is shortened to `a or b`."""
        failed: set[tuple[Node, bool]] = set()
        operands = []
        for tests in sorted(conditions, key=len):
            rest = tuple((term, wanted) for term, wanted in tests if (term.node, not wanted) not in failed)
            if not rest:
                return TRUE
            failed.update([(rest[0][0].node, rest[0][1])] * (len(rest) == 1))
            operands.append(self.condition(rest))
        return text.joined("or", operands)
