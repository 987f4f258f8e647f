"""Makes a spec's keys from a function in a Python file, which is parsed and never run."""

from __future__ import annotations

import ast
import importlib.util
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import GemsgenError, Mistake, Origin, SpecError, unknown, warn
from ..limits import MAX_FILE_BYTES, deep_stack
from .formula import Formula, finished
from .layer import attributes_read_by
from .listing import Source
from .python import header, parsed
from .python.frames import Draft, body_of, parameters_of
from .python.meanings import Function
from .python.reader import as_text
from .signature import Parameter, spell
from .syntax import check_size


def keys_from(target: str, op: str) -> tuple[dict[str, Any], Formula]:
    """`target` is `FILE.py:FUNCTION` or `FILE.py:Class.method`, and `op` the name that the op will have.

    Returns the keys, and the formula with the file's own lines, for errors that point there.
    """
    file, _, name = target.rpartition(":")
    if not (file and all(map(str.isidentifier, name.split(".")))):
        raise GemsgenError(f"expected FILE.py:FUNCTION or FILE.py:Class.method, not {target}")
    with deep_stack():
        statements, source = _parse(Path(file))
        function, owner = _find(parsed.ParsedModule(statements, source), name)
        origin = Origin(file, "", op, start=function.node.lineno)
        check_size(body_of(function.node), origin)
        try:
            draft, keys = Draft(origin), _decorator_keys(function)
            result, parameters = header.read_alone(draft, parsed.undecorated(function), owner)
        except Mistake as mistake:
            raise origin.error(str(mistake)) from None
        text = as_text(draft.statements, result).removesuffix("\nreturn None")
        formula = finished(draft, result, text, parameters, is_function=True)
        path = f"{owner.label}.{function.name}" if owner else name
        formula = replace(formula, source=draft.source(statements, path))
    names = [name.id for name in formula.changed]
    changed = [each.name for each in parameters if each.can_be_tensor and each.name in names]
    assert isinstance(function.node, ast.FunctionDef)
    doc = (ast.get_docstring(function.node) or "").partition("\n\n")[0]
    implied = {"signature": spell(parameters), "formula": text, "mutates": changed, "doc": doc}
    found: dict[str, Any] = {key: value for key, value in implied.items() if value}
    if owner and function.name == "forward" and header.is_method(function):
        attributes = attributes_read_by(formula)
        # An empty table is written too, as a spec without the key would read its parameters from `self`.
        found |= {"layer": owner.label, "attributes": attributes}
        _warn_of_other_arguments(function, [each for each in parameters if each.name not in attributes])
    return found | keys, formula


def _warn_of_other_arguments(method: Function, arguments: list[Parameter]) -> None:
    """Warns if the layer's `forward` cannot take the same arguments as the method that it stands for."""
    declared = method.node.args
    names = [each.arg for each in parameters_of(method.node)[1:]]
    if declared.vararg or declared.kwarg or declared.posonlyargs:
        reason = "an op has no *args, **kwargs or /, so `kernelize` will refuse the layer for this class"
    elif renamed := [name for name, each in zip(names, arguments, strict=True) if name != each.name]:
        reason = f"an op cannot have a parameter named {renamed[0]}, so a call cannot pass it by that name"
    else:
        return
    warn(f"{method.source.path}:{method.node.lineno}: the layer's forward differs from this one: {reason}")


def _parse(path: Path) -> tuple[list[ast.stmt], Source]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise GemsgenError(f"{path} has over {MAX_FILE_BYTES:,} bytes; copy the function to a smaller file")
    try:
        text = importlib.util.decode_source(path.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line, reason = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise SpecError(str(path), line, f"this cannot be parsed as Python: {reason}") from None
    return statements, Source(text.split("\n"), str(path))


def _find(module: parsed.ParsedModule, name: str) -> tuple[Function, parsed.ParsedClass | None]:
    first, _, method = name.partition(".")
    found, path = module.names.get(first), module.source.path
    if isinstance(found, parsed.ParsedClass):
        for function in found.methods(method or "forward"):
            return function, found
        raise GemsgenError(f"{path}: {first} has no method {method or 'forward'} in this file")
    if not method and (plain := parsed.function_of(found)):
        return plain, None
    known = (
        n for n, each in module.names.items() if parsed.function_of(each) or type(each) is parsed.ParsedClass
    )
    otherwise = "the file has no `def` or `class` of that name at its top level"
    raise GemsgenError(f"{path}: {unknown('function', name, known, otherwise)}")


def _decorator_keys(function: Function) -> dict[str, Any]:
    """The keys that `@gemsgen.op(...)` gives the function. A dtype such as `torch.half` becomes its name."""

    def plain(node: ast.expr) -> Any:
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return list(map(plain, node.elts))
        try:
            return ast.unparse(node) if isinstance(node, ast.Attribute) else ast.literal_eval(node)
        except (TypeError, ValueError):
            raise Mistake(f"the key {ast.unparse(node)} would have to be run; write its value out") from None

    return {key: plain(node) for key, node in parsed.op_keys(function).items() if key != "name"}
