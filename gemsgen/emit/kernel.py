"""Writes a kernel's body: a Triton function that loads one tile, computes, and returns its values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from ..ir import precision, rereads
from ..ir.conditions import ALWAYS, Guard, Path, guards, merged
from ..ir.graph import Code, Node, device_nodes, reachable
from ..ir.program import Kernel, Program
from . import blocks, imports, terms, text, variables
from .inputs import FAST, Input, Inputs, Role, flags_of
from .local_names import name_locals
from .naming import Describer, Namer
from .statements import Sequencer, Statement, arranged, in_order
from .terms import NO_VALUE, Cases, Guarded
from .text import INDENT, Text
from .triton_expressions import TritonSpeller, inputs_of

# The most steps that a `return` of several values computes inline; with more, each value gets a variable.
_MOST_RETURNED_STEPS = 3
_MOST_VOTING_PATHS = 8  # with more paths than this, a body is taken to vote in every call
_READS = (Code.LOAD, Code.REDUCE)


class Body:
    """One kernel's statements. `lines` spells them later, once the inputs of both kernels have names."""

    def __init__(
        self,
        names: tuple[str, str],
        program: Program,
        kernel: Kernel,
        inputs: Inputs,
        safe: Mapping[Node, Guard],
    ) -> None:
        """Plans the statements. `names` are those of the function, and of the named tuple that it may return.

        `safe` gives guards under which some nodes can run even if they are not needed.
        """
        (self.name, self._tuple_name), self.is_backward = names, kernel is not program.forward
        self._program, self.kernel, self._inputs = program, kernel, inputs
        self.guards = {node: guard for node, guard in guards(kernel.roots, True, safe).items() if guard}
        self._forms = precision.forms(program, kernel)
        again = rereads.of(program.backward) if self.is_backward and program.backward else {}
        self._rereads = {node: Input(Role.REREAD, *again[node]) for node in again if node in self.guards}
        # All the loads come first, so that they wait for memory together. An absent tensor loads as zero.
        placed = {node: ALWAYS if node.code is Code.LOAD else guard for node, guard in self.guards.items()}
        # A table is read only together with its index, so it is no variable.
        self._tables = {node.args[0]: node for node in self.guards if node.code is Code.TAKE}
        chosen = self._variables(placed)
        chosen.nodes.difference_update(self._tables)
        sequencer = Sequencer(placed, chosen, _is_leaf)
        for node in sorted(chosen.nodes, key=lambda node: (node.code is not Code.LOAD, self._position(node))):
            is_returned = (
                node in kernel.values and node not in program.names.own and node.code is not Code.LOAD
            )
            if placed[node] == ALWAYS and not is_returned:
                sequencer.term(node)
        returned = (
            Guarded(piece.needed, piece.value, NO_VALUE, is_plain_if_known=True) for piece in kernel.pieces
        )
        self._returned = [sequencer.filled(each) for each in returned]
        self._block = arranged(sequencer.statements)
        self.needs = self._needs()

    @property
    def votes(self) -> Guard:
        """The conditions under which the body branches on a test of its whole tile (`Primitive.votes`)."""
        voting = (
            guard for node, guard in self.guards.items() if node.code is Code.PRIMITIVE and node.value.votes
        )
        paths = list(dict.fromkeys(path for guard in voting for path in guard))
        return merged(paths) if len(paths) <= _MOST_VOTING_PATHS else ALWAYS

    @property
    def cost(self) -> int:
        """Counts the steps that every call takes for each element, but for a row-wise op's cheap forms."""
        of_elements: set[Node] = set()  # the other nodes follow from statistics and numbers alone
        for node in device_nodes(self.kernel.values):
            if node.code is Code.LOAD or (node.code is not Code.REDUCE and of_elements & {*node.args}):
                of_elements.add(node)
        steps = [n.value for n in of_elements if n.code is Code.PRIMITIVE and self.guards.get(n) == ALWAYS]
        return int(sum(each.cost for each in steps if not (self._program.is_row_wise and each.is_fast_close)))

    def read_names(self) -> dict[Input, str]:
        """The names that the formula gives to the statistics that the body reads."""
        reads = (node for node in self.guards if node.code is Code.REDUCE and node in self._program.names.own)
        return {self._inputs.of(node): self._program.names.own[node] for node in reads}

    def lines(self, describer: Describer, used: set[str]) -> list[list[str]]:
        """Returns the lines of the named tuple, if there is one, and then those of the function.

        The names that the lines need imported are added to `used`.
        """
        names = {given: self._inputs.name(given) for given in self.needs}
        reserved = {
            *imports.RESERVED,
            "at",
            self._tuple_name,
            *(names[given] for given in names if given.role is not Role.LOAD),
        }
        name_locals(
            self._block,
            terms.Brackets("(", tuple(self._returned), (), ")"),
            self._inherited_names(names),
            reserved,
            describer,
            self._program.names,
        )
        speller = TritonSpeller(self._program.types, self._inputs, self._forms, self._rereads, used)

        def statement(each: Statement) -> Text | None:
            assert each.target is not None and each.value is not None
            value = speller.text(each.value)
            return None if value.code == each.target.name else value.affixed(f"{each.target.name} = ")

        block = blocks.lines_of(self._block, statement, speller.condition)
        values = list(map(speller.text, self._returned))
        # A test that follows from another is not written, so its flag may turn out to be needless.
        self.needs = {
            k: guard for k, guard in self.needs.items() if k.role is not Role.FLAG or k in speller.flags
        }
        parameters = [names[given] + ": tl.constexpr" * (given.role >= Role.DTYPE) for given in self.needs]
        used.update(["triton", *["tl"] * any(given.role >= Role.DTYPE for given in self.needs)])
        header = text.bracketed(f"def {self.name}(", map(Text, ["at", *parameters]), "):")
        function = ["@triton.jit", *header.lines(), *block]
        if not values[1:] or not (
            self.kernel.statistics or any(type(each) is Cases for each in self._returned)
        ):
            is_pair = not values[1:] and self.kernel.values[0].code is Code.PLACE  # which is not two values
            return [function + text.returning([text.tuple_of(values)] if is_pair else values).lines(INDENT)]
        used.add("namedtuple")
        fields = self._fields(describer)
        declared = text.call("namedtuple", text.literal(self._tuple_name), text.literal(" ".join(fields)))
        returned = text.call(f"return {self._tuple_name}", **dict(zip(fields, values, strict=True)))
        return [declared.affixed(f"{self._tuple_name} = ").lines(), function + returned.lines(INDENT)]

    def _fields(self, describer: Describer) -> list[str]:
        """A name for each of the body's values, which says where the value goes."""
        namer, fields = Namer(()), []
        reads = sorted((node for node in self.guards if node.code is Code.REDUCE), key=lambda n: -n.number)
        statistics = {node.value.statistic: self._inputs.name(self._inputs.of(node)) for node in reads}
        forward = self._program.forward.results
        parts = {p.view: f"{r.name}_part{i}" for r in forward for i, p in enumerate(r.pieces) if p.view}
        for result in (*self.kernel.results, *self.kernel.statistics):
            name = (result.name or f"{statistics[result.type]}_terms").lstrip("_")
            for position, piece in enumerate(result.pieces):
                by_view = (
                    f"grad_{describer.source(piece.view)}"
                    if self.is_backward and piece.view and result.name
                    else name
                )
                by_terms = [f"{name}_from_{describer.name(piece.terms)}"] if piece.terms else []
                by_part = (
                    [f"{by_view}_from_{parts[piece.terms]}"] if piece.terms and piece.terms in parts else []
                )
                is_part = result.pieces[1:] and not self.is_backward
                choices = (*[f"{name}_part{position}"] * bool(is_part), by_view, *by_part, *by_terms)
                fields.append(namer.fresh(*choices))
        return fields

    def _inherited_names(self, names: Mapping[Input, str]) -> dict[Node, str]:
        """The variables that take over a parameter's name.

        Those are the loads and the reductions, and the steps that the host computes for a number and the
        kernel for a tensor,
        as in `if not X_IS_SCALAR: rest = 1 - x`.
        """
        reading = (node for node in self.guards if node.code in _READS)
        found = {self._tables.get(node, node): names[self._inputs.of(node)] for node in reading}
        scalars = [node for node in self.guards if node.code is Code.SCALAR and not node.is_literal]
        reads = Counter(map(self._inputs.of, scalars))
        uses = Counter([*self.kernel.values, *(arg for node in self.guards for arg in node.args)])
        for select in self.guards:
            if select.code is Code.SELECT and select.args[0].code is Code.IS_SCALAR:
                scalar, step = select.args[1:]
                if scalar in scalars and reads[self._inputs.of(scalar)] == uses[scalar] == uses[step] == 1:
                    found = dict.fromkeys((select, step), names[self._inputs.of(scalar)]) | found
        return found

    def _variables(self, placed: Mapping[Node, Guard]) -> variables.Variables:
        names, values = self._program.names, self.kernel.values

        gradient_of = names.gradient_of
        # These are the partial sums of gradients. Only the total gets a variable, unless the sum is long.
        subtotals = {
            arg for node in placed for arg in node.args if gradient_of.get(arg, arg) is gradient_of.get(node)
        }

        named = Counter(map(names.of, placed))

        def is_kept(node: Node) -> bool:
            is_named = node in names.own or (gradient_of.get(node) in names.own and node not in subtotals)
            is_named |= node in names.inherited and named[names.of(node)] == 1  # not once for each view
            is_rounded = (
                node.code is Code.ROUND and node.args[0].code is not Code.SCALAR and node not in values
            )
            is_read = node.code in (*_READS, Code.TAKE) or node in self._rereads
            return is_read or is_rounded or (is_named and node.code is not Code.SCALAR)

        def repeats(node: Node) -> int:
            is_operator = node.code is Code.PRIMITIVE and (
                not node.value.triton.module or node.value.name in ("abs", "neg")
            )
            return 3 if is_operator or node.code is Code.CONVERT else 1

        def has_name(node: Node) -> bool:
            return bool(names.of(node)) or node in gradient_of

        chosen = variables.choose(
            placed, values, is_leaf=_is_leaf, is_kept=is_kept, has_name=has_name, repeats=repeats
        )
        computed = [
            each for each in values if each in placed and each not in chosen.nodes and not _is_leaf(each)
        ]
        steps = reachable(computed, lambda node: node not in chosen.nodes and not _is_leaf(node))
        if values[1:] and len(steps) > _MOST_RETURNED_STEPS and not self.kernel.statistics:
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
            if node in self._rereads:
                paths[self._rereads[node]] += guard
            if node in self._forms and self._forms[node].takes_fast:
                paths[FAST] = list(ALWAYS)
        for value, guard in self.kernel.roots:
            if value.is_literal and guard and not value.args[1].is_constant:
                paths[self._inputs.dtype(value.args[1])] += self.guards[value]
        statements = list(in_order(self._block))
        tested = [statement.path for statement in statements]
        for term in (*self._returned, *(each.value for each in statements if each.value)):
            tested += terms.paths_tested(term)
        for path in tested:
            for depth, (condition, _) in enumerate(path):
                for flag in flags_of(condition):
                    paths[flag] += [path[:depth]]
        order = sorted(paths, key=lambda given: (given.role, given.node.number if given.node else 0))
        return {given: merged(paths[given]) for given in order}


def _is_leaf(node: Node) -> bool:
    return not node.on_device or node.code in (Code.LOAD, Code.SCALAR)
