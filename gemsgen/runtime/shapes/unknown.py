"""Numbers whose values the host does not have while `bind` runs.

One kind is a 0-dim tensor on the GPU that a call passes for a number, as reading it would wait for the GPU.
The other is a tracer's symbolic size or number. `bind` gets an `Unknown` for either, and computes with it as
with any number. That only records the steps, which are carried out if their result is ever needed.

An `if` cannot wait, so `outcomes` runs `bind` once for each way that its conditions can go. That includes
conditions on sizes that depend on data, for which see `guesses.py`.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partialmethod, reduce
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .. import torch_private
from . import guesses, varying

T = TypeVar("T")
Symbolic = torch.SymBool | torch.SymInt | torch.SymFloat
ERRORS = (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError)  # that a bad call can raise

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_KINDS = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
_MOST_OUTCOMES = 64
_MOST_GUESSES = 256  # other answers to conditions on sizes that are tried, before the rest are ruled out


class Function(NamedTuple):
    """One step that can be applied to an `Unknown`."""

    on_numbers: Callable[..., Any]
    on_tensors: Callable[..., Any]
    kind: type | None = None  # of its result; if None, it is what `on_numbers` gives for such operands


class Unknown:
    """A bool, an int or a float that is a function of its operands, or is one tensor or symbol itself."""

    def __init__(self, kind: type, function: Function | None, operands: tuple[Any, ...]) -> None:
        self.kind, self.function, self.operands = kind, function, operands
        self.is_tensor: bool = any(
            each.is_tensor if type(each) is Unknown else isinstance(each, torch.Tensor) for each in operands
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind  # for a formula's `isinstance(alpha, float)`

    @cached_property
    def value(self) -> Any:
        """The number as a tensor with the precision of Python's, or as a symbol."""
        operands = [each.value if type(each) is Unknown else each for each in self.operands]
        if not self.is_tensor:
            return self.function.on_numbers(*operands) if self.function else operands[0]
        if self.function:
            kind = widest(self, *self.operands)
            operands = [each.to(_DTYPES[kind]) if torch.is_tensor(each) else kind(each) for each in operands]
        return (self.function.on_tensors(*operands) if self.function else operands[0]).to(_DTYPES[self.kind])

    def read(self) -> Any:
        """The number itself. This waits for the GPU, or has a tracer specialise on the value."""
        if self.is_tensor and not torch_private.has_values(self.value):
            raise NoValue
        return self.kind(self.value)

    def __bool__(self) -> bool:
        truth: Any = self if self.kind is bool else self != 0
        return _state.search.decided(truth) if _state.search else truth.read()

    def __index__(self) -> int:
        return operator.index(self.read())

    def __float__(self) -> float:
        return float(self.read())

    def __repr__(self) -> str:
        return f"a tensor's {self.kind.__name__}" if self.is_tensor else str(self.value)

    def _applied(self, function: Function, is_reflected: bool, *others: Any) -> Any:
        if not all(each.__class__ in _DTYPES for each in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        if function.on_numbers is operator.pow and isinstance(operands[0], int):
            if isinstance(operands[1], int) and operands[1] < 0:
                function = function._replace(kind=float)  # as in Python
        return applied(function, *operands)

    __hash__ = None  # type: ignore[assignment]


def _define(names: str, prefixes: tuple[str, ...]) -> None:
    for name in names.split():
        function = Function(*[getattr(operator, f"__{name}__")] * 2)
        for prefix in prefixes:
            setattr(Unknown, f"__{prefix}{name}__", partialmethod(Unknown._applied, function, bool(prefix)))


_define("add sub mul truediv floordiv mod pow lshift rshift and or xor", ("", "r"))
_define("neg pos abs invert eq ne lt le gt ge", ("",))
_EQUAL, _NOT_EQUAL = Function(operator.eq, operator.eq), Function(operator.ne, operator.ne)
_LEAST, _GREATEST = Function(torch.sym_min, torch.minimum, int), Function(torch.sym_max, torch.maximum, int)


class NoValue(TypeError):
    def __init__(self) -> None:
        super().__init__(
            "a number that decides a result's shape or dtype cannot be a tensor while a call is traced"
        )


def kind_of(value: Any) -> type:
    """The Python type that a value stands for."""
    return _KINDS.get(type(value)) or value.__class__


def widest(*numbers: Any) -> type:
    return max(map(kind_of, numbers), key=list(_DTYPES).index)


def of(source: Any) -> Any:
    """Wraps a tensor, a symbol, or the symbols in a tuple. Any other value is returned as it is."""
    if type(source) is tuple:
        return tuple(map(of, source))
    if isinstance(source, torch.Tensor):
        kind = float if source.is_floating_point() else bool if source.dtype is torch.bool else int
        return _shared(kind, None, (source,))
    return _shared(kind_of(source), None, (source,)) if isinstance(source, Symbolic) else source


def unwrapped(tree: Any) -> Any:
    """Puts the symbols back in nested tuples and lists."""
    if type(tree) is Unknown:
        return tree.read() if tree.is_tensor else tree.value
    if not isinstance(tree, tuple | list):
        return tree
    return getattr(tree, "_make", type(tree))(map(unwrapped, tree))


def applied(function: Function, *operands: Any) -> Any:
    """Applies a function to numbers, of which some may be unknown."""
    if Unknown not in map(type, operands):
        return varying.applied(function.on_numbers, *operands)
    samples = (each.kind(1) if type(each) is Unknown else each for each in operands)
    return _shared(function.kind or type(function.on_numbers(*samples)), function, operands)


def size(value: Any) -> Any:
    """A number that is used as a size or a dimension. No launch can be planned without a tensor's value."""
    return value.read() if type(value) is Unknown and value.is_tensor else value


def is_sure(condition: Any) -> bool:
    """Whether a condition holds. One on a size that depends on data counts as false, without a guess."""
    return not _depends_on_data(condition) and bool(condition)


def least(a: int, b: int) -> int:
    """The smaller of two sizes. If data decides which that is, the result is a symbol for their minimum."""
    is_less = a < b
    return applied(_LEAST, a, b) if _depends_on_data(is_less) else a if is_less else b


def greatest(a: int, b: int) -> int:
    """The same for the larger of two sizes."""
    is_less = a < b
    return applied(_GREATEST, a, b) if _depends_on_data(is_less) else b if is_less else a


def _depends_on_data(condition: Any) -> bool:
    is_symbol = type(condition) is Unknown and not condition.is_tensor
    return is_symbol and torch_private.guarded(condition.value) is None


def stays_on_device(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether a tensor that is passed for a number, to a call on that device, has to become an `Unknown`."""
    is_beside = tensor.is_cuda and tensor.device == device and not tensor.is_complex()
    return is_beside or not torch_private.has_values(tensor)


@dataclass
class Outcome(Generic[T]):
    """What a function returns or raises where some conditions on tensors hold."""

    conditions: list[tuple[Unknown, bool]]
    result: T | None = None
    error: Exception | None = None
    guessed: list[torch.SymBool] = field(default_factory=list)  # what it takes to hold of sizes from data

    @property
    def is_refusal(self) -> bool:
        """Whether the call itself raises, and not only its trace."""
        return self.error is not None and not torch_private.needs_data(self.error)

    def holds(self) -> torch.Tensor:
        return reduce(
            operator.and_, (each.value if truth else ~each.value for each, truth in self.conditions)
        )


def outcomes(function: Callable[[], T], sizes: Callable[[T], Any]) -> list[Outcome[T]] | None:
    """Runs the function both ways for each condition on a tensor. Returns None if there are too many ways.

    `sizes` gives what a traced graph relies on in a result. The graph raises where a guess makes that wrong.
    """
    outer, search = _state.search, _Search()
    _state.search = search
    try:
        found = search.explored(function, {})
        if search.untried and (traced := [each.result for each in found or () if each.result]):
            search.check_guesses(function, sizes, traced[0])
        return found
    finally:
        _state.search = outer


class _Undecided(Exception):
    """Stops a run at a condition that it has no answer for."""


@dataclass
class _Search:
    known: dict[Hashable, Unknown] = field(default_factory=dict)  # so that each run gets the same objects
    answers: dict[Hashable, tuple[Unknown, bool]] = field(default_factory=dict)
    finished: int = 0
    untried: list[dict[Hashable, Any]] = field(default_factory=list)  # answers that end in a guess reversed

    def decided(self, condition: Unknown) -> bool:
        if not condition.is_tensor and (truth := torch_private.guarded(condition.value)) is not None:
            return truth
        # `bind` relies on `a != b` being `not a == b`, and on a number being equal to only one constant.
        if condition.function == _NOT_EQUAL:
            return not self.decided(applied(_EQUAL, *condition.operands))
        if self._is_ruled_out(condition):
            return False
        key = id(condition) if condition.is_tensor else str(condition.value)
        if key not in self.answers:
            raise _Undecided(key, condition)
        return self.answers[key][1]

    def _is_ruled_out(self, condition: Unknown) -> bool:
        """Whether it is `x == 1` in a run that has taken `x == 2` to hold."""

        def compared(each: Unknown) -> Any:
            is_with_constant = each.function == _EQUAL and type(each.operands[1]) in _DTYPES
            return id(each.operands[0]) if is_with_constant else None

        holding = (each for each, truth in self.answers.values() if truth and compared(each))
        return any(
            compared(each) == compared(condition) and each.operands[1] != condition.operands[1]
            for each in holding
        )

    def explored(self, function: Callable[[], T], answers: dict[Hashable, Any]) -> list[Outcome[T]] | None:
        self.answers = answers
        conditions, guessed = [each for each in answers.values() if each[0].is_tensor], _guessed(answers)
        try:
            outcome: Outcome[T] | None = Outcome(conditions, function(), guessed=guessed)
        except ERRORS as error:
            outcome = Outcome(conditions, error=error, guessed=guessed)
        except _Undecided as stop:
            outcome, fork = None, stop.args
        if outcome is None:
            return self._forked(function, answers, *fork)
        self.finished += 1
        return [outcome] if self.finished <= _MOST_OUTCOMES else None

    def _forked(
        self, function: Callable[[], T], answers: dict[Hashable, Any], key: Hashable, condition: Unknown
    ) -> list[Outcome[T]] | None:
        """A size that depends on data is taken to be like most sizes, unless the call would then fail."""
        usual = condition.is_tensor or torch_private.holds_for_most_sizes(condition.value)
        likely, other = (answers | {key: (condition, truth)} for truth in (usual, not usual))
        if not condition.is_tensor:
            for possible, impossible in ((likely, other), (other, likely)):
                if not guesses.can_all_hold(_guessed(impossible)):
                    return self.explored(function, possible)
        first = self.explored(function, likely)
        if first is None:
            return None
        if not condition.is_tensor and _can_succeed(first):
            self.untried.append(other)
            return first
        second = self.explored(function, other)
        if condition.is_tensor:
            return second and first + second
        return second if second is None or _can_succeed(second) else first

    def check_guesses(self, function: Callable[[], T], sizes: Callable[[T], Any], traced: T) -> None:
        """Tries the other answers, and rules out those for which the result is not like the traced one."""
        refused, accepted = [], []
        for tried, answers in enumerate(self.untried):  # which grows meanwhile
            self.finished = 0
            found = self.explored(function, answers) if tried < _MOST_GUESSES else None
            if found is None:
                refused.append(_guessed(answers))
            for each in found or ():
                if each.result is not None:
                    accepted.append((each.guessed, unwrapped(sizes(each.result))))
                elif not each.is_refusal:
                    refused.append(each.guessed)
        for conditions in refused:
            guesses.rule_out(conditions)
        for conditions, true in accepted:
            guesses.rule_out_differences(conditions, unwrapped(sizes(traced)), true)


class _State(threading.local):
    search: _Search | None = None


_state = _State()


def _can_succeed(found: list[Outcome[T]]) -> bool:
    return not all(outcome.is_refusal for outcome in found)


def _guessed(answers: dict[Hashable, tuple[Unknown, bool]]) -> list[torch.SymBool]:
    on_sizes = ((each.value, truth) for each, truth in answers.values() if not each.is_tensor)
    return [condition if truth else torch.sym_not(condition) for condition, truth in on_sizes]


def _shared(kind: type, function: Function | None, operands: tuple[Any, ...]) -> Unknown:
    new = Unknown(kind, function, operands)
    key = function, *(repr(each) if type(each) in _DTYPES else id(each) for each in operands)
    return _state.search.known.setdefault(key, new) if _state.search else new
