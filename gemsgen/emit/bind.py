"""Writes an op's host functions. `bind` checks a call, and works out the inputs of the op's bodies.

`bind` returns the forward `Call`. The backward `Call` comes from a function inside `bind`, which can
therefore use all that `bind` has worked out.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..ir import host_functions as functions
from ..ir.conditions import ALWAYS, Guard, guards, implies, merged, narrowed
from ..ir.graph import Code, Node, reachable
from ..ir.program import Check, Program
from ..ir.scalars import EQUAL
from . import blocks, calls, terms, text, variables
from .host_expressions import HostSpeller
from .inputs import Input, Inputs, Role
from .kernel import Body
from .naming import Describer, Namer
from .statements import Block, Sequencer, Statement, arranged, in_order
from .terms import Guarded, Template, Term
from .text import INDENT, Text

# A call of one of these on plain names is short enough to be repeated.
_CHEAP = (functions.DTYPE_OF, functions.NDIM, functions.SHAPE, functions.TORCH_IS_FROM)


class HostCode:
    """Writes the host functions for one program."""

    def __init__(
        self, program: Program, describer: Describer, reserved: Collection[str], used: set[str]
    ) -> None:
        """`reserved` has the module's global names. `used` collects the names that have to be imported."""
        self._program, self._describer = program, describer
        self._namer = Namer(reserved)
        nodes = (*program.parameters, *(program.backward.parameters if program.backward else ()))
        self._parameters = {node: self._namer.fresh(describer.name(node)) for node in nodes}
        self._speller = HostSpeller(self._parameters, used)
        self.reads_shapes = False  # whether any function so far depends on the ranks or sizes of tensors

    def bind(self, name: str, checks: Sequence[Check], bodies: Sequence[Body], names: Inputs) -> list[str]:
        """`bodies` has the forward body, and then any backward body."""
        program, backward, (forward, *others) = self._program, self._program.backward, bodies
        shared, nested = self._namer.fresh("inputs"), self._namer.fresh("backward")
        facts = (backward.gradients, backward.saved, nested) if backward else ()
        outer = [
            calls.inputs_of(program, forward, forward.needs, names, "{"),
            calls.call_of(forward, Text(shared), *facts),
        ]
        inner = []
        for body in others:
            own = _own_needs(body.needs, forward.needs)
            opening = f"{shared} | {{" if body.needs.keys() - own.keys() else "{"
            inner.append(calls.call_of(body, calls.inputs_of(program, body, own, names, opening)))
        block, (inputs, call), inner_block, inner_calls = self._sequenced(checks, outer, inner)

        lines = [*self._header(name, program.parameters), *self._lines(block, INDENT)]
        lines += self._speller.text(inputs).affixed(f"{shared} = ").lines(INDENT)
        if backward:
            lines += [
                "",
                *self._header(nested, backward.parameters, INDENT),
                *self._lines(inner_block, 2 * INDENT),
            ]
            lines += [*self._speller.text(inner_calls[0]).affixed("return ").lines(2 * INDENT), ""]
        return lines + self._speller.text(call).affixed("return ").lines(INDENT)

    def choosing_bind(self, checks: Sequence[Check], condition: Node, first: str, second: str) -> list[str]:
        """Writes the `bind` that hands a call on to the function `first` if the condition holds."""
        chosen = Guarded(narrowed(ALWAYS, condition, True), Text(first), Text(second))
        block, (function,), _, _ = self._sequenced(checks, [chosen], [])
        name, arguments = (
            self._namer.fresh("chosen"),
            (Text(self._parameters[each]) for each in self._program.parameters),
        )
        return [
            *self._header("bind", self._program.parameters),
            *self._lines(block, INDENT),
            *self._speller.text(function).affixed(f"{name} = ").lines(INDENT),
            *text.call(name, *arguments).affixed("return ").lines(INDENT),
        ]

    def draw_key(self) -> list[str]:
        """Writes `_draw_key`, which draws a key for random numbers unless a call's options need none."""
        program, speller = self._program, self._speller
        assert program.draws is not None
        own = program.parameters[: -1 - program.autocasts]
        key = speller.call("random_numbers", "draw_key", *(Text(self._parameters[node]) for node in own))
        if not program.draws.is_constant:
            needs_key = speller.text(
                Sequencer({}, variables.Variables(set(), set()), _is_leaf).term(program.draws)
            )
            # Testing a number that is in a tensor would wait for the GPU.
            numbers = (
                Text(self._parameters[n]) for n in reachable([program.draws]) if n.code is Code.PARAMETER
            )
            is_unknown = speller.call("random_numbers", "has_tensor", *numbers)
            key = text.conditional(text.joined("or", [is_unknown, needs_key]), key, Text("None"))
        return [*self._header("_draw_key", own), *key.affixed("return ").lines(INDENT)]

    def _sequenced(
        self, checks: Sequence[Check], outer: Sequence[Template], inner: Sequence[Template]
    ) -> tuple[Block, list[Term], Block, list[Term]]:
        """The statements and the terms of a function, and then those of the function inside it."""
        checked = (Guarded((check.path,), check.call or terms.TRUE) for check in checks)
        outer_roots, inner_roots = _roots([*outer, *checked]), _roots(inner)
        outer_guards, inner_guards = guards(outer_roots), guards(inner_roots)
        inner_guards |= {node: ALWAYS for node in inner_guards if outer_guards.get(node) == ALWAYS}
        both = {**inner_guards, **outer_guards}
        chosen = self._variables(both, [node for node, _ in (*outer_roots, *inner_roots)], checks)
        self.reads_shapes |= any(node.value.reads_shapes for node in both if node.code is Code.CALL)

        # Checks and variables keep the formula's order, so a bad call raises the error that eager would.
        sequencer = Sequencer(outer_guards, chosen, _is_leaf)
        steps: list[Check | Node] = [*checks, *(n for n in chosen.nodes if outer_guards.get(n) == ALWAYS)]
        for step in sorted(steps, key=lambda step: step.number if isinstance(step, Node) else step.position):
            sequencer.term(step) if isinstance(step, Node) else sequencer.check(step)
        shared = [
            n for n in chosen.nodes & inner_guards.keys() if implies(inner_guards[n], outer_guards.get(n, ()))
        ]
        for node in sorted(shared, key=lambda node: node.number):
            for path in outer_guards.get(node, ()):
                sequencer.term(node, path)
        outer_terms = list(map(sequencer.filled, outer))
        inherited = {node: sequencer.variables[node] for node in shared if node in sequencer.variables}
        nested = Sequencer(inner_guards, chosen, _is_leaf, inherited)
        inner_terms = list(map(nested.filled, inner))

        block, inner_block = arranged(sequencer.statements), arranged(nested.statements)
        for statement in in_order([*block, *inner_block]):
            if (target := statement.target) and not target.name:
                is_type = self._program.types.is_step(target.node)
                target.name = self._namer.fresh(*self._describer.choices(target.node, "{}_type" * is_type))
        return block, outer_terms, inner_block, inner_terms

    def _variables(
        self, host_guards: Mapping[Node, Guard], roots: Sequence[Node], checks: Sequence[Check]
    ) -> variables.Variables:
        names, types = self._program.names, self._program.types
        # A call that is made only for its error has no value to keep.
        just_checked = {check.call for check in checks} - {arg for node in host_guards for arg in node.args}

        def is_kept(node: Node) -> bool:
            return not _is_leaf(node) and node in names.own

        def repeats(node: Node) -> float:
            tested = node.args[0] if node.code is Code.NOT else node
            is_test = tested.code is Code.IS_NONE or tested.value in (EQUAL, functions.ISINSTANCE)
            if node in just_checked or (is_test and all(map(_is_leaf, tested.args))):
                return math.inf
            is_call = node.code is Code.CALL and node.value not in _CHEAP
            return 1 if is_call or node.code is Code.SELECT or types.is_step(node) else 3

        return variables.choose(
            host_guards,
            roots,
            is_leaf=_is_leaf,
            is_kept=is_kept,
            has_name=names.hints.__contains__,
            repeats=repeats,
        )

    def _header(self, name: str, parameters: Sequence[Node], indent: str = "") -> list[str]:
        return text.bracketed(f"def {name}(", (Text(self._parameters[n]) for n in parameters), "):").lines(
            indent
        )

    def _lines(self, block: Block, indent: str) -> list[str]:
        return blocks.lines_of(block, self._statement, self._speller.condition, indent)

    def _statement(self, statement: Statement) -> Text:
        if statement.value is None:
            assert statement.check is not None
            return text.call(f"raise {statement.check.exception}", text.literal(statement.check.message))
        value = self._speller.text(statement.value)
        return value.affixed(f"{statement.target.name} = ") if statement.target else value


def _roots(templates: Iterable[Template]) -> list[tuple[Node, Guard]]:
    return [root for template in templates for root in terms.nodes_in(template)]


def _own_needs(backward: Mapping[Input, Guard], forward: Mapping[Input, Guard]) -> dict[Input, Guard]:
    """Returns the backward body's inputs that the forward `inputs` lack, in some calls or in all."""
    return {
        given: merged([*forward.get(given, ()), *guard])
        for given, guard in backward.items()
        if given not in forward or given.role is Role.FAST or not implies(guard, forward[given])
    }


def _is_leaf(node: Node) -> bool:
    return node.code in (Code.PARAMETER, Code.CONSTANT)
