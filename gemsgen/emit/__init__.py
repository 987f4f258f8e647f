"""Writes an op's IR out as a Python module: its Triton kernels and its host code."""
