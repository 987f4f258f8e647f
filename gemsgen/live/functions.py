"""`@gemsgen.op`: a function or a method as an op.

The function is compiled at its first call, when its options, its helpers and `self` are known, and again for
each other combination of kinds. A call repeats the reads that the reader made, and so finds its op.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import pickle
import re
import sys
import tomllib
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from types import FunctionType, MethodType
from typing import Any

import torch

from ..errors import GemsgenError, Mistake, Origin, SpecError, Unsupported
from ..limits import deep_stack
from ..spec import library
from ..spec.formula import finished
from ..spec.op_spec import can_name_op, parse_spec
from ..spec.python import header
from ..spec.python.frames import Draft
from ..spec.python.reader import as_text
from ..spec.signature import spell
from ..translate.translation import Translation
from . import portable, registry, variants
from .objects import World
from .reads import FUNCTIONS, CompiledFunction, Kind, Read, kind_of, read_next


def decorated(function: Any, name: str | None, keys: dict[str, Any]) -> Callable[..., Any]:
    if isinstance(function, MethodType):
        return MethodType(decorated(function.__func__, name, keys), function.__self__)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorated(function.__func__, name, keys))  # type: ignore[return-value]
    if not isinstance(function, FunctionType):
        hint = "; decorate its `forward`" if isinstance(function, torch.nn.Module) else ""
        raise GemsgenError(f"gemsgen.op takes a formula or a Python function, not {function!r}{hint}")
    compiled_method = FunctionOp(function, name, keys)
    if not _is_in_class(function) and function.__code__.co_varnames[:1] != ("self",):
        return compiled_method

    # Only a plain function is a method to everything that inspects one, such as `torch.export`. An op with
    # a `__get__` would also break the graph, in torch 2.11, wherever it is an attribute of an instance.
    @functools.wraps(function)
    def method(*args: Any, **keywords: Any) -> Any:
        return compiled_method.run("", args, keywords)

    return method


class FunctionOp(CompiledFunction):
    def __init__(self, function: FunctionType, name: str | None, keys: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self.function, self.keys, self.name = function, keys, name or _name_of(function)
        self.origin = Origin(
            function.__code__.co_filename, "", self.name, start=function.__code__.co_firstlineno
        )
        self.steps: dict[tuple[Kind, ...], tuple[Any, ...]] = {}  # a `Read` or a variant, by the kinds so far
        self._bind = _binder(function)
        self._has_out = "out" in inspect.signature(function, follow_wrapped=False).parameters
        self.key = registry.new_key(self, self.name)
        linecache.checkcache(self.origin.path)
        linecache.getlines(self.origin.path, function.__globals__)  # now, as the file may be edited later
        self._check_early()

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.run("", args, keywords)

    def in_place(self, /, *args: Any, **keywords: Any) -> Any:
        return self.run("_", args, keywords)

    def foreach(self, /, *args: Any, **keywords: Any) -> Any:
        return self.run("_foreach", args, keywords)

    def run(self, form: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        out = None if self._has_out else keywords.pop("out", None)
        values = [self.function, *self._bind(*args, **keywords)]
        samples = [_sample(each) for each in values[1:]] if form == "_foreach" else values[1:]
        kinds: tuple[Kind, ...] = ((form, out is not None), *[kind_of(each) for each in samples])
        while True:
            step = _next_step(self.key, kinds)
            if step[0] == "call":
                break
            kinds += (read_next(step, values),)
        _, name, inputs, shape = step
        if name is None:
            return self.function(*args, **keywords)
        call, given = getattr(FUNCTIONS, name), [values[position] for position in inputs]
        result = call(*given) if out is None else call(*given, out=out)
        return result if shape is True else variants.rebuilt(shape, result)

    def table(self) -> dict[str, Any]:
        """A spec of the function for any arguments, with the values that its constants have now."""
        draft, result, parameters, called = self._read_alone()
        if called:
            raise self.origin.error(
                "this calls an op that is a spec or has keys, so it has no spec of its own"
            )
        return {"signature": spell(parameters), "formula": as_text(draft.statements, result), **self.keys}

    def _read_alone(self) -> tuple[Draft, ast.expr, tuple[Any, ...], Mapping[str, Any]]:
        draft = Draft(self.origin)
        world = _PresentWorld(draft, self.function)
        try:
            with deep_stack():
                return draft, *header.read_alone(draft, world.function(0)), world.called
        except Mistake as mistake:
            raise self.origin.error(str(mistake)) from None

    def _check_early(self) -> None:
        """Raises now for what is wrong whatever the arguments are. Anything else has to wait for a call."""
        keys = tomllib.loads(*portable.texts_of(self.keys).values())
        check_keys = partial(parse_spec, origin=self.origin)
        try:
            World(Draft(self.origin), [kind_of(self.function)], _nothing_more).function(0)
        except Mistake as mistake:
            raise self.origin.error(str(mistake)) from None
        try:
            draft, result, parameters, _ = self._read_alone()
            with deep_stack():
                formula = finished(draft, result, "", parameters, is_function=True)
                Translation(check_keys({**keys, "formula": formula}), {}, library.built_in())
        except SpecError as error:
            if isinstance(error.__context__, Unsupported):
                raise error from None

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles the op by its name, or as its spec if another process could not import that name."""
        module = None if self.__module__ == "__main__" else sys.modules.get(self.__module__)
        path = self.function.__qualname__
        found = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module)
        if found is self:
            return path
        if found is self.function:
            return decorated, (self.function, self.name, self.keys)
        try:
            return portable.formula_op(self.name, (table := self.table()).pop("formula"), table).__reduce__()
        except GemsgenError as error:
            message = (
                f"{path} cannot be stored as a spec, so define it in a module that can be imported: {error}"
            )
            raise pickle.PicklingError(message) from None

    def __deepcopy__(self, _: object) -> FunctionOp:
        return self

    def __repr__(self) -> str:
        return f"<gemsgen op {self.name}>"


def _next_step(key: str, kinds: tuple[Kind, ...]) -> tuple[Any, ...]:
    op = registry.OPS[key]
    if (step := op.steps.get(kinds)) is None:
        with deep_stack():
            step = op.steps[kinds] = variants.next_step(op.function, op.origin, op.keys, kinds)
    return step


# This is what `torch.compiler.assume_constant_result` does, which would take a second to import Dynamo.
_next_step._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _PresentWorld(World):
    """Reads each value at once, and takes a number for a constant."""

    def __init__(self, draft: Draft, function: FunctionType) -> None:
        super().__init__(draft, [kind_of(function)], self._read_now)
        self._values: list[Any] = [function]

    def _read_now(self, step: Read) -> Kind:
        if step[0] in ("global hooks", "transforms"):  # a spec is for later calls, whoever is watching now
            self._values.append(False)
            return kind_of(False)
        try:
            return read_next(step, self._values)
        except ValueError as error:  # as for a variable that is not yet assigned
            raise Mistake(f"this cannot be read yet: {error!r}") from None

    def parameter(self, position: int, label: str) -> Any:
        value = self._values[position]
        if isinstance(value, torch.Tensor):
            raise Mistake(f"{label} is a tensor from outside the function; make it a parameter")
        plain = (float(each) if isinstance(each, float) else int(each) for each in _as_list(value))
        numbers = tuple(map(ast.Constant, plain))
        return numbers if isinstance(value, tuple | list) else numbers[0]


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [getattr(value, "item", lambda: value)()]


def _nothing_more(step: Read) -> Kind:
    raise AssertionError(step)


def _sample(value: Any) -> Any:
    """What stands for a list of tensors in a call of `foreach`."""
    return value[0] if isinstance(value, (list, tuple)) and value and torch.is_tensor(value[0]) else value


def _is_in_class(function: FunctionType) -> bool:
    return function.__qualname__.split(".")[-2:-1] not in ([], ["<locals>"])


def _name_of(function: FunctionType) -> str:
    """The name that profiles show: `llama_rms_norm` for `LlamaRMSNorm.forward`."""
    name = function.__name__
    if _is_in_class(function) and name in ("forward", "__call__"):
        name = snake_case(function.__qualname__.split(".")[-2])
    name = re.sub(r"[^a-z0-9_]", "", name.lower()).strip("_")[:90]
    return name if can_name_op(name) else f"op_{name}".strip("_")


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _binder(function: FunctionType) -> Callable[..., tuple[Any, ...]]:
    """A function with the same parameters, which returns their values, or raises Python's own errors."""
    signature = inspect.signature(function, follow_wrapped=False)
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in signature.parameters.values()]
    names = "".join(f"{each.name}, " for each in bare)
    binder: FunctionType = eval(f"lambda {str(inspect.Signature(bare))[1:-1]}: ({names})", {})
    binder.__defaults__, binder.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    binder.__qualname__ = function.__qualname__
    return binder
