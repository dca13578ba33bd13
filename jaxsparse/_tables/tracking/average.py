"""Keeps the exact moving average of the weights, while visiting only the rows that a step writes.

A row's weights w are constant between the steps that touch it, so k steps of the average come to
e ← w + decay^k·(e − w). Each row therefore stores e with the number of steps that e has taken in.
It is *caught up* to the present just before w changes, and whenever the average is read. No update's
values are read, so the average is exact however the weights are rounded.

XLA writes a donated table in place only if the catch-up's read of it provably comes first. So the ids
of the write are made to depend on the new average, in one of two ways.

- An optimizer of ours steps and writes the gradient's own rows in one pass. Those rows are caught up
  before it runs, and its gradient gets the dependence.
- Any other transformation may write other rows, as `MultiSteps` does. The rows of its update are
  caught up after it has run, and the update gets the dependence.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import keystr

from ... import _backend
from ..._backend import Entries, Job, Rule, Slot, Step
from ..._compat import is_traced
from ..._optim.core.transform import SparseTransformation, fresh_state, with_checks
from ..._optim.core.trees import Gradients, is_leaf, shape_of
from ..._rows import SparseRows, is_sparse
from ..._rows.bcoo import is_bcoo, stored, with_data
from ..._types import Params, State, Tree, TreeDef, Updates
from .common import (
    has_rows_of,
    listed_rows,
    position_in,
    refuse_pending_steps,
    trackable,
    trackers_in,
    with_lasting_ids,
)

# Stands for log(0). A finite number gives no NaN when a row has missed no step.
_LOG_OF_ZERO = -1e4


def _catch_up_average(
    _: Array,
    average: Array,
    steps: Array,
    *,
    param: Array,
    log_decay: Array,
    count: tuple[Array, Array],
) -> tuple[Array, Array, Array]:
    now = count[0].astype(jnp.int32) << 16 | count[1].astype(jnp.int32)
    # `expm1` keeps the digits that 1 − 0.9999^k would lose in float32.
    share = jnp.where(steps < 0, 1, -jnp.expm1((now - steps).astype(log_decay.dtype) * log_decay))
    average += share.astype(average.dtype) * (param.reshape(average.shape) - average)
    return jnp.zeros_like(average), average, jnp.maximum(steps, now)


# A new row has -1 steps, which says that its average is still its weights, whatever those are. So the
# state starts as a constant, and a row that is reset or added needs no code of its own.
CATCH_UP_AVERAGE = Rule(
    _catch_up_average,
    slots=(Slot("average"), Slot("row_count", per="row", init=-1, dtype=jnp.int32)),
    hyper={"log_decay": 1, "count": 2},
    kernel="catch_up_average",
    reads_param=True,
    reads_grad=False,
)


class TrackAverageState(NamedTuple):
    """Holds the moving average of each row as of that row's last change.

    Attributes:
        count: The number of steps so far.
        log_decay: The logarithm of the decay, which keeps its digits better than the decay does.
        average: A tree like the parameters, in at least float32. Read it with `averaged_params`.
        row_count: For each row, the number of steps that `average` has taken in, or -1 if the row's
            average is its weights.
        inner_state: The state of the wrapped transformation.
    """

    count: Array  # type: ignore[assignment]
    log_decay: Array
    average: Tree
    row_count: Tree
    inner_state: State


def track_average(tx: optax.GradientTransformation, decay: float) -> SparseTransformation:
    """Wraps a transformation so that it keeps the moving average of the weights.

        e ← decay·e + (1 − decay)·w

    The average starts at the parameters, and takes in every row of them after each step. That is
    the dense average exactly, though a step visits only the rows that it touches. Read the average
    with `averaged_params`. A row that is reset or added starts again at its weights.

    A step is one call of the result. To average once for each accumulated step, put the wrapper
    inside `MultiSteps`. The weights must change only through the updates of `tx`, `reset_rows`,
    `grow` and `select_rows`, since any other write counts as made right after the row's last step.

    Args:
        tx: Any lazy transformation, which rules out `exact_adamw`. Its updates stay the same.
        decay: A constant, at least 0 and below 1. It is stored in the state, so a restored run
            keeps the decay with which it began.

    Returns:
        The wrapped transformation, whose `update` needs the parameters.

    >>> tx, table = jaxsparse.track_average(jaxsparse.sgd(1.0), 0.5), jnp.ones(2)
    >>> state = tx.init(table)
    >>> for row in (0, 1):
    ...     grad = jaxsparse.SparseRows([row], [1.0], (2,))
    ...     table, state = jaxsparse.apply_gradients(tx, grad, state, table)
    >>> jaxsparse.averaged_params(table, state).round(2).tolist()
    [0.25, 0.5]
    """
    inner, log_decay = trackable(tx, "track_average"), log_of_decay(decay)

    def init(params: Params) -> TrackAverageState:
        inner_state = refuse_pending_steps(inner.init(params), "track_average")
        average, row_count = (fresh_state(slot, params) for slot in CATCH_UP_AVERAGE.slots)
        count, logarithm = jnp.zeros((), jnp.int32), jnp.asarray(log_decay, float)
        return TrackAverageState(count, logarithm, average, row_count, inner_state)

    def update(
        updates: Updates, state: TrackAverageState, params: Params = None, **extra: object
    ) -> tuple[Updates, TrackAverageState]:
        if params is None:
            raise ValueError("track_average reads the parameters: tx.update(grads, state, params).")
        grads = with_lasting_ids(updates)
        early = _written_in_one_pass(inner, grads, state.inner_state, params, extra)
        grads, state = _catch_up(grads, state, params, early)
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        late = set(range(len(jax.tree.leaves(updates, is_leaf=is_leaf)))) - early
        updates, state = _catch_up(updates, state, params, late)
        count = jnp.asarray(optax.safe_increment(state.count))
        return updates, state._replace(count=count, inner_state=inner_state)

    return with_checks(init, update, inner.must_be_last)


def averaged_params(params: Params, state: State) -> Params:
    """Returns the moving average of the weights that `track_average` keeps.

    This makes a pass over every table, so call it to evaluate or to export, and not in each step.

    Args:
        params: The present parameters.
        state: The state of `track_average`, or of a chain or wrapper that holds it. If two averages
            are nested, the outer one is read, and `state.inner_state` has the other.

    Returns:
        A tree like `params`, with the same dtypes. A parameter that `optax.partition` or
        `optax.masked` keeps from the tracker is returned as it is.

    >>> tx, bias = jaxsparse.track_average(jaxsparse.sgd(1.0), 0.75), jnp.ones(1)
    >>> bias, state = jaxsparse.apply_gradients(tx, jnp.ones(1), tx.init(bias), bias)
    >>> bias.item(), jaxsparse.averaged_params(bias, state).round(2).item()
    (0.0, 0.75)
    """
    structure: TreeDef
    given, structure = jax.tree.flatten(params, is_leaf=is_leaf)
    leaves = list(given)
    for _, tracker in reversed(trackers_in(state, TrackAverageState, "track_average")):
        pairs, counts = (
            jax.tree.leaves_with_path(tracker.average),
            jax.tree.leaves(tracker.row_count),
        )
        places = position_in(params, [path for path, _ in pairs])
        for i, (path, average), steps in zip(places, pairs, counts, strict=True):
            if shape_of(given[i]) != average.shape:
                raise ValueError(
                    f"The parameter at {keystr(path) or 'the root'} has shape {shape_of(given[i])}, "
                    f"but its average has shape {average.shape}. Pass the parameters that this state "
                    "belongs to, and add rows only with jaxsparse.grow."
                )
            if jnp.issubdtype(average.dtype, jnp.inexact):
                step = average_step(tracker.log_decay, tracker.count)
                new = _present(step, stored(given[i]), average, steps)
                leaves[i] = with_data(given[i], new) if is_bcoo(given[i]) else new
    return structure.unflatten(leaves)


def log_of_decay(decay: float) -> float:
    """Returns the logarithm of the user's decay, or raises unless that is a constant in [0, 1)."""
    if callable(decay) or is_traced(decay):
        raise TypeError(
            "decay must be a constant, such as 0.999, since a row catches up on many steps at once. "
            'Give optax.inject_hyperparams static_args="decay".'
        )
    if not 0 <= decay < 1:
        raise ValueError(f"decay is {decay}, but must be at least 0 and below 1.")
    return math.log(decay) if decay else _LOG_OF_ZERO


def average_step(log_decay: Array | float, count: Array | int) -> Step:
    """Returns the step that brings rows up to the present, which is after `count` steps."""
    # Hyperparameters travel as floats, which hold each half of the count exactly.
    halves = count >> 16, count & 0xFFFF
    return Step(CATCH_UP_AVERAGE, {"log_decay": log_decay, "count": halves})


@jax.jit
def _present(step: Step, param: Array, average: Array, steps: Array) -> Array:
    """Returns one parameter's present average, in the parameter's dtype."""
    with _backend.use_mesh_of(param):
        return step(average, param, (average, steps))[1][0].astype(param.dtype)


def _written_in_one_pass(
    tx: SparseTransformation, grads: Updates, state: State, params: Params, extra: dict[str, object]
) -> set[int]:
    """Finds the tables for which `tx` can step and write the gradient's own rows in one pass.

    Returns:
        The tables' positions among the leaves of `grads`. Outside jit nothing is fused.
    """
    leaves, found = jax.tree.leaves(grads, is_leaf=is_leaf), set[int]()

    def probe() -> None:
        with _backend.request_fusing((), ()):
            updates = tx.update(grads, state, params, **extra)[0]
        pairs = zip(jax.tree.leaves(updates, is_leaf=is_leaf), leaves, strict=False)
        found.update(i for i, pair in enumerate(pairs) if has_rows_of(*pair))

    if is_traced(grads, state, params) and any(map(is_sparse, leaves)):
        jax.eval_shape(probe)
    return found


def _catch_up(
    tree: Updates, state: TrackAverageState, params: Params, chosen: set[int]
) -> tuple[Updates, TrackAverageState]:
    """Brings the average of some rows up to the present.

    Args:
        tree: The gradients or the updates, which list the rows. A dense leaf lists all of its own.
        state: The tracker's state.
        params: The parameters, before the step.
        chosen: The positions of the leaves to work on.

    Returns:
        `tree`, whose chosen sparse leaves now depend on the catch-up, and the new state.
    """
    flat, step, jobs = Gradients(tree), average_step(state.log_decay, state.count), {}
    weights = [stored(x) for x in flat.align(params, "parameter")]
    averages, counts = flat.align(state.average, "state"), flat.align(state.row_count, "state")
    leaves = jax.tree.leaves(tree, is_leaf=is_leaf)
    for i in sorted(chosen):
        leaf, arrays = flat.leaves[i], (averages[i], counts[i])
        if leaf is None:
            continue
        if shape_of(leaf):  # A scalar update is broadcast.
            flat.check_shape(i, shape_of(weights[i]), "parameter")
            flat.check_shape(i, shape_of(averages[i]), "state")
        if not is_sparse(leaf):
            averages[i], counts[i] = step(averages[i], weights[i], arrays)[1]
        elif math.prod(leaf.shape):
            leaves[i] = leaf = _unfused(leaf)
            # The norms are unused, but are the smallest output that a job can have.
            jobs[i] = Job(_touches(leaf, averages[i]), step, weights[i], arrays, "squared_norms")
    for i, result in zip(jobs, _backend.step(list(jobs.values())), strict=True):
        averages[i], counts[i] = result.state
        leaves[i] = _after(averages[i], leaves[i])
    state = state._replace(average=flat.unflatten(averages), row_count=flat.unflatten(counts))
    return flat.unflatten(leaves), state


def _unfused(x: SparseRows) -> SparseRows:
    """Returns `x` without its fused result, which could be written before the catch-up reads."""
    return SparseRows._from_entries(x._cheapest_entries(), x.shape) if x._fused else x


def _touches(x: SparseRows, average: Array) -> Entries:
    """Returns entries for the rows that `x` lists. Their values are zeros, which nothing reads."""
    ids, k = listed_rows(x)
    is_summed = x._cheapest_entries().summed and k == x._sparse_ndim
    values = jnp.zeros((len(ids), *x.shape[k:]), average.dtype)
    return Entries(ids, values, math.prod(x.shape[:k]), is_summed)


def _after(average: Array, x: SparseRows) -> SparseRows:
    """Returns the same rows as `x`, with ids that XLA can compute only once `average` is written."""
    if not is_traced(average):
        return x
    first = _backend.read_rows(average, jnp.zeros(1, jnp.int32), len(average), average.shape[1:])
    sample, entries = jnp.real(first.ravel()[0]), x._cheapest_entries()
    ids = jnp.where((sample < 0) & (sample > 1), entries.table_rows, entries.ids)
    return SparseRows._from_entries(dataclasses.replace(entries, ids=ids), x.shape)
