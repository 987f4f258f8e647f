"""A compiler from declarative op specs to Triton pointwise kernels."""

from .errors import GemsgenError, SpecError
from .live import load, op

__all__ = ["GemsgenError", "SpecError", "load", "op"]
__version__ = "0.1.0"
