"""What an expression can stand for while it is read. Only an `ast.expr` is a value of the formula."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from ...errors import Mistake
from ..listing import Source


@dataclass(frozen=True)
class Given:
    """A parameter of the op that is known not to be None."""

    name: str
    type: str  # as a signature spells it


class List(tuple["Meaning", ...]):
    """The items of a list. A tuple's items are a plain tuple."""


class OneShot(tuple["Meaning", ...]):
    """The items of a generator or an iterator. Python makes them as they are taken, and only once."""


@dataclass(frozen=True)
class Library:
    """A module that is not read, or something in it, by its full name: `torch.nn.functional.silu`."""

    path: str


@dataclass(frozen=True)
class Function:
    """A function whose source is known, so that a call of it can be inlined."""

    node: ast.FunctionDef | ast.Lambda
    source: Source
    outer: Lookup  # gives the names that are not its own
    default: Callable[[str], Meaning] | None = None  # gives a parameter's default, if it has been evaluated
    inherited: Callable[[Meaning, str, Meaning | None], Meaning] | None = (
        None  # gives `super().name`, from `self`, the name and any class that is named
    )

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "function")


@dataclass(frozen=True)
class Bound:
    """A method with its `self`, or a `functools.partial`."""

    callee: Meaning
    args: tuple[Meaning, ...]
    keywords: Mapping[str, Meaning] = field(default_factory=dict)


@dataclass(frozen=True)
class Unread:
    """An expression from outside any function, such as a module's constant. It is read where it is used."""

    node: ast.expr
    source: Source
    outer: Lookup


class Object:
    """Something that a formula looks into but cannot compute with, such as `self` or a config."""

    is_running = True  # the object exists in a running program, so its attributes are known

    is_true = False  # an `if` is sure to take it for true
    member: Enum | None = None  # set if the object is a member of an enum

    def __init__(self, label: str) -> None:
        self.label = label  # how messages spell the object

    def attribute(self, name: str) -> Meaning | None:
        """Returns None if there is no such attribute."""
        raise NotImplementedError

    def is_instance(self, kind: Meaning) -> bool | None:
        """Returns None if that is not known."""
        return None

    def item(self, key: object) -> Meaning:
        raise Mistake(f"{self.label} cannot be indexed in a formula")

    def items(self) -> Sequence[Meaning]:
        """What a loop over the object takes."""
        raise Mistake(f"a formula cannot loop over {self.label}")

    def callee(self) -> Meaning:
        raise Mistake(f"{self.label} cannot be called in a formula")

    def value(self) -> ast.expr:
        raise Mistake(f"{self.label} is not a tensor, a number or an option")

    @property
    def could_be_value(self) -> bool:
        return False


# A dict is what `**kwargs` collects.
Meaning: TypeAlias = (
    ast.expr
    | Given
    | Library
    | Function
    | Bound
    | Unread
    | Object
    | tuple["Meaning", ...]
    | dict[str, "Meaning"]
)
Placed: TypeAlias = tuple[Meaning, ast.expr]  # with the place in the source that it comes from
Lookup: TypeAlias = Callable[[str], Meaning | None]


def items_of(meaning: Meaning) -> Sequence[Meaning] | None:
    """The items of a tuple or a list, or None if it is something else or their number is not known."""
    if isinstance(meaning, ast.Tuple | ast.List | ast.Set):
        return None if any(isinstance(item, ast.Starred) for item in meaning.elts) else meaning.elts
    return meaning if isinstance(meaning, tuple) else None
