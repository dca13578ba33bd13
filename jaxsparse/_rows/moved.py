"""Restores the order of entries that are rebuilt from the pytree leaves of a `SparseRows`.

A `SparseRows` lists each row once, in increasing order, with padding last. Code that moves its
leaves, such as `all_to_all` or a `jax.tree.map` that rolls or splices them, can put padding before
a row or list a row twice. The shapes and dtypes stay the same, so only the ids show the damage, and
they must be checked at run time. The check is one pass over the ids, whereas summing the entries
again every time would take a sort.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _backend
from .._backend import Entries
from .._backend.mesh import varying_alike
from .._compat import is_traced


def summed_again(entries: Entries) -> Entries:
    """Returns `entries` as summed entries, sorting and summing them only if the ids are out of order.

    Args:
        entries: Entries that are not factored, with ids from 0 to the row count, which marks
            padding.

    Returns:
        Summed entries with the same shapes and dtypes.
    """
    if len(entries.ids) < 2:
        return _marked_summed(entries)
    intact = _in_order(entries.ids, entries.table_rows)
    if not is_traced(intact):
        return _marked_summed(entries) if intact else _summed(entries)
    with _backend.use_mesh_of(entries):
        entries = varying_alike(jax.tree.map(_backend.replicated, entries))
        # XLA avoids a copy only if the branch that passes its operand on is the one for false.
        return lax.cond(~intact, _summed, _marked_summed, entries)


@jax.jit
def _in_order(ids: Array, table_rows: int) -> Array:
    """Returns whether `ids` increase strictly until the padding starts."""
    ids = _backend.replicated(ids)
    return jnp.all((ids[1:] > ids[:-1]) | (ids[1:] == table_rows))


def _marked_summed(entries: Entries) -> Entries:
    return dataclasses.replace(entries, summed=True)


def _summed(entries: Entries) -> Entries:
    """Sums `entries` but keeps their dtype, since both branches of the `cond` must agree on it."""
    summed = _backend.coalesce(entries)
    return dataclasses.replace(summed, values=summed.values.astype(entries.values.dtype))
