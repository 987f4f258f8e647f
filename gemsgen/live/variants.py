"""Compiles a decorated function for one combination of the kinds of its values."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial
from types import FunctionType
from typing import Any

from ..errors import GemsgenError, Mistake, Origin, SpecError
from ..spec.contexts import NO_GRAD, context_of
from ..spec.formula import finished
from ..spec.in_place import InPlace
from ..spec.op_spec import parse_spec
from ..spec.python.frames import Draft, changed_names, names_in, parameters_of
from ..spec.python.meanings import Given, Meaning
from ..spec.python.reader import FunctionReader, as_text
from ..spec.signature import REQUIRED, TYPES, Parameter, parse_signature, spell
from . import cache, portable, questions, sharing
from .objects import MEANINGFUL_KEYS, IsObserved, World
from .reads import Kind, Read, kept, kind_of

# How the function arranges the op's results: True if just as the op does, and otherwise None, the position of
# one result, or "tuple" or "list" followed by more of these.
Shape = Any
_AS_IT_STANDS = "call", None, (), True  # the step in which the function itself runs


class _Unread(Exception):
    """The reader has asked for a value that the call has not read yet."""

    def __init__(self, step: Read) -> None:
        self.step = step


def next_step(
    function: FunctionType, origin: Origin, keys: Mapping[str, Any], kinds: Sequence[Kind]
) -> tuple[Any, ...]:
    """What a call does once it has values of these kinds: one more `Read`, or a call of an op.

    A call of an op is "call", the op's name in `FUNCTIONS`, the positions of its arguments, and the `Shape`
    of the result. The name is None if the function itself has to run. The first kind is not that of a value,
    but has the suffix of the form that is called, and whether the call has `out=`.
    """
    count = 1 + _parameter_count(function)
    later = iter(kinds[count:])

    def learn(step: Read) -> Kind:
        if (kind := next(later, None)) is None:
            raise _Unread(step)
        return kind

    variant = _Variant(World(Draft(origin), [kind_of(function), *kinds[1:count]], learn), keys, *kinds[0])
    try:
        # One op serves both arms of a condition on a number or a shape, if it can hold both.
        with suppress(SpecError, _HasViews, _HasAliases):
            return variant.compiled(origin, _Asks.LITTLE)
        with suppress(_HasAliases):
            return variant.compiled(origin, _Asks.CONDITIONS)
        return variant.compiled(origin, _Asks.IDENTITIES)
    except _Unread as unread:
        return unread.step
    except _HasViews:  # no question has settled one of the conditions
        return _AS_IT_STANDS
    except IsObserved:
        if variant.is_plain:
            return _AS_IT_STANDS
        raise origin.error("a global module hook is set, which inlining a layer would skip") from None


class _Asks(IntEnum):
    """What the reader asks about the call. Each question costs every later call some time."""

    LITTLE = 0
    CONDITIONS = 1
    IDENTITIES = 2  # as in `Draft`


class _HasAliases(Exception):
    """The function depends on whether two names hold one tensor, as after a cast that has nothing to do."""


class _HasViews(Exception):
    """A result may be a view, which only the arms that the call takes can show."""


class _Variant:
    def __init__(self, world: World, keys: Mapping[str, Any], form: str, has_out: bool) -> None:
        self._world, self._keys, self._form = world, keys, form
        self._count = len(world.kinds)  # of the function and its arguments
        # Whether the op does just what the function does.
        self.is_plain = not (form or has_out or MEANINGFUL_KEYS & keys.keys())

    def compiled(self, origin: Origin, asks: _Asks) -> tuple[Any, ...]:
        """Returns the last step of `next_step`."""
        world = self._world
        draft, result = self._read(origin, asks)
        if draft.statements and isinstance(last := draft.statements[-1], ast.Raise):
            return "call", kept(_raising(last)), (), True
        changed = changed_names([*draft.statements, result])
        # In forward mode `no_grad` stops no tangent, and two arguments can have the same tangent.
        has_update = any(each.name in changed for each in world.parameters.values())
        is_subtle = has_update or any(map(_turns_off_gradients, draft.statements))
        if self.is_plain and is_subtle and world.kinds[world.read("transforms", 0)] != ("option", False):
            return _AS_IT_STANDS
        if not world.twins and (twins := self._twins(changed)):
            world.twins = twins
            draft, result = self._read(origin, asks)
        # The items of lists can differ, and with `mutates` it matters which name a value has.
        can_ask = self._form != "_foreach" and "mutates" not in self._keys
        if can_ask and asks < _Asks.IDENTITIES and _has_aliases(draft, result):
            raise _HasAliases
        return self._with_results(origin, asks, draft, *_flattened(result))

    def _with_results(
        self, origin: Origin, asks: _Asks, draft: Draft, shape: Shape, result: ast.expr, added: str = ""
    ) -> tuple[Any, ...]:
        """Divides the results between an op and the views that torch takes after that op.

        `added` says which locals have last been made results: the "shared" ones, and then the "computed".
        """
        world, results = self._world, _tensors_in(result)
        changed = changed_names([*draft.statements, result])
        tensors = {each.name for each in world.parameters.values() if each.can_be_tensor}
        views = sharing.Views(draft.statements, tensors, results)

        def require_one_arm() -> None:
            if asks is not _Asks.LITTLE and views.has_arms:
                self._op(origin, result)  # which refuses a condition on a tensor's values
            if asks is _Asks.LITTLE or views.has_arms:
                raise _HasViews

        def holds(statements: Sequence[ast.stmt], test: ast.expr) -> bool:
            require_one_arm()
            return world.answer(statements, test) is True

        def with_locals(kind: str, names: Sequence[str]) -> tuple[Any, ...]:
            """Makes these locals results of the op, but not of the call."""
            more = [*results, *(ast.copy_location(ast.Name(name), result) for name in names)]
            own = ("tuple", *range(len(results))) if shape is True else shape
            return self._with_results(origin, asks, draft, own, _as_result(more, result), kind)

        if self.is_plain and not added and (shared := views.shared_locals(holds)):
            return with_locals("shared", shared)
        may_be_views = views.positions(lambda *_: True) if self.is_plain else []
        # The op itself returns an argument that it has changed, but only once.
        bare = [ast.unparse(sharing.without_updates(each)) for each in results]
        updated = {bare.index(each) for each in bare if each in changed & tensors}
        may_be_views = [index for index in may_be_views if index not in updated]
        if may_be_views:
            require_one_arm()
        positions = set(views.positions(holds)) & set(may_be_views) if may_be_views else set()
        if self.is_plain and views.overlap(positions, holds):
            return _AS_IT_STANDS
        if not may_be_views:
            return self._call(*self._op(origin, result), shape)
        for view in (results[index] for index in positions if changed_names([results[index]])):
            raise draft.listing.error(
                view, "this changes a tensor in place and returns a view; split it in two"
            )
        own = [each for index, each in enumerate(results) if index not in positions]
        updates = any(map(questions.calls_updating_op, [*draft.statements, result]))
        if not own and (updates or changed and not changed & tensors):  # an op needs a result
            return _AS_IT_STANDS
        if not views.can_wait(positions, updates or _has_aliases(draft, result)):
            computed = views.computed_locals(positions, holds) if added != "computed" else []
            return with_locals("computed", computed) if computed else _AS_IT_STANDS
        op, inputs = self._op(origin, _as_result(own, result)) if own or changed & tensors else (None, ())
        by_name = {each.name: position for position, each in world.parameters.items()}
        make, used = views.maker(positions, list(by_name))
        call = partial(_with_views, op, len(inputs), len(own), make)
        return self._call(call, (*inputs, *map(by_name.__getitem__, used)), shape)

    def _call(self, function: Any, inputs: Sequence[int], shape: Shape) -> tuple[Any, ...]:
        return "call", kept(function), tuple(inputs), shape

    def _read(self, origin: Origin, asks: _Asks) -> tuple[Draft, ast.expr]:
        world, draft = self._world, Draft(origin)
        world.start(draft)
        if self._form != "_foreach":  # the items of its lists can differ
            answer = ast.Name("answer__")
            draft.ask = lambda question: world.answer(draft.so_far(ast.Assign([answer], question)), answer)
        draft.has_call, draft.asks_conditions = True, asks >= _Asks.CONDITIONS
        draft.asks_identities = asks is _Asks.IDENTITIES
        try:
            reader = FunctionReader(draft, world.function(0))
            return draft, reader.read(_arguments(world, reader, self._keys))
        except Mistake as mistake:
            raise origin.error(str(mistake)) from None

    def _twins(self, names: set[str]) -> dict[int, int]:
        """Finds the tensors that the call has passed twice, if the function changes them in place."""
        world = self._world
        tensors = {
            i: each.name for i, each in sorted(world.parameters.items()) if world.kinds[i][0] == "Tensor"
        }
        changed = tuple(name in names for name in tensors.values())
        if self._form == "_foreach" or not (any(changed) and changed[1:]):
            return {}
        pairs = world.kinds[world.read("answer", tuple(tensors), _finding_twins(changed))][1]
        return {[*tensors][second]: [*tensors][first] for first, second in reversed(pairs)}

    def _op(self, origin: Origin, result: ast.expr) -> tuple[Any, tuple[int, ...]]:
        """Builds the op. Returns its function, and the positions of its arguments."""
        world, draft, keys = self._world, self._world.draft, self._keys
        if draft.asks_conditions:  # what only a condition has read may be no part of the language
            draft.statements = questions.needed(draft.statements, names_in([result]), True)
        text = as_text(draft.statements, result)
        words = set(re.findall(r"\w+", f"{text} {keys}"))
        inputs = {
            position: each
            for position, each in sorted(world.parameters.items())
            if each.name in words or (each.can_be_tensor and position < self._count)
        }
        parameters = tuple(inputs.values())
        table = {**_applicable(keys, parameters), "signature": spell(parameters)}
        texts = portable.texts_of({origin.op: {**table, "formula": text}, **world.called})
        tables = tomllib.loads(*texts.values())
        tables[origin.op]["formula"] = finished(draft, result, text, parameters, is_function=True)
        ops = cache.compiled(
            texts, lambda: {n: parse_spec(t, replace(origin, op=n)) for n, t in tables.items()}
        )
        if origin.op + self._form not in dir(ops):
            is_listed = self._form == "_foreach"
            advice = "add the key foreach=True" if is_listed else "that needs one output, and no reduction"
            raise GemsgenError(f"{origin.op} has no such form; {advice}")
        return getattr(ops, origin.op + self._form), tuple(inputs)


def _turns_off_gradients(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.With) and context_of(node) == NO_GRAD for node in ast.walk(statement))


def _has_aliases(draft: Draft, result: ast.expr) -> bool:
    in_place = InPlace(draft.listing.error, draft.written_as, casts_copy=False)
    try:
        in_place.block(copy.deepcopy(draft.statements))
        in_place.result(copy.deepcopy(result))
    except SpecError:
        return True
    return in_place.depends_on_copies


@functools.cache
def _finding_twins(changed: tuple[bool, ...]) -> str:
    return kept(partial(sharing.twins, changed))


def _with_views(op: Any, taken: int, count: int, make: Callable[..., Any], *values: Any) -> Any:
    """Calls any op on the first values, and then `make` on its `count` results and the other values."""
    results = () if op is None else op(*values[:taken])
    results = make(*(results if isinstance(results, tuple) else (results,))[:count], *values[taken:])
    return results if len(results) > 1 else results[0]


def _tensors_in(result: ast.expr) -> list[ast.expr]:
    return [] if isinstance(result, ast.Constant) else list(getattr(result, "elts", [result]))


def _as_result(tensors: Sequence[ast.expr], place: ast.expr) -> ast.expr:
    if len(tensors) == 1:
        return tensors[0]
    return ast.copy_location(ast.Tuple(list(tensors)) if tensors else ast.Constant(None), place)


def _parameter_count(function: FunctionType) -> int:
    code = function.__code__
    return code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 0b1100).bit_count()  # `*` and `**`


def _arguments(world: World, reader: FunctionReader, keys: Mapping[str, Any]) -> dict[str, Meaning]:
    """The meanings of the function's parameters. A parameter in the key `signature` has its declared type."""
    origin = world.draft.listing.origin.at("signature")
    given = parse_signature(keys["signature"], origin) if "signature" in keys else ()
    declared = {each.name: replace(each, default=REQUIRED, keyword_only=False) for each in given}
    names = [each.arg for each in parameters_of(reader.function.node)]
    if others := declared.keys() - set(names):
        raise origin.error(f"the function has no parameter {min(others)}")
    arguments: dict[str, Meaning] = {}
    for position, name in enumerate(names, 1):
        (kind, detail), own = world.kinds[position], reader.parameter_name(name)
        if position in world.twins:
            arguments[name] = reader.second_name(name, names[world.twins[position] - 1])
        elif reader.function.node.args.kwarg and name == reader.function.node.args.kwarg.arg:
            words = world.kinds[world.read("constant", position)][1]
            arguments[name] = {
                word: world.meaning(world.read("item", position, word), word) for word in words
            }
        elif name in declared:
            world.parameters[position], arguments[name] = declared[name], ast.Name(own)
        elif kind in TYPES:
            world.parameters[position], arguments[name] = Parameter(own, (kind,)), Given(own, kind)
        else:
            arguments[name] = world.meaning(position, name)
            if kind == "option":  # which the formula no longer reads, but `grad` or `requires` may
                world.parameters[position] = Parameter(own, (), (detail,))
    for position in {*world.twins, *world.twins.values()}:
        if position <= len(names):
            reader.check_is_not_assigned(names[position - 1])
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
    return shape, _as_result(tensors, result)


def rebuilt(shape: Shape, results: Any) -> Any:
    if isinstance(shape, tuple):
        items = [rebuilt(each, results) for each in shape[1:]]
        return tuple(items) if shape[0] == "tuple" else items
    return None if shape is None else results[shape] if isinstance(results, tuple) else results
