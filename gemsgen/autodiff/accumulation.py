"""Adds up the parts of a node's gradient, some of which arise only in certain calls."""

from __future__ import annotations

from collections.abc import Sequence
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


class Accumulator:
    def __init__(self, builder: Builder, type: Node) -> None:
        self._builder = builder
        self._zero = builder.tensor(builder.convert(builder.scalar(builder.host.constant(0)), type), type)

    def grouped(self, terms: Sequence[GradientTerm], node: Node) -> list[GradientTerm]:
        """The gradient of `node`: one sum if one path covers all the terms, or else a sum for each path.

        One sum under a wider path would send a zero through the node's derivative when no term arises. That
        derivative may be infinite, or read a tensor that is absent.
        """
        paths = list(dict.fromkeys(term.path for term in terms))
        shared = shared_tests(paths)
        groups = {path: [term for term in terms if term.path == path] for path in paths}
        if any(len(path) == len(shared) for path in paths) or merged(paths) in (ALWAYS, (shared,)):
            groups = {shared: list(terms)}
        found = []
        for path, group in groups.items():
            sources = frozenset(source for term in group for source in term.sources)
            found.append(GradientTerm(self.total(self.tested(group, sources), path, node), path, sources))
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

    def total(self, terms: Sequence[GradientTerm], known: Path, node: Node) -> Value:
        """The sum of the terms that arise in a call, given that the `known` tests hold."""
        return self._added(
            None, [(tuple(t for t in term.path if t not in known), term.value) for term in terms], node
        )

    def _added(self, total: Value | None, terms: Sequence[tuple[Path, Value]], node: Node) -> Value:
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

    def _named(self, gradient: Value, node: Node) -> Value:
        if gradient.device is not None:
            self._builder.names.gradient_of.setdefault(gradient.device, node)
        return gradient
