"""Implements Adam with one second moment for each row."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from .._backend import Rule, Slot
from .._types import Hyper, Tree
from .core.averages import EmaWeights, mean_square
from .core.transform import SparseTransformation, precondition
from .scaling import Rate, with_decay_and_rate


def _partial_rowwise_adam(
    grad: Array,
    mu: Array,
    nu: Array,
    *,
    b1: EmaWeights,
    b2: EmaWeights,
    eps: Array,
    corrections: tuple[Array, Array],
) -> tuple[Array, Array, Array]:
    c1, c2 = corrections
    mu, nu = b1.blend(mu, grad), b2.blend(nu, mean_square(grad))
    return mu / c1 / (jnp.sqrt(nu / c2) + eps), mu, nu


PARTIAL_ROWWISE_ADAM = Rule(
    _partial_rowwise_adam,
    slots=(Slot("mu"), Slot("nu", per="row")),
    hyper={"b1": 2, "b2": 2, "eps": 1, "corrections": 2},
    kernel="partial_rowwise_adam",
)


class PartialRowwiseAdamState(NamedTuple):
    """Holds the step count, a first moment for each entry, and a second moment for each row."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


def partial_rowwise_adam(
    learning_rate: Rate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    weight_decay: Rate = 0.0,
) -> SparseTransformation:
    """Builds FBGEMM's partial row-wise Adam, which has about half the state of `adam`.

        m = b1·m + (1 − b1)·g        v = b2·v + (1 − b2)·mean(g²)
        update = −η · ((m / (1 − b1^t)) / (√(v / (1 − b2^t)) + eps) + weight_decay·w)

    The mean is over the last axis. In a vector, every entry counts as a row. Repeated rows are
    summed first, and untouched rows and their state do not change.

    The method has no separate paper. It is Adam (Kingma and Ba, ICLR 2015) with v kept for each
    row, as in `rowwise_adagrad`.

    Args:
        learning_rate: η, a number or a schedule.
        b1: The decay rate of the first moment, m.
        b2: The decay rate of the second moment, v.
        eps: Added to the root of v.
        weight_decay: A number or a schedule. A row decays only in the steps that touch it.

    Returns:
        A transformation that accepts dense and sparse gradients.

    >>> state = jaxsparse.partial_rowwise_adam(0.1).init(jnp.zeros((1000, 64)))[0]
    >>> state.mu.shape, state.nu.shape
    ((1000, 64), (1000,))
    """
    first, second = EmaWeights.of(b1, "b1"), EmaWeights.of(b2, "b2")

    def hyper(count: Array) -> Hyper:
        this_step = optax.safe_increment(count)
        corrections = first.correction(this_step), second.correction(this_step)
        return {"b1": first, "b2": second, "eps": eps, "corrections": corrections}

    preconditioner = precondition(PARTIAL_ROWWISE_ADAM, PartialRowwiseAdamState, hyper)
    return with_decay_and_rate(preconditioner, weight_decay, None, learning_rate)
