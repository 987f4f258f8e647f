"""Derives an op's backward pass, on the same IR as its forward pass."""
