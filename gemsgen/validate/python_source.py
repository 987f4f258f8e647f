"""Has Python itself run the source of a formula, so that the result owes nothing to the compiler's reader.

Only what the compiler has read and accepted can run. Any other statement is replaced by one that raises, and
a name outside the function is bound when it is first used. So a file's own top level never runs.
"""

from __future__ import annotations

import ast
import builtins
import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import torch

from ..spec.in_place import changed_name
from ..spec.python.frames import PythonSource, assigned_names, parameters_of

# Gives a function of the formula language, from its namespace and its name.
Language = Callable[[str, str], Callable[..., Any]]

_LIBRARIES = ("functools", "math", "numpy", "torch")
_NAMES: dict[str, Any] = {"torch": torch, "F": torch.nn.functional, "nn": torch.nn, "math": math, "np": math}
_NAMES |= {"Tensor": torch.Tensor, "inf": math.inf, "nan": math.nan, "pi": math.pi, "__name__": "source"}
_PYTHONS = """__build_class__ abs bool complex enumerate float getattr hasattr int isinstance len list range
reversed staticmethod str super tuple zip""".split()
_FOR_NUMBERS = ("all", "any", "max", "min", "pow", "round", "sum")  # of a tensor, these are torch's


class NotRead(Exception):
    """Python has come to a statement that the compiler took to be out of reach."""


def run(source: PythonSource, arguments: Mapping[str, Any], language: Language) -> Any:
    """Calls the source with the op's arguments, which are in the order of its parameters."""
    names = _Names(source, language)
    own = [value for name, value in arguments.items() if name not in source.attributes.values()]
    owner, _, name = source.target.rpartition(".")
    instance: Any = object.__new__(names[owner] if owner else _Object)
    for path, parameter in source.attributes.items():
        holder = instance
        for each in path[:-1]:
            holder = vars(holder).setdefault(each, _Object())
        vars(holder)[path[-1]] = arguments[parameter]
    if not name:
        return names.lines({"self": instance, **arguments})
    function = getattr(names[owner], name) if owner else names[name]
    code = function.__code__
    declared = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    given = [instance, *own] if declared[:1] == ("self",) else own
    keywords = dict(zip(declared[code.co_argcount :], given[code.co_argcount :], strict=True))
    return function(*given[: code.co_argcount], **keywords)


class _Object:
    """Stands for `self`, and for what its attributes lead through."""


class _Space:
    def __init__(self, language: Language) -> None:
        self._language = language

    def __getattr__(self, name: str) -> Any:
        return self._language("prims", name)


class _Names(dict[str, Any]):
    """The names outside any function. Python looks here for its builtins, and so for each that is unbound."""

    def __init__(self, source: PythonSource, language: Language, end: int | None = None) -> None:
        super().__init__(_NAMES, prims=_Space(language), NotRead=NotRead)
        self._source, self._language = source, language
        self._statements = list(source.statements[:end]) if source.target else []
        for name in {name for each in self._statements for name, _ in _bindings(each)}:
            self.pop(name, None)

    def __missing__(self, name: str) -> Any:
        for position, statement in reversed(list(enumerate(self._statements))):
            for bound, path in _bindings(statement):
                if bound == name:
                    return self.setdefault(name, self._bound(name, path, position))
        pythons, language = vars(builtins).get(name, object), self._language("", name)
        if name in _FOR_NUMBERS:
            return lambda *args, **named: (language if any(map(torch.is_tensor, args)) else pythons)(
                *args, **named
            )
        is_exception = isinstance(pythons, type) and issubclass(pythons, Exception)
        return pythons if name in _PYTHONS or is_exception else language

    def _bound(self, name: str, path: str, position: int) -> Any:
        if path:
            first, *rest = path.split(".")
            return reduce(getattr, rest, importlib.import_module(first)) if first in _LIBRARIES else None
        match statement := self._statements[position]:
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                if value not in self._source.read:
                    raise NotRead(f"the value of {name}")
                before = _Names(self._source, self._language, position)
                return eval(ast.unparse(self._checked(value)), {"__builtins__": before})
        return self._defined(self._checked(statement))[name]

    def _defined(self, definition: ast.stmt) -> dict[str, Any]:
        found: dict[str, Any] = {}
        exec(ast.unparse(ast.fix_missing_locations(definition)), {"__builtins__": self}, found)
        return found

    def lines(self, arguments: Mapping[str, Any]) -> Any:
        """Runs a formula that is no function. Without an output, the result is what the last line assigns."""
        function = ast.parse(f"def formula({', '.join(arguments)}): pass").body[0]
        assert isinstance(function, ast.FunctionDef)
        function.body = _returning(list(map(self._checked, self._source.statements)))
        return self._defined(function)["formula"](**arguments)

    def _checked(self, node: Any) -> Any:
        """A copy of the node, without anything that the compiler has not read."""
        if isinstance(node, list):
            return list(map(self._checked, node))
        if not isinstance(node, ast.AST):
            return node
        read, is_definition = self._source.read, isinstance(node, ast.FunctionDef | ast.ClassDef)
        if isinstance(node, ast.stmt) and not is_definition and node not in read:
            return ast.parse(f"raise NotRead('line {node.lineno}')").body[0]
        if isinstance(node, ast.Raise | ast.Assert):  # whose messages are not read
            plain = ast.Raise(ast.Name("RuntimeError"))
            return plain if isinstance(node, ast.Raise) else ast.Assert(self._checked(node.test))
        new = type(node)(**{key: self._checked(value) for key, value in ast.iter_fields(node)})
        match new:
            case ast.FunctionDef():
                new.decorator_list = [d for d in new.decorator_list if ast.unparse(d) == "staticmethod"]
                new.returns = None
                for parameter in parameters_of(new):
                    parameter.annotation = None
            case ast.arguments():
                new.defaults = list(map(self._default, node.defaults))  # type: ignore[attr-defined]
                new.kw_defaults = [each and self._default(each) for each in node.kw_defaults]  # type: ignore[attr-defined]
            case ast.ClassDef():
                classes = {each.name for each in self._statements if isinstance(each, ast.ClassDef)}
                new.bases = [base for base in new.bases if ast.unparse(base) in classes - {new.name}]
                new.body = [each for each in new.body if isinstance(each, ast.FunctionDef)] or [ast.Pass()]
                new.decorator_list, new.keywords = [], []
            case ast.AnnAssign():
                new.annotation = ast.Constant(None)
        return ast.copy_location(new, node)

    def _default(self, node: ast.expr) -> Any:
        """A default that the compiler has not read is one that no call uses."""
        return self._checked(node) if node in self._source.read else ast.Constant(None)


def _bindings(statement: ast.stmt) -> Iterator[tuple[str, str]]:
    """The names that a statement binds, each with its full name if it is imported."""
    match statement:
        case ast.Import(names=aliases):
            for each in aliases:
                path = each.name if each.asname else each.name.partition(".")[0]
                yield each.asname or path, path
        case ast.ImportFrom(module=module, names=aliases):
            yield from ((each.asname or each.name, f"{module}.{each.name}") for each in aliases)
        case ast.ClassDef(name=name):
            yield name, ""
        case _:
            yield from ((name, "") for name in assigned_names([statement]))


def _returning(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Makes the output of a formula's lines a `return`."""
    match statements[-1:]:
        case [ast.Expr(value=value)] if not changed_name(value):
            return [*statements[:-1], ast.Return(value)]
        case [ast.Assign(targets=[ast.Name() | ast.Tuple() as target])]:
            return [*statements, ast.Return(target)]
        case [ast.Expr(value=last)] | [last] if name := changed_name(last):
            return [*statements, ast.Return(ast.Name(name))]
        case [ast.If() | ast.With() as last]:
            last.body = _returning(last.body)
            if isinstance(last, ast.If):
                last.orelse = _returning(last.orelse)
    return statements
