"""Moves gradients between the shapes of an op with reductions, or with pieces of several shapes.

A gradient is carried element by element, and is summed only when it has to be. Its *space* is the shape that
it has until then: that of the result or of the reduction's terms that it came from. Terms of different spaces
cannot be added, since a broadcast operand would be counted a different number of times in each.

The gradient of a statistic has to be summed before it can go on to the statistic's terms. That sum is a
statistic of the backward kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..ir import host_functions as functions
from ..ir.conditions import ALWAYS, guards, implies, merged
from ..ir.graph import FLOAT, Code, Node, device_nodes
from ..ir.program import Kernel, Part, Reduction
from ..translate import view_pushdown
from ..translate.builder import Builder
from ..translate.values import Value
from .accumulation import Accumulator, GradientTerm, by_path, sources_of, the_only
from .connections import connected

Terms = Sequence[GradientTerm]


class Spaces:
    def __init__(self, builder: Builder, forward: Kernel, accumulator: Accumulator, type: Node) -> None:
        """`type` is the type that derivatives are computed in."""
        self._builder, self._accumulator, self._type = builder, accumulator, type
        self.indices: dict[Node, Sequence[Node]] = {}  # by which each table is read
        self._sources = builder.shapes.sources
        needed = guards(((value, ALWAYS) for value in forward.values), on_device=True)
        reads = [node for node in device_nodes(forward.values) if node.code is Code.REDUCE]
        # A `grad` formula can send a gradient to a statistic that the forward pass does not read.
        reached = (node for value in forward.values for node in connected(value))
        self.has_reductions = bool(reads) or any(node.code is Code.REDUCE for node in reached)
        # The types that can stand for a space, with the calls in which `bind` has them anyway.
        roots = [(node.value.statistic, needed[node]) for node in reads]
        self._has = guards([*roots, *((result.type, ALWAYS) for result in forward.results)]) if reads else {}
        usual = (each for node in reads for each in (node.value.parts[0].terms, node.value.statistic))
        self._usual = [each for each in dict.fromkeys(usual) if each in self._has]
        self._per_row = self._find_per_row(forward) if reads else {}

    def apart(self, terms: Terms) -> dict[Node | None, list[GradientTerm]]:
        """Sorts terms by their spaces. Spaces that are sure to have one shape count as one."""
        found = defaultdict(list)
        for term in terms:
            usable = (each for each in self._usual if implies((term.path,), self._has[each]))
            space = next((each for each in usable if self.is_in(term, each)), term.space)
            found[space].append(term._replace(space=space))
        return found

    def is_in(self, term: GradientTerm, type: Node) -> bool:
        """Whether a term's space is sure to have the shape of `type`."""
        return term.space is not None and self._sources(term.space, term.path) == self._sources(
            type, term.path
        )

    def per_row(self, node: Node, terms: Terms) -> list[GradientTerm]:
        """Sums the gradient of a step on statistics alone, so that its derivative is taken once for a row."""
        statistic = self._per_row.get(node)
        return self.summed(node, statistic, {statistic: terms}) if statistic else list(terms)

    def summed(self, node: Node, type: Node, reads: Mapping[Node, Terms]) -> list[GradientTerm]:
        """The gradient of `node` in the space of its own `type`, from the terms for each view of it."""
        found: list[GradientTerm] = []
        views: dict[GradientTerm, list[Node]] = defaultdict(list)
        for view, terms in reads.items():
            for term in terms:
                if (moved := self._without_sum(type, view, term)) is None:
                    views[term].append(view)
                else:
                    found.append(term._replace(value=moved, space=type))
        for path, group in by_path(list(views)).items() if views else ():
            parts, values, sources = [], [], sources_of(group)
            for view in dict.fromkeys(view for term in group for view in views[term]):
                own = [term for term in group for each in views[term] if each is view]
                for space, terms in self.apart(self._accumulator.tested(own, sources)).items():
                    assert space is not None
                    parts.append(
                        Part(space, None if view is type else view, when=merged([t.path for t in terms]))
                    )
                    values.append(self.placed(self._accumulator.total(terms, path, None), view))
            total = self._statistic(node, type, parts, values)
            found.append(
                GradientTerm(total, path, sources, False, type, the_only(part.terms for part in parts))
            )
        return found

    def spread(self, term: GradientTerm, terms: Node) -> GradientTerm:
        """Puts the gradient of a statistic into a space in which the statistic's `terms` can take it.

        That is usually the space that it was summed from, so that the two paths to the terms can be added at
        once. If that space repeats each term, each repeat gets an equal share.
        """
        wide = term.summed_from
        if wide is None or not self._sources(terms, term.path) < self._sources(wide, term.path):
            return term._replace(space=terms, summed_from=None)
        share = self._builder.host.call(functions.SHARE, terms, wide, bounds=FLOAT)
        self._builder.names.hints.setdefault(share, "broadcast_share")
        value = self._builder.step("mul", term.value, self._builder.scalar(share))
        return term._replace(value=value, space=wide, summed_from=None)

    def viewed(self, value: Value, view: Node | None, index: Sequence[Node] = ()) -> Value:
        assert value.device is not None
        device = (
            view_pushdown.through(self._builder, value.device, view, index=index) if view else value.device
        )
        return self._builder.tensor(device, value.type)

    def placed(self, gradient: Value, view: Node) -> Value:
        """The gradient of a view. That of a table goes back to where its elements were picked from."""
        if view not in self.indices or gradient.device is None:
            return gradient
        node = self._builder.graph.node(
            Code.PLACE, gradient.device, *self.indices[view], compute=gradient.device.compute
        )
        return self._builder.tensor(node, gradient.type)

    def _without_sum(self, type: Node, view: Node, term: GradientTerm) -> Value | None:
        """A term in the space of `type`, if it is sure to have one element for each of that."""
        if not self.is_in(term, view):
            return None
        if view is type:
            return term.value
        if view.args[0] is not type or view.args[1].value is not functions.SQUEEZED:
            return None
        restored = self._builder.host.call(functions.UNSQUEEZED, view, type, view.args[1].args[1])
        return self.viewed(term.value, restored)

    def stored(self, table: Node, terms: Terms, space: Node) -> Value:
        """The sum of the terms as a statistic in their own space, so that a launch writes it to memory."""
        total = self._accumulator.total(terms, (), table)
        part = Part(space, when=merged([each.path for each in terms]))
        return self._statistic(table, space, [part], [total], Reduction("stored", space, ()))

    def scanned_back(self, scan: Node, terms: Value) -> Value:
        """The same scan as that of a node, over other terms and from the end."""
        own: Reduction = scan.value
        back = own._replace(is_reversed=self._builder.host.true)
        return self._statistic(scan, own.statistic, [Part(own.statistic)], [terms], back)

    def _statistic(
        self,
        node: Node,
        type: Node,
        parts: Sequence[Part],
        values: Sequence[Value],
        like: Reduction | None = None,
    ) -> Value:
        """A statistic of the backward kernel. It is a sum, unless it is `like` another reduction."""
        builder, host = self._builder, self._builder.host
        number = builder.statistics.setdefault((node, like, *parts, *values), len(builder.statistics) + 1)
        dtype = builder.types.compute(self._type)
        statistic = host.call(functions.GRADIENT_OF, type, dtype, host.constant(number), bounds=FLOAT)
        terms = [value.device for value in values if value.device]
        reduction = (like or Reduction("sum", statistic, ()))._replace(
            statistic=statistic, parts=tuple(parts)
        )
        total = builder.reduce(reduction, terms, self._type)
        builder.names.gradient_of.setdefault(total, node)
        for each in terms:
            builder.names.terms_of.setdefault(each, total)
        return builder.tensor(total, self._type)

    def _find_per_row(self, forward: Kernel) -> dict[Node, Node]:
        """Maps each step on statistics of one shape, and on nothing else but numbers, to one of them."""
        found: dict[Node, Node] = {}
        numbers: set[Node] = set()
        for node in device_nodes(forward.values):
            args = [arg for arg in node.args if arg.on_device and arg not in numbers]
            if node.code is Code.REDUCE:
                found |= {node: node.args[0]} if node.args[0] is node.value.statistic else {}
            elif node.code is not Code.LOAD and not args:
                numbers.add(node)
            elif args and all(arg in found for arg in args):
                # The arms of a conditional need one statistic, as a call may have only one of two.
                shapes = {
                    found[arg] if node.code is Code.SELECT else self._sources(found[arg]) for arg in args
                }
                found |= {node: found[args[0]]} if len(shapes) == 1 else {}
        return found
