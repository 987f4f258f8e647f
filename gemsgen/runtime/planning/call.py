"""What a generated module declares: its parameters, and what one call needs of its kernel."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .. import torch_private
from ..shapes.meta import Meta

UNUSED: Any = ...  # stands for an operand that this call's options leave out of the formula
PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))

_SCALAR_TYPES: dict[str, tuple[type, ...]] = {
    "Scalar": (bool, int, float, complex),
    "float": (bool, int, float),
    "int": (int,),
    "bool": (bool,),
}


class UnknownOption(RuntimeError, ValueError):
    """Some of torch's functions raise the one for this, and some the other."""


class Call(NamedTuple):
    """The result of an op's `bind`. The mappings are keyed by the parameters of `body`."""

    body: Any
    results: dict[str, Meta]
    operands: dict[str, Any]  # a Meta, a Python scalar, or UNUSED
    scalars: dict[str, tuple[Any, Meta | torch.dtype] | None]  # a value, and the step that it is for
    constants: dict[str, Any]  # a flag, a dtype, or a Meta that stands for its compute dtype
    terms: Meta | None = None  # the shape of the body's values, which are summed down to their results'
    returned: tuple[str, ...] = ()  # the outputs, if the body returns their values and stores nothing
    votes: bool = False  # the body branches on a test of its whole tile, so its warps wait for each other
    # If the body's outputs are not the results themselves: for each, the name of its result and
    # the view of that which it is, or None if this call's options leave it out.
    pieces: dict[str, tuple[str, Meta | None]] | None = None
    averages: bool = False  # each sum is divided by the number of its terms


class Parameter(NamedTuple):
    name: str
    types: tuple[str, ...]  # of Tensor, Scalar, float, int, bool and None
    choices: tuple[object, ...] = ()  # of a Literal

    def admit(self, value: Any) -> Any:
        """`value` as `bind` takes it: a tensor, or a plain Python object."""
        if type(value) is float and "Scalar" in self.types:  # the one that changes from call to call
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


class Definition(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    bind: Callable[..., Call]
    in_eager: Callable[..., Any]
    outputs: int
    any_rank: bool = True  # dimensions added in front of its tensors change nothing else
    is_backward: bool = False
    # For each result: the parameter that a call in place writes it to, or None for a new tensor.
    targets: tuple[int | None, ...] = (0,)
    takes_numbers: bool = False  # a call can do without any tensor
    returned: int = 0  # if every call is in place: how many of the results it returns


class Gradient(NamedTuple):
    """One of the results of a backward kernel."""

    of: str  # a parameter
    reads: tuple[str, ...]  # the parameters whose elements it needs
    outputs: tuple[int, ...]  # those of the forward kernel whose gradients can reach it
    lacking: str = ""  # a derivative that it needs and that is not implemented, if there is one


class Backward(NamedTuple):
    """Its `bind` takes a gradient or None for each output of the kernel, and then the op's arguments."""

    bind: Callable[..., Call]
    in_eager: Callable[..., Any]
    gradients: tuple[Gradient, ...]
    owners: tuple[int, ...] = ()  # if the forward kernel writes pieces of a cat: the result of each


@contextmanager
def naming(op: str) -> Iterator[None]:
    """Puts the op's name in front of a complaint about a call."""
    try:
        yield
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
        error.args = (f"{op}(): {error}",)
        raise


def needs_library_op(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a mode, a tracer, a subclass or the meta device has to see the call as one op."""
    return torch_private.is_observed() or any(type(t) not in PLAIN or t.is_meta for t in tensors)


def parameter_names(function: Any) -> tuple[str, ...]:
    """The parameters of a plain or a `@triton.jit` function."""
    code = getattr(function, "fn", function).__code__
    return tuple(code.co_varnames[: code.co_argcount])


def _plain_number(value: Any) -> Any:
    """NumPy's scalars and subclasses of Python's, as the built-in type."""
    if type(value) in _SCALAR_TYPES["Scalar"]:
        return value
    if type(value).__module__ == "numpy" and not hasattr(value, "__len__"):
        return value.item()
    if isinstance(value, numbers.Integral | torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, numbers.Real | torch.SymFloat) else value
