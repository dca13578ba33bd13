"""Builds and indexes arrays so that they stay sharded as their table is."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from ..._compat import is_traced
from ..._types import Tree
from ..entries import along_rows
from ..mesh import mesh_of, sharding_of, use_mesh_of
from ..pages import on_huge_pages
from .partition import Layout, map_shards


def take(table: ArrayLike, indices: tuple[Array, ...]) -> Array:
    """Returns `table[indices]`, with the indices clipped and the result replicated on every device."""
    mesh = mesh_of(table)
    whole = NamedSharding(mesh, PartitionSpec()) if mesh and mesh.explicit_axes else None
    with use_mesh_of(table):
        return jnp.asarray(table).at[indices].get(mode="clip", out_sharding=whole)


@jax.jit
def where(flags: ArrayLike, x: ArrayLike, table: Array) -> Array:
    """Returns `jnp.where(flags, x, table)`, sharded as the table is.

    On explicit axes, `jnp.where` itself refuses operands that are sharded differently.
    """
    with use_mesh_of(table):
        flags, x = (jnp.broadcast_to(y, table.shape) for y in (flags, x))
        if (sharding := sharding_of(table)).mesh.explicit_axes:
            flags, x = jax.sharding.reshard((flags, x), sharding)
        return jnp.where(flags, x, table)


def full_like(
    table: Array, value: ArrayLike, dtype: DTypeLike, dims: int, last: tuple[int, ...] = ()
) -> Array:
    """Makes a constant array that is sharded as a table is, on huge pages where that helps.

    Args:
        table: The array to follow.
        value: The fill value.
        dtype: The new array's dtype.
        dims: How many of the table's leading dimensions the new array shares.
        last: Further dimensions, which are not sharded.

    Returns:
        An array of shape `(*table.shape[:dims], *last)`.
    """
    shape = (*jnp.shape(table)[:dims], *last)
    if mesh_of(table):
        return on_huge_pages(_full_like(table, jnp.asarray(value, dtype), shape, dims))
    return on_huge_pages(jnp.full_like(table, jnp.asarray(value, dtype), dtype, shape))


@functools.partial(jax.jit, static_argnums=(2, 3), keep_unused=True)
def _full_like(table: Array, value: Array, shape: tuple[int, ...], dims: int) -> Array:
    with use_mesh_of(table):
        return shard_like(table, jnp.broadcast_to(value, shape), dims)


def appended(table: Array, rows: Array, count: int) -> Array:
    """Appends rows to a table.

    Args:
        table: The array to extend.
        rows: The new rows, or anything that broadcasts to them.
        count: The number of new rows. It must be a multiple of the number of row shards.

    Returns:
        The longer table, sharded as the old one is.
    """
    table = jnp.asarray(table)

    def join(table: Array, rows: Array) -> Array:
        added = jnp.broadcast_to(rows.astype(table.dtype), (count, *table.shape[1:]))
        return jnp.concatenate([table, added])

    if count % (parts := _row_shards(table)):
        raise ValueError(
            f"A table whose rows are split into {parts} shards cannot grow by {count}. "
            f"Add a multiple of {parts} rows."
        )
    return _rebuilt(join, table, rows)


def selected(table: Array, ids: Array, new: Array) -> Array:
    """Builds a table from chosen rows of another.

    Args:
        table: The array to take rows from.
        ids: For each row of the result, a row of `table`, or -1. Their number must be a multiple of
            the number of row shards.
        new: What the result holds where the id is -1, in a shape that broadcasts to the result's.

    Returns:
        The new table, sharded as the old one is.
    """
    table = jnp.asarray(table)
    if len(ids) % (parts := _row_shards(table)):
        raise ValueError(
            f"A table whose rows are split into {parts} shards cannot have {len(ids)} rows. "
            f"Give it a multiple of {parts} rows."
        )
    return _rebuilt(_select, table, ids, new)


@jax.jit
def _select(table: Array, ids: Array, new: Array) -> Array:
    new = jnp.broadcast_to(new.astype(table.dtype), (len(ids), *table.shape[1:]))
    if not len(table):
        return new
    return jnp.where(along_rows(ids < 0, new), new, table.at[ids].get(mode="clip"))


def _row_shards(table: Array) -> int:
    """Returns the number of shards into which a table's first axis is split."""
    if not (mesh := mesh_of(table)):
        return 1
    return math.prod(mesh.shape[axis] for axis in Layout.of(sharding_of(table).spec).along(0))


def _rebuilt(build: Callable[..., Array], table: Array, *operands: Array) -> Array:
    """Returns `build(table, *operands)`, which may have another length, sharded as the table is."""
    if not (mesh := mesh_of(table)):
        return on_huge_pages(build(table, *operands))
    typed = jax.typeof(table).sharding
    on_shards = jax.sharding.auto_axes(build, out_sharding=typed) if mesh.explicit_axes else build
    placed = None if is_traced(table) else sharding_of(table)
    return on_huge_pages(jax.jit(on_shards, out_shardings=placed)(table, *operands))


def shard_like(table: Array, x: Array, dims: int) -> Array:
    """Returns `x` with its first `dims` dimensions sharded as the table's are, also while tracing."""
    mesh = mesh_of(table)
    if not mesh or not dims:
        return x
    table = lax.stop_gradient(table)
    with use_mesh_of(table):
        placed = map_shards(_second, mesh, [table, x], [table.ndim, dims], [1], ())[1][0]
        # Outside jax.set_mesh, jit learns which devices are meant only if the result uses the table.
        return placed if mesh.auto_axes else lax.optimization_barrier((table, placed))[1]


def _second(_: Layout, tables: list[Array], __: Tree) -> tuple[None, list[Array]]:
    return None, tables[1:]
