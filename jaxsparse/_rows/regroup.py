"""Rewrites sparse entries so that more or fewer leading axes of the table count as sparse."""

import math

import jax.numpy as jnp

from .._backend import Entries
from .indices import count_rows


def regroup(entries: Entries, shape: tuple[int, ...], sparse_ndim: int) -> Entries:
    """Returns entries for the same array with another number of sparse dimensions.

    With more sparse dimensions, each row splits into several smaller rows. With fewer, each entry
    becomes the larger row that contains it, filled out with zeros, and that whole row counts as
    touched.

    Args:
        entries: The entries to convert.
        shape: The shape of the dense equivalent.
        sparse_ndim: The number of sparse dimensions that the result has.

    Returns:
        `entries` itself if it already has `sparse_ndim` sparse dimensions. Otherwise entries that
        are not factored, and that are unsummed if rows were merged.
    """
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
