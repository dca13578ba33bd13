"""Sparse gradients of unchanged models."""

from .bag import embedding_bag
from .grad import grad, value_and_grad
from .reads import rows_read

__all__ = ["embedding_bag", "grad", "rows_read", "value_and_grad"]
