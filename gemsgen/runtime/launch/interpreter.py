"""Runs a launch on CPU tensors through Triton's interpreter, leaving Triton as it was afterwards.

The interpreter lacks libdevice and inline assembly, rounds wrongly to bfloat16 and float8, cannot
invert a uint8, and does not order -0.0 below 0.0. The stand-ins here use torch's CPU functions,
so a run proves indexing and dtypes, not a GPU's last bits.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import interpreter

from ..arithmetic import hardware
from ..lang import compiler, libdevice, tl
from .arguments import Launch, Launcher, Size, mapped
from .compilation import BUSY, TRITON_LOCK


def _spaced(values: torch.Tensor) -> torch.Tensor:
    """The same values with a stride of 2, which makes torch call the C library for each element.

    Torch's vectorised routines give NaN for the remainder of a huge quotient.
    """
    return torch.stack([values, values], -1)[..., 0]


def _rounded_once(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Runs a function in float64, as the last bits of torch's float32 functions depend on the processor."""
    return lambda *operands: function(*(_spaced(each.double()) for each in operands)).to(operands[0].dtype)


_SAME_IN_TORCH = """
acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot
lgamma log log10 log2 pow rsqrt sin sinh sqrt tan tanh trunc
"""
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: _rounded_once(getattr(torch, name)) for name in _SAME_IN_TORCH.split()},
    "erfcx": _rounded_once(torch.special.erfcx),
    "ilogb": lambda x: torch.frexp(x)[1] - 1,
    "ldexp": lambda x, exponent: torch.from_numpy(np.ldexp(x.numpy(), exponent.numpy())),
    "log1p": _rounded_once(lambda x: torch.from_numpy(np.log1p(x.numpy()))),  # torch's log1p loses subnormals
    "nearbyint": torch.round,
}
# The dtypes that NumPy lacks, which the interpreter keeps as integers.
_AS_BITS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def _flushing(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Makes a function treat subnormal inputs and results as zero, as the GPU's `ftz` instructions do."""

    def flush(x: torch.Tensor) -> torch.Tensor:
        return torch.where(x.abs() < torch.finfo(x.dtype).tiny, x * 0, x)

    return lambda x: flush(function(flush(x)))


def _quotient(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Rounds a float32's reciprocal first, as a GPU does. So the bits do not depend on who shares `b`."""
    if a.dtype is not torch.float32:
        return a / b
    fraction, exponent = torch.frexp(b)
    return (a.double() * fraction.reciprocal() * torch.exp2(-exponent.double())).float()


_ASSEMBLY = {
    hardware.quotient.fn: _quotient,
    hardware.exp2.fn: _flushing(_rounded_once(torch.exp2)),
    hardware.log2.fn: _flushing(_rounded_once(torch.log2)),
    hardware.reciprocal.fn: _flushing(_rounded_once(torch.reciprocal)),
    hardware.sqrt.fn: _flushing(_rounded_once(torch.sqrt)),
}


def _remembering(cls: Any, key: Callable[..., Hashable]) -> Callable[..., None]:
    """Makes a constructor that copies the fields of an earlier object with the same key."""
    construct, known = cls.__init__, dict[Hashable, dict[str, Any]]()

    def __init__(self: Any, *arguments: Any) -> None:
        if fields := known.get(found := key(*arguments)):
            vars(self).update(fields)
        else:
            construct(self, *arguments)
            known[found] = dict(vars(self))

    return __init__


# Triton works out a tile's type and shape anew at each step, which would take a quarter of the time.
_new_block_type = _remembering(tl.block_type, lambda element, shape: (element.name, *map(int, shape)))
_new_empty_tensor = _remembering(tl.tensor, lambda handle, type: type.name)


def _new_tensor(self: Any, handle: Any, type: Any) -> None:
    _new_empty_tensor(self, None, type)
    self.handle = handle


class InterpretedLauncher(Launcher):
    def start(self, programs: int, *values: Any) -> None:
        given = (Size(slot.type, value) for slot, value in zip(self.slots, values, strict=True))
        interpret(self.launch._replace(arguments=self.filled(given), programs=programs))


def interpret(launch: Launch) -> None:
    """Each of the launch's slots has to be a `Size`, which holds its value."""

    def scalar(leaf: Any) -> Any:
        if not isinstance(leaf, Size):
            return leaf
        dtype = tl.str_to_ty(leaf.type, None)
        storage = np.uint64 if dtype.is_ptr() else interpreter._get_np_dtype(dtype)
        return tl.tensor(interpreter.TensorHandle(np.array([leaf.value], storage), dtype), dtype)

    with TRITON_LOCK, _interpreting():
        arguments = mapped(scalar, launch.arguments)
        interpreter.interpreter_builder.set_grid_dim(launch.programs, 1, 1)
        for program in range(launch.programs):
            interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
            launch.entry.fn(*arguments)


@contextmanager
def _interpreting() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(patch.object(BUSY, "is_set", True, create=True))
        # Triton patches the language modules that it finds among a kernel's globals.
        kernel = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        stack.callback(interpreter._patch_lang(kernel).restore)
        stack.enter_context(patch.object(compiler.JITFunction, "__call__", _call))
        stack.enter_context(patch.multiple(tl, reduce=_reduce, associative_scan=_scan, device_assert=_assert))
        stack.enter_context(
            patch.multiple(
                builder,
                cast_impl=_cast,
                create_fma=_fma,
                create_fp_to_fp=lambda source, to, _: _cast(source, to),
                create_maximumf=partial(_extreme, np.maximum),
                create_maxnumf=partial(_extreme, np.fmax),
                create_minimumf=partial(_extreme, np.minimum),
                create_minnumf=partial(_extreme, np.fmin),
                create_splat=_splat,
                get_all_ones_value=_all_ones,
            )
        )
        stack.enter_context(
            patch.object(builder, "options", replace(builder.options, sanitize_overflow=False))
        )
        # Triton 3.6's own `__index__` fails on NumPy 2.4.
        stack.enter_context(patch.object(tl.tensor, "__index__", lambda x: int(x.handle.data.flat[0])))
        stack.enter_context(patch.object(tl.block_type, "__init__", _new_block_type))
        stack.enter_context(patch.object(tl.tensor, "__init__", _new_tensor))
        stand_ins: dict[str, Any] = {name: _elementwise(function) for name, function in _LIBDEVICE.items()}
        stack.enter_context(patch.multiple(libdevice, **stand_ins))
        yield


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    if function.fn in _ASSEMBLY:
        return _elementwise(_ASSEMBLY[function.fn])(*arguments)
    return function.fn(*arguments, **keywords)


def _reduce(tile: Any, axis: int | None, combine: Any, keep_dims: bool = False) -> Any:
    """Combines halves of the tile, where the interpreter would make a Python call for each element."""
    if axis is None:
        tile, axis = tl.reshape(tile, [tile.handle.data.size]), 0
    while tile.shape[axis] > 1:
        halves = (np.ascontiguousarray(half) for half in np.split(tile.handle.data, 2, axis))
        tile = combine(*(_tensor_of(half, tile.dtype) for half in halves))
    return tile if keep_dims else _tensor_of(tile.handle.data.squeeze(axis), tile.dtype)


def _scan(tile: Any, axis: int, combine: Any, reverse: bool) -> Any:
    """Doubles the reach of each element in turn, for the same reason."""
    data = np.moveaxis(np.flip(tile.handle.data, axis) if reverse else tile.handle.data, axis, 0).copy()
    for reach in (2**power for power in range(len(data).bit_length() - 1)):
        pair = (_tensor_of(each, tile.dtype) for each in (np.roll(data, reach, 0), data))
        data[reach:] = combine(*pair).handle.data[reach:]
    data = np.moveaxis(data, 0, axis)
    return _tensor_of(np.ascontiguousarray(np.flip(data, axis) if reverse else data), tile.dtype)


def _tensor_of(data: np.ndarray, dtype: Any) -> Any:
    type = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return tl.tensor(interpreter.TensorHandle(np.atleast_1d(data), dtype), type)


def _assert(condition: Any, message: str) -> None:
    if not condition.handle.data.all():
        raise IndexError(message)


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def stand_in(*operands: Any) -> Any:
        first = operands[0]
        result = function(*(torch.from_numpy(each.handle.data.copy()) for each in operands)).contiguous()
        dtype = first.dtype if result.is_floating_point() else tl.int32
        type = tl.block_type(dtype, list(result.shape)) if first.type.is_block() else dtype
        return tl.tensor(interpreter.TensorHandle(result.numpy(), dtype), type)

    return stand_in


def _cast(source: Any, to: Any) -> Any:
    data = source.data
    if own := _AS_BITS.get(source.dtype.scalar.name):
        data = torch.from_numpy(data.copy()).view(own).float().numpy()
    if narrow := _AS_BITS.get(to.scalar.name):
        value = torch.from_numpy(data.astype(np.float32))
        if narrow.itemsize == 1:  # saturate, as the GPU's conversion to float8 does
            value = value.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
        data = value.to(narrow).view(torch.uint8 if narrow.itemsize == 1 else torch.uint16).numpy()
    return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(to)), to.scalar)


def _splat(block: Any, value: Any) -> Any:
    """Replaces the interpreter's splat, which gives a comparison's result the dtype of its operands."""
    return interpreter.TensorHandle(
        np.full(block.shape, value.data.flat[0], value.data.dtype), value.dtype.scalar
    )


def _all_ones(dtype: Any) -> Any:
    return interpreter.TensorHandle(~np.zeros(1, interpreter._get_np_dtype(dtype)), dtype.scalar)


def _extreme(choose: Callable[..., Any], a: Any, b: Any) -> Any:
    """A minimum or maximum in which -0.0 is less than 0.0, as it is on a GPU."""
    zero = np.copysign(0, choose(np.copysign(1, a.data), np.copysign(1, b.data)))
    data = np.where((a.data == 0) & (b.data == 0), zero, choose(a.data, b.data))
    return interpreter.TensorHandle(data.astype(a.data.dtype), a.dtype.scalar)


def _fma(x: Any, y: Any, z: Any) -> Any:
    exact = x.data.astype(np.longdouble) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)
