"""Triton's modules, or stand-ins that let kernel modules import where Triton is not installed."""

from types import SimpleNamespace
from typing import Any

try:
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    HAVE_TRITON = True
except ImportError:
    triton = SimpleNamespace(jit=lambda function: function)
    tl, libdevice = SimpleNamespace(constexpr=None), None
    HAVE_TRITON = False

__all__ = ["HAVE_TRITON", "libdevice", "parameter_names", "python_function", "tl", "triton"]


def python_function(kernel: Any) -> Any:
    """The plain function inside a `@triton.jit` one."""
    return getattr(kernel, "fn", kernel)


def parameter_names(kernel: Any) -> tuple[str, ...]:
    code = python_function(kernel).__code__
    return tuple(code.co_varnames[: code.co_argcount])
