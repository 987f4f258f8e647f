"""Lowers the device nodes to the lines of a function: load, compute, store. Triton or torch."""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..ir import precision
from ..ir.conditions import ALWAYS, Guard, Path, guards, narrowed
from ..ir.dtypes import Kind
from ..ir.graph import Code, Node, device_nodes, reachable
from ..ir.primitives import COEFFICIENT, CONDITION, Primitive, Typing
from .interface import Interface, is_literal
from .text import ATOM, Text, joined, literal, negated, spell

WIDTH = 80  # an expression that is longer gets a name and a line of its own
INDENT = "    "


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    doc: str = ""


@dataclass(frozen=True)
class Source:
    """What to lower."""

    outputs: Sequence[Node]
    returns: bool  # the schedule stores or sums the outputs
    sums: bool
    backward: bool
    interface: Interface
    constants: Mapping[Node, str]
    given: frozenset[Node]
    names: Mapping[Node, str]
    hints: Mapping[Node, str]


def triton_body(name: str, source: Source, doc: str = "") -> Function:
    writer = _TritonWriter(source)
    values = writer.compute()
    outputs = () if source.returns else source.interface.outputs
    stores = [f"store({out}, at, {value})" for out, value in zip(outputs, values, strict=False)]
    runtime, constants = writer.parameters()
    parameters = ("at", *outputs, *runtime, *(f"{each}: tl.constexpr" for each in constants))
    return Function(name, parameters, (*writer.lines, *(stores or [_return(values)])), doc)


def eager_body(name: str, source: Source) -> Function:
    writer = _EagerWriter(source)
    values = writer.compute()
    runtime, constants = writer.parameters()
    return Function(name, (*runtime, *constants), (*writer.lines, _return(values)))


def _return(values: Sequence[str]) -> str:
    return f"return {', '.join(values)}" if len(values) > 1 else f"return ({values[0]},)"


@dataclass
class _Block:
    guard: Guard  # on which it runs
    lines: list[str] = field(default_factory=list)
    open: Guard = ALWAYS  # of the `if` that its last line is in

    def holds(self, guard: Guard) -> bool:
        """Whether the block runs whenever `guard` is met."""
        return all(any(set(own) <= set(path) for own in self.guard) for path in guard)


class _Writer:
    def __init__(self, source: Source) -> None:
        self.source, self.interface = source, source.interface
        self.nodes = device_nodes(source.outputs)
        roots = (*source.outputs, *source.given.intersection(self.nodes))
        self.guards = guards(((node, None) for node in roots), on_device=True)
        self.uses = Counter([*source.outputs, *(arg for node in self.nodes for arg in node.args)])
        self.namer = source.interface.namer.copy()
        self.texts: dict[Node, Text] = {}
        self.used: set[str] = set()
        self.ends = set(source.outputs if source.returns else ())  # the right sides of assignments
        self.blocks = [_Block(ALWAYS)]  # the function, and the arms of `if`s that are being written
        self.lines = self.blocks[0].lines

    def load(self, name: str) -> str:
        raise NotImplementedError

    def dtype(self, node: Node) -> str:
        raise NotImplementedError

    def literal(self, node: Node) -> Text:
        raise NotImplementedError

    def template(self, node: Node) -> str:
        """For a CAST, a BITCAST or a PRIMITIVE."""
        raise NotImplementedError

    def takes_bare(self, node: Node, value: float) -> bool:
        """Whether this primitive computes the right thing from a plain Python number."""
        raise NotImplementedError

    def compute(self) -> list[str]:
        """Writes the statements, and returns the outputs' expressions."""
        order = list(self.interface.operands)
        for node in sorted(
            (n for n in self.nodes if n.code is Code.LOAD), key=lambda n: order.index(n.args[0])
        ):
            self._load(node)
        for node in self.nodes:
            if (
                node.code is not Code.LOAD
                and self.guards[node] == ALWAYS
                and (node in self.source.names or self.uses[node] > 1)
            ):
                self._text(node)
        texts = [self._text(output) for output in self.source.outputs]
        if not self.source.returns or sum(len(text.code) for text in texts) <= WIDTH // 2:
            return [text.code for text in texts]
        named = zip(self.interface.outputs, texts, strict=True)
        self.lines += [f"{name} = {text.code}" for name, text in named if name != text.code]
        return list(self.interface.outputs)

    def parameters(self) -> tuple[list[str], list[str]]:
        """Those that the lines use: the run-time ones, and the constants."""
        runtime = [*self.interface.operands.values(), *self.interface.scalars.values()]
        constants = [*self.source.constants.values(), "FAST"]
        return [n for n in runtime if n in self.used], [n for n in constants if n in self.used]

    def constant(self, node: Node) -> str:
        if node.is_constant:
            return self.dtype(node)
        self.used.add(self.source.constants[node])
        return self.source.constants[node]

    def _load(self, node: Node) -> None:
        name = self.interface.operands[node.args[0]]
        self.used.add(name)
        code = self.load(name)
        if self.uses[node] == 1:
            # The usual case: the operand is only used after one conversion, so do that here.
            user = next((n for n in self.nodes if n.code is Code.CONVERT and n.args[0] is node), None)
            if user is not None:
                node, code = user, f"{code}.to({self.constant(user.args[1])})"
        if code != name:
            self._statement(node, [f"{name} = {code}"])
        self.texts[node] = Text(name)

    def _text(self, node: Node) -> Text:
        if node not in self.texts:
            if node.code is Code.SELECT:
                self.texts[node] = self._select(node)
            else:
                text = self._expression(node)
                self.texts[node] = self._placed(node, text)
        return self.texts[node]

    def _placed(self, node: Node, text: Text) -> Text:
        """The expression itself, or the name of a statement that holds it."""
        # Repeating a short step in each arm reads better than a condition that lists the arms.
        repeatable = len(self.guards[node]) > 1 and len(text.code) <= WIDTH // 2
        wanted = node in self.source.names or (self.uses[node] > 1 and not repeatable)
        if node.code is Code.SCALAR or not (wanted or (len(text.code) > WIDTH and node not in self.ends)):
            return text
        name = self._name(node)
        self._statement(node, [f"{name} = {text.code}"])
        return Text(name)

    def _name(self, node: Node) -> str:
        if self.source.returns and node in self.source.outputs and node not in self.source.names:
            return self.interface.outputs[self.source.outputs.index(node)]
        known = self.source.names.get(node) or self.source.hints.get(node)
        if not known and node.code is Code.CONVERT:
            base = self._text(node.args[0]).code
            known = f"{base}_{self.constant(node.args[1]).rpartition('.')[2].lower()}"
        if not (known and known.isidentifier()):
            known = "result" if node in self.source.outputs else getattr(node.value, "name", "value").lower()
        return self.namer.fresh(str(known))

    def _expression(self, node: Node) -> Text:
        if is_literal(node):
            return self.literal(node)
        if node.code is Code.SCALAR:
            self.used.add(self.interface.scalars[node.args])
            return Text(self.interface.scalars[node.args])
        if node.code is Code.MARK:
            return spell("{0}.detach()", self._text(node.args[0]))
        if node.code is Code.PRIMITIVE:
            return spell(self.template(node), *self._operands(node, node.value))
        template = "{0}.to({1})" if node.code is Code.CONVERT else self.template(node)
        return spell(template, self._text(node.args[0]), *(Text(self.constant(arg)) for arg in node.args[1:]))

    def _operands(self, node: Node, primitive: Primitive) -> list[Text]:
        """A literal stays a plain number if another operand can lend it a dtype."""
        roles = list(zip(primitive.parameters, node.args, strict=True))
        typed = any(not is_literal(arg) for role, arg in roles if role not in (CONDITION, COEFFICIENT))
        texts = []
        for role, arg in roles:
            number = _bare_number(arg) if typed and role != CONDITION else None
            bare = number is not None and self.takes_bare(node, number)
            texts.append(literal(number) if bare else self._text(arg))
        return texts

    def _select(self, node: Node) -> Text:
        """A conditional expression, or an `if` statement where the arms need one."""
        outer, self.blocks = self.blocks, self.blocks[: self._home(self.guards[node]) + 1]
        cases, rest = [], node
        while rest is node or self._continues_chain(rest):
            guard, (flag, taken, rest) = self.guards[rest], rest.args
            wanted = self._continues_chain(rest) or not self._continues_chain(taken)
            test = self.constant(flag) if wanted else f"not {self.constant(flag)}"
            taken, rest = (taken, rest) if wanted else (rest, taken)
            cases.append((test, taken, narrowed(guard, flag, wanted)))
        cases.append(("", rest, narrowed(guard, flag, not wanted)))
        # What is needed outside one arm is written first, with all that it needs, ahead of the `if`.
        for step in reachable((arm for _, arm, _ in cases), lambda n: n.on_device and n not in self.texts):
            shared = step.compute is not None and (step in self.source.names or self.uses[step] > 1)
            if shared and not any(_Block(tuple(paths)).holds(self.guards[step]) for *_, paths in cases):
                self._text(step)
        arms = [(test, *self._arm(arm, paths)) for test, arm, paths in cases]
        self.blocks = outer
        text = spell("{0} if {1} else {2}", arms[0][2], Text(arms[0][0]), arms[1][2])
        if len(arms) == 2 and len(text.code) <= WIDTH and not any(body for _, body, _ in arms):
            return self._placed(node, text)
        name, lines = self._name(node), []
        for position, (test, body, value) in enumerate(arms):
            lines.append(f"{'elif' if position else 'if'} {test}:" if test else "else:")
            lines += [INDENT + line for line in (*body, f"{name} = {value.code}")]
        self._statement(node, lines)
        return Text(name)

    def _arm(self, node: Node, paths: Sequence[Path]) -> tuple[list[str], Text]:
        self.blocks.append(_Block(tuple(paths)))
        self.ends.update([node] if self.uses[node] == 1 else [])
        text = self._text(node)
        return self.blocks.pop().lines, text

    def _continues_chain(self, node: Node) -> bool:
        return node.code is Code.SELECT and self.uses[node] == 1 and node not in self.source.names

    def _home(self, guard: Guard) -> int:
        return max(depth for depth, block in enumerate(self.blocks) if block.holds(guard))

    def _statement(self, node: Node, lines: list[str]) -> None:
        guard = self.guards[node]
        block = self.blocks[self._home(guard)]
        if guard == block.guard:
            guard = ALWAYS
        elif len(block.guard) == 1:
            guard = tuple(tuple(test for test in path if test not in block.guard[0]) for path in guard)
        if guard not in (ALWAYS, block.open):
            block.lines.append(f"if {self._condition(guard)}:")
        block.open = guard
        block.lines += lines if guard == ALWAYS else [INDENT + line for line in lines]

    def _condition(self, guard: Guard) -> str:
        def test(flag: Node, wanted: bool) -> Text:
            return Text(self.constant(flag)) if wanted else negated(Text(self.constant(flag)))

        paths = [joined("and", [test(*each) for each in path]) for path in guard]
        return joined("or", paths).code or "False"


class _TritonWriter(_Writer):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        # The terms of a sum can cancel, so they get no cheaper forms.
        self.forgiving = set() if source.sums else precision.forgiving(source.outputs)
        self.irrational = precision.irrational(source.outputs)

    def load(self, name: str) -> str:
        return f"load({name}, at)"

    def dtype(self, node: Node) -> str:
        return f"tl.{node.value.triton}"

    def literal(self, node: Node) -> Text:
        assert node.compute is not None
        value, dtype = node.args[0].value, self.constant(node.compute)
        if repr(value) == "-0.0":  # Triton makes every zero constant positive
            return Text(f"fn.neg(fn.const(0.0, {dtype}))", ATOM)
        number = literal(int(value) if isinstance(value, bool) else value, 'float("{}")')
        return Text(f"fn.const({number.code}, {dtype})")

    def template(self, node: Node) -> str:
        if node.code is Code.CAST:
            return "fn.round_to({0}, {1})"
        if node.code is Code.BITCAST:
            return "fn.view({0}, {2}, {1})"
        primitive: Primitive = node.value
        if primitive.fast and node in self.forgiving:
            self.used.add("FAST")
            return primitive.fast if node in self.irrational else primitive.fast_rational
        if primitive.triton_backward and self.source.backward:
            return primitive.triton_backward
        can_be_bool = node.compute is not None and node.compute.bounds[0] == Kind.BOOL
        return primitive.triton_bool if can_be_bool and primitive.triton_bool else primitive.triton

    def takes_bare(self, node: Node, value: float) -> bool:
        if node.value.typing is not Typing.COMPARE:
            return True
        # A comparison narrows its literal to float32 first.
        return abs(value) < 2**31 and struct.unpack("f", struct.pack("f", value))[0] == value


class _EagerWriter(_Writer):
    def load(self, name: str) -> str:
        return name

    def dtype(self, node: Node) -> str:
        return f"torch.{node.value.name}"

    def literal(self, node: Node) -> Text:
        assert node.compute is not None
        return Text(f"eager.const({literal(node.args[0].value).code}, {self.constant(node.compute)})")

    def template(self, node: Node) -> str:
        casts = {Code.CAST: "eager.round_to({0}, {1})", Code.BITCAST: "eager.view({0}, {2}, {1})"}
        return casts.get(node.code) or str(node.value.torch)

    def takes_bare(self, node: Node, value: float) -> bool:
        return str(node.value.torch).startswith("{0} ")


def _bare_number(node: Node) -> float | None:
    """A literal that means the same in every dtype that its step can have."""
    if not is_literal(node) or node.compute is None:
        return None
    value, lowest = node.args[0].value, node.compute.bounds[0]
    if isinstance(value, bool) or not math.isfinite(value) or repr(value) == "-0.0":
        return None
    if isinstance(value, int) and 0 <= value <= 127 and lowest >= Kind.INTEGRAL:
        return value
    if lowest < Kind.FLOATING:
        return None
    return value if abs(value) < 2**24 else float(value)
