"""Starts compiled kernels on a GPU: through the CUDA driver directly, or else through Triton."""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from .. import torch_private
from ..lang import compiler
from .arguments import Launch, Launcher, Perform
from .compilation import DRY_RUN, TRITON_LOCK, compile_launch

_FORMATS = {"u1": "?", "u8": "B", "i8": "b", "i16": "h", "i32": "i", "u32": "I", "i64": "q"}
_FORMATS |= {"u64": "Q", "fp32": "f", "fp64": "d"}
# The driver's CUlaunchConfig: the grid, the block, the shared bytes, the stream, and no attributes.
_CONFIG = "=3I3II4xQ16x"
_SPARE_PARAMETERS = 4  # Triton appends scratch pointers, which are null for these kernels
_STATIC_SHARED_BYTES = 48 * 1024  # a kernel that needs more has to ask for it, by an attribute below
_LOCAL_SIZE_BYTES, _MAX_DYNAMIC_SHARED_SIZE_BYTES = 3, 8
MOST_STACK_BYTES = 64  # of a thread that does not count as spilling; libdevice's sine has a table of 40 there

_kernels: dict[tuple[Any, ...], Any] = {}
_functions: dict[Any, ctypes.c_void_p] = {}


class Usage(NamedTuple):
    """How a compiled kernel fits a GPU. These are facts and no timings, so every run plans alike."""

    spills: bool  # its registers do not hold all that it keeps
    resident: int  # how many of its programs a multiprocessor runs at once


def usage(launch: Launch, device: int) -> Usage | None:
    """Compiles a launch to find out. In a dry run, or without NVIDIA's driver, the answer is None."""
    if (driver := _driver()) is None or getattr(DRY_RUN, "noted", None) is not None:
        return None
    launch, stack_bytes, resident = launch.settled(), ctypes.c_int(), ctypes.c_int()
    with torch.cuda.device(device):
        function = _load(kernel := _compiled(launch, device), device)
        _check(driver.cuFuncGetAttribute(ctypes.byref(stack_bytes), _LOCAL_SIZE_BYTES, function))
        sizes = 32 * launch.warps, ctypes.c_size_t(kernel.metadata.shared)
        _check(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(ctypes.byref(resident), function, *sizes))
    return Usage(stack_bytes.value > MOST_STACK_BYTES, resident.value)


def for_gpu(launch: Launch, device: int) -> Launcher:
    """Compiles a launch unless it is cached. `device` must be the current GPU, now and at each start."""
    kernel = _compiled(launch, device)
    needs_scratch = any(getattr(kernel.metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
    if needs_scratch or _driver() is None:
        return TritonLauncher(kernel, launch)
    return DriverLauncher(kernel, launch, device)


def _compiled(launch: Launch, device: int) -> Any:
    if (key := (*launch.kernel, device)) not in _kernels:
        with TRITON_LOCK:
            if key not in _kernels:
                _kernels[key] = compile_launch(launch, _target(device))
    return _kernels[key]


def compiling(launch: Launch, device: int | None) -> Callable[[], Any] | None:
    """A function that compiles a launch into Triton's cache and needs no GPU, or None if there is no need."""
    if device is None or (*launch.kernel, device) in _kernels:
        return None
    return partial(compile_launch, launch, _target(device))


class TritonLauncher(Launcher):
    """Starts a compiled kernel through Triton's public launcher."""

    def __init__(self, kernel: Any, launch: Launch) -> None:
        super().__init__(launch)
        self._kernel = kernel

    def start(self, programs: int, *values: Any) -> None:
        self._kernel[(programs, 1, 1)](*self.filled(values))


class DriverLauncher(Launcher):
    """Packs a kernel's grid and parameters into memory of its own, and calls the driver.

    Triton's launcher parses every argument on every call, and before 3.7 it runs a C compiler for
    each new signature.
    """

    def __init__(self, kernel: Any, launch: Launch, device: int) -> None:
        super().__init__(launch)
        # After the configuration comes an 8-byte cell for each parameter, and then one that stays null.
        codes = ["Q" if slot.type[0] == "*" else _FORMATS[slot.type] for slot in self.slots]
        layout = struct.Struct(_CONFIG + "".join(f"{code}{8 - struct.calcsize(code)}x" for code in codes))
        self._memory = (ctypes.c_uint64 * (layout.size // 8 + 1))()
        first = ctypes.addressof(self._memory) + struct.calcsize(_CONFIG)
        cells = [first + 8 * min(cell, len(codes)) for cell in range(len(codes) + _SPARE_PARAMETERS)]
        self._cells, self._function = (ctypes.c_void_p * len(cells))(*cells), _load(kernel, device)
        self._layout, self._device, self._shared_bytes = layout, device, kernel.metadata.shared

    def run(
        self, addresses: Mapping[str, Any], numbers: Mapping[str, Any], perform: Perform = operator.call
    ) -> None:
        """A shortcut makes these calls itself, which saves it the time of a method around them."""
        config = (self.launch.programs, 1, 1, 32 * self.launch.warps, 1, 1, self._shared_bytes)
        stream = perform(torch_private.current_stream, self._device)
        perform(self._layout.pack_into, self._memory, 0, *config, stream, *self.values(addresses, numbers))
        # ctypes takes a `byref` as it is, where it would convert an array again in every call.
        memory, cells = ctypes.byref(self._memory), ctypes.byref(self._cells)
        perform(_check, perform(_driver().cuLaunchKernelEx, memory, self._function, cells, None))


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
