"""Walks a formula's syntax tree. Whatever is not matched here is not in the language."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from ..errors import Mistake, unknown
from ..ir import dtypes, host_functions as functions, scalars
from ..ir.dtypes import Kind
from ..ir.graph import BOOLEAN, Code, Node
from ..ir.host_functions import view_function
from ..spec.formula import BARE_CONSTANTS, Formula
from ..spec.op_spec import Spec
from ..spec.signature import MEMORY_FORMATS
from . import intrinsics, views
from .callees import Callee, Ops, Values
from .values import Value

_SPACES = {"torch": "torch", "F": "torch", "torch.nn.functional": "torch", "torch.special": "torch"}
_SPACES |= {
    "math": "math",
    "prims": "prims",
    "nn.functional": "torch",
    "np": "math",
    "torch.linalg": "linalg",
}
_PAIR = ("values", "indices")  # the fields of the result of `max` or `min` along a dimension
_REFUSED: dict[type[ast.AST], str] = {
    ast.MatMult: "a formula cannot hold a matrix product; compute it first and pass the result to the op",
}


@dataclass
class Scope:
    """One evaluation of one formula."""

    ops: Ops
    spec: Spec | None
    formula: Formula
    variables: dict[str, Values]
    is_own: bool  # the formula is that of the op that is being built, and not of one that it calls

    def __post_init__(self) -> None:
        self.builder, self.host = self.ops.builder, self.ops.builder.host

    def run(self) -> Values:
        for target, expression in self.formula.assignments:
            targets = target.elts if isinstance(target, ast.Tuple) else [target]
            result = self._result(expression, len(targets) if isinstance(target, ast.Tuple) else 0)
            if isinstance(target, ast.Name) and isinstance(result, tuple):
                self.variables[target.id] = result
                for index, value in enumerate(result):
                    self._name(value, f"{target.id}{index}")
                continue
            values = result if isinstance(result, tuple) else self._unpacked(result, len(targets))
            if len(targets) != len(values):
                raise self.formula.error(target, f"{len(targets)} names for {len(values)} values")
            for name, value in zip(map(ast.unparse, targets), values, strict=True):
                self.variables[name] = value
                self._name(value, name)
        return self._result(self.formula.result)

    def _name(self, value: Value, name: str) -> None:
        """Gives the formula's name to a value, to its type, and to the view that made it, if any."""
        names = self.builder.names
        for node in filter(None, (value.device, value.host)):
            if node.code not in (Code.PARAMETER, Code.CONSTANT):
                (names.own if self.is_own else names.hints).setdefault(node, name)
        if value.type.value is functions.VIEW_OF:
            names.hints.setdefault(value.type.args[1], name)
        if self.is_own and value.device and value.type.code is not Code.PARAMETER:
            names.hints.setdefault(value.type, name)

    def _unpacked(self, value: Value, count: int) -> tuple[Value, ...]:
        """Splits a shape into `count` sizes, as in `b, n = x.shape`. Any other value stays whole."""
        host, sizes = self.host, value.type
        if count == 1 or value.device or not (sizes.value is functions.SHAPE or sizes.code is Code.SLICE):
            return (value,)
        fits = host.equals(host.call(functions.LEN, sizes, bounds=sizes.bounds), count)
        self.builder.require(fits, "ValueError", f"the formula unpacks a shape into {count} sizes")
        items = (host.item(sizes, host.constant(i)) for i in range(count))
        return tuple(map(self.builder.scalar, items))

    def _result(self, node: ast.expr, unpacked: int = 0) -> Values:
        """Translates an expression. `unpacked` counts the names that it is unpacked into, if any."""
        if isinstance(node, ast.Tuple | ast.List) and node.elts:
            values = tuple(map(self._value, node.elts))
            return values if len(values) > 1 else values[0]
        try:
            self.builder.graph.count_work()
            return self._evaluate(node, unpacked)
        except Mistake as mistake:
            raise self.formula.error(node, str(mistake)) from None

    def _value(self, node: ast.expr) -> Value:
        value = self._argument(node)
        if value.items and value.host is None:
            raise self.formula.error(node, "this gives several values; assign them to names first")
        return value

    def _argument(self, node: ast.expr, unpacked: int = 0) -> Value:
        """Translates an expression to one Value. A tuple or a list becomes a Value with `items`."""
        if not isinstance(node, ast.Tuple | ast.List):
            result = self._result(node, unpacked)
            return self.builder.several(result) if isinstance(result, tuple) else result
        if not any(isinstance(item, ast.Starred) for item in node.elts):
            return self.builder.several(list(map(self._value, node.elts)))
        runs = (item.value if isinstance(item, ast.Starred) else ast.Tuple([item]) for item in node.elts)
        sizes = [self._scalar(ast.copy_location(run, node), "`*`") for run in runs]
        return self.builder.scalar(
            reduce(lambda a, b: self.host.apply(scalars.OPERATORS[ast.Add], [a, b]), sizes)
        )

    def _scalar(self, node: ast.expr, what: str, hint: str = "") -> Node:
        try:
            return self.builder.on_host(self._value(node), what)
        except Mistake as mistake:
            raise self.formula.error(node, f"{mistake}{hint}") from None

    def _evaluate(self, node: ast.expr, unpacked: int) -> Values:
        builder, host = self.builder, self.host
        match node:
            case ast.Constant(value=bool() | int() | float() | str() | None as constant):
                return builder.scalar(host.constant(constant))
            case ast.Name(id=name) if name in BARE_CONSTANTS and name not in self.variables:
                return builder.scalar(host.constant(scalars.MATH_CONSTANTS[name]))
            case ast.Name(id=name):
                if name not in self.variables:
                    raise Mistake(unknown("name", name, self.variables, "add it to the signature"))
                return self.variables[name]
            case ast.Attribute():
                return self._attribute(node)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self._value(operand)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return builder.scalar(host.not_(self._scalar(operand, "`not`", "; use ~")))
            case ast.UnaryOp(op=op, operand=operand):
                return self._operator(op, [self._value(operand)])
            case ast.BinOp(left=left, op=ast.BitXor(), right=ast.Constant(value=2 | 3 | 4)) if (
                self._can_be_float(left)
            ):
                raise Mistake("^ is a bitwise xor; for a power, write **, and for an xor, bitwise_xor(a, b)")
            case ast.BinOp(left=left, op=op, right=right) if type(op) in scalars.OPERATORS:
                return self._operator(op, [self._value(left), self._value(right)])
            case ast.BoolOp(op=op, values=operands):
                return builder.scalar(self._logic(isinstance(op, ast.And), operands))
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                return self._compare(left, op, right)
            case ast.Compare(left=left, ops=ops, comparators=rights):
                pairs = zip([left, *rights], ops, rights, strict=False)
                links = [ast.copy_location(ast.Compare(a, [op], [b]), a) for a, op, b in pairs]
                return builder.scalar(self._logic(True, links))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self._conditional(test, body, orelse, unpacked)
            case ast.Subscript(value=owner, slice=key):
                return self._subscript(owner, key)
            case ast.Call():
                return self._call(node, unpacked)
        culprit = node.op if isinstance(node, ast.BinOp) else node
        raise Mistake(_REFUSED.get(type(culprit), "a formula cannot hold this kind of expression"))

    def _can_be_float(self, node: ast.expr) -> bool:
        accepted = self.spec.dtypes if self.spec else ()
        highest = max(map(dtypes.kind_of, accepted), default=Kind.FLOATING)
        return min(highest, self._value(node).type.bounds[1]) >= Kind.FLOATING

    def _operator(self, op: ast.AST, args: Sequence[Value]) -> Value:
        function = scalars.OPERATORS[type(op)]
        if isinstance(op, ast.BitXor) and any(a.type.bounds[0] >= Kind.FLOATING for a in args):
            raise Mistake("^ is a bitwise xor, which floats do not have; for a power, write **")
        return self.builder.operator(function, args, partial(self.ops.operator, function.name))

    def _logic(self, is_and: bool, operands: Sequence[ast.expr]) -> Node:
        host = self.host
        what, hint = ("`and`", "; use &") if is_and else ("`or`", "; use |")
        first = self._scalar(operands[0], what, f"{hint} between comparisons in parentheses")
        if len(operands) == 1 or (first.is_constant and bool(first.value) != is_and):
            return first
        with self.builder.assuming(first if is_and else host.not_(first)):
            rest = self._logic(is_and, operands[1:])
        return host.and_(first, rest) if is_and else host.or_(first, rest)

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Value:
        builder, host = self.builder, self.host
        if type(op) in scalars.OPERATORS:
            return self._operator(op, [self._value(left), self._value(right)])
        equal = scalars.EQUAL
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(right, ast.Tuple | ast.List | ast.Set):
                raise Mistake("`in` needs its choices spelled out, as in mode in ('a', 'b')")
            value = self._scalar(left, "`in`")
            tests = [host.apply(equal, [value, self._scalar(each, "`in`")]) for each in right.elts]
            answer = host.any_of(tests)
        elif isinstance(right, ast.Constant) and right.value is None:
            answer = self._value(left).is_none
        else:
            answer = host.apply(equal, [self._scalar(left, "`is`"), self._scalar(right, "`is`")])
        return builder.scalar(host.not_(answer) if isinstance(op, ast.NotIn | ast.IsNot) else answer)

    def _conditional(self, test: ast.expr, body: ast.expr, orelse: ast.expr, unpacked: int) -> Values:
        condition = self._scalar(test, "`if`", "; use where(condition, a, b)")
        if condition.is_constant:
            taken = self._argument(body if condition.value else orelse, unpacked)
            return taken.items if taken.items and (unpacked or taken.host is None) else taken
        if condition.bounds != BOOLEAN:
            condition = self.host.apply(scalars.BUILTINS["bool"], [condition])
        with self.builder.assuming(condition):
            a = self._argument(body, unpacked)
        with self.builder.assuming(self.host.not_(condition)):
            b = self._argument(orelse, unpacked)
        if not any(arm.items and (unpacked or arm.host is None) for arm in (a, b)):
            return self.builder.select(condition, a, b)
        if len(a.items) != len(b.items):
            raise Mistake("the two arms have to give the same number of values")
        return tuple(map(partial(self.builder.select, condition), a.items, b.items))

    def _subscript(self, owner: ast.expr, key: ast.expr) -> Value:
        builder, host, value = self.builder, self.host, self._argument(owner)

        def number(node: ast.expr | None) -> Node:
            hint = "; for indexing by a tensor use gather, or do it first and pass the result to the op"
            return self._scalar(node, "an index", hint) if node else host.none

        def ends(node: ast.Slice) -> list[Node]:
            return [number(each) for each in (node.lower, node.upper, node.step)]

        def item(node: ast.expr) -> Node:
            if isinstance(node, ast.Constant) and node.value is ...:
                return host.constant(...)
            if isinstance(node, ast.Slice):
                return host.call(view_function("Span"), *ends(node))
            if isinstance(node, ast.List | ast.Tuple) or self._argument(node).items:
                raise Mistake("a list as an index gathers; take each element by itself, and stack them")
            return number(node)

        if value.device is not None:
            items = key.elts if isinstance(key, ast.Tuple) else [key]
            keeps_all = all(ast.unparse(each) in ("None", "...", ":") for each in items)
            return views.indexed(builder, value, list(map(item, items)), keeps_all)
        if value.host is None:
            if type(index := number(key).value) is not int or not -len(value.items) <= index < len(
                value.items
            ):
                raise Mistake(f"these are {len(value.items)} tensors; pick one by a constant index")
            return value.items[index]
        if value.host.is_constant:
            raise Mistake("only a tensor, a shape or a tuple can be indexed")
        if isinstance(key, ast.Slice):
            return builder.scalar(
                builder.graph.node(Code.SLICE, value.host, *ends(key), bounds=value.host.bounds)
            )
        return builder.scalar(host.item(value.host, number(key)))

    def _space(self, node: ast.expr) -> str | None:
        """Returns the namespace that `node` names, such as "torch" for `F`, or None."""
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        path = ast.unparse(node)
        # As in Python, a variable named `F` or `math` hides the namespace.
        return None if path.partition(".")[0] in self.variables else _SPACES.get(path)

    def _attribute(self, node: ast.Attribute) -> Value:
        space, name = self._space(node.value), node.attr
        if (
            isinstance(node.value, ast.Name)
            and node.value.id == "self"
            and name not in ("dtype", "ndim", "shape")
        ):
            raise Mistake(f"a formula has no module round it; write {name}, and pass that to the op")
        if space is None and name in views.ATTRIBUTES:
            return views.ATTRIBUTES[name](self.builder, self._value(node.value))
        if space is None and name in _PAIR and len(pair := self._argument(node.value).items) == 2:
            return pair[_PAIR.index(name)]
        if space is None:
            return intrinsics.attribute(self.builder, self._value(node.value), name)
        known: dict[str, Any] = dict(scalars.MATH_CONSTANTS)
        if space == "torch":
            known |= dtypes.BY_NAME | {name: f"torch.{name}" for name in MEMORY_FORMATS}
        if name not in known:
            raise Mistake(unknown("constant", name, known))
        return self.builder.scalar(self.host.constant(known[name]))

    def _call(self, node: ast.Call, unpacked: int) -> Values:
        given, starred = node.args, any(isinstance(arg, ast.Starred) for arg in node.args)
        if starred and getattr(node.func, "attr", "") in ("expand", "permute", "repeat", "reshape", "view"):
            given = [ast.copy_location(ast.Tuple(node.args), node)]
        elif starred or any(not keyword.arg for keyword in node.keywords):
            raise Mistake("* and ** are not supported in a call; spell the arguments out")
        receiver: list[Value] = []
        match node.func:
            case ast.Name(id="isinstance") if len(node.args) == 2:
                kinds = [n for n in ast.walk(node.args[1]) if isinstance(n, ast.Name | ast.Attribute)]
                names = [ast.unparse(n).removeprefix("torch.") for n in kinds if not self._space(n)]
                return intrinsics.is_instance(self.builder, self._value(node.args[0]), names)
            case ast.Name(id=name):
                space = "bare"
            case ast.Attribute(value=owner, attr=name):
                space = self._space(owner) or "method"
                space, name = ("torch", f"linalg_{name}") if space == "linalg" else (space, name)
                receiver = [self._value(owner)] if space == "method" else []
            case _:
                raise Mistake("only a function or a method can be called")
        args = receiver + list(map(self._argument, given))
        keywords = {keyword.arg or "": self._argument(keyword.value) for keyword in node.keywords}
        self.builder.unpacked = unpacked
        return self.ops.call(Callee(space, name, self.spec), args, keywords)
