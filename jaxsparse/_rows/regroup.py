"""The same sparse array, written with more or fewer sparse dimensions."""

import math

import jax.numpy as jnp

from .._backend import Entries
from .indices import count_rows


def regroup(entries: Entries, shape: tuple[int, ...], sparse_ndim: int) -> Entries:
    """With fewer sparse dimensions, each entry touches the whole of the larger row around it."""
    if len(entries.row_shape) == len(shape) - sparse_ndim:
        return entries
    ids, values = entries.ids, entries.expanded().values
    count, row_shape = count_rows(shape[:sparse_ndim]), shape[sparse_ndim:]
    real = (ids >= 0) & (ids < entries.table_rows)
    if values.ndim - 1 > len(row_shape):
        parts = math.prod(shape[len(shape) - values.ndim + 1 : sparse_ndim])
        ids = ids[:, None] * parts + jnp.arange(parts, dtype=jnp.int32)[None, :]
        ids = jnp.where(real[:, None], ids, count).reshape(-1)
        return Entries(ids, values.reshape(len(ids), *row_shape), count, entries.summed)
    parts = math.prod(shape[sparse_ndim : len(shape) - values.ndim + 1])
    row, part = jnp.divmod(ids, max(parts, 1))
    spread = jnp.zeros((len(ids), parts, *values.shape[1:]), values.dtype)
    spread = spread.at[jnp.arange(len(ids)), part].set(values, mode="drop", unique_indices=True)
    return Entries(jnp.where(real, row, count), spread.reshape(len(ids), *row_shape), count, False)
