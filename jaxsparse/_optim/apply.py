"""Adds updates to parameters, either in a separate pass or fused with the optimizer's step."""

import contextlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.experimental.sparse import BCOO

from .. import _backend, _jaxprs
from .._backend import Job
from .._compat import is_traced
from .._rows import SparseRows, is_sparse
from .._rows.bcoo import stored, with_data
from .._types import Params, State, Tree, TreeDef, Updates
from .core.rounding import SeedSource, seed_source, seeds_of
from .core.trees import Gradients, is_leaf, shape_of
from .if_finite import replace_if_finite


def apply_updates(params: Params, updates: Updates, *, key: Array | None = None) -> Params:
    """Adds updates to parameters, which keep their dtypes and are rounded once.

    Unlike in `optax.apply_updates`, an update of `None` leaves its parameter alone.

    Args:
        params: A tree of arrays.
        updates: The same tree, of dense arrays, `SparseRows` and `None`.
        key: A random key, new at every step. With one, float16 and bfloat16 leaves are rounded
            stochastically, so that updates too small to show in one step still add up.

    Returns:
        The new parameters.

    >>> updates = [jaxsparse.SparseRows([1], [2.0], (2,)), None]
    >>> [p.tolist() for p in jaxsparse.apply_updates([jnp.ones(2), jnp.ones(1)], updates)]
    [[1.0, 3.0], [1.0]]
    """
    return _apply(params, updates, seed_source(key))


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: Updates,
    state: State,
    params: Params,
    *,
    key: Array | None = None,
    **extra_args: object,
) -> tuple[Params, State]:
    """Runs `tx.update` and `apply_updates` in one call.

    The numbers are those of the two calls. Under jit, the step is also fused: each of jaxsparse's
    optimizers steps all its tables in one pass, and never materializes their updates. That holds
    inside optax's chains and wrappers too, unless a later transformation reads or changes the updates.

    Args:
        tx: Any transformation that takes these gradients.
        grads: A tree of dense arrays, `SparseRows` and `None`.
        state: The state of `tx`.
        params: The parameters. A leaf whose gradient is `None` need not be an array, so this may be
            a whole equinox model.
        key: As in `apply_updates`.
        **extra_args: Passed on to `tx.update`.

    Returns:
        The new `(params, state)`.

    >>> tx, table = jaxsparse.sgd(0.5), jnp.zeros(2)
    >>> grad = jaxsparse.SparseRows([1], [4.0], (2,))
    >>> jaxsparse.apply_gradients(tx, grad, tx.init(table), table)[0].tolist()
    [0.0, -2.0]
    """
    if not hasattr(tx, "update"):
        raise TypeError(
            f"tx is a {type(tx).__name__}, not a transformation. "
            "The order is apply_gradients(tx, grads, state, params)."
        )

    if any(map(is_sparse, jax.tree.leaves(grads, is_leaf=is_sparse))):
        tx = replace_if_finite(tx)
    params, restore = _set_aside_untrained(params, grads, state)

    def step(fuse: bool) -> tuple[Params, State]:
        seeds = seed_source(key)
        leaves = jax.tree.leaves(params, is_leaf=is_leaf)
        request = _backend.request_fusing(map(stored, leaves), seeds_of(leaves, seeds))
        with request if fuse else contextlib.nullcontext():
            updates, new_state = tx.update(grads, state, params, **extra_args)
        return _apply(params, updates, seeds), new_state

    if is_traced(grads, state, params):
        # Removing dead code is what settles each step's choice between one pass and two.
        new, new_state = _jaxprs.without_dead_code(lambda: step(fuse=True))
    else:
        new, new_state = step(fuse=False)
    return restore(new), new_state


def _set_aside_untrained(
    params: Params, grads: Updates, state: State
) -> tuple[Params, Callable[[Params], Params]]:
    """Replaces the leaves that are no concern of the optimizer by `None`, as `eqx.filter` does.

    Such a leaf is not an array of floats, and has neither a gradient nor any state. A name or an
    activation function could not pass through a jaxpr, and a Python number would come out as an array.

    Returns:
        The other parameters, and a function that puts those leaves back into a tree like them.
    """
    structure: TreeDef
    pairs, structure = jax.tree.flatten_with_path(params, is_leaf=is_leaf)
    aside = {i: x for i, (_, x) in enumerate(pairs) if x is not None and not _holds_floats(x)}
    if aside:
        gradients = [path for path, _ in jax.tree.leaves_with_path(grads)]
        states = [path for path, _ in jax.tree.leaves_with_path(state)]

        def is_trained(path: jax.tree_util.KeyPath) -> bool:
            has_gradient = any(x[: len(path)] == path for x in gradients)
            return has_gradient or any(x[len(x) - len(path) :] == path for x in states)

        aside = {i: x for i, x in aside.items() if not is_trained(pairs[i][0])}
    if not aside:
        return params, lambda new: new

    def restore(new: Params) -> Params:
        leaves = structure.flatten_up_to(new)
        return structure.unflatten(aside.get(i, x) for i, x in enumerate(leaves))

    return structure.unflatten(None if i in aside else x for i, (_, x) in enumerate(pairs)), restore


def _holds_floats(leaf: Tree) -> bool:
    """Returns whether `leaf` is a dense or sparse array of real or complex floats."""
    return isinstance(leaf, Array | np.ndarray | BCOO) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def add_updates(
    params: Sequence[Array | BCOO],
    updates: Sequence[Array | SparseRows | None],
    seeds: Sequence[Array | None] | None = None,
) -> list[Array | BCOO]:
    """Adds updates to a list of parameters, with one back-end call for all the sparse updates.

    Args:
        params: The parameters' leaves.
        updates: An update for each leaf, or None to leave the leaf alone.
        seeds: For each leaf, the seed of its stochastic rounding, or None to round to nearest.

    Returns:
        The new leaves.
    """
    leaves, jobs = list(params), {}

    def put(i: int, value: Array) -> None:
        old = leaves[i]
        leaves[i] = with_data(old, value) if isinstance(old, BCOO) else value

    for i, update in enumerate(updates):
        if update is None:
            continue
        given, seed = stored(leaves[i]), None if seeds is None else seeds[i]
        param = jnp.asarray(given)
        if not isinstance(update, SparseRows):
            total = _backend.widened(param) + _backend.widened(update)
            put(i, _backend.round_to(param.dtype, total, seed))
        elif (fused := update._already_added_to(given, seed)) is not None:
            put(i, fused)
        else:
            jobs[i] = Job(update._cheapest_entries(), param=param, output="add", seed=seed)
    for i, result in zip(jobs, _backend.step(list(jobs.values())), strict=True):
        put(i, result.param)
    return leaves


def _apply(params: Params, updates: Updates, seeds: SeedSource) -> Params:
    changes = Gradients(_without_absent(params, updates))
    leaves = changes.align(params, "parameter")
    for i, update in enumerate(changes.leaves):
        if update is not None and shape_of(update) != ():
            changes.check_shape(i, shape_of(leaves[i]), "parameter")
    return changes.unflatten(add_updates(leaves, changes.leaves, seeds_of(leaves, seeds)))


def _without_absent(params: Params, updates: Updates) -> Updates:
    """Drops the updates of parameters that are None, which stay None, as they do in optax."""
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
