"""Checks a generated package from outside, against eager PyTorch.

The validator shares no IR, translation or promotion code with the compiler or the runtime, so that a fault
there cannot hide itself.
"""
