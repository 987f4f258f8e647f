"""Lowers the host nodes to an op's `bind` function: checks, types, and arithmetic on scalars."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..ir.conditions import ALWAYS, Guard, cannot_fail, guards, simplified
from ..ir.dtypes import DType
from ..ir.graph import Check, Code, Node, Program, reachable
from ..ir.scalars import call_template
from ..ir.simplify import Uniform
from .interface import Interface
from .kernel import INDENT, WIDTH, Function
from .text import AND, Text, joined, literal, negated, quoted, spell

_STEPS = ("meta.promote", "meta.result_type")  # worth keeping, however short
MAX_VOTING_PATHS = 8  # beyond which a kernel is taken to vote under all options


def bind_function(
    program: Program, interface: Interface, uniform: Uniform | None, bodies: Sequence[str], name: str
) -> Function:
    """`bodies` names the kernel, or the uniform kernel and then the general one."""
    writer = _Writer(program, interface, uniform)
    for check in program.checks:
        writer.check(check)
    outputs = dict(zip(interface.outputs, program.outputs, strict=True))
    pieces = {name: output for name, output in outputs.items() if output.piece_of}
    results = program.results if pieces else {name: output.type for name, output in outputs.items()}
    fields = {
        "results": {name: writer.text(type).code for name, type in results.items()},
        "operands": {name: writer.operand(node) for node, name in interface.operands.items()},
        "scalars": {name: writer.scalar(*args) for args, name in interface.scalars.items()},
        "constants": {name: writer.constant(node) for node, name in interface.constants.items()},
    }
    if pieces:
        fields["pieces"] = {
            name: f'("{o.piece_of}", {writer.text(o.type).code})' for name, o in pieces.items()
        }
    options = [f"terms={writer.text(program.terms).code},"] if program.terms else []
    if program.returns:
        options.append(f"returned={literal(interface.outputs).code},")
    if program.averages:
        options.append(f"averages={writer.text(program.averages).code},")
    if voting := [n for n in writer.device.values() if n.code is Code.PRIMITIVE and n.value.votes]:
        options.append(f"votes={writer.is_needed(voting)},")
    body = bodies[0]
    if uniform:
        types = ", ".join(fields["constants"][interface.constants[t]] for t in uniform.types)
        tests = [Text("COMPUTE"), *(negated(writer.text(test)) for test in uniform.scalar_tests)]
        writer.lines.append(f"COMPUTE = meta.uniform({types})")
        fields["constants"]["COMPUTE"] = "COMPUTE"
        body = f"{bodies[0]} if {joined('and', tests).code} else {bodies[1]}"
    arguments = [f"{body},", *(line for item in fields.items() for line in _mapping(*item)), *options]
    lines = (*writer.lines, "return Call(", *(INDENT + line for line in arguments), ")")
    return Function(name, tuple(interface.arguments.values()), lines)


def key_function(program: Program, interface: Interface) -> Function:
    """Draws the key of a call's random numbers, unless its options show that it needs none."""

    def text(node: Node) -> Text:
        return _spelled(node, list(map(text, node.args)), interface)

    assert program.draws is not None
    *own, _ = interface.arguments.values()
    key = Text(f"philox.draw_key({', '.join(own)})")
    if not program.draws.is_constant:
        key = spell("{0} if {1} else {2}", key, text(program.draws), literal(None))
    return Function("_draw_key", tuple(own), (f"return {key.code}",))


def _spelled(node: Node, args: Sequence[Text], interface: Interface) -> Text:
    if node.code is Code.PARAMETER:
        return Text(interface.arguments[node.value])
    if node.is_constant:
        return Text(f"torch.{node.value.name}") if isinstance(node.value, DType) else literal(node.value)
    if node.code is Code.NOT:
        return negated(args[0])
    if node.code is Code.SELECT:
        return spell("{0} if {1} else {2}", args[1], args[0], args[2])
    if node.code is Code.IS_SCALAR:
        return spell(call_template("meta.is_scalar", len(args)), *args)
    if node.code in (Code.AND, Code.OR):
        return joined(node.code.name.lower(), args)
    return spell(node.value, *args)


def _mapping(field: str, entries: dict[str, str]) -> list[str]:
    items = [f'"{name}": {code}' for name, code in entries.items()]
    if len(line := f"{field}={{{', '.join(items)}}},") <= WIDTH + 10:
        return [line]
    return [f"{field}={{", *(f"{INDENT}{item}," for item in items), "},"]


class _Writer:
    def __init__(self, program: Program, interface: Interface, uniform: Uniform | None) -> None:
        self.program, self.interface = program, interface
        roots: list[tuple[Node, Node | None]] = [(check.condition, None) for check in program.checks]
        roots += [(check.call, check.condition) for check in program.checks if check.call]
        for output in program.outputs:
            roots += [
                (node, None) for node in (output.value, output.type, program.terms, program.averages) if node
            ]
        roots += [(type, None) for type in program.results.values() if program.outputs[0].piece_of]
        used = reachable(output.value for output in program.outputs)
        self.guards = guards([*roots, *((node, None) for node in used if node in program.given)])
        nodes = reachable(self.guards)
        self.device = {(node.code, node.value, *node.args): node for node in nodes if node.on_device}
        self.uses = Counter(arg for node in nodes if not node.on_device for arg in node.args)
        self.uses.update(root for root, _ in roots)
        self.uses.update([*interface.constants, *interface.operands, *(uniform.types if uniform else ())])
        self.uses.update(arg for args in interface.scalars for arg in args)
        self.known = {args[0]: name for args, name in reversed(interface.scalars.items())}
        self.known |= interface.constants
        self.checks = {node for check in program.checks for node in (check.call, check.condition)}
        self.namer = interface.namer.copy()
        self.lines: list[str] = []
        self.texts: dict[Node, Text] = {}
        self.named: set[Node] = set()
        self.pending: set[Node] = set()

    def check(self, check: Check) -> None:
        if check.call:
            lines = [self.text(check.call).code]
        else:
            message = quoted(check.message)
            lines = [f"raise {check.exception}({message})"]
            if len(lines[0]) > WIDTH + 10:
                lines = [f"raise {check.exception}(", INDENT + message, ")"]
        if not check.condition.is_constant:
            lines = [*self._if(check.condition), *(INDENT + line for line in lines)]
        self.lines += lines

    def _if(self, condition: Node) -> list[str]:
        """The head of an `if` statement, with a line for each term of a long `and`."""
        terms, pending, seen = [], [condition], set()
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if node.code is Code.AND:
                pending += reversed(node.args)
            else:
                terms.append(self.text(node))
        if len(code := joined("and", terms).code) <= WIDTH + 10 or len(terms) == 1:
            return [f"if {code}:"]
        lines = [f"{INDENT}{'and ' * bool(i)}{term.within(AND)}" for i, term in enumerate(terms)]
        return ["if (", *lines, "):"]

    def operand(self, source: Node) -> str:
        return self._guarded(self.text(source), self.guards[self.device[Code.LOAD, None, source]], "UNUSED")

    def scalar(self, value: Node, type: Node) -> str:
        pair = Text(f"({self.text(value).code}, {self.text(type).code})")
        return self._guarded(pair, self.guards[self.device[Code.SCALAR, None, value, type]], "None")

    def is_needed(self, nodes: Sequence[Node]) -> str:
        paths = list(dict.fromkeys(path for node in nodes for path in self.guards[node]))
        guard = simplified(paths) if len(paths) <= MAX_VOTING_PATHS else ALWAYS
        return self._guarded(Text("True"), guard, "False")

    def constant(self, node: Node) -> str:
        text = self.text(node)
        return text.code if node in self.named else self._guarded(text, self.guards[node], "None")

    def text(self, node: Node) -> Text:
        if node in self.texts:
            return self.texts[node]
        text = self._expression(node)
        # A node can come up again in its own guard; there it is spelled out in place.
        if node in self.pending or node in self.texts:
            return self.texts.get(node, text)
        if self._wants_name(node, text):
            self.pending.add(node)
            code = self._guarded(text, self.guards[node], "None")
            text = Text(self._name(node))
            self.lines.append(f"{text.code} = {code}")
            self.named.add(node)
        self.texts[node] = text
        return text

    def _wants_name(self, node: Node, text: Text) -> bool:
        if cannot_fail(node) or node.code is Code.NOT or node in self.checks:
            return False
        if len(text.code) > WIDTH or node in self.program.names:
            return True
        is_cheap = len(text.code) < 32 and not text.code.startswith(_STEPS) and node not in self.known
        return self.uses[node] > 1 and not is_cheap

    def _name(self, node: Node) -> str:
        known = self.known.get(node) or self.interface.operands.get(node)
        if known and known not in self.interface.arguments.values():
            return known
        wanted = self.program.names.get(node) or self.program.hints.get(node)
        function = str(node.value).partition("(")[0].rpartition(".")[2]
        return self.namer.fresh(wanted or (function if function.isidentifier() and node.value else "value"))

    def _expression(self, node: Node) -> Text:
        return _spelled(node, [self.text(arg) for arg in node.args], self.interface)

    def _guarded(self, text: Text, guard: Guard, otherwise: str) -> str:
        if guard == ALWAYS:
            return text.code
        if not guard:
            return otherwise

        def test(condition: Node, wanted: bool) -> Text:
            return self.text(condition) if wanted else negated(self.text(condition))

        condition = joined("or", [joined("and", [test(*each) for each in path]) for path in guard])
        return spell("{0} if {1} else {2}", text, condition, Text(otherwise)).code
