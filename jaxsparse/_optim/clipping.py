"""The global norm, and clipping by it."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from .._backend import widened
from .._rows import is_sparse
from .averages import squared
from .mechanism import Lazy, lazy
from .trees import Gradients, Tree


def global_norm(tree: Tree) -> Array:
    """The L2 norm of the dense equivalent of a tree, summed in at least float32.

    >>> float(jaxsparse.global_norm([jaxsparse.SparseRows([1, 1], [1.0, 2.0], (9,)), 4.0, None]))
    5.0
    """
    return jnp.sqrt(_squared_norm(Gradients(tree)))


def clip_by_global_norm(max_norm: ArrayLike) -> Lazy:
    """Scales the whole tree down if its `global_norm` exceeds `max_norm`, as optax's does.

    >>> tx = jaxsparse.clip_by_global_norm(1.0)
    >>> tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(None))[0].to_dense().tolist()
    [0.0, 1.0]
    """

    def update(updates: Tree, state: Any, _: Tree) -> tuple[Tree, Any]:
        grads = Gradients(updates)
        total = _squared_norm(grads)
        small = (jnp.sqrt(total) < max_norm) | (total == 0)
        norm = jnp.sqrt(jnp.where(small, 1, total))  # The root of 0 has no derivative.

        def clip(x: Array) -> Array:
            x = jnp.asarray(widened(x))
            return jnp.where(small, x, x / norm.astype(x.dtype) * jnp.asarray(max_norm, x.dtype))

        clipped = (
            g if g is None else g.map(clip) if is_sparse(g) else clip(g) for g in grads.leaves
        )
        return grads.as_updates(clipped), state

    return lazy(optax.init_empty_state, update)


def _squared_norm(grads: Gradients) -> Array:
    grads.check_floats()
    arrays = [g.values if is_sparse(g) else g for g in grads.leaves if g is not None]
    return jnp.asarray(sum((jnp.sum(squared(widened(x))) for x in arrays), 0.0))
