"""What a generated module declares about its op: the facts that are the same for every call."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..shapes import scalars, unknown, varying
from .call import Call

# The hidden last parameters of an op that draws random numbers, and of one that autocast can affect.
KEY, AUTOCAST = "_key", "_autocast"
_SCALAR_TYPES: dict[str, tuple[type, ...]] = {
    "Scalar": (bool, int, float, complex),
    "float": (bool, int, float),
    "int": (int,),
    "bool": (bool,),
}


class UnknownOption(RuntimeError, ValueError):
    """An argument is not one of its Literal's values. Torch's ops raise either base class for that."""


class Parameter(NamedTuple):
    name: str
    # Any of "Tensor", "Scalar", "float", "int", "bool", "Sequence[int]", "dtype", "str" and "None".
    types: tuple[str, ...] = ()
    choices: tuple[object, ...] = ()  # the allowed values, if the parameter is a Literal

    def admit(self, value: Any) -> Any:
        """Checks an argument's type, and returns it as a tensor, a plain Python value or a symbol."""
        # Checked first for speed: a scalar that changes between calls is usually a float.
        if type(value) is float and "Scalar" in self.types:
            return value
        if type(value) is torch.memory_format and self.choices:
            value = str(value)
        if isinstance(value, torch.Tensor):
            if "Tensor" in self.types or (self.takes_number and value.ndim == 0 and not value.requires_grad):
                return value
            if self.takes_number:
                raise TypeError(
                    f"argument '{self.name}' must be {self._wanted}, not a Tensor that has dimensions or"
                    " requires grad; the op's signature would have to declare it a Tensor"
                )
        elif self.choices and (isinstance(value, str) or value in self.choices):
            if value not in self.choices:
                allowed = ", ".join(map(repr, self.choices))
                raise UnknownOption(f"argument '{self.name}' must be one of {allowed}, not {value!r}")
            return self.choices[self.choices.index(value)]
        elif (value is None and "None" in self.types) or (type(value) is str and "str" in self.types):
            return value
        elif isinstance(value, torch.dtype) and "dtype" in self.types:
            return value
        elif isinstance(value, list | tuple) and "Sequence[int]" in self.types:
            if all(isinstance(size, numbers.Integral | torch.SymInt) for size in value):
                return tuple(map(_plain_number, value))
        else:
            number = _plain_number(value)
            for name in self.types:
                if (kind := unknown.kind_of(number)) in _SCALAR_TYPES.get(name, ()):
                    is_converted = name == "float" and not {kind.__name__, "Scalar"} & set(self.types)
                    return self._in_range(scalars.float(number) if is_converted else number)
        raise TypeError(
            f"argument '{self.name}' must be {self._wanted}, not {unknown.kind_of(value).__name__}"
        )

    def number_in(self, tensor: torch.Tensor, is_unknown: bool = False) -> Any:
        """The number in a 0-dim tensor. A float can stand for an int, as torch.optim's `step` does."""
        number = unknown.of(tensor) if is_unknown else self.admit(tensor).item()
        if isinstance(number, float) and "int" in self.types and not {"float", "Scalar"} & set(self.types):
            if number % 1 != 0:
                raise TypeError(f"argument '{self.name}' must be int, but its tensor is no whole number")
            number = scalars.int(number)
        return self.admit(number)

    @property
    def takes_number(self) -> bool:
        return any(map(_SCALAR_TYPES.get, self.types)) or any(
            isinstance(c, int | float) for c in self.choices
        )

    @property
    def _wanted(self) -> str:
        return " or ".join([*self.types, *map(repr, self.choices)])

    def _in_range(self, number: Any) -> Any:
        if type(varying.value_of(number)) is int and not -(2**63) <= number < 2**64:
            raise OverflowError(f"argument '{self.name}' is too big for a 64-bit integer")
        return number


class Gradient(NamedTuple):
    """One of the gradients that the backward kernel can compute."""

    of: str  # the name of a tensor parameter
    reads: tuple[str, ...] = ()  # the parameters whose elements it needs, which a call has to save
    fed_by: tuple[int, ...] = (0,)  # the positions of the incoming gradients that it depends on
    lacking: str = ""  # names a derivative that it needs and that is not implemented, if there is one
    depends_on_options: bool = False  # some calls cut its parameter off from a result: see `Call.reaches`
    # An earlier parameter that has the same gradient if it has the same shape and dtype, as in `x + y`.
    same_as: str = ""


class Definition(NamedTuple):
    name: str
    parameters: Sequence[Parameter]
    bind: Callable[..., Call]
    gradients: Sequence[Gradient] = ()  # empty if no result can be a float
    results: int = 1
    # If the formula has a cat: how many pieces each result has. The backward op takes a gradient for each.
    pieces: tuple[int, ...] = ()
    # Whether the formula depends on ranks or sizes, so that a batch or a shard would give other values.
    reads_shapes: bool = False
    takes_numbers: bool = False  # a call may pass only Python numbers, and no tensor
    # For each result: the position of the parameter that a call in place writes it to, or None.
    targets: tuple[int | None, ...] = (0,)
    unrecorded: tuple[int, ...] = ()  # the results that are written to their targets under `torch.no_grad()`
    # The pairs of parameters of which the formula reads the second after it has changed the first.
    read_after: tuple[tuple[int, int], ...] = ()
    returned: int = 0  # for an op with `mutates`: how many of the results a call returns
    # Whether each value of the backward body has a shape of its own, as in a formula with reductions.
    has_spaces: bool = False
    projects: bool = False  # whether it has matrix products
    saves: int = 0  # the most statistics that a call saves for its backward pass
    saves_results: tuple[int, ...] = ()  # the positions of the results that the backward body reads
    # The parameters whose values, if they are floats, can decide the shape or the dtype of a result.
    shaped_by: tuple[str, ...] = ()
    is_backward: bool = False
    is_saving: bool = False  # this is the variant of `dispatch/saving.py`
    early: int = 0  # in the variant of `dispatch/early.py`: how many of the last results are gradients
    variant: str = ""  # for any variant of an op: what the name of its library op starts with


@contextmanager
def naming_errors(op: str) -> Iterator[None]:
    """Puts the op's name in front of the message of any error in a call."""
    try:
        yield
    except unknown.ERRORS as error:
        error.args = (f"{op}(): {error}",)
        raise


def _plain_number(value: Any) -> Any:
    """Converts a NumPy scalar or a subclass of int or float to the built-in type."""
    if unknown.kind_of(value) in _SCALAR_TYPES["Scalar"]:
        return value
    if type(value).__module__ == "numpy" and not hasattr(value, "__len__"):
        return value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value
