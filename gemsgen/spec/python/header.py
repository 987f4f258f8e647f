"""Makes the parameters of an op from a function that is read without a call, as one in a spec is.

A parameter's type comes from its annotation, or else its default, or else how the function uses it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...errors import Mistake
from ..signature import REQUIRED, TYPES, Parameter, annotated, constant
from ..syntax import NAMESPACES
from .frames import Draft, defaults_of, parameters_of
from .meanings import Function, Meaning
from .parsed import Attribute, Instance, ParsedClass
from .reader import FunctionReader

# What a keyword of torch's functions says about the value that is passed for it.
_BY_KEYWORD = {"dim": "int", "dtype": "dtype", "eps": "float", "keepdim": "bool", "training": "bool"}
_BY_KEYWORD |= {"momentum": "float", "use_input_stats": "bool"}
# The same for a position, where a method's first argument is its tensor.
_BY_POSITION = {
    **{(name, 1): "int" for name in "chunk log_softmax mean softmax squeeze sum unsqueeze".split()},
    **{(name, 1): "Sequence[int]" for name in ("layer_norm", "rms_norm")},
    **{(name, 5): "bool" for name in ("batch_norm", "instance_norm")},
    **{(name, position): "float" for name in ("batch_norm", "instance_norm") for position in (6, 7)},
    ("group_norm", 1): "int",
    ("group_norm", 4): "float",
    ("layer_norm", 4): "float",
    ("rms_norm", 3): "float",
    ("dropout", 1): "float",
    ("dropout", 2): "bool",
}
# Torch's functions whose first argument need not be a tensor.
_TAKE_NUMBERS = """add arange as_tensor cat concat div empty finfo full iinfo is_tensor mul ones pow
result_type stack sub tensor zeros""".split()
_OF_DEFAULT = {bool: "bool", int: "Scalar", float: "float", str: "str"}


def is_method(function: Function) -> bool:
    return [each.arg for each in parameters_of(function.node)][:1] == ["self"]


def read_alone(
    draft: Draft, function: Function, owner: ParsedClass | None = None
) -> tuple[ast.expr, tuple[Parameter, ...]]:
    """Reads a function whose arguments are not known. Returns its result and the op's parameters."""
    reader, instance, declared = FunctionReader(draft, function), Instance(draft, owner), function.node.args
    nodes = [*declared.posonlyargs, *declared.args, *declared.kwonlyargs][is_method(function) :]
    names = {node.arg: reader.parameter_name(node.arg) for node in nodes}
    arguments: dict[str, Meaning] = {name: ast.Name(own) for name, own in names.items()}
    arguments |= {"self": Attribute(instance)} if is_method(function) else {}
    arguments |= {declared.vararg.arg: ()} if declared.vararg else {}
    arguments |= {declared.kwarg.arg: {}} if declared.kwarg else {}
    defaults = {name: _default(reader, node) for name, node in defaults_of(function.node).items()}
    result = reader.read(arguments)
    uses = [node for root in (*draft.statements, result) for node in ast.walk(root)]
    own = [
        replace(
            _parameter(names[node.arg], node.annotation, defaults.get(node.arg, REQUIRED), uses),
            keyword_only=node in declared.kwonlyargs,
        )
        for node in nodes
    ]
    is_last = any(each.default is not REQUIRED or each.keyword_only for each in own)
    attributes = (replace(each, keyword_only=is_last) for each in attribute_parameters(instance, uses))
    return result, (*own, *attributes)


def attribute_parameters(instance: Instance, uses: Sequence[ast.AST]) -> Iterator[Parameter]:
    for path, name in instance.parameters.items():
        annotation = (
            _declared(instance.parsed_class, path[0]) if instance.parsed_class and not path[1:] else None
        )
        yield _parameter(name, annotation, REQUIRED, uses)


def _default(reader: FunctionReader, node: ast.expr) -> Any:
    try:
        return constant(reader.expressions.outside(node))
    except Mistake as mistake:
        raise reader.expressions.error(node, mistake) from None


def _parameter(name: str, annotation: ast.expr | None, default: Any, uses: Sequence[ast.AST]) -> Parameter:
    used = set(_used_as(name, uses))
    types: list[str] = []
    choices: list[Any] = []
    with suppress(Mistake):  # an annotation that gemsgen does not know says nothing
        types, choices = annotated(annotation) if annotation else ([], [])
    if not (set(types) - {"None"} or choices):
        is_dtype = isinstance(default, str) and default.startswith("torch.")
        known = "dtype" if is_dtype else _OF_DEFAULT.get(type(default))
        found = next((each for each in TYPES if each in used - {"None"}), None)
        best = found if known is None or (known, found) == ("Scalar", "int") else known
        types = [best] if best else ["Tensor", "Scalar"]
    elif default is not REQUIRED and type(default) is float and "int" in types:
        types.append("float")
    types += ["None"] if (default is None or "None" in used) and None not in choices else []
    if type(default) is int and "float" in types and not {"int", "Scalar"} & set(types):
        default = float(default)
    return Parameter(name, tuple(each for each in TYPES if each in types), tuple(choices), default)


def _used_as(name: str, nodes: Sequence[ast.AST]) -> Iterator[str]:
    """The type that each use of a name suggests."""

    def is_it(node: ast.AST) -> bool:
        while isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node = node.operand
        return isinstance(node, ast.Name) and node.id == name

    for node in nodes:
        match node:
            case ast.Compare(left=left, comparators=[right]) if is_it(left):
                constants = [each.value for each in ast.walk(right) if isinstance(each, ast.Constant)]
                yield from (
                    "None" if each is None else "str" for each in constants if isinstance(each, str | None)
                )
            case ast.If(test=test) | ast.IfExp(test=test) if is_it(test):
                yield "bool"
            case ast.BoolOp(values=values) if any(map(is_it, values)):
                yield "bool"
            case ast.Starred(value=value) if is_it(value):
                yield "Sequence[int]"
            case ast.Attribute(value=value) | ast.Subscript(value=value) if is_it(value):
                yield "Tensor"
            case ast.keyword(arg=str(keyword), value=value) if is_it(value) and keyword in _BY_KEYWORD:
                yield _BY_KEYWORD[keyword]
            case ast.Call(func=ast.Attribute(value=owner, attr=function), args=args):
                space = ast.unparse(owner).partition(".")[0]
                first = space not in NAMESPACES
                if space in ("torch", "F") and args and is_it(args[0]) and function not in _TAKE_NUMBERS:
                    yield "Tensor"
                places = ((function, i) for i, arg in enumerate(args, first) if is_it(arg))
                yield from (_BY_POSITION[place] for place in places if place in _BY_POSITION)
                if function in ("to", "type") and any(map(is_it, args)) and "dtype" in name:
                    yield "dtype"


def _declared(owner: ParsedClass, attribute: str) -> ast.expr | None:
    """An annotation for an attribute, from what the class's `__init__` sets it to."""
    found: list[ast.expr | None] = []
    for method in owner.methods("__init__"):
        given = {each.arg: each.annotation for each in parameters_of(method.node)}
        defaults = defaults_of(method.node)
        for value in _values_of(attribute, method.node):
            if isinstance(value, ast.Name) and value.id in given:
                found.append(given[value.id] or _annotation_of(defaults.get(value.id)))
            else:
                found.append(_annotation_of(value))
    names = [ast.unparse(each) for each in found if each]
    return ast.parse(" | ".join(names), mode="eval").body if found and all(found) else None


def _values_of(attribute: str, method: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(method):
        match node:
            case (
                ast.Assign(targets=[target], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                pairs = zip(getattr(target, "elts", [target]), getattr(value, "elts", []), strict=False)
                for name, item in pairs if isinstance(target, ast.Tuple) else [(target, value)]:
                    if ast.unparse(name) == f"self.{attribute}":
                        yield from (item.body, item.orelse) if isinstance(item, ast.IfExp) else (item,)
            case ast.Call(func=ast.Attribute(attr=function), args=[ast.Constant(value=key), value, *_]):
                if function in ("register_buffer", "register_parameter") and key == attribute:
                    yield value if isinstance(value, ast.Constant) else ast.Name("Tensor")


def _annotation_of(value: ast.expr | None) -> ast.expr | None:
    match value:
        case ast.Constant(value=None) | ast.Name(id="Tensor"):
            return value
        case ast.Constant(value=plain) if type(plain) in _OF_DEFAULT:
            return ast.Name(_OF_DEFAULT[type(plain)])
        case ast.Call(func=function) if ast.unparse(function).rpartition(".")[2] in ("Parameter", "Buffer"):
            return ast.Name("Tensor")
        case ast.Tuple():
            return ast.Name("Size")
    return None
