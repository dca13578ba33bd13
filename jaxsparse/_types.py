"""Names for trees, whose structure no annotation can express."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Tree: TypeAlias = Any
Params: TypeAlias = Any  # A tree of arrays and BCOO matrices.
Updates: TypeAlias = Any  # Gradients or updates: like Params, but also with SparseRows and None.
State: TypeAlias = Any  # What a transformation's `init` returns.
Mask: TypeAlias = Any  # Booleans like Params, a prefix of that, or a function that gives one.
TreeDef: TypeAlias = Any  # A PyTreeDef, whose stubs mypy cannot read.
# Each is a number or a tuple of them, traced or not. Exact AdamW's "history" is a matrix.
Hyper: TypeAlias = Mapping[str, Any]
