"""Sums and averages trees that hold `SparseRows` across devices."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._backend import Entries
from .._compat import varying_axes
from .._types import Tree
from .bcoo import is_bcoo, with_data
from .sparse_rows import SparseRows, is_sparse


def psum(tree: Tree, axis_name: Hashable) -> Tree:
    """Sums a tree across devices like `jax.lax.psum`, exchanging only the listed rows of `SparseRows`.

    Inside `shard_map` with its default settings, the gradient of a replicated table is already
    summed, as it is in plain JAX, and needs no `psum`.

    Args:
        tree: A tree of arrays, `SparseRows` and BCOO matrices. A BCOO must have the same indices on
            every device.
        axis_name: The mapped axis to sum over, or a tuple of such axes.

    Returns:
        The tree of sums. A sparse sum lists every row that any device lists, and has the same bits
        on every device.

    >>> def total(row):
    ...     return jaxsparse.psum(jaxsparse.SparseRows(row, jnp.ones(1), (3,)), "i").to_dense()
    >>> jax.vmap(total, axis_name="i", out_axes=None)(jnp.array([[0], [2], [2]])).tolist()
    [1.0, 0.0, 2.0]
    """

    def total(x: Tree) -> Tree:
        if is_bcoo(x):
            return with_data(x, lax.psum(x.data, axis_name))
        if not is_sparse(x):
            return lax.psum(x, axis_name)
        local = x._entries()
        ids, values = gathered(local.ids, axis_name), gathered(local.values, axis_name)
        combined = Entries(ids, values, local.table_rows, summed=False)
        return SparseRows._from_entries(combined, x.shape)

    return jax.tree.map(total, tree, is_leaf=_is_matrix)


def pmean(tree: Tree, axis_name: Hashable) -> Tree:
    """Averages a tree across devices like `jax.lax.pmean`, exchanging rows as `psum` does.

    Args:
        tree: A tree of arrays, `SparseRows` and BCOO matrices.
        axis_name: The mapped axis to average over, or a tuple of such axes.

    Returns:
        The result of `psum`, divided by the number of devices along `axis_name`.

    >>> def mean(row):
    ...     return jaxsparse.pmean(jaxsparse.SparseRows(row, jnp.ones(1), (2,)), "i").to_dense()
    >>> jax.vmap(mean, axis_name="i", out_axes=None)(jnp.array([[0], [1]])).tolist()
    [0.5, 0.5]
    """
    count = lax.psum(1, axis_name)

    def mean(x: Tree) -> Tree:
        return with_data(x, x.data / count) if is_bcoo(x) else x / count

    return jax.tree.map(mean, psum(tree, axis_name), is_leaf=_is_matrix)


def gathered(x: Array, axis_name: Hashable) -> Array:
    """Concatenates every device's copy of an array.

    Args:
        x: This device's array.
        axis_name: The mapped axis to gather over, or a tuple of such axes.

    Returns:
        The arrays joined along their first axis. Inside `shard_map` the result is typed as
        replicated over `axis_name`, as that of `jax.lax.psum` is.
    """
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if x.size == 0:
        return jnp.zeros(x.shape, x.dtype)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    for name in names:
        # Ids that are the same on every device still go with each device's own values.
        if name in manual and name not in varying_axes(x):
            x = lax.pcast(x, name, to="varying")
        x = lax.all_gather(x, name, tiled=True, to="invarying" if name in manual else "varying")
    return x


def _is_matrix(x: object) -> bool:
    return is_sparse(x) or is_bcoo(x)
