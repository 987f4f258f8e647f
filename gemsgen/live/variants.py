"""Compiles a decorated function for one combination of the kinds of its values."""

from __future__ import annotations

import ast
import builtins
import itertools
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from ..errors import GemsgenError, Mistake, Origin
from ..spec.formula import finished
from ..spec.op_spec import parse_spec
from ..spec.python.frames import Draft, parameters_of
from ..spec.python.meanings import Given, Meaning
from ..spec.python.reader import FunctionReader, as_text
from ..spec.signature import REQUIRED, TYPES, Parameter, parse_signature, spell
from . import cache, portable
from .objects import World
from .reads import Kind, Read, kind_of

# How the function arranges the op's results: True if just as the op does, and otherwise None, the position of
# one result, or "tuple" or "list" followed by more of these.
Shape = Any
# The function of each variant. Dynamo takes only literals for constants, and looks into a module afresh.
FUNCTIONS = ModuleType("variants")
_numbers = itertools.count()


class _Unread(Exception):
    """The reader has asked for a value that the call has not read yet."""

    def __init__(self, step: Read) -> None:
        self.step = step


def next_step(
    function: FunctionType, origin: Origin, keys: Mapping[str, Any], kinds: Sequence[Kind]
) -> tuple[Any, ...]:
    """What a call does once it has values of these kinds: one more `Read`, or a call of an op.

    The latter is "call", its name in `FUNCTIONS`, the positions of its arguments, and the `Shape` of the
    result. The first kind is not that of a value, but gives the suffix of the form that is called.
    """
    draft, (_, form), count = Draft(origin), kinds[0], 1 + _parameter_count(function)
    later = iter(kinds[count:])

    def learn(step: Read) -> Kind:
        if (kind := next(later, None)) is None:
            raise _Unread(step)
        return kind

    world = World(draft, [kind_of(function), *kinds[1:count]], learn)
    try:
        reader = FunctionReader(draft, world.function(0))
        result = reader.read(_arguments(world, reader, keys))
    except _Unread as unread:
        return unread.step
    except Mistake as mistake:
        raise origin.error(str(mistake)) from None
    if draft.statements and isinstance(last := draft.statements[-1], ast.Raise):
        return "call", _kept(_raising(last)), (), True
    shape, result = _flattened(result)
    text = as_text(draft.statements, result)
    words = set(re.findall(r"\w+", f"{text} {keys}"))
    inputs = {
        position: each
        for position, each in sorted(world.parameters.items())
        if each.name in words or (position < count and each.can_be_tensor)
    }
    parameters = tuple(inputs.values())
    table = {**_applicable(keys, parameters), "signature": spell(parameters)}
    texts = portable.texts_of({origin.op: {**table, "formula": text}, **world.called})
    tables = tomllib.loads(*texts.values())
    tables[origin.op]["formula"] = finished(draft, result, text, parameters, is_function=True)
    ops = cache.compiled(texts, lambda: {n: parse_spec(t, replace(origin, op=n)) for n, t in tables.items()})
    if origin.op + form not in dir(ops):
        advice = (
            "add the key foreach=True" if form == "_foreach" else "that needs one output, and no reduction"
        )
        raise GemsgenError(f"{origin.op} has no such form; {advice}")
    return "call", _kept(getattr(ops, origin.op + form)), tuple(inputs), shape


def _kept(function: object) -> str:
    setattr(FUNCTIONS, name := f"variant_{next(_numbers)}", function)
    return name


def _parameter_count(function: FunctionType) -> int:
    code = function.__code__
    return code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 0b1100).bit_count()  # `*` and `**`


def _arguments(world: World, reader: FunctionReader, keys: Mapping[str, Any]) -> dict[str, Meaning]:
    """The meanings of the function's parameters. One that the key `signature` declares has that type."""
    origin = world.draft.listing.origin.at("signature")
    given = parse_signature(keys["signature"], origin) if "signature" in keys else ()
    declared = {each.name: replace(each, default=REQUIRED, keyword_only=False) for each in given}
    names = [each.arg for each in parameters_of(reader.function.node)]
    if others := declared.keys() - set(names):
        raise origin.error(f"the function has no parameter {min(others)}")
    arguments: dict[str, Meaning] = {}
    for position, name in enumerate(names, 1):
        (kind, detail), own = world.kinds[position], reader.parameter_name(name)
        if name in declared:
            world.parameters[position], arguments[name] = declared[name], ast.Name(own)
        elif kind in TYPES:
            world.parameters[position], arguments[name] = Parameter(own, (kind,)), Given(own, kind)
        else:
            arguments[name] = world.meaning(position, name)
            if kind == "option":  # which the formula no longer reads, but `grad` or `requires` may
                world.parameters[position] = Parameter(own, (), (detail,))
    return arguments


def _applicable(keys: Mapping[str, Any], parameters: Sequence[Parameter]) -> dict[str, Any]:
    """The keys without their entries for parameters that are no tensors in this call."""
    others = [each.name for each in parameters if not each.can_be_tensor]
    return {
        key: {name: entry for name, entry in value.items() if name not in others}
        if key in ("domain", "grad", "shapes") and isinstance(value, dict)
        else value
        for key, value in keys.items()
    }


def _raising(statement: ast.Raise) -> Any:
    """Stands for the op, where the function raises for every call with these options."""
    assert isinstance(statement.exc, ast.Call)
    exception, message = (
        getattr(builtins, ast.unparse(statement.exc.func)),
        ast.literal_eval(statement.exc.args[0]),
    )

    def call(**_: Any) -> None:
        raise exception(message)

    return call


def _flattened(result: ast.expr) -> tuple[Shape, ast.expr]:
    """Takes out of a result what an op cannot return: None, lists, nested tuples and tuples of one."""
    tensors: list[ast.expr] = []

    def shape_of(node: ast.expr) -> Shape:
        if isinstance(node, ast.Tuple | ast.List):
            return (type(node).__name__.lower(), *map(shape_of, node.elts))
        if isinstance(node, ast.Constant) and node.value is None:
            return None
        tensors.append(node)
        return len(tensors) - 1

    shape = shape_of(result)
    if shape == 0 or (tensors[1:] and shape == ("tuple", *range(len(tensors)))):
        return True, result
    flat = ast.Tuple(tensors) if tensors[1:] else tensors[0] if tensors else ast.Constant(None)
    return shape, flat if len(tensors) == 1 else ast.copy_location(flat, result)


def rebuilt(shape: Shape, results: Any) -> Any:
    if isinstance(shape, tuple):
        items = [rebuilt(each, results) for each in shape[1:]]
        return tuple(items) if shape[0] == "tuple" else items
    return None if shape is None else results[shape] if isinstance(results, tuple) else results
