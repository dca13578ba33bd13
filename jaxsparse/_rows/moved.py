"""Entries that come back from a pytree's leaves, where anything may have moved them.

`all_to_all`, or a `jax.tree.map` that rolls or splices, keeps the leaves' shapes and dtypes, yet can
put padding before a row or list a row twice. Only the ids show that, so they are checked as the
program runs. That costs a pass, where summing every time would cost a sort.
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
    """Summed entries of the same shapes and dtypes, for ids from 0 to the row count."""
    if len(entries.ids) < 2:
        return _as_they_are(entries)
    intact = _in_order(entries.ids, entries.table_rows)
    if not is_traced(intact):
        return _as_they_are(entries) if intact else _summed(entries)
    with _backend.use_mesh_of(entries):
        entries = varying_alike(jax.tree.map(_backend.replicated, entries))
        return lax.cond(intact, _as_they_are, _summed, entries)


@jax.jit
def _in_order(ids: Array, table_rows: int) -> Array:
    ids = _backend.replicated(ids)
    return jnp.all((ids[1:] > ids[:-1]) | (ids[1:] == table_rows))


def _as_they_are(entries: Entries) -> Entries:
    return dataclasses.replace(entries, summed=True)


def _summed(entries: Entries) -> Entries:
    summed = _backend.coalesce(entries)
    return dataclasses.replace(summed, values=summed.values.astype(entries.values.dtype))
