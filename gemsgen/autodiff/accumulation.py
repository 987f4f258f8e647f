"""Adds up the parts of a node's gradient, some of which arise only in certain calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ir.conditions import ALWAYS, Path, merged, narrowed, shared_tests
from ..ir.graph import Node
from ..ir.primitives import PRIMITIVES
from ..translate.builder import Builder
from ..translate.values import Value


class GradientTerm(NamedTuple):
    """A part of a node's gradient.

    The runtime passes None for an incoming gradient that is absent, and the kernel loads a zero in its place.
    A zero times an infinite derivative is NaN, so a term has to be left out if all its `sources` are absent.
    That test is needed only where the term is added to one with other sources.
    """

    value: Value
    path: Path  # the options under which it arises
    sources: frozenset[Node]  # the incoming gradients that it is computed from
    # The term is an incoming gradient itself, so it is simply zero if that is absent.
    is_incoming: bool = False
    # In an op with reductions: the type over whose shape the term is summed. See `spaces.py`.
    space: Node | None = None
    summed_from: Node | None = (
        None  # the space of all the terms of the sum that it follows from, if they had one
    )


def by_path(terms: Sequence[GradientTerm]) -> dict[Path, list[GradientTerm]]:
    """One group if one path covers all the terms, or else a group for each path.

    One sum under a wider path would send a zero through a derivative when no term arises. That derivative
    may be infinite, or read a tensor that is absent.
    """
    paths = list(dict.fromkeys(term.path for term in terms))
    shared = shared_tests(paths)
    if any(len(path) == len(shared) for path in paths) or merged(paths) in (ALWAYS, (shared,)):
        return {shared: list(terms)}
    return {path: [term for term in terms if term.path == path] for path in paths}


def the_only(spaces: Iterable[Node | None]) -> Node | None:
    first, *others = set(spaces)
    return None if others else first


def sources_of(terms: Sequence[GradientTerm]) -> frozenset[Node]:
    return frozenset(source for term in terms for source in term.sources)


class Accumulator:
    def __init__(self, builder: Builder, type: Node) -> None:
        self._builder = builder
        self._zero = builder.converted(builder.scalar(builder.host.constant(0)), type)

    def grouped(self, terms: Sequence[GradientTerm], node: Node) -> list[GradientTerm]:
        """The gradient of `node` from terms of one space, as one sum for each of their `by_path` groups."""
        found = []
        for path, group in by_path(terms).items():
            sources = sources_of(group)
            total = self.total(self.tested(group, sources), path, node)
            found.append(
                GradientTerm(
                    total, path, sources, False, group[0].space, the_only(t.summed_from for t in group)
                )
            )
        return found

    def tested(self, terms: Sequence[GradientTerm], sources: frozenset[Node]) -> list[GradientTerm]:
        """Adds to each term's path the test that one of its own sources is present.

        One of `sources` is known to be present, so a term that is computed from all of them needs no test.
        """
        host, found = self._builder.host, []
        for term in terms:
            present = host.any_of(
                host.not_(host.is_none(each)) for each in sorted(term.sources, key=lambda n: n.number)
            )
            (test,) = (
                ALWAYS if term.is_incoming or term.sources >= sources else narrowed(ALWAYS, present, True)
            )
            found.append(term._replace(path=(*test, *term.path)))
        return found

    def total(self, terms: Sequence[GradientTerm], known: Path, node: Node | None) -> Value:
        """The sum of the terms that arise in a call, given that the `known` tests hold."""
        return self._added(
            None, [(tuple(t for t in term.path if t not in known), term.value) for term in terms], node
        )

    def _added(self, total: Value | None, terms: Sequence[tuple[Path, Value]], node: Node | None) -> Value:
        """Adds the terms to a running total, or to None at first. Each test left becomes a conditional."""
        builder = self._builder
        for path, value in terms:
            if not path:
                total = self._named(
                    builder.primitive(PRIMITIVES["add"], [total, value]) if total else value, node
                )
        rest = [term for term in terms if term[0]]
        while rest:
            condition = rest[0][0][0][0]
            a, b = (
                self._added(
                    total, [(path[1:], value) for path, value in rest if path[0] == (condition, taken)], node
                )
                for taken in (True, False)
            )
            total = self._named(builder.select(condition, a, b), node)
            rest = [term for term in rest if term[0][0][0] is not condition]
        return total or self._zero

    def _named(self, gradient: Value, node: Node | None) -> Value:
        if gradient.device and node:
            self._builder.names.gradient_of.setdefault(gradient.device, node)
        return gradient
