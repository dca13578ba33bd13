"""Trains with the installed package, which must have the back end named on the command line."""

import importlib.util
import sys

import jax
import jax.numpy as jnp

import jaxsparse

assert "site-packages" in jaxsparse.__file__, jaxsparse.__file__
assert importlib.util.find_spec("jaxsparse_torch")
assert jaxsparse.cpu_backend() == sys.argv[1]
tx, ids, table = jaxsparse.adam(0.1), jnp.array([3, 3, 9_000]), jnp.zeros((10_000, 8))


@jax.jit
def step(table, state):
    loss, grad = jaxsparse.value_and_grad(lambda t: jnp.mean((t[ids] - 1) ** 2))(table)
    updates, state = tx.update(grad, state)
    return jaxsparse.apply_updates(table, updates), state, loss


state = tx.init(table)
for _ in range(100):
    table, state, loss = step(table, state)
assert loss < 1e-3, loss
print(f"trained to {loss:.1e} on {sys.argv[1]}")
