"""A compiler from declarative op specs to Triton pointwise kernels."""

from .errors import GemsgenError, SpecError, SpecWarning
from .live import load, op

__all__ = ["GemsgenError", "SpecError", "SpecWarning", "load", "op"]
__version__ = "0.1.0"
