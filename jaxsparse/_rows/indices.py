"""Converts between indices as users give them and the flat int32 row numbers of the back end.

A table's first k axes are its sparse dimensions. The back end flattens them, in row-major order,
into one axis of rows, and takes any row number outside the table for padding.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._backend import MAX_ROWS, replicated


def as_integers(indices: Any, name: str) -> Array | np.ndarray:
    """Converts a user's indices to an integer array, without narrowing them.

    Args:
        indices: An array, a number or nested lists.
        name: The argument's name, for error messages.

    Returns:
        A JAX array if `indices` is one or holds tracers. Otherwise a NumPy array, because JAX would
        truncate 64-bit ids to 32 bits before their range could be checked.

    Raises:
        TypeError: If the indices are not integers.
        IndexError: If a Python integer does not fit in 64 bits.
    """
    if not isinstance(indices, jax.Array):
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(indices))
        indices = jnp.asarray(indices) if traced else np.asarray(indices)
        if indices.size == 0:
            indices = indices.astype(np.int32)
        if indices.dtype == object and all(isinstance(x, int) for x in indices.flat):
            raise IndexError(
                f"{name} holds {max(indices.flat, key=abs)}, which is outside every table. Use row "
                "numbers below 2^31 - 1, and -1 for padding."
            )
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            f"{name} has dtype {indices.dtype}, but must be integers. Keep ids as integers from the "
            f"start, since float32 loses those above 2^24, or cast: {name}.astype('int32')."
        )
    return indices


def stacked(ids: Any, shape: tuple[int, ...], name: str) -> Array | np.ndarray:
    """Stacks a user's ids into one array with a column for each sparse dimension.

    Args:
        ids: An array of ids, or a tuple of k arrays that broadcast together.
        shape: The shape of the table.
        name: The argument's name, for error messages.

    Returns:
        Indices of shape `[..., k]`, in NumPy unless one of the arrays is a JAX array.
    """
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
    """Raises `IndexError` if an id is below -1 or above `highest`.

    Ids on the host cost nothing to check, so an id that is far out of range is reported as a
    mistake. On a device the same id would count as padding.

    Args:
        ids: The ids to check.
        size: The number of rows in the table, for the message.
        name: The argument's name, for the message.
        highest: The greatest id to accept. Pass `size` where that value may mark padding.
    """
    if ids.size and (int(ids.min()) < -1 or int(ids.max()) > highest):
        bad_id = int(ids.min()) if int(ids.min()) < -1 else int(ids.max())
        raise IndexError(
            f"{name} holds {bad_id}, but the table has {size} rows. "
            f"Use ids from 0 to {size - 1}, and -1 for padding."
        )


def count_rows(sparse_shape: Sequence[int]) -> int:
    """Counts a table's rows, and checks that int32 can number them.

    Args:
        sparse_shape: The sizes of the sparse dimensions.

    Returns:
        The product of the sizes.

    Raises:
        ValueError: If the product exceeds 2^31 - 1.
    """
    count = math.prod(sparse_shape)
    if count > MAX_ROWS:
        raise ValueError(
            f"Sparse dimensions {tuple(sparse_shape)} make {count} rows, and the limit is "
            f"2^31 - 1 = {MAX_ROWS}. Split the table into several."
        )
    return count


def narrow(ids: Array, size: int) -> Array:
    """Casts ids to int32, so that none wraps around into the table.

    Args:
        ids: Integers of any dtype.
        size: The number of rows in the table.

    Returns:
        The ids as int32. If their dtype has values that int32 lacks, each id outside the table
        becomes `size`, except that -1, or its unsigned equivalent, stays -1.
    """
    if ids.dtype.itemsize > 4 or ids.dtype == jnp.uint32:
        ids = jnp.where((ids < size) & ((ids >= 0) | (ids + 1 == 0)), ids, size)
    return ids.astype(jnp.int32)


def ravel(indices: Array | np.ndarray, sparse_shape: Sequence[int]) -> Array:
    """Flattens indices into row numbers.

    Args:
        indices: Integers of shape `[nnz, k]`. A NumPy array is checked with `check_range`.
        sparse_shape: The sizes of the k sparse dimensions.

    Returns:
        `nnz` int32 row numbers. An index that is out of range in any dimension gives a row number
        outside the table, which is padding.
    """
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
    """Expands row numbers into an index for each sparse dimension.

    Args:
        rows: The `nnz` row numbers of summed entries, in which padding equals the row count.
        sparse_shape: The sizes of the k sparse dimensions.

    Returns:
        Indices of shape `[nnz, k]`. For padding, each index equals the size of its dimension.
    """
    real = rows < math.prod(sparse_shape)
    columns = []
    for size in reversed(sparse_shape):
        rows, column = jnp.divmod(rows, max(size, 1))
        columns.append(jnp.where(real, column, size))
    return jnp.stack(columns[::-1], axis=1)
