"""Triton's modules, or stand-ins that let kernel modules import where Triton is not installed."""

from types import SimpleNamespace
from typing import Any

try:
    import triton as compiler
    import triton.language as tl
    from triton.language.extra import libdevice

    HAVE_TRITON = True
except ImportError:
    compiler = SimpleNamespace(JITFunction=lambda function: function)
    tl, libdevice = SimpleNamespace(constexpr=None), None
    HAVE_TRITON = False

# A user sets TRITON_INTERPRET=1 to debug a kernel of their own, and Triton's own `jit` then gives a function
# that cannot be compiled. Triton's library is made with that too, so kernels here call only its built-in
# functions: `tl.reduce`, for example, and not `tl.sum`.
triton: Any = SimpleNamespace(jit=compiler.JITFunction)

__all__ = ["HAVE_TRITON", "compiler", "libdevice", "parameter_names", "python_function", "tl", "triton"]


def python_function(kernel: Any) -> Any:
    """The plain function inside a `@triton.jit` one."""
    return getattr(kernel, "fn", kernel)


def parameter_names(kernel: Any) -> tuple[str, ...]:
    code = python_function(kernel).__code__
    return tuple(code.co_varnames[: code.co_argcount])
