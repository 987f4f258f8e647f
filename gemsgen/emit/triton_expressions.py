"""Spells the expressions of a kernel in Triton."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..ir import dtypes
from ..ir.dtypes import Kind
from ..ir.graph import Code, Node, argument_of
from ..ir.primitives import COEFFICIENT, CONDITION, INTEGERS, Primitive, Spelling, Typing
from ..ir.program import KEY
from ..ir.types import Types
from . import text
from .inputs import FAST, Input, Inputs, flags_of
from .terms import Expression, Speller, Tests, Variable
from .text import Text

# Triton's own `to` rounds to these as torch does.
_PLAIN_CASTS = {dtypes.BY_NAME[name] for name in ("bool", "int32", "int64", "float32", "float64")}


@dataclass
class TritonSpeller(Speller):
    types: Types
    inputs: Inputs
    forms: Mapping[Node, Spelling]  # for the steps that do not take their primitive's usual spelling
    rereads: Mapping[Node, Input]  # for the steps of `ir/rereads.py`
    used: set[str]  # collects the names that have to be imported
    flags: set[Input] = field(default_factory=set)  # collects the flags that the text tests

    def step(self, term: Expression) -> Text:
        node = term.node
        if node.is_literal:
            return self._literal(node)
        if node.code is Code.SCALAR:
            return Text(self.inputs.name(self.inputs.of(node)))
        if node.code in (Code.LOAD, Code.REDUCE):
            return self._read(term)
        if node.code in (Code.TAKE, Code.PLACE):
            first, index = term.args[0], text.tuple_of(list(map(self.text, term.args[1:])))
            if node.code is Code.PLACE:
                return self._call("", "placed", self.text(first), index)
            assert isinstance(first, Expression)
            return self._read(first, index)
        if node in self.rereads:
            written = Text(self.inputs.name(self.rereads[node]))
            return self._call("", "reread", self._primitive(term), written, Text("at"))
        if node.code is Code.PRIMITIVE:
            return self._primitive(term)
        if node.code is Code.SELECT:
            test, a, b = term.args
            assert isinstance(test, Variable | Expression)
            is_first = test.node.code is not Code.IS_NONE
            arms = (a, b) if is_first else (b, a)
            return text.conditional(self.condition(((test, is_first),)), *map(self.text, arms))
        value, dtype_args = self.text(term.args[0]), [self._dtype(arg) for arg in node.args[1:]]
        if node.code is Code.MARK:
            return self._call("fn", "detach", value)
        if node.code is Code.BITCAST:
            return self._call("casts", "view", value, dtype_args[1], dtype_args[0])
        if node.code in (Code.CAST, Code.ROUND) and node.args[1].value not in _PLAIN_CASTS:
            return self._call("casts", "round_to", value, *dtype_args)
        return text.suffixed(value, f".to({dtype_args[0].code})")

    def _read(self, term: Expression, *index: Text) -> Text:
        node, arguments = term.node, (Text(self.inputs.name(self.inputs.of(term.node))), Text("at"), *index)
        if node.code is Code.REDUCE:
            parts = list(map(self.text, term.args))
            terms = text.tuple_of(parts) if parts[1:] else parts[0]
            return self._call("reduced", node.value.combine, terms, *arguments)
        is_random = argument_of(node.args[0]) == KEY
        return self._call(*(("random_numbers", "rand") if is_random else ("", "load")), *arguments)

    def conjunction(self, tests: Tests) -> Text:
        def flag(term: Variable | Expression, wanted: bool) -> Text:
            self.flags.update(flags_of(term.node))
            name = text.joined("or", [Text(self.inputs.name(each)) for each in flags_of(term.node)])
            # The flag for `bias is None` is HAS_BIAS, which says the opposite.
            return name if wanted != (term.node.code is Code.IS_NONE) else text.unary("not", name)

        return text.joined("and", [flag(*test) for test in tests])

    def _primitive(self, term: Expression) -> Text:
        spelling = self._spelling(term.node)
        operands = []
        for arg, number in zip(term.args, _bare_numbers(self.types, term.node), strict=True):
            operands.append(self.text(arg) if number is None else text.literal(number))
        if not spelling.module:
            return (
                text.binary(spelling.name, *operands)
                if operands[1:]
                else text.unary(spelling.name, *operands)
            )
        if spelling.takes_fast:
            operands.append(
                Text(self.inputs.name(FAST) if spelling is not term.node.value.triton else "False")
            )
        return self._call(spelling.module, spelling.name, *operands)

    def _spelling(self, node: Node) -> Spelling:
        primitive: Primitive = node.value
        usual = (self.types.can_be_bool(node) and primitive.triton_bool) or primitive.triton
        return self.forms.get(node, usual)

    def _literal(self, node: Node) -> Text:
        value, dtype = node.args[0].value, self._dtype(node.args[1])
        if repr(value) == "-0.0":  # Triton makes every zero constant positive
            return self._call("fn", "neg", self._call("fn", "const", text.literal(0.0), dtype))
        number = text.literal(int(value) if isinstance(value, bool) else value, 'float("{}")')
        return self._call("fn", "const", number, dtype)

    def _dtype(self, node: Node) -> Text:
        if not node.is_constant:
            return Text(self.inputs.name(self.inputs.dtype(node)))
        module = "casts" if node.value == dtypes.E8M0 else "tl"
        self.used.add(module)
        return Text(f"{module}.{node.value.triton}")

    def _call(self, module: str, function: str, *args: Text) -> Text:
        self.used.add(module or function)
        return text.call(f"{module}.{function}" if module else function, *args)


def inputs_of(types: Types, inputs: Inputs, node: Node) -> Iterator[Input]:
    """Yields the inputs that appear in the text of one step, including the dtypes of its literals."""
    if node.code in (Code.LOAD, Code.SCALAR):
        if not node.is_literal:
            yield inputs.of(node)
        return
    if node.code is Code.REDUCE:
        yield inputs.of(node)
    if node.code is Code.SELECT:
        yield from flags_of(node.args[0])
    numbers = _bare_numbers(types, node) if node.code is Code.PRIMITIVE else [None] * len(node.args)
    named = [
        arg.args[1]
        for arg, number in zip(node.args, numbers, strict=True)
        if arg.is_literal and number is None
    ]
    named += node.args[1:] if node.code in (Code.CONVERT, Code.CAST, Code.ROUND, Code.BITCAST) else ()
    yield from (inputs.dtype(type) for type in named if not type.is_constant)


def _bare_numbers(types: Types, node: Node) -> list[float | None]:
    """For each operand of a primitive, returns the plain number that it can be written as, or None.

    `x * 2` can replace `x * fn.const(2, DTYPE)` if another operand gives the step its dtype, and the number
    means the same in every dtype that the step can have.
    """
    roles = list(zip(node.value.parameters, node.args, strict=True))
    is_typed = any(
        not arg.is_literal for role, arg in roles if role not in (CONDITION, COEFFICIENT, *INTEGERS)
    )

    def bare(role: str, arg: Node) -> float | None:
        if not (is_typed and arg.is_literal) or role in (CONDITION, *INTEGERS):
            return None
        value, lowest = arg.args[0].value, types.lowest(arg.args[1])
        if isinstance(value, bool) or not math.isfinite(value) or repr(value) == "-0.0":
            return None
        if isinstance(value, int) and 0 <= value <= 127 and lowest >= Kind.INTEGRAL:
            return value
        if lowest < Kind.FLOATING or (node.value.typing is Typing.COMPARE and not _is_float32(value)):
            return None
        return value if abs(value) < 2**24 else float(value)

    return [bare(role, arg) for role, arg in roles]


def _is_float32(value: float) -> bool:
    """Whether float32 holds the value exactly. Triton narrows the literal of a comparison to float32."""
    return abs(value) < 2**31 and struct.unpack("f", struct.pack("f", value))[0] == value
