"""Implements `freeze_rows`, which keeps chosen rows of a table out of training.

Zeroing a row's gradient does not freeze the row, since momentum and weight decay still move it.
What does freeze it depends on the gradient and on the optimizer.

**Sparse gradients.** A `SparseRows` gradient lists row ids and their values, and optimizers leave
unlisted rows and their state alone. So it is enough to replace the ids of frozen rows by -1, which
means padding.

**Dense gradients.** A dense step updates every row, and may mix rows through a norm. So the
optimizer is given zero gradients, zero weights and initial state for the frozen rows. Afterwards
their old state is put back, and their updates are cleared.

**`MultiSteps`** may hold gradients from before a row was frozen. Those are dropped.

In all these cases the state is just that of the wrapped optimizer, so a run can change the frozen rows
at any step and carry on with the same state.

**`exact_adamw`** is the exception. It postpones the decay and momentum steps of unlisted rows. Its
state has, for each row, a *record* of those pending steps, and `catch_up(params, state)` applies them.
`catch_up` is not given the optimizer, so only the state can tell it which rows are frozen. Their
records are therefore marked as *paused*.

Marking is a pass over every record, which is too slow for each step. It is needed only when the set
of frozen rows changes. To detect that, a state with paused rows is wrapped as
`{"frozen_rows_<digest>": state}`, where the digest is a hash of the frozen rows' ids. A dict's keys
are static under jit, so `update` compares the old and new keys while it is traced, and compiles the
pass only into a step that finds a different key. With no frozen rows there is no wrapper.
"""

import dataclasses
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath

from .. import _backend
from .._backend import along_rows
from .._compat import is_traced
from .._masks import tree_for
from .._optim.core.pending import FROZEN_KEY, states_with_pending_steps
from .._optim.core.row_state import FreshState, row_state
from .._optim.core.transform import SparseTransformation, with_checks
from .._optim.core.trees import is_leaf, shape_of
from .._optim.lift import lift_if_needed
from .._optim.lift.update import accumulates
from .._optim.multi_steps import without_frozen
from .._rows import SparseRows, is_sparse
from .._types import Params, State, Tree, TreeDef, Updates
from .leaves import ChosenTable, chosen_tables

# The tables that the user named, by position among the parameters' leaves. The field `given` holds
# the user's *flags* for a table: one boolean for each row, which is true if the row is frozen.
Tables = dict[int, ChosenTable]


def freeze_rows(tx: optax.GradientTransformation, frozen: Tree) -> SparseTransformation:
    """Wraps a transformation so that some rows do not train.

    The frozen rows and their optimizer state stay bit for bit the same, and count towards no norm.
    Wrap the whole chain, since clipping outside the wrapper would still count their gradients. With
    sparse gradients, a step's cost still follows the batch and not the table. To change which rows
    are frozen, wrap `tx` again and carry on with the same state.

    Args:
        tx: The transformation. A stock optax one is wrapped in `lift`, to take sparse gradients.
        frozen: A tree like the parameters, or a function of the parameters that returns one. At a
            table it has one boolean for each index of the first axis, true for a frozen row.
            Elsewhere it has `None`.

    Returns:
        The wrapped transformation.

    >>> tx, table = jaxsparse.freeze_rows(jaxsparse.sgd(1.0), jnp.array([True, False])), jnp.ones(2)
    >>> grad = jaxsparse.SparseRows([0, 1], [1.0, 1.0], (2,))
    >>> jaxsparse.apply_gradients(tx, grad, tx.init(table), table)[0].tolist()
    [1.0, 0.0]
    """
    if not hasattr(tx, "update"):
        raise TypeError(
            f"tx is a {type(tx).__name__}, not a transformation. The order is freeze_rows(tx, frozen)."
        )
    inner = lift_if_needed(tx)

    def init(params: Params) -> State:
        # `row_state` traces `init` with other table lengths, to see which state arrays change size
        # with each table. So the number of flags cannot be checked here, and `update` checks it.
        tables, state = _flags(frozen, params), inner.init(params)
        key = _key_for(tables, state)
        return {key: _paused(inner, params, state, tables)} if key else state

    def update(
        updates: Updates, state: State, params: Params = None, **extra: object
    ) -> tuple[Updates, State]:
        tables = _flags(frozen, updates if params is None else params)
        for table in tables.values():
            if len(table.given) != table.shape[0]:
                raise ValueError(
                    f"{table.name} has {len(table.given)} flags, but its table has {table.shape[0]} "
                    "rows. Give one for each row, and call freeze_rows again when the table grows."
                )
        # A different key means that the records were paused for a different set of frozen rows.
        old_key, state = next(iter(state.items())) if _is_keyed(state) else (None, state)
        if (key := _key_for(tables, state)) != old_key:
            state = _paused(inner, params, state, tables)
        updates, state = _step(inner, tables, updates, state, params, extra)
        return updates, {key: state} if key else state

    return with_checks(init, update, inner.must_be_last)


def _flags(frozen: Tree, params: Params) -> Tables:
    """Resolves the user's `frozen` argument to a boolean vector for each table that it names."""
    # `_key_for` needs concrete flags. Evaluating at trace time keeps flags such as
    # `jnp.arange(len(table)) < 8` concrete under jit.
    with _backend.without_mesh(), jax.ensure_compile_time_eval():
        tables = chosen_tables(params, tree_for(frozen, params), "frozen")
        tables = {i: x._replace(given=jnp.asarray(x.given)) for i, x in tables.items()}
    for table in tables.values():
        if table.given.dtype != bool or table.given.ndim != 1:
            raise TypeError(
                f"{table.name} is {table.given.dtype}{list(table.given.shape)}, but must be "
                f"bool[{table.shape[0]}]: true for each frozen row. For ids, pass "
                f"np.isin(np.arange({table.shape[0]}), ids)."
            )
    return tables


def _step(
    tx: SparseTransformation,
    tables: Tables,
    grads: Updates,
    state: State,
    params: Params,
    extra: dict[str, object],
) -> tuple[Updates, State]:
    """Runs `tx.update` so that the frozen rows get no update and keep their state."""
    flags = {table.path: table.given for table in tables.values()}
    sparse = {path for path, x in jax.tree.leaves_with_path(grads, is_leaf=is_leaf) if is_sparse(x)}
    dense = {i: table for i, table in tables.items() if table.path not in sparse}
    grads = _masked(grads, flags, 0.0)
    if flags and accumulates(state):
        template = _like_params(grads) if params is None else params
        state = without_frozen(state, jax.eval_shape(lambda: tx.init(template)), flags, template)
    if not dense:
        return tx.update(grads, state, params, **extra)

    # A dense step updates every row. Give frozen rows zero weights and fresh state for the step, so
    # that they add to no norm, then restore their state.
    flags = {table.path: table.given for table in dense.values()}
    params = _masked(params, flags, 0.0)
    template = _like_params(grads) if params is None else params
    arrays, fresh = row_state(tx, template, state, dense), FreshState(tx, template)
    structure: TreeDef
    pairs, structure = jax.tree.flatten_with_path(state)
    step_state = [leaf for _, leaf in pairs]
    for array in arrays:
        frozen = dense[array.table].given
        new = fresh.at(array, (jnp.arange(len(frozen)),))
        step_state[array.place] = _where(frozen, new, step_state[array.place])
    updates, state = tx.update(grads, structure.unflatten(step_state), params, **extra)
    by_path = {pairs[array.place][0]: array for array in arrays}

    def restored(path: KeyPath, new: Array) -> Array:
        if (array := by_path.get(path)) is None:
            return new
        old = pairs[array.place][1]
        if new is step_state[array.place]:  # The optimizer returned this array untouched.
            return old
        return _where(dense[array.table].given, old, new)

    # The update that changes no bit is -0.0, since adding 0.0 would turn a weight of -0.0 into 0.0.
    return _masked(updates, flags, -0.0), jax.tree.map_with_path(restored, state)


def _like_params(grads: Updates) -> Params:
    """Returns zeros that stand in for the parameters in a call of `tx.init`."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), grads, is_leaf=is_sparse)


def _masked(tree: Tree, flags: dict[KeyPath, Array], value: float) -> Tree:
    """Returns `tree` with frozen rows set to `value` in dense leaves, and dropped from sparse ones."""

    def masked(path: KeyPath, leaf: Any) -> Any:
        if leaf is None or path not in flags:
            return leaf
        if shape_of(leaf)[:1] != flags[path].shape:
            return leaf  # The wrapped transformation reports this mismatch of shapes.
        if not is_sparse(leaf):
            return _where(flags[path], value, leaf)
        entries = leaf._cheapest_entries()  # These need not be summed by row yet.
        # An id may be a flat index into several leading axes, while the flags cover the first alone.
        rows = entries.ids // max(math.prod(leaf.shape[1 : leaf._sparse_ndim]), 1)
        ids = jnp.where(_backend.take(flags[path], (rows,)), -1, entries.ids)
        # `summed` promises that padding comes last, which the new padding does not.
        return SparseRows._from_entries(
            dataclasses.replace(entries, ids=ids, summed=False), leaf.shape
        )

    return jax.tree.map_with_path(masked, tree, is_leaf=is_leaf)


def _where(flags: Array, frozen: Array | float, others: Array) -> Array:
    """Selects `frozen` in the rows whose flag is true, and `others` in the rest."""
    return _backend.where(along_rows(flags, others), jnp.asarray(frozen, others.dtype), others)


def _is_keyed(node: object) -> bool:
    """Returns whether `node` is the dict that wraps a state with paused rows."""
    return isinstance(node, dict) and any(str(key).startswith(FROZEN_KEY) for key in node)


def _key_for(tables: Tables, state: State) -> str | None:
    """Returns the key under which to wrap `state`, or `None` if it has no records to pause.

    Checkpoints hold the key, so the digest must not change between releases. It covers the ids of
    the frozen rows and not the tables' lengths, so appending unfrozen rows keeps the key.
    """
    if any(map(_is_keyed, jax.tree.leaves(state, is_leaf=_is_keyed))):
        raise ValueError(
            "exact_adamw is inside two calls of freeze_rows. Join their flags with |, and call it once."
        )
    if not states_with_pending_steps(state):
        return None
    if is_traced([table.given for table in tables.values()]):
        raise TypeError(
            "With exact_adamw, the frozen rows cannot be traced: freezing one rewrites its record. "
            "Make the flags outside jit, and let the step close over the transformation."
        )
    rows = [(i, row) for i, x in tables.items() if (row := np.flatnonzero(x.given)).size]
    data = b"".join(np.r_[i, len(row), row].astype("<i8").tobytes() for i, row in rows)
    return FROZEN_KEY + hashlib.blake2b(data, digest_size=8).hexdigest() if rows else None


def _paused(tx: SparseTransformation, params: Params, state: State, tables: Tables) -> State:
    """Returns `state` with the records of frozen rows paused, and all other records resumed."""
    if params is None:
        raise ValueError("exact_adamw reads the parameters: tx.update(grads, state, params).")
    # Every parameter is visited, since a table that has no flags may hold rows to resume.
    with_rows = [i for i, x in enumerate(jax.tree.leaves(params, is_leaf=is_leaf)) if shape_of(x)]
    structure: TreeDef
    leaves, structure = jax.tree.flatten(state)
    for array in row_state(tx, params, state, with_rows):
        if array.records_of:  # This is the state that owns the array, if the array holds records.
            records = leaves[array.place]
            # The flags are rebuilt from ids, so that they are as long as the records even while `init`
            # is traced with other table lengths.
            frozen = np.flatnonzero(tables[array.table].given if array.table in tables else False)
            flags = along_rows(jnp.asarray(np.isin(np.arange(len(records)), frozen)), records)
            leaves[array.place] = array.records_of.pause_rows(records, flags)
    return structure.unflatten(leaves)
