"""Runs the ops on the inputs of PyTorch's OpInfo database, which are independent of this project."""
