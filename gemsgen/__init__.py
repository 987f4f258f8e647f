"""Compiles PyTorch formulas, and the steps between a model's matmuls, to readable Triton kernels.

`fuse` and `backend` speed up a whole model, and `scan` and `report` show its regions. `op` compiles one
function, and `load` a file of specs. The command `gemsgen build` writes a package that you can check in.
"""

from .errors import GemsgenError, SpecError, SpecWarning
from .live import load, op
from .models import backend, fuse, report, scan

__all__ = ["GemsgenError", "SpecError", "SpecWarning", "backend", "fuse", "load", "op", "report", "scan"]
__version__ = "0.2.0"
