"""Writes an op's `bind` function: the host code that checks a call and works out its kernels' inputs.

`bind` returns the forward `Call`. The backward one comes from a function inside it, which can therefore use
all that `bind` has worked out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..ir import host_functions as functions, statistics
from ..ir.conditions import ALWAYS, Guard, both, guards, implies, merged
from ..ir.graph import Code, Node, device_nodes, reachable
from ..ir.program import Check, Gradient, Kernel, Program, Result
from ..ir.scalars import EQUAL
from . import blocks, imports, text, variables
from .host_expressions import HostSpeller
from .inputs import Input, Inputs, Role
from .naming import Describer, Namer
from .statements import Sequencer, Statement, Term, arranged, in_order
from .text import INDENT, Text

_MAX_VOTING_PATHS = 8  # with more paths than this, `Launch.votes` is taken to hold in every call
# A call of one of these on plain names is short enough to be repeated.
_CHEAP = (functions.DTYPE_OF, functions.NDIM, functions.SHAPE, functions.TORCH_IS_FROM)


@dataclass(frozen=True)
class Launch:
    """What `bind` has to know of one kernel."""

    function: str
    kernel: Kernel
    needs: Mapping[Input, Guard]  # the kernel's inputs, each with the conditions under which it is read
    guards: Mapping[Node, Guard]  # the guard of each of the kernel's device nodes
    is_row_wise: bool  # as in `Program`

    @property
    def votes(self) -> Guard:
        """The conditions under which the kernel branches on a test of its whole tile (`Primitive.votes`)."""
        voting = (
            guard for node, guard in self.guards.items() if node.code is Code.PRIMITIVE and node.value.votes
        )
        paths = list(dict.fromkeys(path for guard in voting for path in guard))
        return merged(paths) if len(paths) <= _MAX_VOTING_PATHS else ALWAYS

    @property
    def cost(self) -> int:
        """Counts the steps that every call takes for each element, but for a row-wise op's cheap forms."""
        of_elements: set[Node] = set()  # the other nodes follow from statistics and numbers alone
        for node in device_nodes(self.kernel.values):
            if node.code is Code.LOAD or (node.code is not Code.REDUCE and of_elements & {*node.args}):
                of_elements.add(node)
        steps = [n.value for n in of_elements if n.code is Code.PRIMITIVE and self.guards.get(n) == ALWAYS]
        return int(sum(each.cost for each in steps if not (self.is_row_wise and each.is_fast_close)))

    def fields(self, result: Result) -> dict[str, list[tuple[Node, Guard]]]:
        """The host nodes of a `Result(...)` by its fields, each with the guard under which it is given."""
        guard = statistics.guard_of(result.type, self.guards) if result.reduction else result.when
        pieces = [
            (piece, both(guard, piece.when) if result.reduction else piece.when) for piece in result.pieces
        ]
        has_views = any(piece.view for piece in result.pieces)
        peak = result.reduction and result.reduction.peak
        return {
            "meta": [(result.type, guard)],
            "pieces": [(piece.view or result.type, when) for piece, when in pieces if has_views],
            "terms": [(piece.terms, when) for piece, when in pieces if piece.terms],
            "peak": [(peak, guard)] if peak else [],
        }


@dataclass(frozen=True)
class _Guarded:
    """Terms that a call evaluates only if all the tests of one of the `conditions` hold."""

    terms: tuple[Term, ...]
    conditions: list[blocks.Tests]


class _Function:
    """The statements of `bind` or of the function inside it, and the terms of the `Call` that it returns."""

    def __init__(
        self,
        launch: Launch,
        needs: Mapping[Input, Guard],
        gradients: Sequence[Gradient] = (),
        is_backward: bool = False,
    ) -> None:
        self.launch, self.needs, self.is_backward = launch, needs, is_backward
        self._reaches = {each.of: each.reaches for each in gradients if each.reaches}

    def roots(self) -> Iterator[tuple[Node, Guard]]:
        """Yields each host node that the `Call` needs, with the guard under which it is needed."""
        kernel = self.launch.kernel
        wanted: list[tuple[Sequence[Node | None], Guard]] = [
            ((kernel.terms,), ALWAYS),
            ((), self.launch.votes),
        ]
        wanted += [((), guard) for each in self._reaches.values() for guard in each]
        wanted += [((given.node, given.step), guard) for given, guard in self.needs.items()]
        for result in (*kernel.results, *kernel.statistics):
            wanted += [
                ((node,), when) for field in self.launch.fields(result).values() for node, when in field
            ]
        for nodes, guard in wanted:
            yield from ((node, guard) for node in nodes if node)
            yield from _tests_of(guard)

    def sequence(self, sequencer: Sequencer, host_guards: Mapping[Node, Guard]) -> None:
        def guarded(guard: Guard, *nodes: Node | None) -> list[_Guarded]:
            found: dict[tuple[Term, ...], list[blocks.Tests]] = {}
            for path in guard:
                tests = [(sequencer.term(test, path[:i]), wanted) for i, (test, wanted) in enumerate(path)]
                found.setdefault(tuple(sequencer.term(node, path) for node in nodes if node), []).append(
                    tests
                )
            return [_Guarded(*each) for each in found.items()]

        kernel = self.launch.kernel
        self.inputs = {
            # A dtype or a flag is passed wherever the host has it, even if the kernel does not read it.
            given: guarded(
                host_guards[given.node] if given.node and given.role >= Role.DTYPE else guard,
                given.node,
                given.step,
            )
            for given, guard in self.needs.items()
        }
        self.results, self.statistics = (
            [
                {key: [guarded(when, node) for node, when in field] for key, field in fields.items()}
                for fields in map(self.launch.fields, results)
            ]
            for results in (kernel.results, kernel.statistics)
        )
        self.terms = kernel.terms and sequencer.term(kernel.terms)
        self.votes = guarded(self.launch.votes)
        self.reaches = {name: list(map(guarded, each)) for name, each in self._reaches.items()}
        self.block = arranged(sequencer.statements)


class Bind:
    """Plans an op's `bind` function and the `backward` function inside it. `lines` then writes them."""

    def __init__(self, program: Program, forward: Launch, backward: Launch | None) -> None:
        self._program = program
        self._outer = outer = _Function(
            forward, forward.needs, program.backward.gradients if program.backward else ()
        )
        roots = [*outer.roots(), *_roots_of_checks(program)]
        outer_guards = guards(roots)
        self._inner = inner = backward and _Function(
            backward, _own_needs(backward.needs, forward.needs), is_backward=True
        )
        inner_roots = list(inner.roots()) if inner else []
        inner_guards = guards(inner_roots)
        inner_guards |= {node: ALWAYS for node in inner_guards if outer_guards.get(node) == ALWAYS}
        chosen = self._variables(
            {**inner_guards, **outer_guards}, [node for node, _ in (*roots, *inner_roots)]
        )
        shared = [
            node
            for node, guard in inner_guards.items()
            if node in chosen.nodes and node in outer_guards and implies(guard, outer_guards[node])
        ]

        # Checks and variables keep the formula's order, so a bad call raises the error that eager would.
        sequencer = Sequencer(outer_guards, chosen, _is_leaf)
        unconditional = [node for node in chosen.nodes if outer_guards.get(node) == ALWAYS]
        steps: list[Check | Node] = [*program.checks, *unconditional]
        for step in sorted(steps, key=lambda step: step.number if isinstance(step, Node) else step.position):
            sequencer.term(step) if isinstance(step, Node) else sequencer.check(step)
        for node in sorted(shared, key=lambda node: node.number):
            for path in outer_guards[node]:
                sequencer.term(node, path)
        outer.sequence(sequencer, outer_guards)
        if inner:
            inherited = {node: sequencer.variables[node] for node in shared if node in sequencer.variables}
            inner.sequence(Sequencer(inner_guards, chosen, _is_leaf, inherited), inner_guards)
        called = (node.value for node in (*outer_guards, *inner_guards) if node.code is Code.CALL)
        self.reads_shapes = any(each.reads_shapes for each in called)

    def lines(
        self, parameters: Mapping[Node, str], inputs: Inputs, describer: Describer, used: set[str]
    ) -> list[str]:
        """Returns the function's lines, and adds the names that they need imported to `used`."""
        outer, inner, backward = self._outer, self._inner, self._program.backward
        scopes = [outer, *([inner] if inner else [])]
        namer = Namer([*imports.RESERVED, *parameters.values(), *(each.launch.function for each in scopes)])
        shared, nested = namer.fresh("inputs"), namer.fresh("backward")
        for statement in (each for function in scopes for each in in_order(function.block)):
            if statement.target and not statement.target.name:
                statement.target.name = namer.fresh(*self._wanted(statement.target.node, describer))
        optional_grads = backward.grads if backward and backward.grads[1:] else ()
        writer = _Writer(HostSpeller(parameters, used), inputs, optional_grads)
        lines = _header("bind", self._program.parameters, parameters).lines()
        lines += writer.block(outer, INDENT) + writer.inputs(outer).affixed(f"{shared} = ").lines(INDENT)
        if not (inner and backward):
            return lines + writer.call(outer, Text(shared)).lines(INDENT)
        own = writer.inputs(inner)
        is_shared = any(given not in inner.needs for given in inner.launch.needs)
        return [
            *lines,
            "",
            *_header(nested, backward.parameters, parameters).lines(INDENT),
            *writer.block(inner, 2 * INDENT),
            *writer.call(inner, own.affixed(f"{shared} | ") if is_shared else own).lines(2 * INDENT),
            "",
            *writer.call(outer, Text(shared), backward=Text(nested)).lines(INDENT),
        ]

    def _wanted(self, node: Node, describer: Describer) -> list[str]:
        """Returns a variable's name, and a second choice in case that is taken."""
        name = describer.name(node)
        return [name, f"{name}_type" if self._program.types.is_step(node) else f"new_{name}"]

    def _variables(self, host_guards: Mapping[Node, Guard], roots: Sequence[Node]) -> variables.Variables:
        names, types = self._program.names, self._program.types
        # A call that is made only for its error has no value to keep.
        just_checked = {check.call for check in self._program.checks}
        just_checked -= {arg for node in host_guards for arg in node.args}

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


@dataclass
class _Writer:
    speller: HostSpeller
    names: Inputs
    optional_grads: Collection[Node]  # the incoming gradients that a call of the backward kernel can lack

    def block(self, function: _Function, indent: str) -> list[str]:
        return blocks.lines_of(function.block, self._statement, self.speller.condition, indent)

    def inputs(self, function: _Function) -> Text:
        entries = (
            self._input(given, cases, function).affixed(f'"{self.names.name(given)}": ')
            for given, cases in function.inputs.items()
        )
        return text.bracketed("{", entries, "}")

    def call(self, function: _Function, inputs: Text, **more: Text) -> Text:
        """Writes the `return Call(...)` statement."""
        speller, kernel = self.speller, function.launch.kernel
        results = map(self._result, kernel.results, function.results)
        options = {"terms": speller.text(function.terms)} if function.terms else {}
        if function.statistics:
            options["statistics"] = text.bracketed(
                "[", map(self._result, kernel.statistics, function.statistics), "]"
            )
        if function.votes:
            options["votes"] = self._condition(function.votes[0].conditions)
        if (cost := function.launch.cost) > 1:  # no rule of the planner's tells 1 from 0
            options["cost"] = Text(str(cost))
        if function.reaches:
            entries = (
                text.tuple_of(
                    [self._condition(c[0].conditions) if c else Text("False") for c in each]
                ).affixed(f"{text.literal(name).code}: ")
                for name, each in function.reaches.items()
            )
            options["reaches"] = text.bracketed("{", entries, "}")
        arguments = Text(function.launch.function), inputs, text.bracketed("[", results, "]")
        return speller.call("", "Call", *arguments, **options, **more).affixed("return ")

    def _result(self, result: Result, fields: Mapping[str, Sequence[Sequence[_Guarded]]]) -> Text:
        keywords = {
            key: text.tuple_of(list(map(self._given, fields[key])))
            for key in ("pieces", "terms")
            if fields[key]
        }
        if result.reduction and result.reduction.combine != "sum":
            keywords["combine"] = text.literal(result.reduction.combine)
        if fields["peak"]:
            keywords["peak"] = self._given(fields["peak"][0])
        return self.speller.call("", "Result", self._given(fields["meta"][0]), **keywords)

    def _given(self, cases: Sequence[_Guarded]) -> Text:
        return self._either(cases, lambda terms: self.speller.text(terms[0]))

    def _statement(self, statement: Statement) -> Text:
        if statement.value is None:
            assert statement.check is not None
            return text.call(f"raise {statement.check.exception}", text.literal(statement.check.message))
        value = self.speller.text(statement.value)
        return value.affixed(f"{statement.target.name} = ") if statement.target else value

    def _input(self, given: Input, cases: Sequence[_Guarded], function: _Function) -> Text:
        speller = self.speller

        def spelled(terms: Sequence[Term]) -> Text:
            if given.role is Role.FAST:
                return speller.call(
                    "meta",
                    "gradient_bits" if function.is_backward else "narrowest_bits",
                    *(self._given(result["meta"][0]) for result in function.results),
                )
            if given.role is Role.FLAG:
                return speller.condition([(terms[0], terms[0].node.code is not Code.IS_NONE)])
            texts = map(speller.text, terms)
            if given.role is Role.DTYPE:
                return next(texts)
            source = given.node
            while source and source.value is functions.VIEW_OF:
                source = source.args[0]
            record = "incoming" if source in self.optional_grads else given.role.name.title()
            rounding = {"rounded_as": text.literal(given.rounded_as)} if given.rounded_as else {}
            return speller.call("", record, *texts, **rounding)

        return self._either(cases, spelled)

    def _either(self, cases: Sequence[_Guarded], spelled: Callable[[Sequence[Term]], Text]) -> Text:
        """Writes `a if ... else b if ... else None`, which gives the first case whose condition holds."""
        result = Text("None")
        for case in reversed(cases):
            value = spelled(case.terms)
            result = (
                text.conditional(self._condition(case.conditions), value, result)
                if all(case.conditions)
                else value
            )
        return result

    def _condition(self, conditions: Sequence[blocks.Tests]) -> Text:
        """Writes the `or` of the conditions. `a or (not a and b)` is shortened to `a or b`."""
        failed: set[tuple[Node, bool]] = set()
        operands = []
        for tests in sorted(conditions, key=len):
            rest = [(term, wanted) for term, wanted in tests if (term.node, not wanted) not in failed]
            if not rest:
                return Text("True")
            failed.update([(rest[0][0].node, rest[0][1])] * (len(rest) == 1))
            operands.append(self.speller.condition(rest))
        return text.joined("or", operands)


def key_function(program: Program, parameters: Mapping[Node, str], used: set[str]) -> list[str]:
    """Writes `_draw_key`, which draws a key for random numbers unless a call's options need none."""
    assert program.draws is not None
    own, speller = program.parameters[: -1 - program.autocasts], HostSpeller(parameters, used)
    key = speller.call("random_numbers", "draw_key", *(Text(parameters[node]) for node in own))
    if not program.draws.is_constant:
        test = Sequencer({}, variables.Variables(set(), set()), _is_leaf).term(program.draws)
        needs_key = speller.text(test)
        # Testing a number that is in a tensor would wait for the GPU.
        numbers = [
            Text(parameters[node]) for node in reachable([program.draws]) if node.code is Code.PARAMETER
        ]
        is_unknown = speller.call("random_numbers", "has_tensor", *numbers)
        key = text.conditional(text.joined("or", [is_unknown, needs_key]), key, Text("None"))
    return [*_header("_draw_key", own, parameters).lines(), *key.affixed("return ").lines(INDENT)]


def _header(name: str, nodes: Sequence[Node], parameters: Mapping[Node, str]) -> Text:
    return text.bracketed(f"def {name}(", (Text(parameters[node]) for node in nodes), "):")


def _own_needs(backward: Mapping[Input, Guard], forward: Mapping[Input, Guard]) -> dict[Input, Guard]:
    """Returns the backward kernel's inputs that the forward `inputs` lack, in some calls or in all."""
    return {
        given: merged([*forward.get(given, ()), *guard])
        for given, guard in backward.items()
        if given not in forward or given.role is Role.FAST or not implies(guard, forward[given])
    }


def _roots_of_checks(program: Program) -> Iterator[tuple[Node, Guard]]:
    for check in program.checks:
        yield from _tests_of((check.path,))
        yield from [(check.call, (check.path,))] if check.call else ()


def _tests_of(guard: Guard) -> Iterator[tuple[Node, Guard]]:
    """Each condition that has to be evaluated to decide a guard, with the tests that come before it."""
    for path in guard:
        yield from ((condition, (path[:depth],)) for depth, (condition, _) in enumerate(path))


def _is_leaf(node: Node) -> bool:
    return node.code in (Code.PARAMETER, Code.CONSTANT)
