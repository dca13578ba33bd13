"""Gives rows fresh optimizer state, when they are reused for a new id or appended to a table."""

import jax
import jax.numpy as jnp
import optax

from .. import _backend
from .._backend import Overwrite
from .._masks import spread
from .._optim.core.row_state import FreshState, row_state
from .._optim.core.trees import is_leaf
from .._optim.multi_steps import without_pending
from .._rows.indices import count_rows, ravel, stacked, unravel
from .._rows.row_masks import as_mask, ids_of_mask
from .._types import Params, State, Tree, TreeDef
from .leaves import check_order, chosen_tables, rows_of_values


def reset_rows(
    tx: optax.GradientTransformation, params: Params, state: State, rows: Tree, values: Tree = None
) -> tuple[Params, State]:
    """Gives some rows the optimizer state of a new row, and optionally new values.

    State that all rows share, such as Adam's `count`, is kept. Anything that was still to be
    applied to a reset row is dropped: its accumulated gradients under `MultiSteps`, and its pending
    steps under `exact_adamw`.

    Args:
        tx: The transformation.
        params: The parameters.
        state: The state of `tx`.
        rows: The rows to reset, as a tree like `params`. At a table it has an array of ids, a
            tuple of arrays for several sparse dimensions, or a boolean mask. Elsewhere it has
            `None`. Ids may repeat, and -1 is padding. A traced mask costs time for every row.
        values: The rows' new values, as a tree like `params` or a prefix of one, such as a single
            number. Each entry must broadcast to `table[ids]`. `None` keeps the present values. A
            repeated id gets one of the values given for it. With a mask, an entry may have the whole
            table's shape, and under jit it must broadcast to that shape.

    Returns:
        The new `(params, state)`. Under jit with donation, both change in place.

    >>> tx, table = jaxsparse.adagrad(1.0, initial_accumulator_value=0.0), jnp.ones(2)
    >>> table, state = jaxsparse.apply_gradients(tx, jnp.full(2, 3.0), tx.init(table), table)
    >>> table, state = jaxsparse.reset_rows(tx, table, state, jnp.array([1]), 5.0)
    >>> table[1].item(), state[0].sum_of_squares.tolist()
    (5.0, [9.0, 0.0])
    """
    check_order("reset_rows(tx, params, state, rows, values)", tx)
    tables = chosen_tables(params, rows, "rows")
    arrays = row_state(tx, params, state, tables)
    structure: TreeDef
    weights, structure = jax.tree.flatten(params, is_leaf=is_leaf)
    new_values, ids, columns = spread(values, params, is_leaf, "values", prefix=True), {}, {}
    with _backend.use_mesh_of(params, state, rows):
        for i, table in tables.items():
            chosen = table.given
            if (mask := as_mask(chosen, table.shape, table.name)) is not None:
                shape = getattr(new_values[i], "shape", None)
                chosen = ids_of_mask(mask, padded=shape == table.shape)
            indices = stacked(chosen, table.shape, table.name)
            *batch, k = indices.shape
            if k > max(len(table.shape) - 1, 1):
                raise ValueError(
                    f"{table.name} names single entries, but only whole rows can be reset. Leave out "
                    "its last array of ids."
                )
            ids[i] = ravel(indices.reshape(-1, k), table.shape[:k])
            columns[i] = tuple(unravel(ids[i], table.shape[:k]).T)
            state = without_pending(state, table.path, ids[i], table.shape, k)
            if new_values[i] is not None:
                weight = jnp.asarray(weights[i])
                given = rows_of_values(new_values[i], tuple(batch), table, k).astype(weight.dtype)
                weights[i] = _backend.overwrite(Overwrite(weight, ids[i], given))
        params = structure.unflatten(weights)
        leaves, structure = jax.tree.flatten(state)
        fresh = FreshState(tx, params)
        for array in arrays:
            old, at = jnp.asarray(leaves[array.place]), columns[array.table]
            if old.shape[: len(at)] != tables[array.table].shape[: len(at)]:
                raise ValueError(
                    f"The state at {jax.tree_util.keystr(array.path)} is shared by the rows that "
                    f"{tables[array.table].name} tells apart. Give ids for the first axis alone."
                )
            if array.records_of:
                new = array.records_of.reset_rows(_backend.take(old, at))
            else:
                new = fresh.at(array, at).astype(old.dtype)
            leaves[array.place] = _backend.overwrite(Overwrite(old, ids[array.table], new))
    return params, structure.unflatten(leaves)


def grow(
    tx: optax.GradientTransformation, params: Params, state: State, new_rows: Tree
) -> tuple[Params, State]:
    """Appends rows to tables. The old rows keep their optimizer state, and new rows get fresh state.

    Growing copies the tables and makes the training step compile again, so grow rarely and in large
    increments.

    Args:
        tx: The transformation.
        params: The parameters.
        state: The state of `tx`.
        new_rows: A tree like `params`. At each table that grows it has the new rows' values, of
            shape `[count, *table.shape[1:]]`, and elsewhere it has `None`. A sharded table stays
            sharded, so its new length must divide evenly among the shards.

    Returns:
        The new `(params, state)`.

    >>> tx, table = jaxsparse.adam(0.1), jnp.zeros((10, 4))
    >>> table, state = jaxsparse.grow(tx, table, tx.init(table), jnp.ones((2, 4)))
    >>> table.shape, state[0].mu.shape
    ((12, 4), (12, 4))
    """
    check_order("grow(tx, params, state, new_rows)", tx)
    tables = chosen_tables(params, new_rows, "new_rows")
    arrays = row_state(tx, params, state, tables)
    structure: TreeDef
    weights, structure = jax.tree.flatten(params, is_leaf=is_leaf)
    for i, table in tables.items():
        added = jnp.asarray(table.given)
        if added.ndim == 0 or added.shape[1:] != table.shape[1:]:
            raise ValueError(
                f"{table.name} has shape {added.shape}, but its table has shape {table.shape}. "
                f"Pass the new rows' values, in shape {('count', *table.shape[1:])}."
            )
        count_rows([table.shape[0] + len(added)])  # Raises if an int32 cannot number the rows.
        weights[i] = _backend.appended(weights[i], added, len(added))
    params = structure.unflatten(weights)
    leaves, structure = jax.tree.flatten(state)
    fresh = FreshState(tx, params)
    for array in arrays:
        old = jnp.asarray(leaves[array.place])
        ids = jnp.arange(len(old), len(weights[array.table]), dtype=jnp.int32)
        new = fresh.at(array, (ids,))
        if array.records_of:
            old, new = array.records_of.grow_rows(old, new)
        leaves[array.place] = _backend.appended(old, new, len(ids))
    state = structure.unflatten(leaves)
    # An optimizer that chooses its state by a table's size may need different state for the larger
    # table. This call raises if it does.
    row_state(tx, params, state, ())
    return params, state
