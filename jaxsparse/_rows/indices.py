"""Indices as users give them, and the flat int32 row numbers that the back end takes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._backend import MAX_ROWS, replicated


def as_integers(indices: Any, name: str) -> Array | np.ndarray:
    """A JAX array as it is, and anything else as a NumPy array, whose 64 bits JAX would narrow."""
    if not isinstance(indices, jax.Array):
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(indices))
        indices = jnp.asarray(indices) if traced else np.asarray(indices)
        if indices.size == 0:
            indices = indices.astype(np.int32)
        if indices.dtype == object and all(isinstance(x, int) for x in indices.flat):
            raise IndexError(f"{name} holds {max(indices.flat, key=abs)}, which no table has.")
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            f"{name} has dtype {indices.dtype}, but must be integers. Keep ids as integers from the "
            f"start, since float32 loses those above 2^24, or cast: {name}.astype('int32')."
        )
    return indices


def stacked(ids: Any, shape: tuple[int, ...], name: str) -> Array | np.ndarray:
    """`[..., k]` indices, from an array of ids or a tuple of k, for a table of this shape."""
    columns = [
        replicated(as_integers(x, name)) for x in (ids if isinstance(ids, tuple) else (ids,))
    ]
    if not 0 < len(columns) <= len(shape):
        raise ValueError(
            f"{name} has {len(columns)} arrays of ids for a table of shape {shape}. "
            "Give one for each sparse dimension."
        )
    xp = jnp if any(isinstance(column, jax.Array) for column in columns) else np
    return xp.stack(xp.broadcast_arrays(*columns), axis=-1)


def check_range(ids: np.ndarray, size: int, name: str, *, highest: int) -> None:
    """Ids on the host cost nothing to check, so a wild one is an error rather than padding."""
    if ids.size and (int(ids.min()) < -1 or int(ids.max()) > highest):
        wild = int(ids.min()) if int(ids.min()) < -1 else int(ids.max())
        raise IndexError(
            f"{name} holds {wild}, but the table has {size} rows. "
            f"Use ids from 0 to {size - 1}, and -1 for padding."
        )


def count_rows(sparse_shape: Sequence[int]) -> int:
    count = math.prod(sparse_shape)
    if count > MAX_ROWS:
        raise ValueError(
            f"Sparse dimensions {tuple(sparse_shape)} make {count} rows, and the limit is "
            f"2^31 - 1 = {MAX_ROWS}. Split the table into several."
        )
    return count


def narrow(ids: Array, size: int) -> Array:
    """int32 ids. One that int32 cannot hold becomes `size`, so that it stays outside the table."""
    if ids.dtype.itemsize > 4 or ids.dtype == jnp.uint32:
        ids = jnp.where((ids < size) & ((ids >= 0) | (ids + 1 == 0)), ids, size)
    return ids.astype(jnp.int32)


def ravel(indices: Array | np.ndarray, sparse_shape: Sequence[int]) -> Array:
    """Row numbers for `[nnz, k]` indices. Padding in any dimension gives one outside the table."""
    count_rows(sparse_shape)
    if isinstance(indices, np.ndarray):
        for column, size in zip(indices.T, sparse_shape, strict=True):
            check_range(column, size, "indices", highest=size)
        indices = jnp.asarray(indices.astype(np.int32))
    if len(sparse_shape) == 1:
        return narrow(indices.reshape(-1), sparse_shape[0])
    rows, inside = jnp.zeros(len(indices), jnp.int32), jnp.ones(len(indices), bool)
    for axis, size in enumerate(sparse_shape):
        column = narrow(indices[:, axis], size)
        rows, inside = rows * size + column, inside & (column >= 0) & (column < size)
    return jnp.where(inside, rows, -1)


def unravel(rows: Array, sparse_shape: Sequence[int]) -> Array:
    """`[nnz, k]` indices for summed rows. Padding reads as the size of each dimension."""
    real = rows < math.prod(sparse_shape)
    columns = []
    for size in reversed(sparse_shape):
        rows, column = jnp.divmod(rows, max(size, 1))
        columns.append(jnp.where(real, column, size))
    return jnp.stack(columns[::-1], axis=1)
