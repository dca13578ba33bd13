"""Adding updates to parameters, in a pass of its own or in the optimizer's."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.experimental.sparse import BCOO

from .. import _backend, _jaxprs
from .._backend import Job
from .._compat import is_traced
from .._rows import SparseRows
from .._rows.bcoo import stored, with_data
from .._types import Params, State, TreeDef, Updates
from .core.trees import Gradients, shape_of


def apply_updates(params: Params, updates: Updates, *, key: Array | None = None) -> Params:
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
    return _apply(params, updates, key, fuse=False)[0]


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: Updates,
    state: State,
    params: Params,
    *,
    key: Array | None = None,
    **extra_args: object,
) -> tuple[Params, State]:
    """`tx.update` and `apply_updates` in one call, which returns the new `(params, state)`.

    The numbers are the same. But under jit, where the updates come straight from jaxsparse's rules,
    also inside optax's chains and wrappers, all tables are stepped in one pass that stores no update.

    Args:
        tx: Any transformation that takes these gradients.
        grads: A tree of dense arrays, `SparseRows` and `None`.
        state: The state of `tx`.
        params: The parameters.
        key: As in `apply_updates`.
        **extra_args: For `tx.update`.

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

    def step(fuse: bool) -> tuple[tuple[Params, State], list[Array]]:
        updates, new_state = tx.update(grads, state, params, **extra_args)
        new_params, replaced = _apply(params, updates, key, fuse)
        by_id = {id(old): new for old, new in replaced}
        new_state = jax.tree.map(lambda leaf: by_id.get(id(leaf), leaf), new_state)
        return (new_params, new_state), [old for old, _ in replaced]

    # optax's wrappers are closures, so only a trace shows what becomes of a rule's update. Each job
    # whose update reaches the parameters unchanged is run again, this time writing them, and its
    # first run is dropped as dead code. If anything else needs that first run, such as a logged
    # norm of the updates, both would write the state and XLA would copy it. Then nothing is fused.
    if is_traced(grads, state, params):
        program, shapes = jax.make_jaxpr(lambda: step(fuse=True), return_shape=True)()
        structure: TreeDef = jax.tree.structure(shapes[0])
        outputs, kept = _jaxprs.opened(program).outvars, structure.num_leaves
        live = _jaxprs.ancestors(program, outputs[:kept], effects=True)
        if {id(var) for eqn in live for var in eqn.outvars}.isdisjoint(map(id, outputs[kept:])):
            return jax.tree.unflatten(structure, _jaxprs.run_live(program, kept))
    return step(fuse=False)[0]


def add_updates(
    params: Sequence[Array | BCOO],
    updates: Sequence[Array | SparseRows | None],
    seeds: Array | None = None,
    fuse: bool = False,
) -> tuple[list[Array | BCOO], list[tuple[Array, Array | None]]]:
    """The new leaves, and each result of a job that was run again, with what takes its place."""
    leaves, jobs, first_runs = list(params), {}, {}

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
            continue
        job, origin = Job(update._cheapest_entries()), update._origin
        if fuse and origin and (origin[0].param is None or origin[0].param is given):
            job, first_runs[i], _ = origin
        elif seed is None and (offered := update._already_added_to(given)) is not None:
            put(i, offered)
            continue
        jobs[i] = dataclasses.replace(job, param=param, output="add", seed=seed)

    replaced: list[tuple[Array, Array | None]] = []
    for i, result in zip(jobs, _backend.step(list(jobs.values())), strict=True):
        put(i, result.param)
        if first := first_runs.get(i):
            replaced += [(first.update.values, None), *zip(first.state, result.state, strict=True)]
    return leaves, replaced


def _apply(
    params: Params, updates: Updates, key: Array | None, fuse: bool
) -> tuple[Params, list[tuple[Array, Array | None]]]:
    # As in optax, a parameter that is None stays so, whatever its update.
    changes = Gradients(_without_absent(params, updates))
    leaves = changes.align(params, "parameter")
    for i, update in enumerate(changes.leaves):
        if update is not None and shape_of(update) != ():
            changes.check_shape(i, shape_of(leaves[i]), "parameter")
    seeds = None if key is None else jax.random.bits(key, (len(leaves), 2), jnp.uint32)
    leaves, replaced = add_updates(leaves, changes.leaves, seeds, fuse)
    return changes.unflatten(leaves), replaced


def _without_absent(params: Params, updates: Updates) -> Updates:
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
