"""Implements Adagrad with one accumulator for each row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._backend import Rule, Slot
from .._types import Tree
from .core.averages import mean_square
from .core.transform import SparseTransformation, precondition
from .scaling import Rate, with_rate


def _rowwise_adagrad(grad: Array, total: Array, *, eps: Array) -> tuple[Array, Array]:
    total += mean_square(grad)
    root = jnp.sqrt(total) + eps
    return jnp.where(root == 0, 0, 1 / root) * grad, total


ROWWISE_ADAGRAD = Rule(
    _rowwise_adagrad,
    slots=(Slot("sum_of_squares", per="row"),),
    hyper={"eps": 1},
    kernel="rowwise_adagrad",
)


class RowwiseAdagradState(NamedTuple):
    """Holds for each row the sum, over past steps, of its mean squared gradient."""

    sum_of_squares: Tree


def rowwise_adagrad(
    learning_rate: Rate, *, initial_accumulator_value: ArrayLike = 0.0, eps: ArrayLike = 1e-8
) -> SparseTransformation:
    """Builds FBGEMM's row-wise Adagrad, whose state is one number for each row.

        a += mean(g²)        update = −η · g / (√a + eps)

    The mean is over the last axis. In a vector, every entry counts as a row. Repeated rows are
    summed first, and untouched rows and their state do not change.

    Mudigere et al., "Software-Hardware Co-design for Fast and Scalable Training of Deep Learning
    Recommendation Models", ISCA 2022.

    Args:
        learning_rate: η, a number or a schedule.
        initial_accumulator_value: The initial value of a.
        eps: Keeps the divisor away from zero.

    Returns:
        A transformation that accepts dense and sparse gradients.

    >>> jaxsparse.rowwise_adagrad(0.1).init(jnp.zeros((1000, 64)))[0].sum_of_squares.shape
    (1000,)
    """
    init = {"sum_of_squares": initial_accumulator_value}
    preconditioner = precondition(ROWWISE_ADAGRAD, RowwiseAdagradState, {"eps": eps}, init=init)
    return with_rate(preconditioner, learning_rate)
