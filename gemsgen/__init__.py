"""A compiler from declarative op specs to Triton pointwise kernels."""

from .errors import GemsgenError, SpecError, SpecWarning
from .live import load, op
from .models import backend, fuse, report, scan

__all__ = ["GemsgenError", "SpecError", "SpecWarning", "backend", "fuse", "load", "op", "report", "scan"]
__version__ = "0.2.0"
