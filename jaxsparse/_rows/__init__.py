"""Defines `SparseRows`, the type of sparse gradients and updates, and the operations on it."""

from .collectives import pmean, psum
from .sparse_rows import SparseRows, is_sparse, sparse_mask

__all__ = ["SparseRows", "is_sparse", "pmean", "psum", "sparse_mask"]
