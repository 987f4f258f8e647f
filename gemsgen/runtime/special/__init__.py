"""Triton functions for the gamma, error, Bessel and Airy functions and the orthogonal polynomials."""
