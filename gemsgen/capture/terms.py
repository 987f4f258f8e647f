"""A formula as a graph of terms, which has no names for its values and no order for its lines.

A value that the formula uses twice is one term, so one random draw that is used twice is not two draws.
"""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import Mistake
from ..spec.signature import REQUIRED, Parameter

PARAMETER, CONSTANT = "parameter", "constant"  # the heads of the terms that have a `value`
_MODULES = ("torch", "F", "prims", "math")
_DTYPES = {f"torch.{name}": each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}


class Seen(NamedTuple):
    """What a model's graph shows of the tensor that a region's term stands for."""

    position: int  # of the tensor's node
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_computed: bool  # by a step of the region, so that the tensor is neither an input nor a view
    defaults: Mapping[str, Any]  # of the keywords that the step's call leaves out


@dataclass(frozen=True, eq=False)
class Term:
    head: str  # such as "BinOp Add", ".mean()", "F.silu()" or ".dtype"
    parts: tuple[Term, ...] = ()  # the object of a method or an attribute comes first
    keywords: Mapping[str, Term] = field(default_factory=dict)
    value: Any = None  # a constant's value, or a `Parameter`
    seen: Seen | None = None

    def __deepcopy__(self, _: Any) -> Term:
        return self

    @property
    def operands(self) -> tuple[Term, ...]:
        return *self.parts, *(self.keywords[key] for key in sorted(self.keywords))


class Function(NamedTuple):
    """A formula with its parameters."""

    parameters: Sequence[Parameter]
    statements: Sequence[ast.stmt]
    result: ast.expr


def results_of(
    function: Function,
    arguments: Sequence[Term],
    callees: Mapping[str, Function] = {},
    seen: Mapping[ast.expr, Seen] = {},
) -> tuple[Term, ...]:
    """Puts the formula of each of the `callees` in the place of its call.

    Raises a `Mistake` if the formula has a statement that no region has, such as an `if`.
    """
    result = _Reader(function, arguments, callees, seen).result()
    return result.parts if result.head == "Tuple" else (result,)


def walk(terms: Iterable[Term]) -> Iterator[Term]:
    """Yields each term once, with its operands after it."""
    met, pending = set(), list(terms)[::-1]
    while pending:
        if (term := pending.pop()) not in met:
            met.add(term)
            yield term
            pending += term.operands[::-1]


def key_of(results: Sequence[Term], parameters: Sequence[Term]) -> tuple[str, tuple[int, ...]]:
    """Returns a key that equal formulas share, and the parameters' positions in the order of their use."""
    numbers = {term: number for number, term in enumerate(walk(results))}
    lines = [
        (term.head, _label(term), sorted(term.keywords), [numbers[each] for each in term.operands])
        for term in numbers
    ]
    text = repr((lines, [numbers[each] for each in results]))
    order = tuple(parameters.index(term) for term in numbers if term.head == PARAMETER)
    return hashlib.sha256(text.encode()).hexdigest()[:24], order


def constant(value: Any) -> Term:
    return Term(CONSTANT, value=value)


def _label(term: Term) -> str:
    return term.value.annotation if term.head == PARAMETER else repr(term.value)


class _Reader:
    def __init__(
        self,
        function: Function,
        arguments: Sequence[Term],
        callees: Mapping[str, Function],
        seen: Mapping[ast.expr, Seen],
    ) -> None:
        self._function, self._callees, self._seen = function, callees, seen
        self._scope = {each.name: term for each, term in zip(function.parameters, arguments, strict=True)}

    def result(self) -> Term:
        for statement in self._function.statements:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._scope[name] = self._term(value)
                case ast.Assign(targets=[ast.Tuple(elts=names)], value=value):
                    whole = self._term(value)
                    for index, each in enumerate(names):
                        item = Term("Subscript", (whole, constant(index)), seen=self._seen.get(each))
                        is_known = whole.head == "Tuple" and len(whole.parts) == len(names)
                        self._scope[ast.unparse(each)] = whole.parts[index] if is_known else item
                case _:
                    raise Mistake("no region has such a statement")
        return self._term(self._function.result)

    def _term(self, node: ast.expr | None) -> Term:
        seen = self._seen.get(node) if node else None
        match node:
            case None:
                return constant(None)
            case ast.Constant(value=value):
                return constant(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as value)):
                return constant(-value)
            case ast.Name(id=name) if name in self._scope:
                return self._scope[name]
            case ast.Name() | ast.Attribute() if self._is_global(node):
                path = ast.unparse(node)
                return constant(_DTYPES[path]) if path in _DTYPES else Term(path)
            case ast.Attribute(value=value, attr=name):
                return Term(f".{name}", (self._term(value),), seen=seen)
            case ast.Call(func=callee, args=args):
                parts = tuple(map(self._term, args))
                keywords = {str(each.arg): self._term(each.value) for each in node.keywords}
                if isinstance(callee, ast.Name) and callee.id in self._callees:
                    return self._inlined(callee.id, parts, keywords)
                called = self._term(callee)
                return Term(f"{called.head}()", (*called.parts, *parts), keywords, seen=seen)
            case ast.Slice(lower=lower, upper=upper, step=step):
                return Term("Slice", tuple(map(self._term, (lower, upper, step))))
        children = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr_context)]
        words = [
            type(each).__name__
            for each in (node, *children)
            if each is node or not isinstance(each, ast.expr)
        ]
        operands = (self._term(each) for each in children if isinstance(each, ast.expr))
        return Term(" ".join(words), tuple(operands), seen=seen)

    def _is_global(self, node: ast.expr) -> bool:
        """Whether it is a name that the formula does not bind, or a path in a module such as torch."""
        if isinstance(node, ast.Attribute):
            return ast.unparse(node).partition(".")[0] in _MODULES and self._is_global(node.value)
        return isinstance(node, ast.Name) and node.id not in self._scope

    def _inlined(self, name: str, parts: Sequence[Term], keywords: Mapping[str, Term]) -> Term:
        callee = self._callees[name]
        given = {each.name: default_of(each) for each in callee.parameters if each.default is not REQUIRED}
        given |= {each.name: part for each, part in zip(callee.parameters, parts, strict=False)} | {
            **keywords
        }
        if given.keys() != {each.name for each in callee.parameters}:
            raise Mistake("the call does not suit its callee")
        others = {key: each for key, each in self._callees.items() if key != name}
        arguments = [_as_passed(given[each.name], each) for each in callee.parameters]
        return _Reader(callee, arguments, others, {}).result()


def _as_passed(argument: Term, parameter: Parameter) -> Term:
    """Raises if a call could convert the argument, as it does an int for a float."""
    if argument.head == PARAMETER:
        own = argument.value
        numbers = ("bool", "int", "float") if "Scalar" in parameter.types else ()
        is_kept = {*own.types, *own.choices} <= {*parameter.types, *parameter.choices, *numbers}
    else:
        is_kept = takes(parameter, argument) if argument.head == CONSTANT else parameter.can_be_tensor
    if not is_kept:
        raise Mistake("the call may convert an argument")
    return argument


def takes(parameter: Parameter, argument: Term) -> bool:
    """Whether a region's term can be the argument. An int is no float, as it can give another dtype."""
    if argument.seen:
        return parameter.can_be_tensor
    if argument.head == PARAMETER:
        (kind,) = argument.value.types
    elif argument.head == CONSTANT:
        if repr(argument.value) in map(repr, parameter.choices):
            return True
        kind = type(argument.value).__name__.removesuffix("Type")
    else:
        return False
    return kind in parameter.types or (kind in ("bool", "int", "float") and "Scalar" in parameter.types)


def default_of(parameter: Parameter) -> Term:
    value = parameter.default
    return constant(_DTYPES[value] if parameter.has_default_dtype else value)
