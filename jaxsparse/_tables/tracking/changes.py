"""Notes which rows each step changes. checkpoints.py collects those rows, and applies them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath

from ... import _backend
from ..._backend import Overwrite, Slot
from ..._optim.core.transform import SparseTransformation, fresh_state, with_checks
from ..._optim.core.trees import Gradients, map_params, shape_of
from ..._rows import SparseRows, is_sparse
from ..._types import Params, State, Tree, Updates
from .common import (
    has_rows_of,
    listed_rows,
    refuse_pending_steps,
    states_of_kind,
    trackable,
    with_lasting_ids,
)

# The stored mark says "unchanged", so the state of a row that is reset or added says "changed".
MARKS = Slot("unchanged", per="row", init=False, dtype=jnp.bool_)
# A parameter without a gradient may be written by the user, as batch statistics are. If it has at most
# this many rows it is saved whole, and otherwise it is taken for a frozen table.
_SMALL = 4096


class TrackChangesState(NamedTuple):
    """Holds what has changed since the last set of changes was taken or applied.

    Attributes:
        taken: The number of sets so far.
        checksum: That of the last set, which also covers all the sets before it.
        unchanged: For each row of each parameter, whether the row and its state are as saved.
        dense: For each parameter, whether the last step showed that it is to be saved whole.
        inner_state: The state of the wrapped transformation.
    """

    taken: Array
    checksum: Array
    unchanged: Tree
    dense: Tree
    inner_state: State


def track_changes(tx: optax.GradientTransformation) -> SparseTransformation:
    """Wraps a transformation so that it notes which rows change, for `take_changes`.

    At first every row counts as changed. After that, a row changes when a step touches it, and when
    `reset_rows`, `grow` or `select_rows` resets, adds or moves it. Other writes to a table are not
    noticed. The cost is one byte for each row.

    Wrap the whole optimizer. State that is outside the wrapper is saved whole in every set, except
    for that of `track_average`. Only `MultiSteps` is better outside, since a wrapper around it marks
    the ids of all k micro-batches in every call. This is the incremental checkpoint of Check-N-Run
    (Eisenman et al., 2022).

    Args:
        tx: Any lazy transformation, which rules out `exact_adamw`. Its updates stay the same.

    Returns:
        The wrapped transformation.

    >>> tx, table = jaxsparse.track_changes(jaxsparse.sgd(1.0)), jnp.ones(3)
    >>> _, state = jaxsparse.take_changes(tx, table, tx.init(table))
    >>> _, state = tx.update(jaxsparse.SparseRows([1], [5.0], (3,)), state, table)
    >>> state.unchanged.tolist()
    [True, False, True]
    """
    inner = trackable(tx, "track_changes")

    def init(params: Params) -> TrackChangesState:
        return TrackChangesState(
            jnp.zeros((), jnp.int32),
            jnp.zeros((), jnp.uint32),
            fresh_state(MARKS, params),
            map_params(lambda _: jnp.zeros((), bool), params),
            refuse_pending_steps(inner.init(params), "track_changes"),
        )

    def update(
        updates: Updates, state: TrackChangesState, params: Params = None, **extra: object
    ) -> tuple[Updates, TrackChangesState]:
        given = with_lasting_ids(updates)
        updates, inner_state = inner.update(given, state.inner_state, params, **extra)
        return updates, _noted(Gradients(given), Gradients(updates), state, inner_state)

    return with_checks(init, update, inner.must_be_last)


def paths_of_marks(state: State) -> set[KeyPath]:
    """Returns the path of every array in `state` that says which rows are unchanged."""
    return {
        (*prefix, jax.tree_util.GetAttrKey(MARKS.name), *path)
        for prefix, tracker in states_of_kind(state, TrackChangesState)
        for path, _ in jax.tree.leaves_with_path(tracker.unchanged)
    }


def _noted(
    grads: Gradients, updates: Updates, state: TrackChangesState, inner_state: State
) -> TrackChangesState:
    """Returns the state after a step.

    State changes in the gradient's rows, and weights in the update's. The two differ if the
    transformation holds gradients back, as `MultiSteps` does, so both are marked.
    """
    marks, dense = grads.align(state.unchanged, "state"), grads.align(state.dense, "state")
    for i, (grad, update) in enumerate(zip(grads.leaves, updates.leaves, strict=True)):
        listed = [
            x for x in ([grad] if has_rows_of(update, grad) else [grad, update]) if x is not None
        ]
        if not listed:  # A gradient of None may stand for a whole subtree.
            dense[i] = jax.tree.map(
                lambda x, m: jnp.full_like(x, m.size <= _SMALL), dense[i], marks[i]
            )
            continue
        if grad is not None:
            grads.check_shape(i, shape_of(marks[i]), "state", MARKS.shape_for(shape_of(grad)))
        for x in listed:
            marks[i] = _without(marks[i], x) if is_sparse(x) else marks[i] & False
        dense[i] = jnp.full_like(dense[i], not all(map(is_sparse, listed)))
    return state._replace(
        unchanged=grads.unflatten(marks), dense=grads.unflatten(dense), inner_state=inner_state
    )


def _without(marks: Array, x: SparseRows) -> Array:
    """Clears the marks of the rows that `x` lists."""
    ids, k = listed_rows(x)
    cleared = jnp.zeros((1, *marks.shape[k:]), bool)
    return _backend.overwrite(Overwrite(jnp.asarray(marks), ids, cleared))
