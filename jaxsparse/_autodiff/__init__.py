"""Sparse gradients of unchanged models."""

from .bag import embedding_bag
from .grad import grad, value_and_grad

__all__ = ["embedding_bag", "grad", "value_and_grad"]
