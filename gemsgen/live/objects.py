"""What names mean in a function that Python has loaded: its arguments, its globals, and their attributes.

The reader sees only the kind of each value. So the formula that it writes holds for every call whose reads
give the same kinds, and each tensor and number among them becomes a parameter of the op.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cache
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch

from ..errors import Mistake
from ..limits import MAX_ENTRIES
from ..spec.python.constants import UNKNOWN
from ..spec.python.frames import Draft, changed_names, defaults_of
from ..spec.python.meanings import Bound, Function, Given, Library, Meaning, Object
from ..spec.signature import TYPES, Parameter
from . import questions, sources
from .portable import PortableOp
from .reads import CompiledFunction, Kind, Missing, Read
from .registry import OPS

_VALUE_TYPES = ("torch.Tensor", "builtins.bool", "builtins.float", "builtins.int")
# The keys that make an op compute or check more than its function does.
MEANINGFUL_KEYS = {"dtypes", "grad", "mutates", "promotion", "requires"}


class IsObserved(Exception):
    """A layer would be inlined while a global hook is waiting for its call."""


def _with_op(kind: Kind) -> Kind:
    """A call knows another op by its key alone, where the reader needs that op."""
    return ("fixed", OPS[kind[1]]) if kind[0] == "op" else kind


class World:
    """Gives meanings to values, which it knows by their positions in the order in which they are read."""

    def __init__(self, draft: Draft, kinds: Sequence[Kind], learn: Callable[[Read], Kind]) -> None:
        """`kinds` holds the kinds of the first values, and `learn` gives the kind of each further value."""
        self.kinds, self._learn = list(map(_with_op, kinds)), learn
        self._positions: dict[tuple[Read, int], int] = {}
        self.twins: dict[int, int] = {}  # for a value that is the same tensor as an earlier one: that one
        self.start(draft)

    def start(self, draft: Draft) -> None:
        """Starts another formula, with the values that have been read so far."""
        self.draft = draft
        self.parameters: dict[int, Parameter] = {}  # by the positions of their values
        self.called: dict[str, dict[str, Any]] = {}  # the specs of the ops that the formula calls
        self._op_names: dict[object, str] = {}
        self._repeats = Counter[tuple[int, str]]()  # how often each property has been read

    def read(self, how: str, owner: Any, key: Any = None, repeat: int = 0) -> int:
        if (step := ((how, owner, key), repeat)) not in self._positions:
            self.kinds.append(_with_op(self._learn((how, owner, key))))
            self._positions[step] = len(self.kinds) - 1
        return self._positions[step]

    def answer(self, statements: Sequence[ast.stmt], question: ast.expr) -> Any:
        """The value of an expression after the statements, in this call, or else UNKNOWN."""
        positions = {each.name: position for position, each in self.parameters.items()}
        tensors = {each.name for each in self.parameters.values() if each.can_be_tensor}
        function, given = questions.asking(statements, question, list(positions), tensors)
        value = self.kinds[self.read("answer", tuple(map(positions.get, given)), function)][1]
        return (
            Library(str(value))
            if isinstance(value, torch.dtype)
            else value
            if isinstance(value, int | str)
            else UNKNOWN
        )

    def attribute(self, owner: int, name: str, label: str, is_computed: bool = False) -> Meaning | None:
        """An attribute that `is_computed`, as a property is, can give another value each time."""
        if is_computed and self.draft.conditions:
            raise Mistake(f"{label} is a property, and only a kernel could tell whether it is read here")
        position = self.read("attribute", owner, name, self._repeats[owner, name])
        if is_computed and self.kinds[position][0] in (*TYPES, "option"):
            self._repeats[owner, name] += 1
            if changed_names(self.draft.so_far()) & {each.name for each in self.parameters.values()}:
                raise Mistake(f"the property {label} would be read before the change above it; read it first")
        return None if self.kinds[position] == ("fixed", Missing) else self.meaning(position, label, owner)

    def meaning(self, position: int, label: str, owner: int = 0) -> Meaning:
        """`label` is how the source spells the value, and `owner` is what it was read from."""
        name, detail = self.kinds[position]
        if name in TYPES:
            return self.parameter(position, label)
        if name == "option":
            return ast.Constant(detail)
        if isinstance(detail, int | str) and isinstance(detail, Enum):  # which equals its plain value
            return ast.Constant(detail.value)
        if name == "function":
            return self._function(position, label)
        if name == "fixed":
            return self._fixed(position, label) or Instance(self, position, label)
        if name == "method":
            instance = owner if detail else self.read("member", position, "__self__")
            # The wrapper of `@torch.no_grad()` calls a method of such an object.
            if self.kinds[instance] == ("object", torch.no_grad):
                return Library("torch.no_grad")
            method = self.meaning(self.read("member", position, "__func__"), label)
            return Bound(method, (self.meaning(instance, label.rpartition(".")[0]),))
        if name == "partial":
            function, args, keywords = (
                self.read("member", position, n) for n in ("func", "args", "keywords")
            )
            named = {key: self.meaning(self.read("item", keywords, key), key) for key in detail}
            given = self.meaning(args, label)
            if not isinstance(given, tuple):
                raise Mistake(f"{label} is a partial with numbers by position; pass them by name")
            return Bound(self.meaning(function, label), given, named)
        if name == "items" and detail[0] <= MAX_ENTRIES:
            items = (self.meaning(self.read("item", position, i), f"{label}_{i}") for i in range(detail[0]))
            return Record(label, detail[1], tuple(items)) if detail[1] else tuple(items)
        return Instance(self, position, label)

    def parameter(self, position: int, label: str) -> Meaning:
        position = self.twins.get(position, position)
        if position not in self.parameters:
            parts = label.split(".")
            name = self.draft.fresh(*("_".join(parts[start:]) for start in reversed(range(len(parts)))))
            self.parameters[position] = Parameter(name, (self.kinds[position][0],))
        return Given(self.parameters[position].name, self.kinds[position][0])

    def _fixed(self, position: int, label: str) -> Meaning | None:
        """The meaning of a value that is part of its own kind, if that needs no further reads."""
        value = self.kinds[position][1]
        if isinstance(value, torch.dtype | torch.memory_format):
            return Library(str(value))
        if isinstance(value, MethodDescriptorType) and issubclass(torch.Tensor, value.__objclass__):
            return Library(f"torch.Tensor.{value.__name__}")
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in ("torch", "math", "numpy"):
            return LibraryModule(self, value, lambda: position)
        if isinstance(value, PortableOp) and value.table:
            return self._op(value, lambda: value.table or {}, label)
        if isinstance(value, CompiledFunction) and MEANINGFUL_KEYS & value.keys.keys():
            return self._op(value, value.table, label)
        path = library_paths().get(id(value))
        return Library(path) if path else None

    def _op(self, op: object, table: Callable[[], dict[str, Any]], label: str) -> Meaning:
        """An op with a spec of its own is built together with the formula, which calls it by a new name."""
        if op not in self._op_names:
            self._op_names[op] = self.draft.fresh(f"called_{len(self.called)}")
            self.called[self._op_names[op]] = table()
        return ast.Name(self._op_names[op])

    def _function(self, position: int, label: str) -> Meaning:
        code: CodeType = self.kinds[position][1]
        if path := library_paths().get(id(code)):
            return Library(path)
        if code.co_filename.startswith("<frozen"):  # one of the modules that are built into Python
            return Library(label)
        if "compiled_method" in code.co_freevars:  # the wrapper of `functions.py`
            return self.meaning(self.read("cell", position, code.co_freevars.index("compiled_method")), label)
        return Instance(self, position, label)

    def function(self, position: int) -> Function:
        code: CodeType = self.kinds[position][1]
        if "_runtime" in code.co_filename and "call" in code.co_freevars:
            raise Mistake(
                "an op of a generated package cannot be inlined; call torch's function, or a helper"
            )
        node, source = sources.definition_of(code)

        def outer(name: str) -> Meaning | None:
            if name in code.co_freevars:
                return self.meaning(self.read("cell", position, code.co_freevars.index(name)), name)
            found = self.read("global", position, name)
            if self.kinds[found] != ("fixed", Missing):
                return self.meaning(found, name)
            if name not in vars(builtins):
                raise Mistake(f"the name {name} is not defined")
            return Library(f"builtins.{name}")

        def default(name: str) -> Meaning:
            positional = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
            attribute, key = "__kwdefaults__", name
            if name in positional:
                attribute, key = "__defaults__", positional.index(name) - len(positional)  # type: ignore[assignment]
            defaults = self.read("member", position, attribute)
            if isinstance(defaults_of(node)[name], ast.Constant):  # the value may matter, as a count does
                return ast.Constant(self.kinds[self.read("constant", defaults, key)][1])
            return self.meaning(self.read("item", defaults, key), name)

        def inherited(instance: Meaning, name: str, after: Meaning | None) -> Meaning:
            own = after or outer("__class__")
            if not (isinstance(instance, Instance) and isinstance(own, Instance)):
                raise Mistake("super() needs an instance of the class")
            classes = instance.type.__mro__
            later = range(classes.index(own.kind[1]) + 1, len(classes))
            base = next((index for index in later if name in vars(classes[index])), None)
            if base is None:
                raise Mistake(f"no base class has {name}")
            method = self.attribute(self.read("base", instance.position, base), name, name)
            assert method is not None
            return Bound(method, (instance,)) if inspect.isfunction(vars(classes[base])[name]) else method

        return Function(node, source, outer, default, inherited)


class Record(Object):
    """A named tuple."""

    def __init__(self, label: str, fields: Sequence[str], items: tuple[Meaning, ...]) -> None:
        super().__init__(label)
        self._fields, self._items = fields, items

    def attribute(self, name: str) -> Meaning | None:
        return dict(zip(self._fields, self._items, strict=True)).get(name)

    def item(self, key: Any) -> Meaning:
        return self._items[key] if key in range(len(self._items)) else super().item(key)

    def items(self) -> Sequence[Meaning]:
        return self._items


class Instance(Object):
    """Any other object: a layer of a model, a config, a dict, a class, or a Python module of the user's."""

    def __init__(self, world: World, position: int, label: str) -> None:
        super().__init__(label)
        self._world, self.position, self.kind = world, position, world.kinds[position]
        name, detail = self.kind
        self.type: type = {"object": detail, "function": FunctionType}.get(name) or type(detail)
        self.member = detail if isinstance(detail, Enum) else None
        self.is_true = not (hasattr(self.type, "__len__") or hasattr(self.type, "__bool__"))

    def is_instance(self, kind: Meaning) -> bool | None:
        if isinstance(kind, Instance) and isinstance(kind.kind[1], type) and kind.kind[0] == "fixed":
            return issubclass(self.type, kind.kind[1])
        return False if isinstance(kind, Library) and kind.path in _VALUE_TYPES else None

    def attribute(self, name: str) -> Meaning | None:
        if issubclass(self.type, type) and issubclass(self.kind[1], torch.autograd.Function):
            raise Mistake(f"{self.label} is an autograd.Function; write it as an op, with the key `grad`")
        found = type(inspect.getattr_static(self.type, name, None))
        is_computed = issubclass(found, property) or inspect.isfunction(getattr(found, "__get__", None))
        is_computed &= not issubclass(found, functools.cached_property)
        return self._world.attribute(self.position, name, f"{self.label}.{name}", is_computed)

    def item(self, key: Any) -> Meaning:
        if not hasattr(self.type, "__getitem__"):
            return super().item(key)
        if self._world.kinds[position := self._world.read("item", self.position, key)] == ("fixed", Missing):
            raise Mistake(f"{self.label} has no item {key!r}")
        return self._world.meaning(position, f"{self.label}.{key}")

    def items(self) -> Sequence[Meaning]:
        is_container = hasattr(self.type, "__iter__") and hasattr(self.type, "__len__")
        found = (
            self._world.meaning(self._world.read("items", self.position), self.label)
            if is_container
            else None
        )
        return found if isinstance(found, tuple) else super().items()

    def callee(self) -> Meaning:
        world, name = self._world, "__call__"
        if self.type is FunctionType:
            return world.function(self.position)
        if issubclass(self.type, CompiledFunction):
            name = "function"
        elif issubclass(self.type, torch.jit.ScriptFunction):
            name = "_torchdynamo_inline"  # the function that was scripted
        elif self.type.__call__ is torch.nn.Module.__call__:
            name = "forward"
            if world.kinds[world.read("hooks", self.position)] != ("option", False):
                raise Mistake(f"{self.label} has hooks, which inlining it would skip; call it outside the op")
            if world.kinds[world.read("global hooks", 0)] != ("option", False):
                raise IsObserved
        elif issubclass(self.type, torch.nn.Module):
            raise Mistake(
                f"{self.label} has a __call__ of its own; call its forward, or call it outside the op"
            )
        elif self.kind[0] == "fixed" or not inspect.isfunction(self.type.__call__):
            what = (
                "is a class, and a formula makes no objects" if self.type is type else "has no source to read"
            )
            raise Mistake(f"{self.label} {what}; write out what it computes, or pass its result to the op")
        return self.attribute(name) or super().callee()

    def value(self) -> ast.expr:
        raise Mistake(f"{self.label} is a {self.type.__name__}, and not a tensor, a number or an option")


class LibraryModule(Object):
    """A module of torch, NumPy or math. Their functions do not change, so a call does not read them."""

    def __init__(self, world: World, module: ModuleType, position: Callable[[], int]) -> None:
        super().__init__(module.__name__)
        self._world, self._module, self._position = world, module, position

    def attribute(self, name: str) -> Meaning:
        def position() -> int:
            return self._world.read("member", self._position(), name)

        value = getattr(self._module, name, None)
        if isinstance(value, ModuleType):
            return LibraryModule(self._world, value, position)
        if isinstance(value, type) and issubclass(value, torch.nn.Module):  # as in `nn.LayerNorm.forward`
            return Instance(self._world, position(), f"{self.label}.{name}")
        return Library(f"{self.label}.{name}")


@cache
def library_paths() -> dict[int, str]:
    """The full name of each function that `from torch import sigmoid` and the like can give, by its id."""

    def entries() -> Iterator[tuple[int, str]]:
        for module in (builtins, functools, math, torch.linalg, torch.special, torch, torch.nn.functional):
            for name, value in reversed(vars(module).items()):
                is_ours = module not in (functools, torch) or name in (
                    "autocast",
                    "no_grad",
                    "partial",
                    "Tensor",
                )
                is_public = not name.startswith("_") or name in ("_assert", "_check")
                if callable(value) and is_public and (is_ours or not isinstance(value, type)):
                    yield id(getattr(value, "__code__", value)), f"{module.__name__}.{name}"

    return dict(entries())
