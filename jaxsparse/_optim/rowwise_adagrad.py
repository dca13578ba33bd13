"""Adagrad with one accumulator a row."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._backend import Rule, Step
from .averages import mean_square
from .mechanism import Core, Lazy, Tail, full_state, step_tree
from .scaling import Rate, with_rate
from .trees import Tree


def _rowwise_adagrad(grad: Array, total: Array, *, eps: Array) -> tuple[Array, Array]:
    total += mean_square(grad)
    root = jnp.sqrt(total) + eps
    return jnp.where(root == 0, 0, 1 / root) * grad, total


ROWWISE_ADAGRAD = Rule("rowwise_adagrad", _rowwise_adagrad, per_row=(0,))


class RowwiseAdagradState(NamedTuple):
    sum_of_squares: Tree


def rowwise_adagrad(
    learning_rate: Rate, *, initial_accumulator_value: ArrayLike = 0.0, eps: ArrayLike = 1e-8
) -> Lazy:
    """FBGEMM's row-wise Adagrad, whose state is one number a row.

        a += mean(g²)        update = −η · g / (√a + eps)

    The mean is over the last axis; in a vector every entry is a row. Repeated rows are summed
    first, and untouched rows keep every bit.

    Args:
        learning_rate: η, a number or a schedule.
        initial_accumulator_value: Where a starts.
        eps: Keeps the divisor from zero.

    >>> jaxsparse.rowwise_adagrad(0.1).init(jnp.zeros((1000, 64)))[0].sum_of_squares.shape
    (1000,)
    """
    step = Step(ROWWISE_ADAGRAD, {"eps": eps})

    def init(params: Tree) -> RowwiseAdagradState:
        return RowwiseAdagradState(full_state(params, initial_accumulator_value, per_row=True))

    def update(updates: Tree, state: Any, params: Tree, tail: Tail) -> tuple[Tree, Any]:
        updates, trees = step_tree(step, updates, params, [state.sum_of_squares], tail)
        return updates, RowwiseAdagradState(*trees)

    return with_rate(Core(init, update), learning_rate)
