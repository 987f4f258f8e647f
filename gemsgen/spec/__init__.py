"""Reads spec files into frozen data, with the position of each mistake."""
