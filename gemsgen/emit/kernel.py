"""Writes a kernel's body: a Triton function that loads one tile, computes, and returns its values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from ..ir import precision
from ..ir.conditions import ALWAYS, Guard, Path, guards, merged
from ..ir.graph import Code, Node, device_nodes, reachable
from ..ir.primitives import PRIMITIVES
from ..ir.program import Kernel, Program
from . import blocks, imports, text, variables
from .inputs import FAST, Input, Inputs, Role, flags_of
from .local_names import name_locals
from .naming import Describer
from .statements import Sequencer, Statement, arranged, in_order
from .text import INDENT, Text
from .triton_expressions import TritonSpeller, inputs_of

# The most steps that a `return` of several values computes inline; with more, each value gets a variable.
_MOST_RETURNED_STEPS = 3
_DIV = PRIMITIVES["div"]
_READS = (Code.LOAD, Code.REDUCE)


class Body:
    """One kernel's statements. `lines` spells them later, once the inputs of both kernels have names."""

    def __init__(self, program: Program, kernel: Kernel, inputs: Inputs, safe: Mapping[Node, Guard]) -> None:
        """Plans the statements. `safe` gives guards under which some nodes can run even if not needed."""
        self._program, self._kernel, self._inputs = program, kernel, inputs
        self.guards = guards(((value, ALWAYS) for value in kernel.values), on_device=True, safe=safe)
        # The terms of a gradient can cancel, so they get no cheaper forms.
        results = [piece.value for result in kernel.results for piece in result.pieces]
        self._cheaper = precision.forgiving(program.types, results) if kernel is program.forward else set()
        self._divisions: dict[Node, str] = {}
        if program.is_row_wise:
            # The forward kernel decides for both, so that the backward kernel recomputes the same values.
            forward = [piece.value for result in program.forward.results for piece in result.pieces]
            places = set(map(program.names.position, precision.by_reciprocal(forward)))
            multiplying = {n for n in self.guards if n.value is _DIV and program.names.position(n) in places}
            self._cheaper = (self._cheaper | precision.close_enough(results)) - multiplying
            self._divisions = dict.fromkeys(multiplying, "div_by_number")
        if kernel is not program.forward:  # what it recomputes has to stay as the forward kernel has it
            recomputed = set(map(program.names.position, device_nodes(program.forward.values)))
            for node in precision.smooth_divisions(kernel.values) - self._cheaper:
                if program.names.position(node) not in recomputed:
                    self._divisions[node] = "gradient_div"
        # All the loads come first, so that they wait for memory together. An absent tensor loads as zero.
        placed = {node: ALWAYS if node.code is Code.LOAD else guard for node, guard in self.guards.items()}
        chosen = self._variables(placed)
        sequencer = Sequencer(placed, chosen, _is_leaf)
        for node in sorted(chosen.nodes, key=lambda node: (node.code is not Code.LOAD, self._position(node))):
            is_returned = (
                node in kernel.values and node not in program.names.own and node.code is not Code.LOAD
            )
            if placed[node] == ALWAYS and not is_returned:
                sequencer.term(node)
        self._returned = [sequencer.term(value) for value in kernel.values]
        self._block = arranged(sequencer.statements)
        self.needs = self._needs()

    def lines(self, name: str, describer: Describer, used: set[str]) -> list[str]:
        """Returns the function's lines, and adds the names that they need imported to `used`."""
        names = {given: self._inputs.name(given) for given in self.needs}
        reserved = {
            *imports.RESERVED,
            "at",
            *(names[given] for given in names if given.role is not Role.LOAD),
        }
        name_locals(
            self._block,
            self._returned,
            self._inherited_names(names),
            reserved,
            describer,
            self._program.names,
        )
        irrational = precision.irrational(self._kernel.values)
        is_backward = self._kernel is not self._program.forward
        speller = TritonSpeller(
            self._program.types, self._inputs, self._cheaper, self._divisions, irrational, is_backward, used
        )

        def statement(each: Statement) -> Text | None:
            assert each.target is not None and each.value is not None
            value = speller.text(each.value)
            return None if value.code == each.target.name else value.affixed(f"{each.target.name} = ")

        parameters = [names[given] + ": tl.constexpr" * (given.role >= Role.DTYPE) for given in self.needs]
        used.update(["triton", *["tl"] * any(given.role >= Role.DTYPE for given in self.needs)])
        return [
            "@triton.jit",
            *text.bracketed(f"def {name}(", map(Text, ["at", *parameters]), "):").lines(),
            *blocks.lines_of(self._block, statement, speller.condition),
            *text.returning([speller.text(term) for term in self._returned]).lines(INDENT),
        ]

    def _inherited_names(self, names: Mapping[Input, str]) -> dict[Node, str]:
        """The variables that take over a parameter's name.

        Those are the loads and the reductions, and the steps that the host computes for a number and the
        kernel for a tensor,
        as in `if not X_IS_SCALAR: rest = 1 - x`.
        """
        found = {node: names[self._inputs.of(node)] for node in self.guards if node.code in _READS}
        scalars = [node for node in self.guards if node.code is Code.SCALAR and not node.is_literal]
        reads = Counter(map(self._inputs.of, scalars))
        uses = Counter([*self._kernel.values, *(arg for node in self.guards for arg in node.args)])
        for select in self.guards:
            if select.code is Code.SELECT and select.args[0].code is Code.IS_SCALAR:
                scalar, step = select.args[1:]
                if scalar in scalars and reads[self._inputs.of(scalar)] == uses[scalar] == uses[step] == 1:
                    found = dict.fromkeys((select, step), names[self._inputs.of(scalar)]) | found
        return found

    def _variables(self, placed: Mapping[Node, Guard]) -> variables.Variables:
        names, values = self._program.names, self._kernel.values

        gradient_of = names.gradient_of
        # These are the partial sums of gradients. Only the total gets a variable, unless the sum is long.
        subtotals = {
            arg for node in placed for arg in node.args if gradient_of.get(arg, arg) is gradient_of.get(node)
        }

        def is_kept(node: Node) -> bool:
            is_named = node in names.own or (gradient_of.get(node) in names.own and node not in subtotals)
            is_rounded = (
                node.code is Code.ROUND and node.args[0].code is not Code.SCALAR and node not in values
            )
            return node.code in _READS or is_rounded or (is_named and node.code is not Code.SCALAR)

        def repeats(node: Node) -> int:
            is_operator = node.code is Code.PRIMITIVE and (
                not node.value.triton.module or node.value.name in ("abs", "neg")
            )
            return 3 if is_operator or node.code is Code.CONVERT else 1

        def has_name(node: Node) -> bool:
            return node in names.hints or node in gradient_of

        chosen = variables.choose(
            placed, values, is_leaf=_is_leaf, is_kept=is_kept, has_name=has_name, repeats=repeats
        )
        computed = [value for value in values if value not in chosen.nodes and not _is_leaf(value)]
        steps = reachable(computed, lambda node: node not in chosen.nodes and not _is_leaf(node))
        if values[1:] and len(steps) > _MOST_RETURNED_STEPS:
            chosen.nodes.update(computed)
        return chosen

    def _position(self, node: Node) -> int:
        """Returns a sort key: loads go in the order of the op's parameters, and steps in the formula's."""
        return node.args[0].number if node.code is Code.LOAD else self._program.names.position(node)

    def _needs(self) -> dict[Input, Guard]:
        """The kernel's inputs in order, each with the conditions under which it is read."""
        paths: dict[Input, list[Path]] = defaultdict(list)
        for node, guard in self.guards.items():
            for given in inputs_of(self._program.types, self._inputs, node):
                paths[given] += guard
            if node in self._cheaper and node.code is Code.PRIMITIVE and node.value.fast:
                paths[FAST] = list(ALWAYS)
        for value in self._kernel.values:
            if value.is_literal and not value.args[1].is_constant:
                paths[self._inputs.dtype(value.args[1])] += ALWAYS
        for statement in in_order(self._block):
            for flag in (each for condition, _ in statement.path for each in flags_of(condition)):
                paths[flag] += []
        order = sorted(paths, key=lambda given: (given.role, given.node.number if given.node else 0))
        return {given: merged(paths[given]) for given in order}


def _is_leaf(node: Node) -> bool:
    return not node.on_device or node.code in (Code.LOAD, Code.SCALAR)
