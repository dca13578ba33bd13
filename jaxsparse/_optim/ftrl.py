"""Implements FTRL-Proximal ("follow the regularized leader")."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._backend import Rule, Slot
from .._types import Hyper, Tree
from .core.transform import SparseTransformation, precondition
from .scaling import Rate, alone


def _ftrl(
    grad: Array, z: Array, n: Array, *, param: Array, rate: Array, l1: Array, l2: Array, beta: Array
) -> tuple[Array, Array, Array]:
    new_n = n + grad**2
    new_z = z + (grad - (jnp.sqrt(new_n) - jnp.sqrt(n)) * param / rate)
    curvature = (beta + jnp.sqrt(new_n)) / rate + 2 * l2
    change = (jnp.clip(new_z, -l1, l1) - new_z) / curvature - param
    paused = rate == 0  # The formulas divide by the rate, and a warm-up may start it at 0.
    return (
        jnp.where(paused | (curvature == 0), 0, change),
        jnp.where(paused, z, new_z),
        jnp.where(paused, n, new_n),
    )


FTRL = Rule(
    _ftrl,
    slots=(Slot("linear"), Slot("sum_of_squares")),
    hyper={"rate": 1, "l1": 1, "l2": 1, "beta": 1},
    kernel="ftrl",
    reads_param=True,
)


class FtrlState(NamedTuple):
    """Holds the step count, and the accumulators z (`linear`) and n (`sum_of_squares`) of `ftrl`."""

    count: Array  # type: ignore[assignment]
    linear: Tree
    sum_of_squares: Tree


def ftrl(
    learning_rate: Rate,
    *,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    beta: ArrayLike = 0.0,
    initial_accumulator_value: ArrayLike = 0.1,
) -> SparseTransformation:
    """Builds FTRL-Proximal, whose L1 penalty sets weights to exactly zero.

        n' = n + g²        z += g − (√n' − √n)·w/η
        w' = (clip(z, ±l1) − z) / ((beta + √n')/η + 2·l2)        update = w' − w

    Repeated rows are summed first, and untouched rows and their state do not change. A step with a
    learning rate of 0 changes no weight and no accumulator.

    FTRL computes the new weights directly and returns the difference. Scaling that difference gives
    other weights and loses the exact zeros, so `ftrl` must come last in a chain.

    McMahan et al., "Ad Click Prediction: a View from the Trenches", KDD 2013.

    Args:
        learning_rate: η, a number or a schedule.
        l1: The strength of the L1 penalty.
        l2: The strength of the L2 penalty.
        beta: Added to √n', which damps the first steps.
        initial_accumulator_value: The initial value of n.

    Returns:
        A transformation that accepts dense and sparse gradients. Its `update` needs the parameters.

    >>> tx, table = jaxsparse.ftrl(0.1, l1=100.0), jnp.ones(2)
    >>> updates, _ = tx.update(jaxsparse.SparseRows([1], [1.0], (2,)), tx.init(table), table)
    >>> jaxsparse.apply_updates(table, updates).tolist()
    [1.0, 0.0]
    """

    def hyper(count: Array) -> Hyper:
        rate = learning_rate(count) if callable(learning_rate) else learning_rate
        return {"rate": rate, "l1": l1, "l2": l2, "beta": beta}

    init = {"sum_of_squares": initial_accumulator_value}
    return alone(precondition(FTRL, FtrlState, hyper, init=init), must_be_last="ftrl")
