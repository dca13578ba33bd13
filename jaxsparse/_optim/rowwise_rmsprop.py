"""Implements Adam without momentum, with one second moment and one count for each row."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from .._backend import Rule, Slot
from .._types import Tree
from .core.averages import EmaWeights, mean_square
from .core.transform import SparseTransformation, precondition
from .scaling import Rate, with_decay_and_rate


def _rowwise_rmsprop(
    grad: Array, nu: Array, count: Array, *, decay: EmaWeights, eps: Array
) -> tuple[Array, Array, Array]:
    count = jnp.asarray(optax.safe_increment(count))
    nu = decay.blend(nu, mean_square(grad))
    return grad / (jnp.sqrt(nu / decay.correction(count).astype(nu.dtype)) + eps), nu, count


ROWWISE_RMSPROP = Rule(
    _rowwise_rmsprop,
    slots=(Slot("nu", per="row"), Slot("row_count", per="row", init=0, dtype=jnp.int32)),
    hyper={"decay": 2, "eps": 1},
    kernel="rowwise_rmsprop",
)


class RowwiseRmspropState(NamedTuple):
    """Holds for each row a second moment, and the number of steps that have touched the row."""

    nu: Tree
    row_count: Tree


def rowwise_rmsprop(
    learning_rate: Rate,
    decay: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    weight_decay: Rate = 0.0,
) -> SparseTransformation:
    """Builds Adam without momentum, whose state is 8 bytes for each row.

        n += 1        v = decay·v + (1 − decay)·mean(g²)
        update = −η · (g / (√(v / (1 − decay^n)) + eps) + weight_decay·w)

    It suits tables so large that Adam's state would not fit, such as a language model's n-grams.
    Unlike `rowwise_adagrad`, it forgets old gradients, so a row's steps do not shrink for good.
    Unlike `optax.rmsprop`, it corrects the bias of v, by each row's own count n of touches.

    The mean is over the last axis. In a vector, every entry counts as a row. Repeated rows are
    summed first, and untouched rows and their state do not change.

    Args:
        learning_rate: η, a number or a schedule.
        decay: The decay rate of v.
        eps: Added to the root of v.
        weight_decay: A number or a schedule. A row decays only in the steps that touch it.

    Returns:
        A transformation that accepts dense and sparse gradients.

    >>> state = jaxsparse.rowwise_rmsprop(0.1).init(jnp.zeros((1000, 64)))[0]
    >>> state.nu.shape, state.row_count.shape
    ((1000,), (1000,))
    """
    hyper = {"decay": EmaWeights.of(decay, "decay"), "eps": eps}
    preconditioner = precondition(ROWWISE_RMSPROP, RowwiseRmspropState, hyper)
    return with_decay_and_rate(preconditioner, weight_decay, None, learning_rate)
