"""Finds the lookups in an unchanged model, to give sparse gradients and the rows that it reads."""

from .bag import embedding_bag
from .grad import grad, value_and_grad
from .reads import rows_read

__all__ = ["embedding_bag", "grad", "rows_read", "value_and_grad"]
