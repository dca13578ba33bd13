"""Computes the global norm of dense and sparse gradients, and clips by it."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from .. import _backend
from .._backend import Job, widened
from .._rows import SparseRows, is_sparse
from .._types import Params, State, Updates
from .core.averages import squared
from .core.transform import SparseTransformation, sparse_transformation
from .core.trees import Gradients


def global_norm(tree: Updates) -> Array:
    """Returns the L2 norm of all the entries of a tree, as if every leaf were dense.

    Args:
        tree: A tree of dense arrays, `SparseRows` and `None`. Repeated rows are summed before they
            are squared.

    Returns:
        A scalar, accumulated in at least float32.

    >>> float(jaxsparse.global_norm([jaxsparse.SparseRows([1, 1], [1.0, 2.0], (9,)), 4.0, None]))
    5.0
    """
    return jnp.sqrt(_squared_norm(Gradients(tree)))


def clip_by_global_norm(max_norm: ArrayLike) -> SparseTransformation:
    """Scales all gradients down together if their `global_norm` exceeds `max_norm`.

    This is `optax.clip_by_global_norm` for dense and sparse gradients.

    Pascanu, Mikolov and Bengio, "On the difficulty of training recurrent neural networks", ICML
    2013.

    Args:
        max_norm: The largest norm that passes unchanged.

    Returns:
        A transformation without state.

    >>> tx = jaxsparse.clip_by_global_norm(1.0)
    >>> tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(None))[0].to_dense().tolist()
    [0.0, 1.0]
    """

    def update(updates: Updates, state: State, _: Params) -> tuple[Updates, State]:
        grads = Gradients(updates)
        total = _squared_norm(grads)
        small = (jnp.sqrt(total) < max_norm) | (total == 0)
        norm = jnp.sqrt(jnp.where(small, 1, total))  # Avoids √0, whose derivative is infinite.

        def clip(x: Array | SparseRows) -> Array | SparseRows:
            if is_sparse(x):
                entries = x._cheapest_entries()
                if entries.summed:
                    return x.map(clip)  # type: ignore[arg-type]
                # The summed rows have not been materialized. Scaling the entries' weights keeps it
                # that way, and the optimizer's rule applies the factor when it sums them.
                factor = jnp.where(small, 1, max_norm / norm)
                return SparseRows._from_entries(entries.scaled(factor), x.shape)
            x = jnp.asarray(widened(x))  # type: ignore[arg-type]
            return jnp.where(small, x, x / norm.astype(x.dtype) * jnp.asarray(max_norm, x.dtype))

        clipped = (None if g is None else clip(g) for g in grads.leaves)
        return grads.as_updates(clipped), state

    return sparse_transformation(optax.init_empty_state, update)


def _squared_norm(grads: Gradients) -> Array:
    """Returns the sum of squares of all gradients. The sparse ones share one back-end call."""
    grads.check_floats()
    jobs = [
        Job(g._cheapest_entries(), output="squared_norms") for g in grads.leaves if is_sparse(g)
    ]
    squares = [result.update.values for result in _backend.step(jobs)]
    squares += [squared(widened(g)) for g in grads.leaves if g is not None and not is_sparse(g)]
    return jnp.asarray(sum(map(jnp.sum, squares), 0.0))
