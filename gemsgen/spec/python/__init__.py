"""Reads Python as people write it, with helpers, attributes and early returns, into plain statements."""
