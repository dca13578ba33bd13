"""Provides a small run for the trackers' tests, and the dense average as their oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxsparse
from jaxsparse import SparseRows, track_average, track_changes
from tests.helpers import normal

DECAY = 0.8


def both(tx):
    return track_changes(track_average(tx, DECAY))


def start(dtype=jnp.float32, rows=10, width=4, seed=0):
    """Returns parameters with the names and shapes of `tests.tables.optimizers.parameters`."""
    shapes = {"items": (rows, width), "users": (10, 4), "bias": (10,)}
    return {
        name: jnp.asarray(normal(seed + len(name), *x).astype(dtype)) for name, x in shapes.items()
    }


def batch(step):
    """Returns ids with a repeat and padding, which leave most rows out of any few steps."""
    ids = np.random.default_rng(step).integers(0, 9, 2)
    return np.int32([ids[0], -1, ids[1], ids[0]])


@functools.cache
def stepper(tx, _):
    """Returns a training step. The second argument is the back end, which a trace keeps."""

    def step(params, state, ids):
        values = jnp.sin(ids[:, None] + jnp.arange(4.0))
        grads = {name: SparseRows(ids, values, params[name].shape) for name in ("items", "users")}
        grads["bias"] = params["bias"].astype(jnp.float32)
        return jaxsparse.apply_gradients(tx, grads, state, params)

    return jax.jit(step, donate_argnums=(0, 1))


def train(tx, params, state, steps):
    for step in steps:
        params, state = stepper(tx, jaxsparse.cpu_backend())(params, state, batch(step))
    return params, state


def as_float64(tree):
    return jax.tree.map(lambda x: np.array(x, np.float64), tree)


def blend(average, params, decay=DECAY):
    """Takes one step of the dense average."""
    return jax.tree.map(lambda e, w: decay * e + (1 - decay) * w, average, as_float64(params))
