"""Walks a formula's syntax tree. Whatever is not matched here is not in the language."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from ..errors import Mistake, unknown
from ..ir import dtypes, host_functions as functions, scalars
from ..ir.dtypes import Kind
from ..ir.graph import BOOLEAN, Code, Mark, Node
from ..ir.host_functions import view_function
from ..spec.aliases import PAIR, method_of
from ..spec.formula import Formula
from ..spec.in_place import is_update
from ..spec.op_spec import Spec
from ..spec.python.respelling import TORCHS
from ..spec.signature import MEMORY_FORMATS
from ..spec.syntax import BARE_CONSTANTS, NAMESPACES
from . import complex_numbers, factories, intrinsics, lost_nans, overwriting, views
from .callees import Callee, Ops
from .values import Value
from .variables import Either, Values, current, selected

_SPACES = {"torch": "torch", "F": "torch", "torch.nn.functional": "torch", "torch.special": "torch"}
_SPACES |= {
    "math": "math",
    "prims": "prims",
    "nn.functional": "torch",
    "np": "numpy",
    "torch.linalg": "linalg",
}
_TAKE_SIZES = {*views.VARIADIC, *factories.FUNCTIONS, *factories.METHODS}
_STEPS = (ast.BinOp, ast.Call, ast.Compare, ast.UnaryOp)
_AS_CALLS = {"data": "detach", "imag": "imag", "real": "real"}  # attributes that are functions of a tensor


class Holds(NamedTuple):
    """The key in `Builder.facts` for a condition that this translation takes to be true, or else false."""

    number: int  # of the condition's node


@dataclass
class Scope:
    """One evaluation of one formula."""

    ops: Ops
    spec: Spec | None
    formula: Formula
    variables: dict[str, Values | Either]
    is_own: bool  # the formula is that of the op that is being built, and not of one that it calls

    def __post_init__(self) -> None:
        self.builder, self.host = self.ops.builder, self.ops.builder.host
        self._is_users = self.spec is not None and not self.ops.is_torchs(self.spec)

    def _step(self, node: ast.expr) -> ast.expr | None:
        """The node, if eager would run it as an op of its own."""
        return node if self._is_users and isinstance(node, _STEPS) else None

    def assign(self, name: str, values: Values) -> None:
        self.variables[name] = values
        self._name(values, name)

    def _read(self, name: str) -> Values:
        held = self.variables.get(name)
        if (values := current(self.builder, name, held)) is None:
            if held is not None:
                raise Mistake(f"{name} is assigned only in the other arm of the same condition")
            raise Mistake(unknown("name", name, self.variables, "add it to the signature"))
        if isinstance(held, Either):
            self._name(values, name)
        return values

    def _name(self, value: Values, name: str) -> None:
        """Gives the formula's name to a value, to its type, and to the view that made it, if any."""
        if isinstance(value, tuple):
            for index, each in enumerate(value):
                self._name(each, f"{name}{index}")
            return
        if value.parts:
            self._name(value.parts[0], f"{name}_real")
            return self._name(value.parts[1], f"{name}_imag")
        names = self.builder.names
        for node in filter(None, (value.device, value.host)):
            if node.code not in (Code.PARAMETER, Code.CONSTANT):
                (names.own if self.is_own else names.hints).setdefault(node, name)
        if value.type.value is functions.VIEW_OF:
            names.hints.setdefault(value.type.args[1], name)
        if self.is_own and value.device and value.type.code is not Code.PARAMETER:
            names.hints.setdefault(value.type, name)

    def result(self, node: ast.expr, unpacked: int = 0) -> Values:
        """Translates an expression. `unpacked` counts the names that it is unpacked into, if any."""
        if isinstance(node, ast.Tuple | ast.List) and node.elts:
            items = tuple(map(self.value, node.elts))
            return items if len(items) > 1 else items[0]
        try:
            self.builder.graph.count_work()
            values = self._decided(self._evaluate(node, unpacked))
            if not self._is_users or isinstance(node, ast.Name | ast.IfExp):
                return values
            finished = partial(self._finished, node)
            return tuple(map(finished, values)) if isinstance(values, tuple) else finished(values)
        except Mistake as mistake:
            raise self.formula.error(node, str(mistake)) from None

    def _decided(self, values: Values) -> Values:
        """Puts a constant in the place of a condition for which there is a `Holds`."""
        if isinstance(values, Value) and values.host and not values.device:
            is_negated = values.host.code is Code.NOT
            condition = values.host.args[0] if is_negated else values.host
            if (truth := self.builder.facts.get(Holds(condition.number))) is not None:
                return self.builder.constant(truth != is_negated)
        return values

    def _finished(self, step: ast.expr, value: Value) -> Value:
        """The value of an expression in a user's formula, rounded and detached as in eager."""
        builder = self.builder
        value = builder.halves.result(step, value) if self._step(step) else value
        lost_nans.note(builder, value)
        if builder.is_recording or is_update(step):
            return value
        return complex_numbers.on_parts(builder, value, partial(builder.marked, mark=Mark.DETACH))

    def value(self, node: ast.expr) -> Value:
        value = self._argument(node)
        if value.items and value.host is None:
            raise self.formula.error(node, "this gives several values; assign them to names first")
        return value

    def _argument(self, node: ast.expr, unpacked: int = 0) -> Value:
        """Translates an expression to one Value. A tuple or a list becomes a Value with `items`."""
        if not isinstance(node, ast.Tuple | ast.List):
            result = self.result(node, unpacked)
            return self.builder.several(result) if isinstance(result, tuple) else result
        if not any(isinstance(item, ast.Starred) for item in node.elts):
            return self.builder.several(list(map(self.value, node.elts)))
        runs = (item.value if isinstance(item, ast.Starred) else ast.Tuple([item]) for item in node.elts)
        sizes = [self._scalar(ast.copy_location(run, node), "`*`") for run in runs]
        return self.builder.scalar(
            reduce(lambda a, b: self.host.apply(scalars.OPERATORS[ast.Add], [a, b]), sizes)
        )

    def _scalar(self, node: ast.expr, what: str, hint: str = "") -> Node:
        try:
            return self.builder.on_host(self.value(node), what)
        except Mistake as mistake:
            raise self.formula.error(node, f"{mistake}{hint}") from None

    def _evaluate(self, node: ast.expr, unpacked: int) -> Values:
        builder, host = self.builder, self.host
        match node:
            case ast.Constant(value=bool() | int() | float() | str() | None as constant):
                return builder.scalar(host.constant(constant))
            case ast.Constant(value=complex() as number):
                return complex_numbers.pair(
                    builder, builder.constant(number.real), builder.constant(number.imag)
                )
            case ast.Name(id=name) if name in BARE_CONSTANTS and name not in self.variables:
                return builder.scalar(host.constant(scalars.MATH_CONSTANTS[name]))
            case ast.Name(id=name):
                return self._read(name)
            case ast.Attribute():
                return self._attribute(node)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self.value(operand)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return builder.scalar(host.not_(self._scalar(operand, "`not`", "; use ~")))
            case ast.UnaryOp(op=op, operand=operand):
                return self._operator(node, op, [self.value(operand)])
            case ast.BinOp(left=left, op=ast.BitXor(), right=ast.Constant(value=2 | 3 | 4)) if (
                self._can_be_float(left)
            ):
                raise Mistake("^ is a bitwise xor; for a power, write **, and for an xor, bitwise_xor(a, b)")
            case ast.BinOp(left=left, op=ast.MatMult(), right=right):
                return self.ops.function("matmul", [self.value(left), self.value(right)])
            case ast.BinOp(left=left, op=op, right=right) if type(op) in scalars.OPERATORS:
                return self._operator(node, op, [self.value(left), self.value(right)])
            case ast.BoolOp(op=op, values=operands):
                return builder.scalar(self._logic(isinstance(op, ast.And), operands))
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in scalars.OPERATORS:
                return self._operator(node, op, [self.value(left), self.value(right)])
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                return self._compare(left, op, right)
            case ast.Compare(left=left, ops=ops, comparators=rights):
                pairs = zip([left, *rights], ops, rights, strict=False)
                links = [ast.copy_location(ast.Compare(a, [op], [b]), a) for a, op, b in pairs]
                # A fact names its step by the node, so each translation has to get the same links.
                return builder.scalar(self._logic(True, vars(node).setdefault("links", links)))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self._conditional(test, body, orelse, unpacked)
            case ast.Subscript(value=owner, slice=key):
                return self._subscript(owner, key)
            case ast.Call():
                return self._call(node, unpacked)
        raise builder.refusal("a formula cannot hold this kind of expression")

    def _can_be_float(self, node: ast.expr) -> bool:
        accepted = self.spec.dtypes if self.spec else ()
        highest = max(map(dtypes.kind_of, accepted), default=Kind.FLOATING)
        return min(highest, self.value(node).type.bounds[1]) >= Kind.FLOATING

    def _operator(self, node: ast.expr, op: ast.AST, args: Sequence[Value]) -> Value:
        function = scalars.OPERATORS[type(op)]
        if complex_numbers.has_pair(args):
            return self.ops.function(function.name, args)
        if isinstance(op, ast.BitXor) and any(a.type.bounds[0] >= Kind.FLOATING for a in args):
            raise Mistake("^ is a bitwise xor, which floats do not have; for a power, write **")
        return self.builder.operator(
            function, args, partial(self.ops.operator, function.name, self._step(node))
        )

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
        equal = scalars.EQUAL
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(right, ast.Tuple | ast.List | ast.Set):
                raise Mistake("`in` needs its choices spelled out, as in mode in ('a', 'b')")
            value = self._scalar(left, "`in`")
            tests = [host.apply(equal, [value, self._scalar(each, "`in`")]) for each in right.elts]
            answer = host.any_of(tests)
        elif isinstance(right, ast.Constant) and right.value is None:
            answer = self.value(left).is_none
        else:
            answer = host.apply(equal, [self._scalar(left, "`is`"), self._scalar(right, "`is`")])
        return builder.scalar(host.not_(answer) if isinstance(op, ast.NotIn | ast.IsNot) else answer)

    def condition(self, test: ast.expr) -> Node:
        condition = self._scalar(test, "`if`", "; use where(condition, a, b)")
        if condition.is_constant or condition.bounds == BOOLEAN:
            return condition
        return self.host.apply(scalars.BUILTINS["bool"], [condition])

    def _conditional(self, test: ast.expr, body: ast.expr, orelse: ast.expr, unpacked: int) -> Values:
        def arm(node: ast.expr) -> Values:
            value = self._argument(node, unpacked)
            return value.items if value.items and (unpacked or value.host is None) else value

        condition = self.condition(test)
        if condition.is_constant:
            return arm(body if condition.value else orelse)
        with self.builder.assuming(condition):
            a = arm(body)
        with self.builder.assuming(self.host.not_(condition)):
            b = arm(orelse)
        return selected(self.builder, condition, a, b)

    def key(self, key: ast.expr) -> list[Node | Value]:
        """The items between the brackets after a tensor. Only a tensor among them stays a `Value`."""

        def item(node: ast.expr) -> Node | Value:
            if isinstance(node, ast.Constant) and node.value is ...:
                return self.host.constant(...)
            if isinstance(node, ast.Slice):
                return self.host.call(view_function("Span"), *self._ends(node))
            if isinstance(node, ast.List | ast.Tuple) or (value := self._argument(node)).items:
                message = "a list cannot be an index; stack its elements, or pass a tensor of indices"
                raise self.formula.error(node, message)
            what = "an index, unless the signature gives that the type Tensor"
            return value if value.is_scalar is self.host.false else self._scalar(node, what)

        return list(map(item, key.elts if isinstance(key, ast.Tuple) else [key]))

    def _index(self, node: ast.expr | None) -> Node:
        return self._scalar(node, "an index") if node else self.host.none

    def _ends(self, node: ast.Slice) -> list[Node]:
        return [self._index(each) for each in (node.lower, node.upper, node.step)]

    def _subscript(self, owner: ast.expr, key: ast.expr) -> Value:
        builder, host, value = self.builder, self.host, self._argument(owner)
        if value.device is not None or value.parts:
            items = key.elts if isinstance(key, ast.Tuple) else [key]
            keeps_all = all(ast.unparse(each) in ("None", "...", ":") for each in items)
            view = partial(overwriting.indexed, builder, items=self.key(key), keeps_all=keeps_all)
            return complex_numbers.on_parts(builder, value, view)
        if value.host is None or (value.items and not (isinstance(key, ast.Slice) or self._varies(key))):
            index, count = self._index(key).value, len(value.items)
            if type(index) is not int or not -count <= index < count:
                raise Mistake(f"these are {count} tensors; pick one by a constant index")
            return views.picked(builder, value.items, index)
        if value.host.is_constant:
            raise Mistake("only a tensor, a shape or a tuple can be indexed")
        if isinstance(key, ast.Slice):
            ends = self._ends(key)
            return builder.scalar(builder.graph.node(Code.SLICE, value.host, *ends, bounds=value.host.bounds))
        return builder.scalar(host.item(value.host, self._index(key)))

    def _varies(self, index: ast.expr) -> bool:
        return not self._index(index).is_constant

    def _space(self, node: ast.expr) -> str | None:
        """Returns the namespace that `node` names, such as "torch" for `F`, or None."""
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        path = ast.unparse(node)
        # As in Python, a variable named `F` or `math` hides the namespace.
        return None if path.partition(".")[0] in self.variables else _SPACES.get(path)

    def _attribute(self, node: ast.Attribute) -> Value:
        space, name = self._space(node.value), node.attr
        if space is None and name in views.ATTRIBUTES:
            view = partial(views.ATTRIBUTES[name], self.builder)
            return complex_numbers.on_parts(self.builder, self.value(node.value), view)
        if space is None and name in _AS_CALLS:
            return self.ops.function(_AS_CALLS[name], [self.value(node.value)])
        if space is None and name in PAIR and len(pair := self._argument(node.value).items) == 2:
            return pair[PAIR.index(name)]
        if space is None:
            self._check_is_no_module(node)
            if (owner := self.value(node.value)).parts and name == "dtype":
                raise complex_numbers.refuse(
                    owner, "a complex value has no dtype here; use that of its .real"
                )
            return intrinsics.attribute(self.builder, owner, name)
        known: dict[str, Any] = dict(scalars.MATH_CONSTANTS)
        if space == "torch":
            known |= dtypes.BY_NAME | {name: f"torch.{name}" for name in MEMORY_FORMATS}
        if name not in known:
            raise Mistake(unknown("constant", name, known))
        return self.builder.scalar(self.host.constant(known[name]))

    def _check_is_no_module(self, node: ast.Attribute) -> None:
        """Raises for a name in a part of torch that a formula has nothing from, as in `torch.fft.fft`."""
        root = node.value
        while isinstance(root, ast.Attribute) and root.attr not in dtypes.BY_NAME:
            root = root.value
        if isinstance(root, ast.Name) and root.id in NAMESPACES and root.id not in self.variables:
            if not self._space(node.value):
                raise Mistake(f"a formula has nothing from {ast.unparse(node.value)}; write {node.attr} out")

    def _call(self, node: ast.Call, unpacked: int) -> Values:
        given, starred = node.args, any(isinstance(arg, ast.Starred) for arg in node.args)
        if starred and method_of(node) in _TAKE_SIZES:
            given = [ast.copy_location(ast.Tuple(node.args), node)]
        elif starred or any(not keyword.arg for keyword in node.keywords):
            raise Mistake("* and ** are not supported in a call; spell the arguments out")
        receiver: list[Value] = []
        match node.func:
            case ast.Name(id="isinstance") if len(node.args) == 2:
                kinds = [n for n in ast.walk(node.args[1]) if isinstance(n, ast.Name | ast.Attribute)]
                names = [ast.unparse(n).removeprefix("torch.") for n in kinds if not self._space(n)]
                return intrinsics.is_instance(self.builder, self.value(node.args[0]), names)
            case ast.Name(id=name):
                space = "bare"
            case ast.Attribute(value=owner, attr=name):
                space = self._space(owner) or "method"
                space, name = ("torch", f"linalg_{name}") if space == "linalg" else (space, name)
                self._check_is_no_module(node.func)
                receiver = [self.value(owner)] if space == "method" else []
            case _:
                raise Mistake("only a function or a method can be called")
        args = receiver + list(map(self._argument, given))
        keywords = {keyword.arg or "": self._argument(keyword.value) for keyword in node.keywords}
        self.builder.unpacked = unpacked
        is_torchs = getattr(node.func, "ctx", None) is TORCHS
        return self.ops.call(Callee(space, name, self.spec, self._step(node), is_torchs), args, keywords)
