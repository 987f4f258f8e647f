"""Triton's modules, or stand-ins that let kernel modules import where Triton is not installed."""

from types import SimpleNamespace

try:
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    HAVE_TRITON = True
except ImportError:
    triton = SimpleNamespace(jit=lambda function: function)
    tl = libdevice = None
    HAVE_TRITON = False

__all__ = ["HAVE_TRITON", "libdevice", "tl", "triton"]
