"""Translates a spec into the IR of its forward pass."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

from ..errors import Mistake, SpecError, TooBig
from ..ir import dtypes, program
from ..ir.dtypes import Kind
from ..ir.graph import Code, Node, reachable
from ..spec.formula import Formula
from ..spec.op_spec import NEVER_ASSIGNED, Spec
from . import complex_numbers, projections, statements, updates, view_pushdown
from .builder import Builder
from .callees import Ops
from .complex_numbers import IsPair
from .expressions import Scope
from .halves import IsRounded
from .values import Retranslate, Value
from .variables import Values

# The most nodes in a test of whether a call needs a random key; that test is written on one line.
_MAX_PLAIN_TEST = 16


class Translation:
    """One op's formula in the IR. Autodiff adds to it, by way of `evaluate`."""

    def __init__(
        self,
        spec: Spec,
        own: Mapping[str, Spec],
        built_in: Mapping[str, Spec],
        known: Mapping[Hashable, bool] = {},
    ) -> None:
        """Translates `spec`. `own` holds the ops of the same build; both mappings go by name and alias.

        `known` has facts to start with, as `Builder.facts` holds them. If the ops that the formula calls
        update its arguments, `self.spec` and `self.own` say so afterwards.
        """
        self.spec, self.own, self.built_in = spec, own, built_in
        facts = dict(known)
        with reporting(spec):
            while True:
                try:
                    results = self._forward(facts)
                    break
                except Retranslate as news:
                    facts.update(news.facts)
                except updates.Undeclared as news:
                    known_now, facts = {news.spec.name: news.spec}, dict(known)
                    self.spec = known_now.get(spec.name, self.spec)
                    self.own = {name: known_now.get(op.name, op) for name, op in self.own.items()}
        builder = self.builder
        parameters = [value.type for value in self.arguments.values()]
        parameters += [builder.graph.node(Code.PARAMETER, value=program.KEY)] if builder.draws else []
        parameters += [builder.autocast] if builder.autocast else []
        self.program = program.Program(
            graph=builder.graph,
            types=builder.types,
            parameters=tuple(parameters),
            checks=tuple(builder.checks),
            forward=program.Kernel(results),
            backward=None,
            draws=self._draws(),
            names=builder.names,
            pairs=tuple(each.name for each in spec.parameters if facts.get(IsPair(each.name))),
            rounded=self._rounded(facts),
        )

    def _forward(self, facts: Mapping[Hashable, bool]) -> tuple[program.Result, ...]:
        spec, builder = self.spec, Builder(facts)
        self.builder, self._ops = builder, Ops(builder, self.own, self.built_in, self.evaluate)
        pairs = [each for each in spec.parameters if facts.get(IsPair(each.name))]
        if pairs and (spec.foreach or spec.mutates or spec.promotion or spec.grad):
            raise Mistake("an op with a complex argument has no `foreach`, `mutates`, `promotion` or `grad`")
        builder.halves.takes_floats = set(map(dtypes.kind_of, spec.dtypes)) == {Kind.FLOATING}
        hidden = [replace(each, name=program.imaginary(each.name)) for each in pairs]
        self.arguments = builder.parameters([*spec.parameters, *hidden], spec.dtypes)
        if not spec.dtypes or Kind.COMPLEX in map(dtypes.kind_of, spec.dtypes):
            builder.undecided = {each.name for each in spec.parameters if IsPair(each.name) not in facts}
        scope = {each.name: self.arguments[each.name] for each in spec.parameters}
        for name in (each.name for each in pairs):
            parts = scope[name], self.arguments[program.imaginary(name)]
            builder.names.own[parts[1].type] = f"{name}_imag"
            scope[name] = complex_numbers.pair(builder, *parts, maybe_real=frozenset([name]))
        result = self._ops.inline(spec, scope)
        values = list(result) if isinstance(result, tuple) else [result]
        for index, target in enumerate(spec.mutates):
            if target and target not in (*spec.passed, *spec.formula.assigned()):
                raise spec.origin.at("mutates").error(NEVER_ASSIGNED.format(target))
            if target and spec.may_skip_updates:
                values[index] = updates.as_result(builder, values[index])
        self.results = list(map(self._checked, values))
        if wanted := builder.halves.wanted():
            raise Retranslate(wanted)
        results = tuple(map(self._result, range(len(self.results))))
        projections.check_reduced(builder, program.Kernel(results).values)
        if builder.projections and builder.replaces_by_index:
            raise Mistake("an op with a matrix product cannot assign by index; split it into two ops")
        if builder.projections and (spec.foreach or spec.promotion or spec.grad):
            raise Mistake("an op with a matrix product has no `foreach`, `promotion` or `grad`")
        return results

    def evaluate(self, op: Spec | None, formula: Formula, scope: Mapping[str, Value]) -> Values:
        """Translates one formula of `op`, or one of the compiler's own if there is no op."""
        is_own = op is self.spec and any(formula is each for each in (op.formula, *op.grad.values()))
        try:
            return statements.run(Scope(self._ops, op, formula, dict(scope), is_own))
        except SpecError as error:
            if op is None:
                raise Mistake(error.reason.removeprefix(": ")) from None
            if self.built_in.get(op.name) is not op:
                raise
            raise Mistake(f"in {op.name}(): {error.reason.partition(': ')[2]}") from None

    def _rounded(self, facts: Mapping[Hashable, bool]) -> tuple[tuple[str, int], ...] | None:
        """Returns `Program.rounded`."""
        if self._ops.is_torchs(self.spec):
            return None
        return tuple(
            (op.name, position)
            for op in self._ops.inlined
            for position, node in enumerate(op.as_written.nodes())
            if IsRounded(node) in facts
        )

    def _draws(self) -> Node | None:
        """Returns `Program.draws`, which runs before `bind` and so keeps only short tests of scalars."""
        host = self.builder.host

        def is_plain(test: Node) -> bool:
            nodes = reachable([test])
            return self.builder.types.tensors.isdisjoint(nodes) and len(nodes) <= _MAX_PLAIN_TEST

        paths = [host.all_of(takewhile(is_plain, path)) for path in self.builder.draws]
        return host.any_of(paths) if paths else None

    def _checked(self, value: Value) -> Value:
        if value.parts:
            raise complex_numbers.refuse(value, "the output is complex; end with torch.view_as_real(...)")
        if value.device is None:
            raise Mistake("the output does not depend on any tensor")
        return self.builder.materialize(value)

    def _result(self, index: int) -> program.Result:
        value, builder = self.results[index], self.builder
        assert value.device is not None
        parts = view_pushdown.parts(builder, value.device, value.type)
        pieces = tuple(program.Piece(part, view if cuts else None) for part, view, cuts in parts)
        name = f"out{index}" if self.results[1:] else "out"
        if target := self.spec.mutates and self.spec.mutates[index]:
            name = f"new_{target}"
            if not self.spec.may_skip_updates:
                builder.types.note_broadcasts(value.type, to=self.arguments[target].type)
        builder.names.own.setdefault(value.type, name)
        for position, piece in enumerate(pieces):
            builder.names.hints.setdefault(piece.value, f"{name}_part{position}" if pieces[1:] else name)
        return program.Result(name, value.type, pieces)


@contextmanager
def reporting(spec: Spec) -> Iterator[None]:
    """Blames the op's formula as a whole for a mistake that has no better place."""
    try:
        yield
    except Mistake as mistake:
        raise spec.formula.error(spec.formula.result, str(mistake)) from None
    except TooBig as excess:
        raise spec.formula.origin.error(str(excess)) from None
    except RecursionError:
        raise spec.formula.origin.error("the formula is nested too deeply; split it into locals") from None
