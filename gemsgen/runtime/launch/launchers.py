"""Starts compiled kernels on a GPU: through the CUDA driver directly, or else through Triton."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, Protocol

import torch

from .. import torch_private
from ..lang import compiler
from .arguments import Launch, Number, Pointer, Size, Slot, mapped, slots
from .compilation import TRITON_LOCK, compile_launch

_FORMATS = {"u1": "?", "u8": "B", "i8": "b", "i16": "h", "i32": "i", "u32": "I", "i64": "q"}
_FORMATS |= {"u64": "Q", "fp32": "f", "fp64": "d"}
_FORMATS |= {f"*{type}": "Q" for type in _FORMATS}
_SPARE_PARAMETERS = 4  # Triton appends scratch pointers, which are null for these kernels
_STATIC_SHARED_BYTES = 48 * 1024  # a kernel that needs more has to ask for it, by the attribute below
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

_kernels: dict[tuple[Any, ...], Any] = {}
_functions: dict[Any, ctypes.c_void_p] = {}


class Launcher(Protocol):
    """One launch with everything settled but the addresses. It belongs to one thread."""

    def set_numbers(self, numbers: Mapping[str, Any]) -> None: ...

    def start(self, addresses: Sequence[int]) -> None: ...


def for_gpu(launch: Launch, device: int, addresses: int) -> Launcher:
    """Compiles a launch unless it is cached. `device` must be the current GPU, now and at each start."""
    key = (launch.name, launch.entry, launch.arguments, launch.warps, device)
    if key not in _kernels:
        with TRITON_LOCK:
            if key not in _kernels:
                _kernels[key] = compile_launch(launch, _target(device))
    kernel = _kernels[key]
    needs_scratch = any(getattr(kernel.metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
    if needs_scratch or _driver() is None:
        return TritonLauncher(kernel, launch)
    return DriverLauncher(kernel, launch, device, addresses)


class TritonLauncher:
    """Starts a compiled kernel through Triton's public launcher."""

    def __init__(self, kernel: Any, launch: Launch) -> None:
        self._run = kernel[(launch.programs, 1, 1)]
        self._arguments = launch.arguments
        self._numbers: Mapping[str, Any] = {}

    def set_numbers(self, numbers: Mapping[str, Any]) -> None:
        self._numbers = numbers

    def start(self, addresses: Sequence[int]) -> None:
        def value(leaf: Any) -> Any:
            return leaf.value_in(addresses, self._numbers) if isinstance(leaf, Slot) else leaf

        self._run(*mapped(value, self._arguments))


class _Config(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class DriverLauncher:
    """Keeps a kernel's parameters packed, so that a start writes the addresses and calls the driver.

    Triton's launcher parses every argument on every call, and before 3.7 it runs a C compiler for
    each new signature.
    """

    def __init__(self, kernel: Any, launch: Launch, device: int, addresses: int) -> None:
        parameters = slots(launch.arguments)
        # One 8-byte cell for each address, then for each other parameter, then one that stays null.
        self._cells = (ctypes.c_uint64 * (addresses + len(parameters) + 1))()
        self._numbers: list[tuple[Number, int]] = []
        cells = []
        for cell, slot in enumerate(parameters, addresses):
            cells.append(slot.position if isinstance(slot, Pointer) else cell)
            if isinstance(slot, Size):
                struct.pack_into(_FORMATS[slot.type], self._cells, 8 * cell, slot.value)
            elif isinstance(slot, Number):
                self._numbers.append((slot, 8 * cell))
        cells += [len(self._cells) - 1] * _SPARE_PARAMETERS
        base = ctypes.addressof(self._cells)
        self._parameters = (ctypes.c_void_p * len(cells))(*(base + 8 * cell for cell in cells))
        self._pack = partial(struct.Struct(f"{addresses}Q").pack_into, self._cells, 0)
        self._config = _Config((launch.programs, 1, 1), (32 * launch.warps, 1, 1))
        self._config.shared_bytes = kernel.metadata.shared
        self._stream = partial(torch_private.current_stream, device)
        config, function = ctypes.byref(self._config), _load(kernel, device)
        self._launch = partial(_driver().cuLaunchKernelEx, config, function, self._parameters, None)

    def set_numbers(self, numbers: Mapping[str, Any]) -> None:
        for slot, offset in self._numbers:
            struct.pack_into(_FORMATS[slot.type], self._cells, offset, slot.value_in((), numbers))

    def start(self, addresses: Sequence[int]) -> None:
        self._pack(*addresses)
        self._config.stream = self._stream()
        if status := self._launch():
            _check(status)


def _target(device: int) -> Any:
    if torch.version.hip is not None:
        return compiler.runtime.driver.active.get_current_target()
    major, minor = torch.cuda.get_device_capability(device)
    return compiler.backends.compiler.GPUTarget("cuda", 10 * major + minor, 32)


@cache
def _driver() -> Any:
    """NVIDIA's driver library, or None if it is missing or too old, or if torch is built for ROCm."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return library if torch.version.hip is None and hasattr(library, "cuLaunchKernelEx") else None


@cache
def _context(device: int) -> ctypes.c_void_p:
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(handle), device))
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
    return context


def _load(kernel: Any, device: int) -> ctypes.c_void_p:
    """Loads a kernel into the GPU's primary context, and leaves any context that the caller chose current."""
    driver, current = _driver(), ctypes.c_void_p()
    _check(driver.cuCtxGetCurrent(ctypes.byref(current)))
    _check(driver.cuCtxSetCurrent(_context(device)))
    try:
        if kernel not in _functions:
            _functions[kernel] = _new_function(kernel)
    finally:
        if current:  # a thread that has only taken memory from torch's cache has none yet
            _check(driver.cuCtxSetCurrent(current))
    return _functions[kernel]


def _new_function(kernel: Any) -> ctypes.c_void_p:
    driver, module, function = _driver(), ctypes.c_void_p(), ctypes.c_void_p()
    _check(driver.cuModuleLoadData(ctypes.byref(module), kernel.asm["cubin"]))
    _check(driver.cuModuleGetFunction(ctypes.byref(function), module, kernel.name.encode()))
    if kernel.metadata.shared > _STATIC_SHARED_BYTES:
        _check(driver.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.metadata.shared))
    return function


def _check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"CUDA error {status}: {(message.value or b'unknown').decode()}")
