"""Runs the ops on the inputs of PyTorch's OpInfo database, which nobody here wrote."""
