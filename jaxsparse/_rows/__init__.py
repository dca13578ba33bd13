"""SparseRows and its algebra."""

from .sparse_rows import SparseRows, is_sparse, sparse_mask

__all__ = ["SparseRows", "is_sparse", "sparse_mask"]
