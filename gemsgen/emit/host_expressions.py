"""Spells the expressions of host code in Python."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ..ir.dtypes import DType
from ..ir.graph import BOOLEAN, Code, Node
from ..ir.scalars import EQUAL, NOT_EQUAL
from . import text
from .terms import Brackets, Expression, Speller, Template, Term, Tests, Variable
from .text import Text

_Operands = Sequence[tuple[Any, bool]]  # variables and expressions, each with the truth that is wanted of it


@dataclass
class HostSpeller(Speller):
    parameters: Mapping[Node, str]
    used: set[str]  # collects the names that have to be imported

    def text(self, term: Template | Term) -> Text:
        if isinstance(term, Brackets):  # a call of `Load` or of `meta.promote` needs its first word imported
            self.used.add(term.opening.removesuffix("(").partition(".")[0])
        return super().text(term)

    def step(self, term: Expression) -> Text:
        node = term.node
        if node.code is Code.PARAMETER:
            return Text(self.parameters[node])
        if node.is_constant:
            return self._constant(node.value)
        if node.code in (Code.AND, Code.OR):
            return self._logic(node.code, [(arg, True) for arg in term.args])
        if node.code is Code.NOT:
            return self._negation(term.args[0])
        args = list(map(self.text, term.args))
        match node.code:
            case Code.CALL:
                function, count = node.value, len(args) - len(node.value.keywords)
                keywords = dict(zip(function.keywords, args[count:], strict=True))
                return self.call(function.module, function.name, *args[:count], **keywords)
            case Code.OPERATOR:
                return (
                    text.binary(node.value.symbol, *args)
                    if args[1:]
                    else text.unary(node.value.symbol, *args)
                )
            case Code.ATTRIBUTE:
                return text.suffixed(args[0], f".{node.value}")
            case Code.INDEX | Code.SLICE:
                ends = ":".join("" if arg.code == "None" and args[2:] else arg.code for arg in args[1:])
                return text.suffixed(args[0], f"[{ends.removesuffix(':')}]")
            case Code.TUPLE:
                return text.tuple_of(args)
            case Code.IS_NONE:
                return text.binary("is", args[0], Text("None"))
            case Code.IS_SCALAR:
                return self.call("meta", "is_scalar", *args)
        return text.conditional(*args)

    def conjunction(self, tests: Tests) -> Text:
        return self._logic(Code.AND, tests)

    def call(self, module: str, function: str, *args: Text, **keywords: Text) -> Text:
        self.used.add(module or function)
        return text.call(f"{module}.{function}" if module else function, *args, **keywords)

    def _constant(self, value: object) -> Text:
        if isinstance(value, DType):
            self.used.add("torch")
            return Text(f"torch.{value.name}")
        self.used.update(["math"] * text.needs_math(value))
        return Text(value.__name__) if isinstance(value, type) else text.literal(value)

    def _negation(self, term: Term) -> Text:
        if isinstance(term, Expression) and term.node.code is Code.OR:
            return self._logic(Code.AND, [(term, False)])
        if isinstance(term, Expression) and term.node.code is Code.IS_NONE:
            return text.binary("is not", self.text(term.args[0]), Text("None"))
        if isinstance(term, Expression) and term.node.value in (EQUAL, NOT_EQUAL):
            return text.binary("!=" if term.node.value is EQUAL else "==", *map(self.text, term.args))
        return text.unary("not", self.text(term))

    def _logic(self, code: Code, tests: _Operands) -> Text:
        """Spells an `and` or an `or`. `x == 1 or x == 2` becomes `x in (1, 2)`, and its negation `not in`."""

        def compared(test: tuple[Any, bool]) -> Term | None:
            term, wanted = test
            is_equality = (
                isinstance(term, Expression) and term.node.value is EQUAL and wanted == (code is Code.OR)
            )
            return (
                term.args[0]
                if is_equality and isinstance(term, Expression) and term.node.args[1].is_constant
                else None
            )

        operands = []
        for value, group in groupby(_flattened(code, tests), compared):
            run = list(group)
            if value and run[1:]:
                constants = [self._constant(term.node.args[1].value) for term, _ in run]
                symbol = "in" if code is Code.OR else "not in"
                operands.append(text.binary(symbol, self.text(value), text.tuple_of(constants)))
            else:
                operands += [self.text(term) if wanted else self._negation(term) for term, wanted in run]
        return text.joined(code.name.lower(), operands)


def _flattened(code: Code, tests: _Operands) -> Iterator[tuple[Any, bool]]:
    """The operands of a nested `and` or `or`. In an `and`, `not (a or b)` counts as `not a and not b`."""
    for term, wanted in tests:
        if isinstance(term, Variable):
            yield term, wanted
        elif (term.node.code is code and wanted) or (
            code is Code.AND and term.node.code is Code.OR and not wanted
        ):
            yield from _flattened(code, [(arg, wanted) for arg in term.args])
        elif term.node.code is Code.NOT and (wanted or term.node.args[0].bounds == BOOLEAN):
            yield from _flattened(code, [(term.args[0], not wanted)])
        else:
            yield term, wanted
