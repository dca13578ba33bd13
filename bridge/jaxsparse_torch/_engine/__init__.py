"""Runs lookups and steps on torch tensors, through the kernels or through XLA."""
