"""Defines type aliases for pytrees. They are `Any`, since no annotation can express their structure."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Tree: TypeAlias = Any
Params: TypeAlias = Any  # A tree of arrays and BCOO matrices.
Updates: TypeAlias = Any  # Gradients or updates: like Params, but also with SparseRows and None.
State: TypeAlias = Any  # What a transformation's `init` returns.
Mask: TypeAlias = Any  # Booleans like Params, a prefix of that, or a function returning either.
TreeDef: TypeAlias = Any  # A PyTreeDef, whose stubs mypy cannot read.
# A rule's hyperparameters, by name. Each is a number or a tuple of numbers, traced or concrete,
# except for exact AdamW's "history", which is a matrix.
Hyper: TypeAlias = Mapping[str, Any]
