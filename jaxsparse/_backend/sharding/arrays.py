"""Builds and indexes arrays so that they stay sharded as their table is."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from ..._compat import is_traced
from ..._types import Tree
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
    table, mesh = jnp.asarray(table), mesh_of(table)

    def join(table: Array, rows: Array) -> Array:
        added = jnp.broadcast_to(rows.astype(table.dtype), (count, *table.shape[1:]))
        return jnp.concatenate([table, added])

    if not mesh:
        return on_huge_pages(join(table, rows))
    sharding = sharding_of(table)
    parts = math.prod(mesh.shape[axis] for axis in Layout.of(sharding.spec).along(0))
    if count % parts:
        raise ValueError(
            f"A table whose rows are split into {parts} shards cannot grow by {count}. "
            f"Add a multiple of {parts} rows."
        )
    typed = jax.typeof(table).sharding
    on_shards = jax.sharding.auto_axes(join, out_sharding=typed) if mesh.explicit_axes else join
    placed = None if is_traced(table) else sharding
    return on_huge_pages(jax.jit(on_shards, out_shardings=placed)(table, rows))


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
