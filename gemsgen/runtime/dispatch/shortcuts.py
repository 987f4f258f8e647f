"""Records what a call does as a short Python function, which later calls run instead of planning again.

A first *shortcut* holds only for its own sizes and scalars. If another call then needs the same kernels, the
numbers in which the two differ become `Varying`. The shortcut that is recorded with those serves every call
for which the planner would decide the same, and only works out the kernels' arguments.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from .. import torch_private
from ..shapes import unknown, varying
from ..shapes.varying import Named, Tape

# Limits for one op on one thread. What has gone unused for longest is dropped first.
MAX_SHORTCUTS = 128  # for one form of call
MAX_SEEN = 256
# Some formulas need a size as a real int, and so hold for no other. This many tries show that.
MOST_TRIES = 32

Shortcut = Callable[..., Any]  # takes a call's arguments, and returns None if it does not suit them
Label = tuple[int, str, int]  # of a number: its argument's position, its kind, and its place in that argument
PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))  # the types of tensor that a launch can take directly
_OPTIONS = (bool, str, torch.dtype, torch.memory_format)
_SEQUENCES = (tuple, list, torch.Size)
# What a call depends on, and torch's guard does not always see.
_SETTINGS = (
    torch.is_grad_enabled,
    torch.get_default_dtype,
    torch_private.dual_level,
    torch_private.dispatch_modes,
)


class Recording:
    """A tape that starts with the check of a call's tensors. Their numbers are constant unless they vary."""

    def __init__(
        self, arguments: Sequence[Any], varies: Callable[[Label], bool], is_compiled: bool = False
    ) -> None:
        """A call that `is_compiled` comes from a graph, which has plain tensors and fixed settings."""
        self.tape, self.arguments, self._varies = Tape(arguments), arguments, varies
        self.numbers: dict[Label, Any] = {}
        self.tensors: dict[int, Named] = {}  # by position; a tensor that is passed twice has one name
        self._constants: list[tuple[Any, Any]] = []
        distinct: dict[int, int] = {}
        for index, (name, value) in enumerate(zip(self.tape.parameters, arguments, strict=True)):
            if not (is_compiled and isinstance(value, torch.Tensor)):
                self.tape.require("type({}) is {}", name, type(value))
            if isinstance(value, torch.Tensor):
                first = self.tensors[index] = self.tape.parameters[distinct.setdefault(id(value), index)]
                # Torch's guard would crash on a nested tensor, and fails if it is given one tensor twice.
                if first is not name or not is_compiled:
                    self.tape.require("not {}.is_nested" if first is name else "{} is {}", name, first)
        for setting in () if is_compiled else _SETTINGS:
            self.tape.require("{}() == {}", setting, setting())
        layouts = [
            [self._static(i, "shape", arguments[i].shape) for i in distinct.values()],
            [self._static(i, "stride()", arguments[i].stride()) for i in distinct.values()],
        ]
        fits = torch_private.guard([arguments[index] for index in distinct.values()], *layouts)
        self.tape.require(varying.call_of(distinct), fits, *(self.tensors[i] for i in distinct.values()))

    def layout(self, index: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The shape and the strides of the tensor at this position."""
        tensor = self.arguments[index]
        first = self.tape.parameters.index(self.tensors[index])

        def numbers(kind: str, values: Sequence[int]) -> tuple[Any, ...]:
            whole = self.tape.let(f"{{}}.{kind}", None, self.tensors[index])
            return tuple(
                self.tape.let("{}[{}]", value, whole, dim) if self._varies((first, kind, dim)) else value
                for dim, value in enumerate(values)
            )

        return numbers("shape", tensor.shape), numbers("stride()", tensor.stride())

    def stand_ins(self) -> list[Any]:
        """The arguments, with a `Varying` for each scalar that varies."""
        found = list(self.arguments)
        for index, (name, value) in enumerate(zip(self.tape.parameters, self.arguments, strict=True)):
            if type(value) in _OPTIONS:
                self._constants.append((name, value))
            elif type(value) in (int, float):
                found[index] = self._number((index, "value", 0), self.tape.let("{}", value, name))
            elif type(value) in _SEQUENCES:
                self.tape.require("len({}) == {}", name, len(value))
                items = [self.tape.let("{}[{}]", item, name, place) for place, item in enumerate(value)]
                for item in items:
                    self.tape.require("type({}) is int", item)
                found[index] = tuple(self._number((index, "item", i), each) for i, each in enumerate(items))
        return found

    def require_scalars(self) -> None:
        """Makes the tape hold only for the scalars that `stand_ins` has returned as they are."""
        for name, value in self._constants:
            self.tape.require_value(name, value)

    def named(self, arguments: Sequence[Any]) -> list[Any]:
        """Puts the tape's name in the place of each tensor."""
        return [self.tensors.get(index, value) for index, value in enumerate(arguments)]

    def _static(self, index: int, kind: str, values: Sequence[int]) -> list[int | None]:
        labelled = {(index, kind, dim): value for dim, value in enumerate(values)}
        self.numbers |= labelled
        return [None if self._varies(label) else value for label, value in labelled.items()]

    def _number(self, label: Label, number: Any) -> Any:
        self.numbers[label] = number.value
        if self._varies(label):
            return number
        self._constants.append((number, number.value))
        return number.value


# Does a call's work on a recording. It returns the call's result, and a value that is equal for calls that
# differ only in their numbers, or None if no number should vary.
Record = Callable[[Recording], tuple[Any, Hashable]]


class _Seen(NamedTuple):
    numbers: dict[Label, Any]  # of the last such call
    changed: Collection[Label] = frozenset()
    tries: int = 0


class Shortcuts(threading.local):
    """Each thread has its own, so the packed parameters of their kernels need no lock."""

    def __init__(self, is_compiled: bool = False) -> None:
        self._is_compiled = is_compiled  # as for `Recording`
        self.by_form: dict[Hashable, list[Shortcut]] = {}  # the calls of one form have as many arguments
        self._seen: dict[Hashable, _Seen] = {}

    def run(self, form: Hashable, arguments: Sequence[Any]) -> Any:
        """Runs the shortcut that suits the call, or returns None if there is none."""
        shortcuts: Sequence[Shortcut] = self.by_form.get(form, ())
        for shortcut in shortcuts:
            if (result := shortcut(*arguments)) is not None:
                if shortcut is not shortcuts[0]:
                    self._keep(form, shortcut)
                return result
        return None

    def add(self, form: Hashable, arguments: Sequence[Any], record: Record, is_general: bool = False) -> Any:
        """Records a call, and runs it. If the record `is_general`, all numbers vary from the start."""
        first = Recording(arguments, lambda label: is_general, self._is_compiled)
        result, key = record(first)
        tape = first.tape
        can_vary = key is not None and not is_general
        if can_vary and (labels := self._varying((form, key, *first.numbers), first.numbers)):
            with varying.recording(), suppress(*unknown.ERRORS):  # a function may refuse a `Varying`
                second = Recording(arguments, labels.__contains__, self._is_compiled)
                result, tape = record(second)[0], second.tape
        self._keep(form, shortcut := tape.function(result))
        result = shortcut(*arguments)
        assert result is not None, "a shortcut does not suit the call that it was recorded from"
        return result

    def _varying(self, key: Hashable, numbers: dict[Label, Any]) -> Collection[Label]:
        """The numbers that have not been the same in all the calls like this one."""
        last = self._seen.pop(key, _Seen(numbers))
        labels = {*last.changed, *(label for label, value in numbers.items() if value != last.numbers[label])}
        self._seen[key] = _Seen(numbers, labels, last.tries + bool(labels))
        if len(self._seen) > MAX_SEEN:
            del self._seen[next(iter(self._seen))]
        return labels if last.tries < MOST_TRIES else ()

    def _keep(self, form: Hashable, shortcut: Shortcut) -> None:
        others = [each for each in self.by_form.get(form, ()) if each is not shortcut]
        self.by_form[form] = [shortcut, *others][:MAX_SHORTCUTS]


def can_record(arguments: Sequence[Any]) -> bool:
    """Whether the tensors among the arguments are all plain ones with memory of their own."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    try:
        return all(type(each) in PLAIN and not each.is_nested and each.data_ptr() >= 0 for each in tensors)
    except RuntimeError:
        return False


def can_stand_in(arguments: Sequence[Any]) -> bool:
    """Whether `Recording.stand_ins` knows the type of each of the arguments."""
    return all(
        isinstance(each, torch.Tensor | None)
        or type(each) in (int, float, *_OPTIONS)
        or (type(each) in _SEQUENCES and all(type(item) is int for item in each))
        for each in arguments
    )
