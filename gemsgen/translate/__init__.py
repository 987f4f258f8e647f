"""Translates a formula's syntax into the IR, inlining the ops that it calls."""
