"""Reads an expression: finds what its names stand for, and decides the conditions that it already can."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ...errors import Mistake
from ...limits import MAX_PIECES
from ..aliases import PAIR, is_in_place, is_split, may_copy, method_of, operand_of
from ..listing import Located
from ..syntax import NAMESPACES
from . import answers, sequences
from .constants import UNKNOWN
from .frames import Draft, Frame, N, defaults_of
from .meanings import (
    Bound,
    Function,
    Given,
    Library,
    List,
    Meaning,
    Object,
    OneShot,
    Placed,
    Unread,
    items_of,
)
from .respelling import respell

_COUNT_OF_TENSORS = "lambda t__: len(t__) if isinstance(t__, tuple) and torch.is_tensor(t__[0]) else 0"
# How a formula spells each library that it can call. The second name is for one that has a local `F`.
_SPELLINGS = {
    "torch.nn.functional": ("F", "torch.nn.functional"),
    "torch": ("torch",),
    "math": ("math",),
    "numpy": ("np",),
    "builtins": ("",),
}
_BUILTINS = "abs bool complex float int isinstance len list max min pow range round tuple".split()

Inline = Callable[[Function, Sequence[Meaning], dict[str, Meaning], Located], Meaning]


class Expressions:
    """Reads the expressions of one frame. `inline` reads a call of a function whose source is known."""

    def __init__(self, draft: Draft, frame: Frame, inline: Inline) -> None:
        self.draft, self.frame, self._inline = draft, frame, inline

    def meaning(self, node: ast.expr) -> Meaning:
        self.draft.note_read(node)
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
                case ast.expr() if hasattr(meaning, "lineno"):  # `in_place.py` tells a name's uses apart
                    return copy.copy(meaning) if isinstance(meaning, ast.Name) else meaning
                case ast.Name(id=name) | Given(name=name):  # each use of a name gets its own position
                    if isinstance(meaning, Given) and meaning.type != "Tensor":
                        self.draft.is_number.setdefault(name, True)
                    self.draft.in_use.add(name)
                    return self.new(ast.Name(name), place)
                case ast.Constant(value=int() | float() as number) if repr(number).startswith("-"):
                    return self.new(ast.UnaryOp(ast.USub(), self.new(ast.Constant(-number), place)), place)
                case ast.Constant(value=value):
                    return self.new(ast.Constant(value), place)
                case ast.Attribute(value=owner, attr=name):
                    return self.new(ast.Attribute(self.as_value(owner, place), name), place)
                case tuple():
                    kind = ast.List if isinstance(meaning, List) else ast.Tuple
                    return self.new(kind([self.as_value(each, place) for each in meaning]), place)
                case Library(path=path):
                    return self._spelled(path, place)
                case Object():
                    return self.as_value(meaning.value(), place)
            raise Mistake(f"{ast.unparse(place)} is not a tensor, a number or an option")
        except Mistake as mistake:
            raise self.error(place, mistake) from None

    def error(self, node: Located, reason: object) -> Exception:
        shown = node.func if isinstance(node, ast.Call) else node
        return self.draft.listing.error(self.new(copy.copy(shown), shown), str(reason))

    def new(self, new: N, old: Located) -> N:
        return self.frame.placed(new, old)

    def _read(self, node: ast.expr) -> Meaning:
        match node:
            case ast.Name(id=name):
                found = self.frame.lookup(name)
                return ast.Name(name) if found is None else found
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super"), args=args), attr=name):
                return self._inherited(name, list(map(self.meaning, args)))
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(self.meaning(owner), name, node)
            case ast.Subscript(value=owner, slice=key):
                return self._item(self.meaning(owner), node, key)
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self.function(node)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                arms = partial(self.meaning, body), partial(self.meaning, orelse)
                return self._either(self.test(test), *arms, node)
            case ast.BoolOp(op=op, values=operands):
                return self._logic(op, operands, node)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                if isinstance(test := self.test(operand), ast.Constant):
                    return ast.Constant(not test.value)
                return self.new(ast.UnaryOp(ast.Not(), test), node)
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                return self._compare(node, left, op, right)
            case ast.BinOp(
                left=ast.List() | ast.Tuple() as left, op=ast.Mult(), right=ast.Constant(value=int(count))
            ):
                if (items := items_of(self.kept("item", self.meaning(left), left))) and count <= MAX_PIECES:
                    return (*items,) * count
            case ast.NamedExpr():
                raise self.draft.refusal("a formula has no `:=`; assign the value on a line of its own")
            case ast.ListComp(elt=item, generators=loops) | ast.GeneratorExp(elt=item, generators=loops):
                outer = self.frame
                own = Frame(outer.source, outer.offset, outer.lookup, outer.function)
                items = tuple(Expressions(self.draft, own, self._inline)._comprehension(item, loops))
                return List(items) if isinstance(node, ast.ListComp) else OneShot(items)
            case ast.SetComp() | ast.DictComp():
                raise self.draft.refusal("a formula makes no sets or dicts; use a list")
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                pairs = self._several(elements)
                if not all(isinstance(each, ast.expr | Given) for each, _ in pairs):
                    return tuple(each for each, _ in pairs)
                return self.new(type(node)([self.as_value(*pair) for pair in pairs]), node)
        fields = {name: self._field(value) for name, value in ast.iter_fields(node)}
        return self.new(type(node)(**fields), node)

    def _comprehension(self, item: ast.expr, loops: Sequence[ast.comprehension]) -> Iterator[Meaning]:
        if not loops:
            yield self.meaning(item)
            return
        for value in sequences.iterated(self, self.meaning(loops[0].iter), loops[0].iter):
            self.frame.names.update(dict(self.unpacked(loops[0].target, value)))
            if all(map(self.holds, loops[0].ifs)):
                yield from self._comprehension(item, loops[1:])

    def unpacked(self, target: ast.expr, value: Meaning) -> Iterator[tuple[str, Meaning]]:
        """Gives the names in the target of a loop their parts of one item."""
        if isinstance(target, ast.Name):
            yield target.id, value if items_of(value) is not None else self._steady(target.id, value, target)
            return
        if not isinstance(target, ast.Tuple | ast.List):
            raise Mistake("the target of a loop is a name, or a tuple of names")
        items = sequences.iterated(self, value, target)
        if len(items) != len(target.elts):
            raise Mistake(f"{len(target.elts)} names for {len(items)} values")
        for each, item in zip(target.elts, items, strict=True):
            yield from self.unpacked(each, item)

    def _steady(self, name: str, value: Meaning, place: ast.expr) -> Meaning:
        return value if isinstance(value, ast.Name) else self.kept(name, value, place)

    def _field(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._field, value))
        return self.value(value) if isinstance(value, ast.expr) else value

    def _several(self, nodes: Sequence[ast.expr]) -> list[Placed]:
        """Reads a list of items, each with its place. A `*` is spread out if its items are known."""
        found: list[Placed] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                found.append((self.meaning(node), node))
            elif (items := items_of(spread := self.meaning(node.value))) is not None:
                found += [(item, node) for item in items]
            else:
                found.append((self.new(ast.Starred(self.as_value(spread, node.value)), node), node))
        return found

    # Names

    def _attribute(self, owner: Meaning, name: str, node: ast.Attribute) -> Meaning:
        if isinstance(owner, Library):
            return Library(f"{owner.path}.{name}")
        if isinstance(owner, tuple) and len(owner) == len(PAIR) and name in PAIR:
            return owner[PAIR.index(name)]
        if not isinstance(owner, Object):
            return self.new(ast.Attribute(self.as_value(owner, node.value), name), node)
        if (found := owner.attribute(name)) is None:
            raise Mistake(f"{owner.label} has no attribute {name}")
        return found

    def _item(self, owner: Meaning, node: ast.Subscript, key: ast.expr) -> Meaning:
        index = self.value(key)
        is_object = isinstance(owner, Object | dict) and not getattr(owner, "could_be_value", False)
        if isinstance(index, ast.Slice) and (is_object or isinstance(owner, tuple)):
            ends: list[Any] = [
                end and self.draft.settled(end) for end in (index.lower, index.upper, index.step)
            ]
            if UNKNOWN not in ends:
                return List(sequences.iterated(self, owner, node.value)[slice(*ends)])
        elif is_object or (isinstance(owner, tuple) and not _holds_values(owner)):
            settled = self.draft.settled(index) if not isinstance(index, ast.Constant) else UNKNOWN
            index = index if settled is UNKNOWN else ast.Constant(settled)
        if isinstance(owner, Object | dict) and is_object:
            if not isinstance(index, ast.Constant):
                raise Mistake(f"the key into {ast.unparse(node.value)} has to be a constant or an option")
            if isinstance(owner, dict) and index.value not in owner:
                raise Mistake(f"{ast.unparse(node.value)} has no key {index.value!r}")
            return owner[str(index.value)] if isinstance(owner, dict) else owner.item(index.value)
        if isinstance(owner, tuple) and isinstance(index, ast.Constant) and isinstance(index.value, int):
            if not -len(owner) <= index.value < len(owner):
                raise Mistake(
                    f"{ast.unparse(node.value)} has {len(owner)} items, and so no item {index.value}"
                )
            return owner[index.value]
        item = self.new(ast.Subscript(self.as_value(owner, node.value), index), node)
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        if is_read and self.draft.asks_conditions and self._has_indices(index):  # so it is no view
            return self.new(ast.Call(self.new(ast.Attribute(item, "clone"), node), [], []), node)
        return item

    def _has_indices(self, key: ast.expr) -> bool:
        """Whether one of the items between the brackets is a tensor with dimensions."""
        items = (
            each for each in getattr(key, "elts", [key]) if not isinstance(each, ast.Slice | ast.Constant)
        )
        ranks = (
            ast.Call(ast.Name("getattr"), [each, ast.Constant("ndim"), ast.Constant(0)], []) for each in items
        )
        return any(self.draft.settled(rank) not in (0, UNKNOWN) for rank in ranks)

    def _inherited(self, name: str, args: Sequence[Meaning]) -> Meaning:
        function = self.frame.function
        if function is None or function.inherited is None or not function.node.args.args:
            raise Mistake("the base class is not known here; write out what its method does")
        after, instance = args if len(args) == 2 else (None, self.frame.names[function.node.args.args[0].arg])
        return function.inherited(instance, name, after)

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
        spelled: ast.expr = self.new(ast.Name(first), place)
        for each in others:
            spelled = self.new(ast.Attribute(spelled, each), place)
        return spelled

    # Calls

    def _call(self, node: ast.Call) -> Meaning:
        callee = self.meaning(node.func)
        args = self._several(node.args)
        keywords: dict[str, Placed] = {}
        for each in node.keywords:
            given = self.meaning(each.value)
            if not (each.arg or isinstance(given, dict)):
                raise Mistake("* and ** are not supported in a call; spell the arguments out")
            pairs = given if isinstance(given, dict) and not each.arg else {each.arg or "": given}
            keywords |= {name: (value, each.value) for name, value in pairs.items()}
        return self.applied(callee, args, keywords, node)

    def applied(
        self, callee: Meaning, args: list[Placed], keywords: dict[str, Placed], node: ast.Call
    ) -> Meaning:
        while isinstance(callee, Object | Bound):
            if isinstance(callee, Object):
                callee = callee.callee()
            else:
                args = [*((each, node) for each in callee.args), *args]
                keywords = {name: (each, node) for name, each in callee.keywords.items()} | keywords
                callee = callee.callee
        meanings, named = [each for each, _ in args], {name: each for name, (each, _) in keywords.items()}
        if isinstance(callee, Function):
            return self._inline(callee, meanings, named, self.new(ast.Name(callee.name), node))
        if callee == Library("functools.partial") and meanings:
            return self._partial(meanings, named, node)
        if (answer := answers.called(callee, meanings)) is not None:
            return answer
        if (answer := sequences.called(self, callee, meanings, named, node)) is not None:
            return answer
        call = ast.Call(
            self.as_value(callee, node.func),
            [self.as_value(*pair) for pair in args],
            [ast.keyword(name, self.as_value(*pair)) for name, pair in keywords.items()],
        )
        respell(call)
        if isinstance(callee, Library) and not (args or keywords) and self.draft.asks_conditions:
            if isinstance(setting := self.draft.settled(call), Library):  # such as the default dtype
                return setting
        self.draft.has_update |= is_in_place(method_of(call))
        if self.draft.asks_identities and may_copy(call) and self._returns_its_tensor(call):
            return operand_of(call)
        call = self.new(call, node)
        pieces = self.pieces(call, node) if self.draft.asks_conditions and is_split(call) else ()
        return pieces or call

    def _returns_its_tensor(self, call: ast.Call) -> bool:
        tensor, name = operand_of(call), ast.Name("tensor__")
        asked = copy.deepcopy(call, {id(tensor): name})
        answer = self.draft.settled(ast.Compare(ast.NamedExpr(name, tensor), [ast.Is()], [asked]))
        self.draft.has_open_identity |= answer is UNKNOWN
        return answer is True

    def pieces(self, value: Meaning, place: ast.expr) -> Meaning:
        """Gives each item of a tuple of tensors a name of its own. Any other value has no pieces."""
        if not isinstance(value, ast.Call | ast.Name | ast.Tuple):
            return self.kept("piece", value, place) if type(value) is tuple else ()
        question = ast.parse(_COUNT_OF_TENSORS, mode="eval").body
        count = self.draft.settled(ast.Call(question, [value], []))
        if count not in range(1, MAX_PIECES + 1):
            return ()
        names = [self.draft.fresh("piece") for _ in range(count)]
        target = self.new(ast.Tuple([self.new(ast.Name(each), place) for each in names]), place)
        self.draft.statements.append(self.new(ast.Assign([target], self.as_value(value, place)), place))
        return tuple(map(ast.Name, names))

    def _partial(self, args: Sequence[Meaning], keywords: dict[str, Meaning], node: ast.Call) -> Bound:
        callee, *given = args
        if isinstance(callee, ast.Attribute) and ast.unparse(callee).partition(".")[0] not in NAMESPACES:
            owner = self.as_value(self.kept("owner", callee.value, node), node)
            callee = self.new(ast.Attribute(owner, callee.attr), node)
        kept = tuple(self.kept("given", each, node) for each in given)
        return Bound(callee, kept, {key: self.kept(key, each, node) for key, each in keywords.items()})

    def function(self, node: ast.FunctionDef | ast.Lambda) -> Function:
        """A nested function. Its defaults are evaluated here, and the names in its body when it is called."""
        defaults = {
            name: self.kept(name, self.meaning(each), each) for name, each in defaults_of(node).items()
        }
        return Function(node, self.frame.source, self.frame.lookup, defaults.__getitem__)

    def kept(self, name: str, value: Meaning, place: ast.expr) -> Meaning:
        """A meaning that stays the same whatever is assigned later. The value may need its own variable."""
        if (items := items_of(value)) is not None:
            kind = List if isinstance(value, ast.List | List) else tuple
            return kind(self.kept(name, item, place) for item in items)
        if not isinstance(value, ast.expr | Given) or isinstance(value, ast.Constant):
            return value
        variable, new = self.new(ast.Name(self.draft.fresh(name)), place), self.as_value(value, place)
        self.draft.note_assignment(variable.id, new)
        self.draft.statements.append(self.new(ast.Assign([variable], new), place))
        return ast.Name(variable.id)

    # Conditions

    def test(self, node: ast.expr) -> ast.expr:
        return self._truth(self.meaning(node), node)

    def _truth(self, found: Meaning, node: ast.expr) -> ast.expr:
        if isinstance(found, tuple | dict | Function | Bound) or (
            isinstance(found, Object) and found.is_true
        ):
            found = ast.Constant(bool(found))
        test = self.as_value(found, node)
        return self._settled_test(test) if self.draft.asks_conditions else test

    def _settled_test(self, test: ast.expr) -> ast.expr:
        if isinstance(test, ast.Constant):
            return test
        truth = self.draft.settled(ast.IfExp(test, ast.Constant(True), ast.Constant(False)))
        return test if truth is UNKNOWN else self.new(ast.Constant(truth), test)

    def holds(self, node: ast.expr) -> bool:
        """Reads a condition that decides how a loop goes on, and so cannot be left to the op."""
        if not isinstance(test := self._settled_test(self.test(node)), ast.Constant):
            raise self.error(node, sequences.UNKNOWN_COUNT)
        return bool(test.value)

    def _either(
        self, test: ast.expr, first: Callable[[], Meaning], second: Callable[[], Meaning], node: ast.expr
    ) -> Meaning:
        """Reads `first() if test else second()`, as an `if` statement when an arm needs statements."""
        if isinstance(test, ast.Constant):
            return first() if test.value else second()
        (before_a, a), (before_b, b) = (
            self.draft.conditional(partial(lambda arm: self.as_value(arm(), node), arm))
            for arm in (first, second)
        )
        if not (before_a or before_b):
            return self.new(ast.IfExp(test, a, b), node)
        name = self.draft.fresh("chosen")
        body, orelse = (
            [*before, self.new(ast.Assign([self.new(ast.Name(name), node)], arm), node)]
            for before, arm in ((before_a, a), (before_b, b))
        )
        self.draft.statements.append(self.new(ast.If(test, body, orelse), node))
        return ast.Name(name)

    def _logic(self, op: ast.boolop, operands: Sequence[ast.expr], node: ast.expr) -> Meaning:
        if len(operands) == 1:
            return self.meaning(operands[0])
        found, is_and = self.meaning(operands[0]), isinstance(op, ast.And)
        first, rest = self._truth(found, operands[0]), partial(self._logic, op, operands[1:], node)
        if isinstance(first, ast.Constant):
            return rest() if bool(first.value) == is_and else found
        match self._either(
            first, rest if is_and else lambda: first, (lambda: first) if is_and else rest, node
        ):
            case ast.IfExp(body=a, orelse=b):
                return self.new(ast.BoolOp(op, [first, a if is_and else b]), node)
            case name:
                return name

    def _compare(self, node: ast.Compare, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Meaning:
        a, b = self.meaning(left), self.meaning(right)
        if (answer := answers.compared(a, op, b)) is not None:
            return ast.Constant(answer)
        return self.new(ast.Compare(self.as_value(a, left), [op], [self.as_value(b, right)]), node)


def _holds_values(items: tuple[Meaning, ...]) -> bool:
    """Whether the op itself can index the items."""
    return not isinstance(items, List) and all(isinstance(each, ast.expr | Given) for each in items)
