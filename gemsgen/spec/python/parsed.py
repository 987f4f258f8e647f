"""What names mean in Python that is parsed and never run: a `def` in a spec, or a file for `new-op --from`.

No object exists there. So whatever the code reads from `self` becomes a parameter of the op.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ...errors import Mistake, warn
from ..listing import Source
from .frames import Draft, assigned_names
from .meanings import Bound, Function, Library, Meaning, Object, Unread

TENSOR_ATTRIBUTES = ("T", "data", "device", "dtype", "imag", "mT", "ndim", "real", "shape")
# The decorators that do not change what a function computes, by the last part of their names.
_HARMLESS = "compile jit_fuser op override script script_if_tracing staticmethod wrap".split()
_HARMFUL = "autocast classmethod custom_fwd inference_mode no_grad property vmap".split()


class ParsedModule:
    def __init__(self, statements: Sequence[ast.stmt], source: Source) -> None:
        self.source = source
        self.names: dict[str, Meaning] = {}
        for statement in statements:
            self.names = self.names | dict(self._bindings(statement))

    def lookup(self, name: str) -> Meaning | None:
        return _lookup(self.names, name)

    def _bindings(self, statement: ast.stmt) -> Iterator[tuple[str, Meaning]]:
        match statement:
            case ast.Import(names=aliases):
                for each in aliases:
                    path = each.name if each.asname else each.name.partition(".")[0]
                    yield each.asname or path, Library(path)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                for each in aliases:
                    path = ".".join(filter(None, (module, each.name)))
                    yield each.asname or each.name, Library("." * level + path)
            case ast.FunctionDef(name=name):
                yield name, _Defined(Function(statement, self.source, self.lookup))
            case ast.ClassDef(name=name):
                yield name, ParsedClass(statement, self)
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                yield name, Unread(value, self.source, partial(_lookup, self.names))
            case _:
                reason = f"is set by line {statement.lineno}, which would have to be run"
                yield from ((name, _Unknown(name, reason)) for name in assigned_names([statement]))


def _lookup(names: dict[str, Meaning], name: str) -> Meaning | None:
    return names.get(name) or (Library(f"builtins.{name}") if callable(vars(builtins).get(name)) else None)


class _Unknown(Object):
    def __init__(self, label: str, reason: str) -> None:
        super().__init__(label)
        self._message = f"{label} {reason}; make it a parameter, or use `@gemsgen.op`, which sees its value"

    def attribute(self, name: str) -> Meaning:
        raise Mistake(self._message)

    def callee(self) -> Meaning:
        raise Mistake(self._message)

    def value(self) -> ast.expr:
        raise Mistake(self._message)


class _Defined(Object):
    """A `def`, whose decorators are looked at only if it is used."""

    def __init__(self, function: Function) -> None:
        super().__init__(function.name)
        self.function = function

    def attribute(self, name: str) -> Meaning:
        raise Mistake(f"{self.label}.{name} is set when the program runs; make it a parameter")

    def callee(self) -> Function:
        if any(op_keys(self.function)):
            raise Mistake(
                f"{self.label} is an op with keys of its own; give it a spec, and call it by its name"
            )
        return undecorated(self.function)


def function_of(meaning: Meaning | None) -> Function | None:
    return meaning.function if isinstance(meaning, _Defined) else None


def decorators(function: Function) -> dict[str, ast.expr]:
    """A function's decorators, by the last part of their names."""
    nodes = getattr(function.node, "decorator_list", ())
    return {ast.unparse(getattr(each, "func", each)).rpartition(".")[2]: each for each in nodes}


def op_keys(function: Function) -> dict[str, ast.expr]:
    """The keywords of the function's `@gemsgen.op(...)`, if it has one."""
    return {each.arg or "": each.value for each in getattr(decorators(function).get("op"), "keywords", ())}


def undecorated(function: Function) -> Function:
    """Returns the function without its decorators. Raises or warns if a decorator may change the result."""
    for name, node in decorators(function).items():
        found = f"{function.name} has the decorator @{ast.unparse(node)}"
        if name in _HARMFUL or (name not in _HARMLESS and not function.source.path):
            raise Mistake(
                f"{found}, which may change what it computes; take that off, or write out what it does"
            )
        if name not in _HARMLESS:
            warn(f"{function.source.path}:{node.lineno}: {found}, which the op leaves out")
    return function


def _of_instance(method: Function, instance: Meaning) -> Meaning:
    return _Defined(method) if "staticmethod" in decorators(method) else Bound(_Defined(method), (instance,))


class ParsedClass(Object):
    def __init__(self, node: ast.ClassDef, module: ParsedModule) -> None:
        super().__init__(node.name)
        self._node, self._module = node, module
        bases = (module.names.get(ast.unparse(base)) for base in node.bases)
        known = tuple(dict.fromkeys(base._type for base in bases if isinstance(base, ParsedClass)))
        # An empty class with the same bases, so that Python works out the order in which they are searched.
        self._type: type = type(node.name, (), {"parsed": self})
        with suppress(TypeError):  # Python would refuse the user's class too
            self._type = type(node.name, known, {"parsed": self})

    def methods(self, name: str, after: ParsedClass | None = None) -> Iterator[Function]:
        """The method `name` of the class itself, and then of each base class in the same file."""
        classes: list[ParsedClass] = [vars(each)["parsed"] for each in self._type.__mro__[:-1]]
        for each in classes[classes.index(after) + 1 if after in classes else 0 :]:
            for node in reversed(each._node.body):
                if isinstance(node, ast.FunctionDef) and node.name == name:
                    yield Function(node, self._module.source, self._module.lookup, inherited=each._inherited)

    def attribute(self, name: str) -> Meaning | None:
        return next(map(_Defined, self.methods(name)), None)

    def _inherited(self, instance: Meaning, name: str, after: Meaning | None) -> Meaning:
        own = instance.instance.parsed_class if isinstance(instance, Attribute) else None
        for method in (own or self).methods(name, after if isinstance(after, ParsedClass) else self):
            return _of_instance(method, instance)
        raise Mistake(
            f"the base class of {self.label} is in another file; write out what its {name} does, or use"
            " `@gemsgen.op`, which finds it"
        )


@dataclass
class Instance:
    """The `self` of a method. It collects the attributes that become parameters."""

    draft: Draft
    parsed_class: ParsedClass | None = None
    can_be_tensor: bool = False  # in a formula that is no method, `self` can also be a parameter's name

    @property
    def parameters(self) -> dict[tuple[str, ...], str]:
        """By their paths after `self`."""
        return self.draft.attributes

    def parameter(self, path: tuple[str, ...]) -> str:
        if path not in self.parameters:
            longer = ("_".join(("self", *path)[start:]) for start in range(len(path), -1, -1))
            self.parameters[path] = self.draft.fresh(*longer)
        return self.parameters[path]


class Attribute(Object):
    """`self`, or a chain of attributes from it. How the chain is used shows whether it is a value."""

    is_running = False

    def __init__(self, instance: Instance, path: tuple[str, ...] = ()) -> None:
        super().__init__(".".join(("self", *path)))
        self.instance, self._path = instance, path

    @property
    def could_be_value(self) -> bool:
        return bool(self._path) or self.instance.can_be_tensor

    def attribute(self, name: str) -> Meaning:
        if self.could_be_value and name in TENSOR_ATTRIBUTES:
            return ast.Attribute(self.value(), name)
        return Attribute(self.instance, (*self._path, name))

    def value(self) -> ast.expr:
        if not self.could_be_value:
            return super().value()
        return ast.Name(self.instance.parameter(self._path) if self._path else "self")

    def callee(self) -> Meaning:
        *path, name = self._path or ("forward",)
        owner, known = Attribute(self.instance, tuple(path)), self.instance.parsed_class
        if owner.could_be_value:
            return ast.Attribute(owner.value(), name)
        for method in known.methods(name) if known else ():
            return _of_instance(method, owner)
        raise Mistake(
            f"{self.label} is not a method in this source, so what it computes is not known; write that out,"
            " pass its result to the op, or use `@gemsgen.op`, which sees the object"
        )
