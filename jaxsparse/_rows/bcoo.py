"""Converts to and from JAX's BCOO, and exposes a BCOO parameter's stored values for training.

A BCOO parameter keeps its sparsity pattern. Optimizers treat its `data` as an ordinary dense array.
"""

import copy
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCOO

from .._backend import Entries
from .indices import unravel


def is_bcoo(x: Any) -> bool:
    """Returns whether `x` is a `jax.experimental.sparse.BCOO`."""
    return isinstance(x, BCOO)


def stored(leaf: Any) -> Any:
    """Returns the array that an optimizer trains for a leaf.

    Args:
        leaf: A leaf of the parameters or of their gradient.

    Returns:
        The stored values, `leaf.data`, if `leaf` is a BCOO, and otherwise `leaf` itself.
    """
    return leaf.data if isinstance(leaf, BCOO) else leaf


def with_data(matrix: BCOO, data: Any, indices: Any = None) -> BCOO:
    """Returns a copy of a BCOO with other contents, skipping the checks of BCOO's constructor.

    Args:
        matrix: The BCOO whose shape and flags are kept.
        data: The new stored values.
        indices: The new indices, or `None` to keep those of `matrix`.

    Returns:
        The new BCOO. `matrix` is unchanged.
    """
    new = copy.copy(matrix)
    new.data, new.indices = data, matrix.indices if indices is None else indices
    return new


def from_entries(entries: Entries, shape: tuple[int, ...]) -> BCOO:
    """Returns summed `entries` as a BCOO of `shape`, whose padding has out-of-bounds indices."""
    indices = unravel(entries.ids, shape[: len(shape) - entries.values.ndim + 1])
    return BCOO((entries.values, indices), shape=shape, indices_sorted=True)


def indices_and_values(matrix: BCOO) -> tuple[Array, Array]:
    """Returns the `[nnz, k]` indices and the values from which `SparseRows` can rebuild `matrix`."""
    if not isinstance(matrix, BCOO):
        raise TypeError(f"from_bcoo takes a BCOO, not a {type(matrix).__name__}. Convert it first.")
    matrix = matrix.update_layout(n_batch=0) if matrix.n_batch else matrix
    if matrix.n_sparse == 0:
        raise ValueError(
            "from_bcoo needs a sparse dimension, but this BCOO has none. Use matrix.todense()."
        )
    # BCOO counts a negative index from the end, but SparseRows would take it for padding.
    sizes = jnp.array(matrix.shape[: matrix.n_sparse], jnp.int32)[None, :]
    indices = matrix.indices
    if jnp.issubdtype(indices.dtype, jnp.signedinteger):
        indices = jnp.where(indices < 0, indices + sizes, indices)
    return indices, matrix.data
