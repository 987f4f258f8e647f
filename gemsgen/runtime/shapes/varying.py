"""Numbers that will have other values in later calls, and the tape that records what is done with them.

A `Varying` behaves as the number that it is in this call, so `bind` and the planner take it for an int or a
float. Each step of arithmetic on it becomes a line of Python on its `Tape`, and each comparison a condition.
The tape's function repeats those lines for another call, and gives up if a condition comes out otherwise.

Whatever needs a real int, as `range` does, gets one, and the tape then holds only for that value. Hashing
records nothing. So a set or a dict may keep apart two values that a later call has equal, and code that uses
one has to be right in that case too.
"""

from __future__ import annotations

import math
import operator
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

# fmt: off
_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%",
    "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# fmt: on
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}  # the right operand that leaves an int as it is
_NUMBERS = (bool, int, float, complex)
_VARIABLE = re.compile(r"\bv\d+\b")


class Named:
    """A value that a tape's function will have, such as a tensor that it allocates."""

    def __init__(self, name: str) -> None:
        self.name = name


class Varying:
    def __init__(self, tape: Tape, number: int, value: Any) -> None:
        self.tape, self.number, self.value = tape, number, value
        self.low, self.high = -math.inf, math.inf  # of an int: the range to which its conditions confine it
        self.same: Varying | None = None  # an earlier int that a condition has found equal to it

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def read(self) -> Any:
        """The number itself. The tape then holds only for that."""
        if type(self.value) is int:
            self.low = self.high = self.value
        else:
            self.tape.require_value(self, self.value)
        return self.value

    def bit_length(self) -> Any:
        return self.tape.let("{}.bit_length()", self.value.bit_length(), self)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # which raises if there is none
        return getattr(self.read(), name)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.value)

    def __index__(self) -> int:
        return operator.index(self.read())

    def __int__(self) -> int:
        return int(self.read())

    def __float__(self) -> float:
        return float(self.read())

    def __repr__(self) -> str:
        return repr(self.read())

    def __neg__(self) -> Any:
        return self.tape.let("-{}", -self.value, self)

    def __abs__(self) -> Any:
        return self if self.low >= 0 else self.tape.let("abs({})", abs(self.value), self)

    def __pos__(self) -> Any:
        return applied(operator.pos, self)

    def __invert__(self) -> Any:
        return applied(operator.invert, self)

    def __pow__(self, other: Any) -> Any:
        return applied(pow, self, other)

    def __rpow__(self, other: Any) -> Any:
        return applied(pow, other, self)

    def _computed(self, name: str, is_reflected: bool, other: Any) -> Any:
        if other.__class__ not in _NUMBERS:
            return NotImplemented
        a, b = map(_simplest, (other, self) if is_reflected else (self, other))
        value = getattr(operator, f"__{name}__")(value_of(a), value_of(b))
        if a.__class__ is b.__class__ is int:
            if name in ("floordiv", "mod", "lshift", "rshift") and type(b) is Varying:
                b._compared("gt", 0)  # or the tape could drop an unused line that would raise
            if name in ("add", "mul") and _age(a) > _age(b):
                a, b = b, a
            if type(b) is int and b == _NEUTRAL.get(name):
                return a
            if (type(b) is int and (name, b) in (("mul", 0), ("mod", 1))) or (name == "sub" and a is b):
                return 0
        return self.tape.let(f"{{}} {_ARITHMETIC[name]} {{}}", value, a, b)

    def _compared(self, name: str, other: Any) -> Any:
        if other.__class__ not in _NUMBERS:
            return NotImplemented
        a, b = _simplest(self), _simplest(other)
        if type(a) is not Varying:
            return getattr(operator, name)(a, b)
        truth, is_int = getattr(operator, name)(a.value, value_of(b)), a.__class__ is int
        if is_int and (a is b or b is math.inf or (type(b) is int and a._confined(name, b))):
            return truth
        self.tape.require(f"{'' if truth else 'not '}{{}} {_COMPARISONS[name]} {{}}", a, b)
        if is_int and type(b) is Varying and name in ("eq", "ne") and repr(a.value) == repr(b.value):
            earlier, later = (a, b) if _age(a) < _age(b) else (b, a)
            later.same = earlier
        return truth

    def _confined(self, name: str, bound: int) -> bool:
        """Narrows its range until a comparison with `bound` has one answer, unless that would lose much."""
        if name in ("eq", "ne") and self.value == bound:
            self.low = self.high = bound
        elif name in ("eq", "ne") and bound > 1:
            return not self.low <= bound <= self.high
        elif self.value < bound or (self.value == bound and name in ("le", "gt")):
            self.high = min(self.high, bound - (name not in ("le", "gt")))
        else:
            self.low = max(self.low, bound + (name not in ("lt", "ge")))
        return True


for _name in _ARITHMETIC:
    setattr(Varying, f"__{_name}__", partialmethod(Varying._computed, _name, False))
    setattr(Varying, f"__r{_name}__", partialmethod(Varying._computed, _name, True))
for _name in _COMPARISONS:
    setattr(Varying, f"__{_name}__", partialmethod(Varying._compared, _name))


class Tape:
    """Writes a function that first checks a call, and then either returns None or performs its steps."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.parameters = [Named(f"a{index}") for index in range(len(arguments))]
        self._checks: dict[str, Varying | None] = {}  # an expression and its value, or else a condition
        self._steps: list[str] = []
        self._constants: dict[str, Any] = {}

    def let(self, template: str, value: Any, *operands: Any) -> Any:
        """The `Varying` for an expression that has this value now. Each `{}` stands for an operand."""
        if all(type(_simplest(each)) in _NUMBERS for each in operands):
            return value
        text = self._filled(template, operands)
        return _simplest(self._checks.setdefault(text, Varying(self, len(self._checks), value)))

    def require(self, template: str, *operands: Any) -> None:
        self._checks.setdefault(f"not ({self._filled(template, operands)})")

    def require_value(self, operand: Any, value: Any) -> None:
        if isinstance(value, float | complex) and not (value.real and value == value):
            self.require("repr({}) == {}", operand, repr(value))  # as 0.0 == -0.0, and NaN equals nothing
        else:
            self.require("{} == {}", operand, value)

    def perform(self, function: Callable[..., Any], *operands: Any) -> Named:
        """Stands in for `operator.call`. The function is called only by the tape's, after all checks."""
        result = Named(f"r{len(self._steps)}")
        self._steps.append(f"{result.name} = {self._filled(call_of(operands), (function, *operands))}")
        return result

    def function(self, result: Any) -> Callable[..., Any]:
        steps = [*self._steps, f"return {self._spelled(result)}"]
        lines = [
            f"def shortcut({', '.join(each.name for each in self.parameters)}):",
            "    try:",
            *(f"        {line}" for line in self._needed_checks(" ".join(steps))),
            "    except (ArithmeticError, RuntimeError, ValueError):",
            "        return None",
            *(f"    {line}" for line in steps),
        ]
        scope = {**self._constants, "source": "\n".join(lines)}
        exec(compile(scope["source"], "<gemsgen shortcut>", "exec"), scope)
        shortcut: Callable[..., Any] = scope["shortcut"]
        return shortcut

    def _needed_checks(self, steps: str) -> list[str]:
        """Drops the ints that nothing uses. A float stays, as computing it may be what raises."""
        lines, used = [], set(_VARIABLE.findall(steps))
        for text, value in reversed(self._checks.items()):
            if value is None:
                lines.append(f"if {text}: return None")
            elif (limits := _limits(value)) or _name_of(value) in used or type(value.value) is float:
                lines += [f"if {limits}: return None"] * bool(limits) + [f"{_name_of(value)} = {text}"]
            else:
                continue
            used.update(_VARIABLE.findall(text))
        return lines[::-1]

    def _filled(self, template: str, operands: Sequence[Any]) -> str:
        return template.format(*map(self._spelled, operands))

    def _spelled(self, value: Any) -> str:
        """Only an int is written out. Any other constant gets a name, so no text of a user's becomes code."""
        if type(value := _simplest(value)) is Varying:
            return _name_of(value)
        if type(value) is Named:
            return value.name
        if type(value) is int:
            return str(value) if value >= 0 else f"({value})"
        if isinstance(value, tuple | list):
            items = "".join(f"{self._spelled(item)}, " for item in value)
            return f"{self._spelled(type(value))}({items})" if hasattr(value, "_fields") else f"({items})"
        name = next((name for name, each in self._constants.items() if each is value), None)
        self._constants[name := name or f"c{len(self._constants)}"] = value
        return name


class _State(threading.local):
    is_recording = False


state = _State()


@contextmanager
def recording() -> Iterator[None]:
    """While `state.is_recording`, nothing may be cached: it could hold a `Varying`, or hide a condition."""
    outer, state.is_recording = state.is_recording, True
    try:
        yield
    finally:
        state.is_recording = outer


def applied(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function to numbers. If one of them varies, that is a single line on its tape."""
    if Varying not in map(type, operands):
        return function(*operands)
    operands, value = tuple(map(_simplest, operands)), function(*map(value_of, operands))
    if (tape := next((each.tape for each in operands if type(each) is Varying), None)) is None:
        return value
    if type(value) is bool:
        tape.require(f"{call_of(operands)} is {value}", function, *operands)
        return value
    result = tape.let(call_of(operands), value, function, *operands)
    tape.require("type({}) is {}", result, type(value))  # a power, for one, can be of any type
    return result


def value_of(number: Any) -> Any:
    """What a number is in this call. That records nothing."""
    return number.value if type(number) is Varying else number


def _simplest(number: Any) -> Any:
    """The constant or the earliest `Varying` that a number is known to be."""
    while type(number) is Varying and number.same is not None and number.low != number.high:
        number = number.same
    return number.value if type(number) is Varying and number.low == number.high else number


def _age(number: Any) -> float:
    return number.number if type(number) is Varying else math.inf


def _name_of(number: Varying) -> str:
    return f"v{number.number}"


def _limits(number: Varying) -> str:
    """The test of whether an int is outside its range, if that has an end."""
    name, low, high = _name_of(number), number.low, number.high
    if low == high:
        return f"{name} != {low}"
    return " or ".join([f"{name} < {low}"] * (low > -math.inf) + [f"{name} > {high}"] * (high < math.inf))


def call_of(operands: Collection[Any]) -> str:
    """The template for a call of a function with these operands."""
    return f"{{}}({', '.join(['{}'] * len(operands))})"
