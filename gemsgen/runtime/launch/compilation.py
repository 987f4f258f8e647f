"""Compiles the kernel of a launch for a GPU, which need not be present."""

from __future__ import annotations

import threading
from typing import Any

from ..lang import triton
from .arguments import Launch, Slot, leaves, mapped

# The interpreter patches triton.language while it runs, so it must take turns with the compiler. The lock
# is kept on Triton's module because several generated packages can share a process.
TRITON_LOCK: threading.RLock = vars(triton).setdefault("_gemsgen_lock", threading.RLock())
# While `BUSY.is_set`, a thread's torch calls are the runtime's own, so `dispatch/override.py` passes them on
# to ATen's kernels.
BUSY: threading.local = vars(triton).setdefault("_gemsgen_busy", threading.local())


def compile_launch(launch: Launch, target: Any) -> Any:
    """Returns Triton's `CompiledKernel` for the launch.

    The signature is spelled out, so Triton specialises on no value: a size of 1 or a multiple of 16
    causes no recompilation, and a Python float keeps the precision that its slot asks for.
    """
    entry = triton.JITFunction(launch.entry.fn, repr=lambda _: launch.name)
    types = mapped(lambda leaf: leaf.type if isinstance(leaf, Slot) else "constexpr", launch.arguments)
    constants = {path: leaf for path, leaf in leaves(launch.arguments) if not isinstance(leaf, Slot)}
    source = triton.compiler.ASTSource(entry, dict(zip(entry.arg_names, types, strict=True)), constants)
    # Eager rounds after every op, so `a * b - a * b` is 0; a fused multiply-add would break that.
    options = {"num_warps": launch.warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    options["debug"] = True  # this only keeps `device_assert`, which checks indices
    if target.backend == "cuda":
        options["enable_reflect_ftz"] = False  # libdevice keeps subnormals
    with TRITON_LOCK:
        return triton.compile(source, target=target, options=options)
