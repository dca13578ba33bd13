"""Sums across devices, for trees that hold SparseRows."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._backend import Entries
from .._types import Tree
from .bcoo import is_bcoo, with_data
from .sparse_rows import SparseRows, is_sparse


def psum(tree: Tree, axis_name: Hashable) -> Tree:
    """`jax.lax.psum`, in which `SparseRows` exchange only their listed rows.

    The result touches every row that any device touches, and has the same bits on each. Inside a
    default `shard_map`, the gradient of a replicated table is summed already, as it is in JAX.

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
        own = x._entries()
        ids, values = gathered(own.ids, axis_name), gathered(own.values, axis_name)
        return SparseRows._from_entries(Entries(ids, values, own.table_rows, summed=False), x.shape)

    return jax.tree.map(total, tree, is_leaf=_is_matrix)


def pmean(tree: Tree, axis_name: Hashable) -> Tree:
    """`psum`, divided by the number of devices.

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
    """Every device's `x`, end to end, typed as the same on all of them."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if x.size == 0:
        return jnp.zeros(x.shape, x.dtype)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    for name in names:
        x = lax.all_gather(x, name, tiled=True, to="invarying" if name in manual else "varying")
    return x


def _is_matrix(x: object) -> bool:
    return is_sparse(x) or is_bcoo(x)
