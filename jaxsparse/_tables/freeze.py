"""Keeping some rows of a table out of training.

The state is the inner transformation's own, so a run can freeze and thaw rows as it goes. Exact AdamW
is the exception. `catch_up` sees no transformation, so the records of frozen rows say that they are
paused. Its state is then held in a dict, under a key that is a digest of the frozen rows. A step that
finds another key, or none, knows while it is traced that the records must be marked anew.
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
from .._rows import SparseRows, is_sparse
from .._types import Params, State, Tree, TreeDef, Updates
from .leaves import Chosen, chosen_tables

Tables = dict[int, Chosen]  # `given` is each one's flags.


def freeze_rows(tx: optax.GradientTransformation, frozen: Tree) -> SparseTransformation:
    """`tx`, except that the frozen rows and their state keep every bit, and count in no norm.

    Wrap the whole chain, since clipping that is outside would count them. Under sparse gradients a
    step costs no more than before. To change the frozen rows, wrap `tx` anew and go on with the state.

    Args:
        tx: The transformation. A stock one is lifted.
        frozen: A tree like the parameters, or a function of them that gives one. At a table, a boolean
            for each index of its first axis, and `None` elsewhere.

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
        # It may be probed with other row counts, so the flags' lengths are left to `update`.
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
        old_key, state = next(iter(state.items())) if _is_keyed(state) else (None, state)
        if (key := _key_for(tables, state)) != old_key:
            state = _paused(inner, params, state, tables)
        updates, state = _step(inner, tables, updates, state, params, extra)
        return updates, {key: state} if key else state

    return with_checks(init, update, inner.must_be_last)


def _flags(frozen: Tree, params: Params) -> Tables:
    # So that flags made from a table's length are not traced.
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
    flags = {table.path: table.given for table in tables.values()}
    sparse = {path for path, x in jax.tree.leaves_with_path(grads, is_leaf=is_leaf) if is_sparse(x)}
    dense = {i: table for i, table in tables.items() if table.path not in sparse}
    grads = _masked(grads, flags, 0.0)
    if not dense:
        return tx.update(grads, state, params, **extra)

    # A dense step visits every row. It is shown frozen ones as zeros with no past, and then undone.
    flags = {table.path: table.given for table in dense.values()}
    like = params = _masked(params, flags, 0.0)
    if like is None:
        like = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), grads, is_leaf=is_sparse)
    arrays, fresh = row_state(tx, like, state, dense), FreshState(tx, like)
    structure: TreeDef
    pairs, structure = jax.tree.flatten_with_path(state)
    shown = [leaf for _, leaf in pairs]
    for array in arrays:
        own = dense[array.table].given
        new = fresh.at(array, (jnp.arange(len(own)),))
        shown[array.place] = _where(own, new, shown[array.place])
    updates, state = tx.update(grads, structure.unflatten(shown), params, **extra)
    by_path = {pairs[array.place][0]: array for array in arrays}

    def restored(path: KeyPath, new: Array) -> Array:
        if (array := by_path.get(path)) is None:
            return new
        old = pairs[array.place][1]
        return old if new is shown[array.place] else _where(dense[array.table].given, old, new)

    # Adding 0.0 would turn a weight of -0.0 into 0.0.
    return _masked(updates, flags, -0.0), jax.tree.map_with_path(restored, state)


def _masked(tree: Tree, flags: dict[KeyPath, Array], value: float) -> Tree:
    """The tree with `value` in the frozen rows of dense leaves, and without those of sparse ones."""

    def masked(path: KeyPath, leaf: Any) -> Any:
        if leaf is None or path not in flags:
            return leaf
        if shape_of(leaf)[:1] != flags[path].shape:
            return leaf  # The inner transformation will say that it does not fit its parameter.
        if not is_sparse(leaf):
            return _where(flags[path], value, leaf)
        entries = leaf._cheapest_entries()
        rows = entries.ids // max(math.prod(leaf.shape[1 : leaf._sparse_ndim]), 1)
        ids = jnp.where(_backend.take(flags[path], (rows,)), -1, entries.ids)
        return SparseRows._from_entries(
            dataclasses.replace(entries, ids=ids, summed=False), leaf.shape
        )

    return jax.tree.map_with_path(masked, tree, is_leaf=is_leaf)


def _where(flags: Array, frozen: Array | float, others: Array) -> Array:
    return _backend.where(along_rows(flags, others), jnp.asarray(frozen, others.dtype), others)


def _is_keyed(node: object) -> bool:
    return isinstance(node, dict) and any(str(key).startswith(FROZEN_KEY) for key in node)


def _key_for(tables: Tables, state: State) -> str | None:
    """None unless exact AdamW has rows to pause. It is a stored format, and growing keeps it."""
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
    """The state with exact AdamW's records paused at the frozen rows, and running at all others."""
    if params is None:
        raise ValueError("exact_adamw reads the parameters: tx.update(grads, state, params).")
    with_rows = [i for i, x in enumerate(jax.tree.leaves(params, is_leaf=is_leaf)) if shape_of(x)]
    structure: TreeDef
    leaves, structure = jax.tree.flatten(state)
    for array in row_state(tx, params, state, with_rows):
        if array.records_of:
            records = leaves[array.place]
            frozen = np.flatnonzero(tables[array.table].given if array.table in tables else False)
            flags = along_rows(jnp.asarray(np.isin(np.arange(len(records)), frozen)), records)
            leaves[array.place] = array.records_of.pause_rows(records, flags)
    return structure.unflatten(leaves)
