"""What a generated module declares about its op: the facts that are the same for every call."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .call import Call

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
    # Any of "Tensor", "Scalar", "float", "int", "bool", "Sequence[int]", "dtype" and "None".
    types: tuple[str, ...] = ()
    choices: tuple[object, ...] = ()  # the allowed values, if the parameter is a Literal

    def admit(self, value: Any) -> Any:
        """Checks an argument's type, and returns it as `bind` takes it: a tensor or a plain Python value."""
        # Checked first for speed: a scalar that changes between calls is usually a float.
        if type(value) is float and "Scalar" in self.types:
            return value
        if type(value) is torch.memory_format and self.choices:
            value = str(value)
        if isinstance(value, torch.Tensor):
            if "Tensor" in self.types:
                return value
            if value.ndim == 0 and value.is_cpu and not value.requires_grad:
                return self.admit(value.item())
        elif self.choices and (isinstance(value, str) or value in self.choices):
            if value not in self.choices:
                allowed = ", ".join(map(repr, self.choices))
                raise UnknownOption(f"argument '{self.name}' must be one of {allowed}, not {value!r}")
            return self.choices[self.choices.index(value)]
        elif value is None and "None" in self.types:
            return None
        elif isinstance(value, torch.dtype) and "dtype" in self.types:
            return value
        elif isinstance(value, list | tuple) and "Sequence[int]" in self.types:
            if all(isinstance(size, numbers.Integral | torch.SymInt) for size in value):
                return tuple(map(_plain_number, value))
        else:
            number = _plain_number(value)
            for name in self.types:
                if type(number) in _SCALAR_TYPES.get(name, ()):
                    return self._in_range(float(number) if name == "float" else number)
        wanted = " or ".join([*self.types, *map(repr, self.choices)])
        raise TypeError(f"argument '{self.name}' must be {wanted}, not {type(value).__name__}")

    def _in_range(self, number: Any) -> Any:
        if type(number) is int and not -(2**63) <= number < 2**64:
            raise OverflowError(f"argument '{self.name}' is too big for a 64-bit integer")
        return number


class Gradient(NamedTuple):
    """One of the gradients that the backward kernel can compute."""

    of: str  # the name of a tensor parameter
    reads: tuple[str, ...] = ()  # the parameters whose elements it needs, which a call has to save
    fed_by: tuple[int, ...] = (0,)  # the positions of the incoming gradients that it depends on
    lacking: str = ""  # names a derivative that it needs and that is not implemented, if there is one
    # An earlier parameter that has the same gradient if it has the same shape and dtype, as in `x +
    # residual`.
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
    returned: int = 0  # for an op with `mutates`: how many of the results a call returns
    # Whether the formula has reductions. Each value of the backward body then has a shape of its own.
    reduces: bool = False
    saves: tuple[int, ...] = ()  # the positions in `Call.statistics` of those that the backward body reads
    saves_results: tuple[int, ...] = ()  # the positions of the results that the backward body reads
    is_backward: bool = False
    is_saving: bool = False  # this is the variant of `dispatch/saving.py`


@contextmanager
def naming_errors(op: str) -> Iterator[None]:
    """Puts the op's name in front of the message of any error in a call."""
    try:
        yield
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
        error.args = (f"{op}(): {error}",)
        raise


def _plain_number(value: Any) -> Any:
    """Converts a NumPy scalar, a symbolic number or a subclass of int or float to the built-in type."""
    if type(value) in _SCALAR_TYPES["Scalar"]:
        return value
    if type(value).__module__ == "numpy" and not hasattr(value, "__len__"):
        return value.item()
    if isinstance(value, numbers.Integral | torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, numbers.Real | torch.SymFloat) else value
