"""Triton functions for the primitives whose plain spelling would be wrong or slow."""
