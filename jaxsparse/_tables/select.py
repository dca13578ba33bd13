"""Implements `select_rows`, which prunes, clones and reorders rows together with their state."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath

from .. import _backend
from .._compat import is_traced
from .._masks import spread
from .._optim.core.pending import FROZEN_KEY
from .._optim.core.row_state import FreshState, row_state
from .._optim.core.trees import is_leaf
from .._optim.multi_steps import MultiStepsState
from .._rows.indices import as_integers, check_range, count_rows, narrow
from .._rows.row_masks import as_mask
from .._types import Params, State, Tree, TreeDef
from .leaves import ChosenTable, check_order, chosen_tables, rows_of_values
from .tracking.changes import paths_of_marks


def select_rows(
    tx: optax.GradientTransformation, params: Params, state: State, rows: Tree, values: Tree = 0.0
) -> tuple[Params, State]:
    """Builds tables whose row i is the old row `rows[i]`, with that row's optimizer state.

    A row that is left out is dropped, a row that is repeated is cloned, and -1 gives a new row with
    fresh state. Like `grow`, this copies the tables, and a new length makes the training step
    compile again.

    A gradient that is waiting in `MultiSteps` follows its row, but has no room to be cloned. Cloning
    such a row raises an error, or under jit leaves the gradient to the first copy. The flags of
    `freeze_rows` do not follow their rows, so wrap the transformation again.

    Args:
        tx: The transformation.
        params: The parameters.
        state: The state of `tx`.
        rows: A tree like `params`. At a table it has a vector of ids along the first axis, or,
            outside jit, a boolean mask of the rows to keep. Elsewhere it has `None`. A sharded table
            stays sharded, so its new length must divide evenly among the shards.
        values: The new rows' values, as a tree like `params` or a prefix of one, such as a single
            number. Each entry must broadcast to the new table, and is read only where the id is -1.
            `None` stands for zero.

    Returns:
        The new `(params, state)`.

    >>> tx, table = jaxsparse.adagrad(0.0, initial_accumulator_value=0.0), jnp.arange(3.0)
    >>> table, state = jaxsparse.apply_gradients(tx, table, tx.init(table), table)
    >>> table, state = jaxsparse.select_rows(tx, table, state, jnp.array([2, 2, -1, 1]), 9.0)
    >>> table.tolist(), state[0].sum_of_squares.tolist()
    ([2.0, 2.0, 9.0, 1.0], [4.0, 4.0, 0.0, 1.0])
    """
    check_order("select_rows(tx, params, state, rows, values)", tx)
    tables = chosen_tables(params, rows, "rows")
    arrays = row_state(tx, params, state, tables)
    structure: TreeDef
    weights, structure = jax.tree.flatten(params, is_leaf=is_leaf)
    new_values, ids = spread(values, params, is_leaf, "values", prefix=True), {}
    with _backend.use_mesh_of(params, state, rows):
        for i, table in tables.items():
            ids[i] = _old_rows(table)
            given = 0 if new_values[i] is None else new_values[i]
            new = rows_of_values(given, ids[i].shape, table, 1)
            weights[i] = _backend.selected(weights[i], ids[i], new)
            state = _with_waiting_gradients_moved(state, table, ids[i])
        params = structure.unflatten(weights)
        leaves, structure = jax.tree.flatten(state)
        fresh, marks = FreshState(tx, params), paths_of_marks(state)
        for array in arrays:
            old, at = jnp.asarray(leaves[array.place]), ids[array.table]
            positions = jnp.arange(len(at), dtype=jnp.int32)
            new = fresh.at(array, (positions,))
            if array.path in marks:  # For `track_changes`, a row that moves is a new row.
                at = jnp.where(at == positions, at, -1)
            if array.records_of:
                old, new = array.records_of.grow_rows(old, new)
            leaves[array.place] = _backend.selected(old, at, new)
    state = structure.unflatten(leaves)
    # This raises if an optimizer that chooses its state by a table's size needs other state.
    row_state(tx, params, state, ())
    return params, _with_pauses_outdated(state) if tables else state


def _old_rows(table: ChosenTable) -> Array:
    """Returns as int32 the old row that each new row comes from, or -1 for a row that is new."""
    length, mask = table.shape[0], as_mask(table.given, table.shape, table.name)
    if is_traced(mask):
        raise TypeError(
            f"{table.name} is a traced mask, so the table's new length is unknown. Pass ids, or "
            "call select_rows outside jit."
        )
    ids = as_integers(table.given, table.name) if mask is None else mask
    if ids.ndim != 1:
        raise ValueError(
            f"{table.name} has shape {ids.shape}, but must be a vector with one id for each new row."
        )
    ids = _backend.replicated(ids) if mask is None else np.flatnonzero(mask)
    count_rows([len(ids)])  # Raises if an int32 cannot number the rows.
    if not is_traced(ids):
        check_range(np.asarray(ids), length, table.name, highest=length - 1)
        return jnp.asarray(np.asarray(ids, np.int32))
    narrowed = narrow(jnp.asarray(ids), length)
    return jnp.where((narrowed >= 0) & (narrowed < length), narrowed, -1)


def _with_waiting_gradients_moved(state: State, table: ChosenTable, rows: Array) -> State:
    """Renumbers the sparse gradients that every `MultiSteps` in `state` holds for one table."""
    # The accumulated ids number the runs of the last axis, of which a row may have several.
    length, runs = table.shape[0], math.prod(table.shape[1:-1])

    def moved(node: State) -> State:
        if not isinstance(node, MultiStepsState):
            return node

        def renumbered(path: KeyPath, ids: Array) -> Array:
            if path != table.path or not ids.ndim:
                return ids
            old, run = jnp.divmod(ids, runs)
            if not is_traced(old, rows, node.mini_step):
                _check_not_cloned(np.asarray(old)[: int(node.mini_step)], np.asarray(rows), table)
            # The extra last entry serves the padding, and `len(rows)` marks a row that is dropped.
            first_copy = jnp.full(length + 1, len(rows), jnp.int32)
            first_copy = first_copy.at[rows].min(jnp.arange(len(rows), dtype=jnp.int32))
            new = _backend.take(first_copy, (old,))
            return jnp.where((old >= 0) & (old < length) & (new < len(rows)), new * runs + run, -1)

        return node._replace(
            inner_opt_state=_with_waiting_gradients_moved(node.inner_opt_state, table, rows),
            acc_ids=jax.tree.map_with_path(renumbered, node.acc_ids),
        )

    return jax.tree.map(moved, state, is_leaf=lambda node: isinstance(node, MultiStepsState))


def _check_not_cloned(waiting: np.ndarray, rows: np.ndarray, table: ChosenTable) -> None:
    """Raises if `rows` repeats one of the rows `waiting`."""
    found, counts = np.unique(rows[(rows >= 0) & np.isin(rows, waiting)], return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"{table.name} clones row {found[counts.argmax()]}, whose gradient is waiting in "
            "MultiSteps and cannot be cloned. Select rows right after a step, when "
            "tx.has_updated(state) is true."
        )


def _with_pauses_outdated(state: State) -> State:
    """Makes `freeze_rows` choose the paused rows of `exact_adamw` afresh, in its next step.

    Paused records move with their rows, so the key that says which rows are paused would be wrong.
    The replacement is a key that no set of frozen rows has.
    """

    def is_keyed(node: object) -> bool:
        return isinstance(node, dict) and any(str(key).startswith(FROZEN_KEY) for key in node)

    def renamed(node: State) -> State:
        return {f"{FROZEN_KEY}moved": x for x in node.values()} if is_keyed(node) else node

    return jax.tree.map(renamed, state, is_leaf=is_keyed)
