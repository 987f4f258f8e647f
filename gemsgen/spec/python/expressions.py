"""Reads an expression: finds what its names stand for, and decides the conditions that it already can."""

from __future__ import annotations

import ast
import copy
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...errors import Mistake
from ..in_place import is_in_place
from ..listing import Located
from .frames import Draft, Frame, N
from .meanings import Bound, Function, Given, Library, Meaning, Object, Unread

# How a formula spells each library that it can call. The second name is for one that has a local `F`.
_SPELLINGS = {
    "torch.nn.functional": ("F", "torch.nn.functional"),
    "torch": ("torch",),
    "math": ("math",),
    "numpy": ("np",),
    "builtins": ("",),
}
_BUILTINS = "abs bool complex float int isinstance len max min pow round".split()
_ALWAYS_FALSE = ("torch.jit.is_scripting", "torch.jit.is_tracing")
# fmt: off
_COMPARISONS: dict[type[ast.AST], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
}
# fmt: on
NO_LOOPS = "a formula has no loops; write the steps out, or use one tensor operation for all of them"

Inline = Callable[[Function, Sequence[Meaning], dict[str, Meaning], Located], Meaning]


class Expressions:
    """Reads the expressions of one frame. `inline` reads a call of a function whose source is known."""

    def __init__(self, draft: Draft, frame: Frame, inline: Inline) -> None:
        self.draft, self.frame, self._inline = draft, frame, inline

    def meaning(self, node: ast.expr) -> Meaning:
        self.draft.count_work()
        try:
            return self.resolved(self._read(node))
        except Mistake as mistake:
            raise self.error(node, mistake) from None

    def resolved(self, meaning: Meaning) -> Meaning:
        if not isinstance(meaning, Unread):
            return meaning
        frame = Frame(meaning.source, self.draft.listing.add(meaning.source), meaning.outer)
        return Expressions(self.draft, frame, self._inline).meaning(meaning.node)

    def outside(self, node: ast.expr) -> ast.expr:
        """Reads an expression that does not see the function's locals, as a default does not."""
        return self.as_value(self.resolved(Unread(node, self.frame.source, self.frame.outer)), node)

    def value(self, node: ast.expr) -> ast.expr:
        return self.as_value(self.meaning(node), node)

    def as_value(self, meaning: Meaning, place: ast.expr) -> ast.expr:
        """The expression that a formula has for the meaning, at that place of the source."""
        try:
            match meaning:
                case ast.expr() if hasattr(meaning, "lineno"):
                    return meaning
                case ast.Name(id=name) | Given(name=name):  # each use of a name gets its own position
                    return self._new(ast.Name(name), place)
                case ast.Constant(value=int() | float() as number) if repr(number).startswith("-"):
                    return self._new(ast.UnaryOp(ast.USub(), self._new(ast.Constant(-number), place)), place)
                case ast.Constant(value=value):
                    return self._new(ast.Constant(value), place)
                case ast.Attribute(value=owner, attr=name):
                    return self._new(ast.Attribute(self.as_value(owner, place), name), place)
                case tuple():
                    return self._new(ast.Tuple([self.as_value(each, place) for each in meaning]), place)
                case Library(path=path):
                    return self._spelled(path, place)
                case Object():
                    return self.as_value(meaning.value(), place)
            raise Mistake(f"{ast.unparse(place)} is not a tensor, a number or an option")
        except Mistake as mistake:
            raise self.error(place, mistake) from None

    def error(self, node: Located, reason: object) -> Exception:
        shown = node.func if isinstance(node, ast.Call) else node
        return self.draft.listing.error(self._new(copy.copy(shown), shown), str(reason))

    def _new(self, new: N, old: Located) -> N:
        return self.frame.placed(new, old)

    def _read(self, node: ast.expr) -> Meaning:
        match node:
            case ast.Name(id=name):
                found = self.frame.lookup(name)
                return ast.Name(name) if found is None else found
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name):
                return self._inherited(name)
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(self.meaning(owner), name, node)
            case ast.Subscript(value=owner, slice=key):
                return self._item(self.meaning(owner), node, key)
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return Function(node, self.frame.source, self.frame.lookup)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                arms = partial(self.meaning, body), partial(self.meaning, orelse)
                return self._either(self.test(test), *arms, node)
            case ast.BoolOp(op=op, values=operands):
                return self._logic(op, operands, node)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                if isinstance(test := self.test(operand), ast.Constant):
                    return ast.Constant(not test.value)
                return self._new(ast.UnaryOp(ast.Not(), test), node)
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                return self._compare(node, left, op, right)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                raise self.draft.refusal(NO_LOOPS)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                pairs = self._several(items)
                if not all(isinstance(each, ast.expr | Given) for each, _ in pairs):
                    return tuple(each for each, _ in pairs)
                return self._new(type(node)([self.as_value(*pair) for pair in pairs]), node)
        fields = {name: self._field(value) for name, value in ast.iter_fields(node)}
        return self._new(type(node)(**fields), node)

    def _field(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._field, value))
        return self.value(value) if isinstance(value, ast.expr) else value

    def _several(self, nodes: Sequence[ast.expr]) -> list[tuple[Meaning, ast.expr]]:
        """Reads a list of items, each with its place. A `*` is spread out if its items are known."""
        found: list[tuple[Meaning, ast.expr]] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                found.append((self.meaning(node), node))
            elif (items := items_of(spread := self.meaning(node.value))) is not None:
                found += [(item, node) for item in items]
            else:
                found.append((self._new(ast.Starred(self.as_value(spread, node.value)), node), node))
        return found

    # Names

    def _attribute(self, owner: Meaning, name: str, node: ast.Attribute) -> Meaning:
        if isinstance(owner, Library):
            return Library(f"{owner.path}.{name}")
        if not isinstance(owner, Object):
            return self._new(ast.Attribute(self.as_value(owner, node.value), name), node)
        if (found := owner.attribute(name)) is None:
            raise Mistake(f"{owner.label} has no attribute {name}")
        return found

    def _item(self, owner: Meaning, node: ast.Subscript, key: ast.expr) -> Meaning:
        index = self.value(key)
        if isinstance(owner, Object | dict) and not getattr(owner, "could_be_value", False):
            if not isinstance(index, ast.Constant):
                raise Mistake(f"the key into {ast.unparse(node.value)} has to be a constant or an option")
            if isinstance(owner, dict) and index.value not in owner:
                raise Mistake(f"{ast.unparse(node.value)} has no key {index.value!r}")
            return owner[str(index.value)] if isinstance(owner, dict) else owner.item(index.value)
        if isinstance(owner, tuple) and isinstance(index, ast.Constant) and index.value in range(len(owner)):
            return owner[operator.index(index.value)]  # type: ignore[arg-type]
        return self._new(ast.Subscript(self.as_value(owner, node.value), index), node)

    def _inherited(self, name: str) -> Meaning:
        function = self.frame.function
        if function is None or function.inherited is None or not function.node.args.args:
            raise Mistake("the base class is not known here; write out what its method does")
        return function.inherited(self.frame.names[function.node.args.args[0].arg], name)

    def _spelled(self, path: str, place: ast.expr) -> ast.expr:
        library = next((each for each in _SPELLINGS if path.startswith(f"{each}.")), None)
        if library is None:
            raise Mistake(
                f"{path} is from a module that is not read; a formula can use torch, math, and functions"
                " whose source is at hand"
            )
        name = path.removeprefix(f"{library}.")
        if library == "builtins" and name not in _BUILTINS:
            instead = f"; use torch.{name}" if name in ("sum", "any", "all") else ""
            raise Mistake(f"a formula cannot use Python's {name}{instead}")
        *preferred, last = _SPELLINGS[library]
        space = next((each for each in preferred if each not in self.draft.taken), last)
        first, *others = filter(None, f"{space}.{name}".split("."))
        spelled: ast.expr = self._new(ast.Name(first), place)
        for each in others:
            spelled = self._new(ast.Attribute(spelled, each), place)
        return spelled

    # Calls

    def _call(self, node: ast.Call) -> Meaning:
        callee = self.meaning(node.func)
        args = self._several(node.args)
        keywords: dict[str, tuple[Meaning, ast.expr]] = {}
        for each in node.keywords:
            given = self.meaning(each.value)
            if not (each.arg or isinstance(given, dict)):
                raise Mistake("* and ** are not supported in a call; spell the arguments out")
            pairs = given if isinstance(given, dict) and not each.arg else {each.arg or "": given}
            keywords |= {name: (value, each.value) for name, value in pairs.items()}
        while isinstance(callee, Object | Bound):
            if isinstance(callee, Object):
                callee = callee.callee()
            else:
                args = [*((each, node) for each in callee.args), *args]
                keywords = {name: (each, node) for name, each in callee.keywords.items()} | keywords
                callee = callee.callee
        meanings, named = [each for each, _ in args], {name: each for name, (each, _) in keywords.items()}
        if isinstance(callee, Function):
            return self._inline(callee, meanings, named, self._new(ast.Name(callee.name), node))
        if isinstance(callee, Library) and (answer := _answered(callee.path, meanings, named)) is not None:
            return answer
        call = ast.Call(
            self.as_value(callee, node.func),
            [self.as_value(*pair) for pair in args],
            [ast.keyword(name, self.as_value(*pair)) for name, pair in keywords.items()],
        )
        self.draft.has_update |= isinstance(call.func, ast.Attribute) and is_in_place(call.func.attr)
        return self._new(call, node)

    # Conditions

    def test(self, node: ast.expr) -> ast.expr:
        found = self.meaning(node)
        return ast.Constant(bool(found)) if isinstance(found, tuple | dict) else self.as_value(found, node)

    def _either(
        self, test: ast.expr, first: Callable[[], Meaning], second: Callable[[], Meaning], node: ast.expr
    ) -> Meaning:
        """Reads `first() if test else second()`. It becomes a statement if an arm needs statements."""
        if isinstance(test, ast.Constant):
            return first() if test.value else second()
        (before_a, a), (before_b, b) = (
            self.draft.conditional(partial(lambda arm: self.as_value(arm(), node), arm))
            for arm in (first, second)
        )
        if not (before_a or before_b):
            return self._new(ast.IfExp(test, a, b), node)
        name = self.draft.fresh("chosen")
        body, orelse = (
            [*before, self._new(ast.Assign([self._new(ast.Name(name), node)], arm), node)]
            for before, arm in ((before_a, a), (before_b, b))
        )
        self.draft.statements.append(self._new(ast.If(test, body, orelse), node))
        return ast.Name(name)

    def _logic(self, op: ast.boolop, operands: Sequence[ast.expr], node: ast.expr) -> Meaning:
        if len(operands) == 1:
            return self.meaning(operands[0])
        first, is_and = self.test(operands[0]), isinstance(op, ast.And)
        rest = partial(self._logic, op, operands[1:], node)
        if isinstance(first, ast.Constant):
            return rest() if bool(first.value) == is_and else first
        match self._either(
            first, rest if is_and else lambda: first, (lambda: first) if is_and else rest, node
        ):
            case ast.IfExp(body=a, orelse=b):
                return self._new(ast.BoolOp(op, [first, a if is_and else b]), node)
            case name:
                return name

    def _compare(self, node: ast.Compare, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Meaning:
        a, b = self.meaning(left), self.meaning(right)
        if isinstance(op, ast.Is | ast.IsNot) and _is_none(b) and _is_not_none(a):
            return ast.Constant(isinstance(op, ast.IsNot))
        values = self.as_value(a, left), self.as_value(b, right)
        if type(op) in _COMPARISONS and _is_option(values[0]):
            others = items_of(values[1]) if isinstance(op, ast.In | ast.NotIn) else [values[1]]
            if others is not None and all(map(_is_option, others)):
                return ast.Constant(_COMPARISONS[type(op)](*map(ast.literal_eval, values)))
        return self._new(ast.Compare(values[0], [op], [values[1]]), node)


def items_of(meaning: Meaning) -> Sequence[Meaning] | None:
    """The items of a tuple or a list, or None if it is something else or their number is not known."""
    if isinstance(meaning, ast.Tuple | ast.List | ast.Set):
        return None if any(isinstance(item, ast.Starred) for item in meaning.elts) else meaning.elts
    return meaning if isinstance(meaning, tuple) else None


def _answered(function: str, args: Sequence[Meaning], keywords: dict[str, Meaning]) -> Meaning | None:
    """The result of one of Python's functions that is about the program, and not about tensors."""
    match args:
        case [callee, *rest] if function == "functools.partial":
            return Bound(callee, tuple(rest), keywords)
        case [Object(is_running=True) as owner, ast.Constant(value=str(name))] if (
            function == "builtins.hasattr"
        ):
            return ast.Constant(owner.attribute(name) is not None)
        case [Object() as owner, ast.Constant(value=str(name)), *default] if function == "builtins.getattr":
            found = owner.attribute(name)
            return default[0] if found is None and default else found
    return ast.Constant(False) if function in _ALWAYS_FALSE else None


def _is_option(meaning: Meaning) -> bool:
    return isinstance(meaning, ast.Constant) and isinstance(meaning.value, bool | str | None)


def _is_none(meaning: Meaning) -> bool:
    return isinstance(meaning, ast.Constant) and meaning.value is None


def _is_not_none(meaning: Meaning) -> bool:
    if isinstance(meaning, Object):
        return not meaning.could_be_value
    return not isinstance(meaning, ast.expr)
