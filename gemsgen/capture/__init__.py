"""Finds the regions of a model's graph that formulas can express, and calls ops in their place."""
