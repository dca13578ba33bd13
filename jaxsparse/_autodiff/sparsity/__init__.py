"""Finds which arrays of a gradient's program are sparse, and computes them as rows."""
