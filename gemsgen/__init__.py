"""A compiler from declarative op specs to Triton pointwise kernels."""

__version__ = "0.1.0"
