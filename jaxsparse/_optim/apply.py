"""Adding updates to parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCOO

from .. import _backend
from .._rows import is_sparse
from .._rows.bcoo import with_data
from .trees import Gradients, Tree, shape_of


def apply_updates(params: Tree, updates: Tree, *, key: Array | None = None) -> Tree:
    """Adds updates to parameters, which keep their dtypes and are rounded once.

    Unlike in `optax.apply_updates`, an update of `None` leaves its parameter alone.

    Args:
        params: A tree of arrays.
        updates: The same tree, of dense arrays, `SparseRows` and `None`.
        key: A random key, new at every step. With one, float16 and bfloat16 leaves are rounded
            stochastically, so that updates too small to show in one step still add up.

    >>> updates = [jaxsparse.SparseRows([1], [2.0], (2,)), None]
    >>> [p.tolist() for p in jaxsparse.apply_updates([jnp.ones(2), jnp.ones(1)], updates)]
    [[1.0, 3.0], [1.0]]
    """
    # As in optax, a parameter that is None stays so, whatever its update.
    changes = Gradients(_without_absent(params, updates))
    leaves = changes.align(params, "parameter")
    seeds = None if key is None else jax.random.bits(key, (len(leaves), 2), jnp.uint32)
    for i, update in enumerate(changes.leaves):
        if update is None:
            continue
        if shape_of(update) != ():
            changes.check_shape(i, shape_of(leaves[i]), "parameter")
        leaves[i] = add_update(leaves[i], update, None if seeds is None else seeds[i])
    return changes.unflatten(leaves)


def add_update(param: Any, update: Any, seed: Array | None) -> Any:
    if isinstance(param, BCOO):
        return with_data(param, add_update(param.data, update, seed))
    param = jnp.asarray(param)
    if is_sparse(update):
        return _backend.add_rows(param, update._unfinished(), seed)
    return _backend.round_to(param.dtype, _backend.widened(param) + _backend.widened(update), seed)


def _without_absent(params: Tree, updates: Tree) -> Tree:
    if all(p is not None for p in jax.tree.leaves(params, is_leaf=lambda p: p is None)):
        return updates
    try:
        return jax.tree.map(
            lambda p, u: None if p is None else u,
            params,
            updates,
            is_leaf=lambda p: p is None or isinstance(p, BCOO),
        )
    except ValueError:
        return updates  # The trees differ in some other way, which the caller goes on to name.
