"""Compiles the kernel of a launch for a GPU, which need not be present."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from ..lang import compiler
from .arguments import Launch, Slot, leaves, mapped

# The interpreter patches triton.language while it runs, so it must take turns with the compiler. The lock
# is kept on Triton's module because several generated packages can share a process.
TRITON_LOCK: threading.RLock = vars(compiler).setdefault("_gemsgen_lock", threading.RLock())
# A forked child has no other threads, so it could neither get the lock from one nor undo that one's patches.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=TRITON_LOCK.acquire, after_in_parent=TRITON_LOCK.release, after_in_child=TRITON_LOCK.release
    )
# While `BUSY.is_set`, a thread's torch calls are the runtime's own, so `dispatch/override.py` passes them on
# to ATen's kernels.
BUSY: threading.local = vars(compiler).setdefault("_gemsgen_busy", threading.local())
# While a thread has `DRY_RUN.noted`, its calls compile and start no kernel. They only note there how to
# compile each, so that many can be compiled at once.
DRY_RUN: threading.local = vars(compiler).setdefault("_gemsgen_dry_run", threading.local())
Noted = dict[Any, Callable[[], Any] | None]


def compile_launch(launch: Launch, target: Any) -> Any:
    """Returns Triton's `CompiledKernel` for the launch.

    The signature is spelled out, so Triton specialises on no value: a size of 1 or a multiple of 16
    causes no recompilation, and a Python float keeps the precision that its slot asks for.
    """
    entry = compiler.JITFunction(launch.entry.fn, repr=lambda _: launch.name)
    types = mapped(lambda leaf: leaf.type if isinstance(leaf, Slot) else "constexpr", launch.arguments)
    constants = {path: leaf for path, leaf in leaves(launch.arguments) if not isinstance(leaf, Slot)}
    source = compiler.compiler.ASTSource(entry, dict(zip(entry.arg_names, types, strict=True)), constants)
    # Triton's cache key lacks the name, so two ops could share a kernel, and its name in a profile.
    key = f"{source.hash()}-{launch.name}"
    source.hash = lambda: key
    # Eager rounds after every op, so `a * b - a * b` is 0; a fused multiply-add would break that.
    options: dict[str, Any] = {
        "num_warps": launch.warps,
        "enable_fp_fusion": False,
        "sanitize_overflow": False,
    }
    options["debug"] = True  # this only keeps `device_assert`, which checks indices
    if target.backend == "cuda":
        options["enable_reflect_ftz"] = False  # libdevice keeps subnormals
        options["maxnreg"] = launch.registers
    with TRITON_LOCK:
        return compiler.compile(source, target=target, options=options)
