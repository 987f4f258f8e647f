"""Writes a region as a formula, with the names that the model's source has for its values."""

from __future__ import annotations

import ast
import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..errors import Mistake, Origin
from ..spec.python.frames import Draft
from ..spec.python.reader import as_text
from ..spec.signature import Parameter, spell
from . import examples, few_products, naming, sizes, terms
from .calls import Call
from .region import Region

# fmt: off
_BINARY: dict[str, ast.operator] = {
    "add": ast.Add(), "sub": ast.Sub(), "mul": ast.Mult(), "truediv": ast.Div(), "floordiv": ast.FloorDiv(),
    "mod": ast.Mod(), "pow": ast.Pow(), "and_": ast.BitAnd(), "or_": ast.BitOr(), "xor": ast.BitXor(),
    "lshift": ast.LShift(), "rshift": ast.RShift(), "matmul": ast.MatMult(),
}
_COMPARING: dict[str, ast.cmpop] = {
    "eq": ast.Eq(), "ne": ast.NotEq(), "lt": ast.Lt(), "le": ast.LtE(), "gt": ast.Gt(), "ge": ast.GtE(),
}
_TYPES = {
    torch.Tensor: "Tensor", tuple: "Sequence[int]", bool: "bool", int: "int", float: "float",
    torch.dtype: "dtype",
}
# fmt: on
_UNARY: dict[str, ast.unaryop] = {"neg": ast.USub(), "pos": ast.UAdd(), "invert": ast.Invert()}
_LONGEST = 60  # the characters of an expression that is written inside another

Calls = dict[Node, Call | None]  # how each node is spelled; None is for a view that changes nothing


class DtypeOf(NamedTuple):
    """`tensor.dtype`."""

    tensor: Node


class Spelling(NamedTuple):
    formula: str
    parameters: tuple[Parameter, ...]
    arguments: tuple[Any, ...]  # a node or a number for each parameter
    key: str  # equal for formulas that differ only in their names
    order: tuple[int, ...]  # the positions of the parameters, in an order that equal formulas agree on
    results: tuple[terms.Term, ...]

    @property
    def signature(self) -> str:
        return spell(self.parameters)


def calls_in(region: Region) -> Calls:
    return {node: sizes.generalized(node, region.steps.calls[node]) for node in region.nodes}


def spelled(region: Region, calls: Calls | None = None) -> Spelling:
    """Raises a `Mistake` if a step has an argument that no formula can spell."""
    return _Writer(region, calls or calls_in(region)).spelling()


class _Writer:
    def __init__(self, region: Region, calls: Calls) -> None:
        self._region, self._calls, self._draft = region, calls, Draft(Origin("", "", ""))
        self._values: dict[Node, ast.expr] = {}
        self._pieces: dict[Node, list[ast.Name]] = {}  # for a node that gives several views
        self._arguments: list[tuple[Parameter, Any]] = []
        self._given: dict[int, ast.expr] = {}  # by the id of each `Given`, which several steps can share
        self._seen: dict[ast.expr, terms.Seen] = {}
        self._uses = Counter(region.outputs)
        for node, call in self._calls.items():
            self._uses.update(nodes_in(node, call))

    def spelling(self) -> Spelling:
        for node in [each for each in self._uses if each not in self._calls]:
            self._values[node] = self._parameter(naming.parameter(node), node)
        for node, call in self._calls.items():
            self._write(node, call)
        outputs = [self._values[node] for node in self._region.outputs]
        result = outputs[0] if len(outputs) == 1 else ast.Tuple(outputs)
        statements = self._draft.statements
        if statements and ast.unparse(statements[-1]).startswith(f"{ast.unparse(result)} = "):
            result = statements.pop().value  # type: ignore[attr-defined]
        pairs = sorted(self._arguments, key=lambda pair: not pair[0].can_be_tensor)
        parameters = tuple(parameter for parameter, _ in pairs)
        given = [terms.Term(terms.PARAMETER, value=each, seen=self._seen_of(value)) for each, value in pairs]
        results = terms.results_of(terms.Function(parameters, statements, result), given, seen=self._seen)
        arguments = tuple(value for _, value in pairs)
        return Spelling(
            as_text(statements, result), parameters, arguments, *terms.key_of(results, given), results
        )

    def _seen_of(self, node: Any) -> terms.Seen | None:
        if not torch.is_tensor(tensor := examples.of(node)):
            return None
        position, call = self._region.steps.position[node], self._calls.get(node)
        is_computed, shape = node in self._region.computing, examples.seen(tensor.shape)
        return terms.Seen(position, tensor.dtype, shape, is_computed, call.defaults if call else {})

    def _note(self, value: ast.expr, node: Node) -> None:
        if seen := self._seen_of(node):
            self._seen.setdefault(value, seen)

    def _write(self, node: Node, call: Call | None) -> None:
        source: Any = node.args[0] if node.args else None
        if call and call.name == "getitem" and source in self._pieces:
            self._values[node] = self._pieces[source][call.args[1]]
            self._note(self._values[node], node)
            return
        value = self._expression(node, call) if call else self._argument(source)
        self._note(value, node)
        if isinstance(example := examples.of(node), tuple | list):
            users = {user.args[1]: user for user in node.users if user in self._calls}
            if not all(self._region.steps.calls[user].name == "getitem" for user in users.values()):
                raise Mistake("its pieces are used as a whole")
            wishes = (naming.variable(users[i]) if i in users else None for i in range(len(example)))
            self._pieces[node] = [ast.Name(self._draft.fresh(wish or "part")) for wish in wishes]
            self._assign(ast.Tuple([*self._pieces[node]]), value)
        elif isinstance(value, ast.Name):
            self._values[node] = value
        elif (name := naming.variable(node)) or self._uses[node] > 1 or len(ast.unparse(value)) > _LONGEST:
            self._values[node] = ast.Name(self._variable(name or naming.of_step(call), value))
            self._assign(self._values[node], value)
        else:
            self._values[node] = value

    def _variable(self, wish: str, value: ast.expr) -> str:
        """A name for a value. As in the source, it can be that of an earlier value that is now dead."""
        live = (each for node, each in self._values.items() if self._uses[node] > 0)
        pieces = (each for names in self._pieces.values() for each in names)
        read = {name.id for root in (*live, *pieces) for name in ast.walk(root) if isinstance(name, ast.Name)}
        return wish if wish in self._draft.taken and wish not in read else self._draft.fresh(wish)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        self._draft.statements.append(ast.Assign([target], value, lineno=0))

    def _expression(self, node: Node, call: Call) -> ast.expr:
        device = next(examples.tensors_in(examples.of(node))).device
        given = [each for each in call.args if not _names_device(each, device)]
        options = {key: each for key, each in call.keywords.items() if not _names_device(each, device)}
        if call.name == "getattr":
            return ast.Attribute(self._argument(given[0]), given[1])
        args = list(map(self._argument, given))
        keywords = [ast.keyword(key, self._argument(each)) for key, each in options.items()]
        match call.namespace, args:
            case "operator", [a, b] if call.name == "getitem":
                return ast.Subscript(a, b)
            case "operator", [a, b] if call.name in _BINARY:
                return ast.BinOp(a, _BINARY[call.name], b)
            case "operator", [a, b] if call.name in _COMPARING:
                return ast.Compare(a, [_COMPARING[call.name]], [b])
            case "operator", [a] if call.name in _UNARY:
                return ast.UnaryOp(_UNARY[call.name], a)
            case "operator", _:
                raise Mistake("a formula has no such operator")
            case "method", [a] if call.name == "to" and not keywords:
                return a
            case "method", [a, *rest]:
                return ast.Call(ast.Attribute(a, call.name), rest, keywords)
        if self._region.steps.is_small_linear(node):
            return few_products.as_sums(examples.of(node), *args, *(each.value for each in keywords))
        if call.name == "group_norm" and call.namespace == "F" and _is_only_channels_last(given[0]):
            value = ast.Call(_parsed("prims.group_norm_by_channel"), args, keywords)
            # That keeps the layout, as eager does on a CPU. On a GPU eager's result is contiguous.
            is_laid_out = all(each in self._calls and each.target == "contiguous" for each in node.users)
            is_right = is_laid_out or _is_only_channels_last(node)
            return value if is_right else ast.Call(ast.Attribute(value, "contiguous"), [], [])
        return ast.Call(_parsed(f"{call.namespace}.{call.name}".lstrip(".")), args, keywords)

    def _argument(self, value: Any) -> ast.expr:
        match value:
            case Node():
                self._uses[value] -= 1
                return self._values[value]
            case sizes.Given(name=name, value=given, choices=choices):
                if id(value) not in self._given:
                    self._given[id(value)] = self._parameter(name, given, choices)
                return self._given[id(value)]
            case DtypeOf(tensor=tensor):
                return ast.Attribute(self._argument(tensor), "dtype")
            case sizes.Share(tensor=tensor, dim=dim, parts=parts):
                return _parsed(f"({ast.unparse(self._argument(tensor))}).shape[{dim}] // {parts}")
            case sizes.LastSizes(tensor=tensor, rank=rank):
                return _parsed(f"({ast.unparse(self._argument(tensor))}).shape[-{rank}:]")
            case slice():
                ends = (value.start, value.stop, value.step)
                return ast.Slice(*(None if each is None else self._argument(each) for each in ends))
            case tuple() | list():
                return (ast.Tuple if isinstance(value, tuple) else ast.List)(list(map(self._argument, value)))
            case float() if not math.isfinite(value):
                return _parsed(str(value))
            case torch.dtype() | torch.memory_format():
                return _parsed(str(value))
            case bool() | int() | float() | str() | None:
                return _parsed(repr(value))
        if value is ...:
            return ast.Constant(...)
        raise Mistake(f"a formula cannot spell its argument {value!r}")

    def _parameter(self, wish: str, argument: Any, choices: tuple[str, ...] = ()) -> ast.expr:
        example = examples.of(argument)
        types = tuple(name for each, name in _TYPES.items() if isinstance(examples.seen(example), each))[:1]
        if not (types or choices) or (types == ("Sequence[int]",) and list(examples.tensors_in(example))):
            raise Mistake(f"a formula cannot take its argument {argument}")
        self._arguments.append((Parameter(name := self._draft.fresh(wish), types, choices), argument))
        return ast.Name(name)


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _is_only_channels_last(node: Node) -> bool:
    value = examples.of(node)
    return examples.is_channels_last(value) and not examples.is_dense(value, (0, 1, 2, 3))


def _names_device(value: Any, device: torch.device) -> bool:
    """Whether an argument only says that the result stays where it is."""
    return isinstance(value, torch.device) or (
        isinstance(value, str) and value.partition(":")[0] == device.type
    )


def nodes_in(node: Node, call: Call | None) -> list[Node]:
    """Each node that a step reads, as often as its spelling does."""
    return _nodes_in([call.args, call.keywords] if call else node.args[0])


def _nodes_in(value: Any) -> list[Node]:
    if isinstance(value, slice):
        return _nodes_in([value.start, value.stop, value.step])
    if isinstance(value, tuple | list | dict):
        return [
            node
            for item in (value.values() if isinstance(value, dict) else value)
            for node in _nodes_in(item)
        ]
    return [value] if isinstance(value, Node) else []
