"""Defines the training runs that the stored files interrupt, using public names only.

Every archive holds numbers from these runs, so add to them and change none.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse

SHAPE = (6, 3)
# Row 0 is left behind before saving and read afterwards, row 1 never again, and row 5 never at all.
BEFORE = [[0, 1, 1], [2, 3, 2], [3, 3, 2]]
AFTER = [[4, 2, 4], [0, 3, 0], [2, 0, 4]]

TRANSFORMATIONS = {
    "adam": lambda: jaxsparse.adam(0.1),
    "per_row_adam": lambda: jaxsparse.adam(0.1, per_row_count=True),
    "adamw": lambda: jaxsparse.adamw(optax.linear_schedule(0.1, 0.01, 8), weight_decay=0.2),
    "adagrad": lambda: jaxsparse.adagrad(0.1),
    "sgd": lambda: jaxsparse.sgd(0.1),
    "momentum": lambda: jaxsparse.sgd(0.1, 0.9),
    "rowwise_adagrad": lambda: jaxsparse.rowwise_adagrad(0.1),
    "partial_rowwise_adam": lambda: jaxsparse.partial_rowwise_adam(0.1, weight_decay=0.2),
    "ftrl": lambda: jaxsparse.ftrl(0.1, l1=0.05, l2=0.1),
    "exact_adamw": lambda: jaxsparse.exact_adamw(
        0.1, weight_decay=0.2, mask={"table": True, "plain": False, "bias": True}
    ),
    "chain": lambda: jaxsparse.chain(
        jaxsparse.clip_by_global_norm(1.0),
        jaxsparse.scale_by_rss(),
        jaxsparse.scale_by_adam(),
        jaxsparse.add_decayed_weights(0.2),
        jaxsparse.scale_by_learning_rate(0.1),
    ),
    "lift": lambda: jaxsparse.lift(optax.rmsprop(0.1, momentum=0.5)),
    "multi_steps": lambda: jaxsparse.MultiSteps(
        jaxsparse.adam(0.1), 2, slots={"table": 3, "plain": 3, "bias": None}
    ),
    "frozen_exact_adamw": lambda: jaxsparse.freeze_rows(
        jaxsparse.exact_adamw(0.1, weight_decay=0.2),
        {"table": np.arange(6) % 5 == 0, "plain": None, "bias": None},
    ),
}


def numbers(seed, *shape):
    """Returns varied numbers without a random generator, whose stream may change with NumPy."""
    return np.sin(seed + 1.7 * np.arange(np.prod(shape))).reshape(shape).astype(np.float32)


def initial_params():
    params = {"table": numbers(0, *SHAPE), "plain": numbers(1, *SHAPE), "bias": numbers(2, 3)}
    return jax.tree.map(jnp.asarray, params)


def gradient(ids):
    return jaxsparse.SparseRows(ids, numbers(sum(ids), *np.shape(ids), SHAPE[1]), SHAPE)


@functools.cache
def _jit(function, backend):
    """Returns one jitted function for each back end, since a trace keeps the back end that it saw."""
    return jax.jit(lambda *args: function(*args))


@functools.cache
def _step_function(name):
    tx = TRANSFORMATIONS[name]()

    def step(params, state, grad):
        grads = {"table": grad, "plain": grad, "bias": params["bias"]}
        updates, state = tx.update(grads, state, params)
        return jaxsparse.apply_updates(params, updates), state

    return step


def train(name, params, state, batches):
    step = _jit(_step_function(name), jaxsparse.cpu_backend())
    for ids in batches:
        params, state = step(params, state, gradient(ids))
    return params, state


def finish(name, params, state):
    """Returns the parameters at the end of the run, as one vector."""
    params, state = train(name, params, state, AFTER)
    if name.endswith("exact_adamw"):
        params, state = _jit(jaxsparse.catch_up, jaxsparse.cpu_backend())(params, state)
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


ID_MAPS = {
    "id_map": lambda: jaxsparse.IdMap(70),
    "counting_id_map": lambda: jaxsparse.IdMap(70, min_count=2),
}


def raw_ids(step):
    """Returns strings and integers from a sliding window, so some recur and some are evicted."""
    window = range(10 * step, 10 * step + 25)
    return [*(f"né {i}" for i in window), *(i << 40 for i in window[::2]), -step]


def assign(id_map, steps):
    """Returns the map after `steps`, and the rows and the fresh rows that each step was given."""
    results, assign_keys = [], _jit(jaxsparse.IdMap.assign, jaxsparse.cpu_backend())
    for step in steps:
        *given, id_map = assign_keys(id_map, jaxsparse.encode_ids(raw_ids(step)))
        results.append(given)
    return id_map, np.array(results)


STEPS_BEFORE, STEPS_AFTER = range(7), [7, 5, 0, 8, 0]


def sparse_values():
    """Returns values with one and two sparse dimensions, each with a repeated index and padding."""
    return {
        "rows": jaxsparse.SparseRows([4, 1, 4, -1], numbers(3, 4, 3), SHAPE),
        "entries": jaxsparse.SparseRows([[4, 2], [1, 0], [4, 2], [-1, 0]], numbers(4, 4), SHAPE),
    }


@jax.jit
def step_on(grad):
    tx, table = jaxsparse.adagrad(0.1), jnp.ones(SHAPE)
    return jaxsparse.apply_updates(table, tx.update(grad + grad, tx.init(table))[0])
