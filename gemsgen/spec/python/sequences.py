"""Python's own functions of sequences. A kernel has no loops, so the reader writes them out item by item."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Protocol

from ...errors import Mistake
from ...limits import MAX_ENTRIES
from ..listing import Located
from .frames import Draft, N
from .meanings import Given, Library, List, Meaning, Object, OneShot, Placed, items_of

TOO_MANY = f"this repeats over {MAX_ENTRIES} times; write it with operations on whole tensors"
UNKNOWN_COUNT = (
    "only a call can tell how often this would repeat, and a kernel has no loops; write it with operations"
    " on whole tensors, or use `@gemsgen.op`, which sees the call"
)


class Reader(Protocol):
    """What this module uses of the `Expressions` that calls it."""

    draft: Draft

    def applied(
        self, callee: Meaning, args: list[Placed], keywords: dict[str, Placed], node: ast.Call
    ) -> Meaning: ...
    def as_value(self, meaning: Meaning, place: ast.expr) -> ast.expr: ...
    def kept(self, name: str, value: Meaning, place: ast.expr) -> Meaning: ...
    def new(self, new: N, old: Located) -> N: ...


def iterated(read: Reader, sequence: Meaning, place: ast.expr) -> list[Meaning]:
    """The items that a loop would take. Each stays the same whatever is assigned later."""
    if isinstance(sequence, Object) and not sequence.could_be_value:
        return list(sequence.items())
    if isinstance(sequence, dict):
        return list(map(ast.Constant, sequence))
    if 1 <= len(bounds := _range_of(sequence)) <= 3:
        numbers = [whole_number(read, each) for each in bounds]
        if numbers[2:] == [0]:
            raise Mistake("the step of range() cannot be 0")
        return list(map(ast.Constant, _within_limit(range(*numbers))))
    kept = read.kept(
        "items", sequence if items_of(sequence) is not None else read.as_value(sequence, place), place
    )
    if (items := items_of(kept)) is not None:
        return list(items)
    count = whole_number(read, ast.Call(ast.Name("len"), [read.as_value(kept, place)], []))
    indices = (read.as_value(ast.Constant(index), place) for index in _within_limit(range(count)))
    return [read.new(ast.Subscript(read.as_value(kept, place), index), place) for index in indices]


def whole_number(read: Reader, node: ast.expr) -> int:
    if not isinstance(number := read.draft.settled(node), int):
        raise Mistake(UNKNOWN_COUNT)
    return number


def _within_limit(numbers: range) -> range:
    if numbers[MAX_ENTRIES:]:
        raise Mistake(TOO_MANY)
    return numbers


def called(
    read: Reader, callee: Meaning, args: Sequence[Meaning], named: Mapping[str, Meaning], place: ast.Call
) -> Meaning | None:
    """Calls one of Python's functions of sequences. None for another function, or a call left to the op."""
    name = callee.path.removeprefix("builtins.") if isinstance(callee, Library) else ""
    if isinstance(callee, ast.Name) and _is_pythons(args):
        name = callee.id

    def items(position: int = 0) -> list[Meaning]:
        return iterated(read, args[position], place)

    def folded(step: Callable[[ast.expr, ast.expr], ast.expr], values: Sequence[Meaning]) -> ast.expr:
        return reduce(
            lambda a, b: read.new(step(a, b), place), (read.as_value(each, place) for each in values)
        )

    match name, len(args):
        case "list" | "tuple", 0:
            return List() if name == "list" else ()
        case "list" | "tuple", 1 if not _is_opaque(args[0]):
            return List(items()) if name == "list" else tuple(items())
        case "len", 1 if isinstance(args[0], List | dict) or _holds_no_values(args[0]):
            return ast.Constant(len(items()))
        case "reversed", 1:
            return OneShot(reversed(items()))
        case "enumerate", 1 | 2:
            start = whole_number(
                read, read.as_value([*args[1:], named.get("start", ast.Constant(0))][0], place)
            )
            return OneShot((ast.Constant(index), item) for index, item in enumerate(items(), start))
        case "zip", _:
            columns = list(map(items, range(len(args))))
            if getattr(named.get("strict"), "value", False) and len(set(map(len, columns))) > 1:
                raise Mistake("the arguments of zip() differ in length")
            return OneShot(zip(*columns, strict=False))
        case "sum", 1 if _is_opaque(args[0]) and not (read.draft.has_call or _range_of(args[0])):
            raise Mistake("a formula cannot use Python's sum on a tensor or a shape; use torch.sum")
        case "sum", 1 | 2:
            start_value = [*args[1:], named.get("start", ast.Constant(0))][0]
            return folded(lambda a, b: ast.BinOp(a, ast.Add(), b), [start_value, *items()])
        case "math.prod", 1:
            return folded(lambda a, b: ast.BinOp(a, ast.Mult(), b), items() or [ast.Constant(1)])
        case "all" | "any", 1:
            logic = ast.And() if name == "all" else ast.Or()
            return folded(lambda a, b: ast.BoolOp(logic, [a, b]), [*items(), ast.Constant(name == "all")])
        case "max" | "min", 1 if items_of(args[0]) and not named:
            function = read.as_value(Library(f"builtins.{name}"), place)
            return folded(lambda a, b: ast.Call(function, [a, b], []), items())
        case "functools.reduce", 2 | 3 if values := [*args[2:], *items(1)]:
            return reduce(lambda a, b: read.applied(args[0], [(a, place), (b, place)], {}, place), values)
    return None


def _is_pythons(args: Sequence[Meaning]) -> bool:
    """Whether a bare name in a formula is Python's function, given its arguments. `sum(x)` is torch's."""
    return any(items_of(each) is not None or _range_of(each) for each in args[:1])


def _range_of(meaning: Meaning) -> list[ast.expr]:
    """The bounds, if the meaning is a call of `range`."""
    match meaning:
        case ast.Call(func=ast.Name(id="range"), args=bounds):
            return bounds
    return []


def _is_opaque(meaning: Meaning) -> bool:
    """Whether the meaning is a value of the op, such as a shape, whose items the reader does not know."""
    is_value = isinstance(meaning, ast.expr | Given) or (
        isinstance(meaning, Object) and meaning.could_be_value
    )
    return is_value and items_of(meaning) is None


def _holds_no_values(meaning: Meaning) -> bool:
    if isinstance(meaning, tuple):
        return not meaning or not all(isinstance(each, ast.expr | Given) for each in meaning)
    return isinstance(meaning, Object) and not meaning.could_be_value
