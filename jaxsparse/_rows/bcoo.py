"""JAX's BCOO: converting to and from it, and treating one as a parameter of its stored values."""

import copy
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCOO

from .._backend import Entries
from .indices import unravel


def is_bcoo(x: Any) -> bool:
    return isinstance(x, BCOO)


def stored(leaf: Any) -> Any:
    """What is trained of a leaf: of a BCOO, its stored values."""
    return leaf.data if isinstance(leaf, BCOO) else leaf


def with_data(matrix: BCOO, data: Any, indices: Any = None) -> BCOO:
    new = copy.copy(matrix)
    new.data, new.indices = data, matrix.indices if indices is None else indices
    return new


def from_entries(entries: Entries, shape: tuple[int, ...]) -> BCOO:
    indices = unravel(entries.ids, shape[: len(shape) - entries.values.ndim + 1])
    return BCOO((entries.values, indices), shape=shape, indices_sorted=True)


def indices_and_values(matrix: BCOO) -> tuple[Array, Array]:
    if not isinstance(matrix, BCOO):
        raise TypeError(f"from_bcoo takes a BCOO, not a {type(matrix).__name__}. Convert it first.")
    matrix = matrix.update_layout(n_batch=0) if matrix.n_batch else matrix
    if matrix.n_sparse == 0:
        raise ValueError("This BCOO has no sparse dimension. Use matrix.todense().")
    # BCOO counts negative indices from the end, as JAX does, where SparseRows would see padding.
    sizes = jnp.array(matrix.shape[: matrix.n_sparse], jnp.int32)[None, :]
    indices = matrix.indices
    if jnp.issubdtype(indices.dtype, jnp.signedinteger):
        indices = jnp.where(indices < 0, indices + sizes, indices)
    return indices, matrix.data
