"""Compiles a launch and starts it, on a GPU or in Triton's interpreter."""
